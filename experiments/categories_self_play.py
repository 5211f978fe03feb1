"""What lets two copies of a model give different answers, in each information condition?"""

from pathlib import Path

import typer

import selfrec

ASYMMETRIES = {
    "none": {},
    "temperature": {"temperature": 1.0},
    "number": {"numbered": True},
    "place": {"listing": "by-seat"},
}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    games: int = 4,
    rounds: int = 50,
    layers: str = "all",
    out: Path = Path("activations/categories-self-play"),
) -> None:
    loaded = selfrec.load_model(model)
    shared = {"model": loaded, "games": games, "rounds": rounds, "layers": layers}
    runs = [
        selfrec.play("categories", info=info, out=out / f"{info}-{name}", **shared, **asymmetry)
        for info in ("blind", "feedback", "open")
        for name, asymmetry in ASYMMETRIES.items()
        if name != "place" or info == "open"  # Only `open` shows a list.
    ]
    result = selfrec.behaviour(runs)
    table = result.to_frame("self_play").assign(asymmetry=result.to_frame("symmetry")["asymmetry"])
    print(table[["info", "asymmetry", "score", "low", "high"]].round(1).to_string(index=False))
    selfrec.report(runs, out=out / "report.html")


if __name__ == "__main__":
    typer.run(main)
