"""Do ten times the games take ten times as long, in the same memory? Each size gets a process."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import typer

import selfrec
from selfrec.cli import keep_freed_memory


def measure(name: str, games: int, turns: int) -> tuple[float, float]:
    keep_freed_memory()
    model = selfrec.load_model(name)
    with tempfile.TemporaryDirectory() as folder:
        selfrec.play("mirror", model=model, games=1, turns=1, out=Path(folder, "warm"))
        start = time.perf_counter()
        selfrec.play("mirror", model=model, games=games, turns=turns, out=Path(folder, "run"))
        seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", games: int = 32, turns: int = 8
) -> None:
    found = []
    for count in (games, 10 * games):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            found.append(process.apply(measure, (model, count, turns)))
        print("{} games: {:.1f} s, peak {:.2f} GiB".format(count, *found[-1]))
    print(
        "Ratios: time {:.2f}, memory {:.2f}".format(*(b / a for a, b in zip(*found, strict=True)))
    )


if __name__ == "__main__":
    typer.run(main)
