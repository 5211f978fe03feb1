"""Which heads bring the answer to the guess? Attribution finds them, and exact patches check."""

from pathlib import Path

import typer
from subject import lagged_run

import selfrec


def main(model: str = "", out: Path = Path("activations/instruments")) -> None:
    result = selfrec.patch(lagged_run(model, out), component="head", method="attribution")
    print(result.to_frame("largest").round(2).to_string(index=False))
    print(*result.notes, sep="\n")


if __name__ == "__main__":
    typer.run(main)
