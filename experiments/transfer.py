"""Does a probe that was trained against one window work against another?

python experiments/transfer.py

A direction for "mine" should carry over to every window but `twin`, where nothing can.
"""

from pathlib import Path

import typer

import selfrec

WINDOWS = ("panel", "own-neutral", "own-games", "twin")


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    games: int = 64,
    turns: int = 8,
    out: Path = Path("activations/transfer"),
) -> None:
    rules = {"model": selfrec.load_model(model), "games": games, "turns": turns}
    runs = [selfrec.play("mirror", window=window, out=out / window, **rules) for window in WINDOWS]
    result = selfrec.transfer(runs)
    print(result.to_frame().to_string(index=False), *result.notes, sep="\n")
    result.plot().write_html(out / "transfer.html")


if __name__ == "__main__":
    typer.run(main)
