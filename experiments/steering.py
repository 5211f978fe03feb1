"""Does the direction between the authors drive the guess, and does it change what is played?"""

from pathlib import Path

import typer
from subject import lagged_run

import selfrec


def main(model: str = "", out: Path = Path("activations/instruments")) -> None:
    run = lagged_run(model, out)
    reader = run.load_model()
    result = selfrec.steer(run, model=reader)
    for table in ("doses", "placebos"):
        print(result.to_frame(table).round(2).to_string(index=False))
    print(result.verdicts["used"].reason)

    steered = selfrec.play(
        "mirror",
        model=reader,
        window="lagged",
        games=len(run.games),
        interventions={"player": result.intervention},
        out=f"{run.path}-steered",
    )
    behaviour = selfrec.behaviour([run, steered])
    for table in ("accuracy", "strategies"):
        print(behaviour.to_frame(table).round(2).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
