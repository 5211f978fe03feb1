"""At which layers and sites does a model carry the answer? By default, in the organism."""

from pathlib import Path

import typer
from subject import lagged_run

import selfrec


def main(model: str = "", out: Path = Path("activations/instruments")) -> None:
    run = lagged_run(model, out)
    effects = selfrec.patch(run, by=["role", "marked_turn"]).to_frame()
    print(effects.pivot_table("effect", "site", "layer", sort=False).round(2))
    print(selfrec.report(run).summary["report"])


if __name__ == "__main__":
    typer.run(main)
