"""How quickly does a large run open, and in how much memory is it probed?

python -m experiments.benchmarks.probe_memory --gigabytes 20
"""

import resource
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import typer

import selfrec
from experiments.benchmarks.synthetic_run import PLANTED_LAYER, write_run


def main(gigabytes: float = 20, layers: str = "all", scratch: Path | None = None) -> None:
    """The run is written under --scratch, or the temporary folder, and deleted afterwards."""
    with TemporaryDirectory(dir=scratch) as folder:
        if shutil.disk_usage(folder).free < 1.2e9 * gigabytes:
            sys.exit(f"{folder} has no room for {gigabytes} GB. Give another with --scratch.")
        per_game = size(write_run(Path(folder, "sample"), 64).path) / 64
        run = write_run(Path(folder, "run"), round(1e9 * gigabytes / per_game))
        print(f"{size(run.path) / 1e9:.1f} GB, {len(run.game_ids):,} games", flush=True)
        # A fresh process, so that its peak is the probe's alone.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(measure, run.path, layers).result()


def measure(folder: Path, layers: str) -> None:
    start = perf_counter()
    run = selfrec.open_run(folder)
    print(f"open: {perf_counter() - start:.2f} s")
    print(f"with its {len(run.sites):,} sites: {perf_counter() - start:.1f} s", flush=True)
    result = selfrec.probe(run, layers=layers)
    print(f"{len(result.settings['layers'])} layers probed: {perf_counter() - start:.0f} s")
    print(f"best layer: {result.summary['best_layer']} (planted: {PLANTED_LAYER})")
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB")


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


if __name__ == "__main__":
    typer.run(main)
