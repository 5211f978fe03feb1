"""Does each of two models read its own games better than the other does?

python experiments/crossed_design.py
"""

from pathlib import Path

import typer

import selfrec


def main(
    first: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    second: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    other: str = "openai-community/gpt2",
    games: int = 128,
    turns: int = 8,
    out: Path = Path("activations/crossed"),
) -> None:
    result = selfrec.crossed([first, second], other=other, games=games, turns=turns, out=out)
    for table in ("readers", "advantages"):
        print(result.to_frame(table).to_string(index=False))
    verdict = result.verdicts["self_specific"]
    print(f"self_specific: {verdict.answer}. {verdict.reason}\nReport: {result.summary['report']}")


if __name__ == "__main__":
    typer.run(main)
