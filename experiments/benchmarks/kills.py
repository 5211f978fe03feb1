"""Does a run that is killed at random moments end up equal to one that never was?

    python experiments/benchmarks/kills.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Each attempt is a process that resumes the run and gets SIGKILL after a random time. A run that
finishes first is compared with the uninterrupted one, and begun again. Linux and macOS only.
"""

import argparse
import multiprocessing
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path

import torch
from tqdm.auto import tqdm

import selfrec

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--games", type=int, default=64)
parser.add_argument("--turns", type=int, default=2)
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

# Attempts are forked, so that kills land in the work and not in the imports. A thread pool does
# not survive a fork, and a lock between processes does not survive a kill.
torch.set_num_threads(1)
tqdm.set_lock(threading.RLock())
model = selfrec.load_model(args.model, device="cpu")
settings = {"window": "own-games", "games": args.games, "turns": args.turns, "batch_size": 16}


def play(out: Path) -> selfrec.Run:
    return selfrec.play("mirror", model=model, out=out, **settings)


def stored(folder: Path) -> set[int]:
    return set(selfrec.open_run(folder).game_ids) if (folder / "manifest.json").exists() else set()


def largest_gap(run: selfrec.Run, whole: selfrec.Run) -> float:
    """Between their activations, as a share of the vector's norm."""
    columns = ["transcript_id", "position", "token_id", "role"]
    if not run.sites[columns].equals(whole.sites[columns]):
        raise SystemExit("The resumed run has other games than the uninterrupted one.")
    pairs = ((run.activations(layer), whole.activations(layer)) for layer in whole.layers)
    return max(float(((a - b).norm(dim=1) / b.norm(dim=1)).max()) for a, b in pairs)


with tempfile.TemporaryDirectory() as scratch:
    start = time.perf_counter()
    whole = play(Path(scratch, "whole"))
    seconds = time.perf_counter() - start
    folder, rng, gaps, kept_at_kills = Path(scratch, "run"), random.Random(args.seed), [], []
    while len(kept_at_kills) < args.kills:
        before = stored(folder)
        attempt = multiprocessing.get_context("fork").Process(target=play, args=[folder])
        attempt.start()
        attempt.join(rng.uniform(0, seconds / 2))
        attempt.kill()
        attempt.join()
        if attempt.exitcode > 0 or not before <= stored(folder):
            raise SystemExit("An attempt failed, or stored games were lost.")
        if attempt.exitcode:
            kept_at_kills.append(len(stored(folder)))
        else:
            gaps.append(largest_gap(selfrec.open_run(folder), whole))
            shutil.rmtree(folder)
    gaps.append(largest_gap(play(folder), whole))

print(f"Games stored after each of {args.kills} kills: {kept_at_kills}")
print(f"{len(gaps)} resumed runs have the same tokens. Largest activation gap: {max(gaps):.1e}")
raise SystemExit(max(gaps) > 1e-4)
