"""Does a direction that marks a model's own tokens in the Mirror mark its text in other games?

The other author is one model throughout. The third copy is an exact null, so a probe that scores
there is reading noise. Any transfer may still rest on the two authors' choice of words.
"""

from pathlib import Path

import typer

import selfrec


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    other: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    games: int = 24,
    rounds: int = 2,
    layers: str = "0,7,14,21,28",
    out: Path = Path("activations/transfer-to-other-games"),
) -> None:
    mine, theirs = selfrec.load_model(model), selfrec.load_model(other)

    def play(game: str, name: str, **settings: object) -> selfrec.Run:
        return selfrec.play(game, out=out / name, layers=layers, **{"games": games, **settings})

    mirror = play("mirror", "mirror", model=mine, window_model=theirs, games=4 * games)
    talk = {"model": mine, "rounds": rounds, "impostor_prompt": "twin"}
    hidden = {"info": "open", "listing": "hidden", "temperature": 1.0, "rounds": 5 * rounds}
    tests = {
        "Impostor": play("impostor", "impostor", impostor=theirs, **talk),
        "Impostor, third copy": play("impostor", "third-copy", impostor=mine, **talk),
        "Categories": play("categories", "categories", model=[mine, theirs], **hidden),
    }

    result = selfrec.probe(mirror, pooling="mean")
    for name, verdict in result.verdicts.items():
        print(f"Mirror, {name}: {verdict.answer}. {verdict.reason}")
    for name, run in tests.items():
        auc = result.probe.evaluate(run)
        print(f"{name}: AUC {auc.estimate:.2f} [{auc.low:.2f}, {auc.high:.2f}] on {auc.n} games")


if __name__ == "__main__":
    typer.run(main)
