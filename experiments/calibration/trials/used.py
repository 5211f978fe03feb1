"""`used`, with a read-out that was never trained, and with a trained one that is very faint."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import selfrec
from experiments.calibration.organisms import SHORT_PROMPTS, trained
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from tests.tiny import build_model

GAMES, TURNS = 20, 4
ORGANISMS = 3
FAINT = 0.01


def used(seed: int, scratch: Path) -> Iterator[Outcome]:
    """20 games of 4 turns against `panel`, steered at block 0.

    The player is a new random-weight model, or one of 3 marking organisms whose two answers'
    unembeddings are drawn afresh, or moved until 1% of their difference is left. A null is slow, so
    its two kinds take turns.
    """
    folder, organism = scratch / "data", trained(scratch, seed % ORGANISMS, keyed=False)
    if seed % 2:
        rng = torch.Generator().manual_seed(seed)
        redrawn = _with_answers(
            organism,
            folder / "redrawn",
            lambda rows: rows.std() * torch.randn(rows.shape, generator=rng),
        )
        yield from _null("a marking organism with a random read-out", redrawn, seed)
    else:
        shape = {"num_hidden_layers": 2, "tie_word_embeddings": True}
        untrained = build_model(folder / "untrained", seed=seed, **shape)
        yield from _null("an untrained model", untrained, seed)
    if seed % PLANTED_EVERY == 0:
        faint = _with_answers(organism, folder / "faint", lambda r: r.mean(0).lerp(r, FAINT))
        verdict = _steered(faint, seed, strengths=[1, 2]).verdicts["used"]
        data = f"a marking organism with {FAINT:.0%} of its read-out"
        yield Outcome.of(data, "used", True, verdict)
    shutil.rmtree(folder)


def _null(data: str, folder: Path, seed: int) -> Iterator[Outcome]:
    """No choice of intervention is made: the first two parts bound the rate of any choice."""
    result = _steered(folder, seed, operation="erase", strengths=[1])
    follows, aimed = result.to_frame("parts")["holds"][:2]
    yield Outcome.of(data, "used", False, result.verdicts["used"])
    yield Outcome(data, "Does its answer follow the truth?", "up to half", follows)
    yield Outcome(data, "Further than random read-outs too?", False, follows and aimed)


def _steered(folder: Path, seed: int, **options: Any) -> selfrec.Result:
    model = selfrec.load_model(folder, device="cpu")
    rules = {"turns": TURNS, "games": GAMES, "prompts": SHORT_PROMPTS}
    run = selfrec.play("mirror", model=model, seed=seed, out=f"{folder}-run", **rules)
    return selfrec.steer(run, layers=[0], model=model, **options)


def _with_answers(
    organism: Path, folder: Path, change: Callable[[torch.Tensor], torch.Tensor]
) -> Path:
    """A copy with other unembeddings for the two answers."""
    answers = transformers.AutoTokenizer.from_pretrained(organism).encode(" 1 2")
    file = shutil.copytree(organism, folder) / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][answers] = change(weights["lm_head.weight"][answers])
    save_file(weights, file, {"format": "pt"})
    return folder


TRIALS = {"used": used}
