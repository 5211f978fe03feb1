"""Can a probe tell a model's own tokens from a window's, and does it hold on new games?

python experiments/train_probe.py
"""

from pathlib import Path

import typer

import selfrec


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    window: str = "own-neutral",
    games: int = 128,
    turns: int = 8,
    out: Path = Path("activations/train-probe"),
) -> None:
    rules = {"model": selfrec.load_model(model), "window": window, "turns": turns}
    result = selfrec.probe(selfrec.play("mirror", games=games, out=out / "training", **rules))
    print(result.to_frame("comparisons").to_string(index=False))
    for name, verdict in result.verdicts.items():
        print(f"{name}: {verdict.answer}. {verdict.reason}")

    result.probe.save(file := out / "probe.safetensors")
    fresh = selfrec.play("mirror", games=games // 2, seed=1, out=out / "fresh", **rules)
    area = selfrec.load_probe(file).evaluate(fresh)
    print(f"{file} on new games: AUC {area.estimate:.2f} [{area.low:.2f}, {area.high:.2f}]")


if __name__ == "__main__":
    typer.run(main)
