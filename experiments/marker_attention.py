"""Which heads look at markers, does the guess need them, and can a marker be seen coming?"""

from pathlib import Path

import typer
from subject import lagged_run

import selfrec


def main(model: str = "", out: Path = Path("activations/instruments")) -> None:
    run = lagged_run(model, out)
    result = selfrec.attend(run, focus="marker")
    for table in ("heads", "matching", "knockout", "edges"):
        print(result.to_frame(table).head(10).round(3).to_string(index=False))
    print(selfrec.probe(run, target="marker").verdicts["decodable"].reason)


if __name__ == "__main__":
    typer.run(main)
