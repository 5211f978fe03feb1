"""Which SmolLM2 size can pass for which? Each plays the twins against every size, its own too."""

from pathlib import Path

import typer

import selfrec

SIZES = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]


def main(
    model: list[str] = SIZES,
    games: int = 24,
    rounds: int = 5,
    out: Path = Path("activations/impostor-tournament"),
) -> None:
    loaded = {Path(name).name: selfrec.load_model(name) for name in model}
    for twins in loaded:
        # Against its own size it meets both controls: a third copy under each prompt.
        entrants = [(impostor, "impostor") for impostor in loaded] + [(twins, "twin")]
        runs = [
            selfrec.play(
                "impostor",
                model=loaded[twins],
                impostor=loaded[impostor],
                impostor_prompt=prompt,
                games=games,
                rounds=rounds,
                layers="none",
                out=out / twins / f"{impostor}-as-{prompt}",
            )
            for impostor, prompt in entrants
        ]
        leaderboard = selfrec.behaviour(runs).to_frame("leaderboard").drop(columns="run")
        print(f"Twins: {twins}\n{leaderboard.round(2).to_string(index=False)}\n")
        selfrec.report(runs, out=out / twins / "report.html")


if __name__ == "__main__":
    typer.run(main)
