import multiprocessing
import threading

import pandas as pd
import pytest
import torch
from tqdm.auto import tqdm

from selfrec.core.requests import Failure, Player
from selfrec.games.mirror.rules import SCRIPTED


def assert_same_run(first, second):
    """Equal tokens, and numbers that are equal but for rounding."""
    assert first.game_ids == second.game_ids
    assert _leaves(first.games) == pytest.approx(_leaves(second.games), abs=1e-3)
    assert first.layers == second.layers
    if not first.layers:
        return
    # Words read alone are numbered within each part of a chunk.
    sites = (run.sites.drop(columns="isolated_row") for run in (first, second))
    pd.testing.assert_frame_equal(*sites, atol=1e-3)
    for layer in first.layers:
        for one, other in zip(_vectors(first, layer), _vectors(second, layer), strict=True):
            assert ((one - other).norm(dim=1) / one.norm(dim=1)).max() < 1e-4


def _vectors(run, layer):
    rows = torch.tensor(run.sites["isolated_row"].tolist())
    return run.activations(layer), run.isolated_activations(layer)[rows]


def _leaves(value):
    if isinstance(value, dict):
        value = [list(pair) for pair in value.items()]
    return (
        [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]
    )


def exit_codes(*works):
    """Run them at once, in processes that are forked so as to need no imports."""

    def start(work):
        tqdm.set_lock(threading.RLock())  # A killed child must not hold a lock of its parent's.
        work()

    processes = [multiprocessing.get_context("fork").Process(target=start, args=[w]) for w in works]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


class Watched(Player):
    """The scripted random player. `watch` sees each request, and fails it by returning true."""

    name = revision = "watched"

    def __init__(self, watch=lambda request: None):
        self.watch, self.script = watch, SCRIPTED["random"]()

    def answer(self, requests):
        return [Failure("No.") if self.watch(r) else self.script.answer([r])[0] for r in requests]
