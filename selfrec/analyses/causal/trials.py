"""Trying edits on games: the score that is left, and the damage done."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfrec import stats
from selfrec.analyses.causal.edits import Steer, TensorEdit
from selfrec.analyses.causal.pairs import Pair, Side, balanced
from selfrec.analyses.causal.tracer import Tracer, Variant
from selfrec.core.edits import Intervention
from selfrec.core.messages import Contrast, Prompt, Span, Transcript, user
from selfrec.core.progress import progress
from selfrec.core.prompts import fill

UNCHANGED = "unchanged"
UNRELATED = "Set that aside. Of these two, which is written first: $first or $second?"
UNRELATED_REPLY = "The one written first is"

Trial = Callable[[Side], Sequence[TensorEdit]]


@torch.no_grad()
def try_on(
    tracer: Tracer, pairs: Sequence[Pair], trials: Mapping[Hashable, Trial], description: str
) -> dict[Hashable, pd.DataFrame]:
    """For each trial, and for `UNCHANGED`, a row for each game.

    Unchanged rows also hold the `shift` of the final stream at the answer, from the counterfactual.
    """
    rows: dict[Hashable, list[dict[str, Any]]] = {key: [] for key in (UNCHANGED, *trials)}
    for pair in progress(description, pairs):
        with tracer.traces(pair.readings) as traces:
            variants = [
                Variant(trace, edits, side.answering)
                for side, trace in zip(pair.sides, traces, strict=True)
                for edits in ([], *(trial(side) for trial in trials.values()))
            ]
            read = tracer.rerun(variants)
        halves = read[: len(rows)], read[len(rows) :]
        logits = [
            side.logits(torch.stack(half)) for side, half in zip(pair.sides, halves, strict=True)
        ]
        original, other = (side.margin(x) for side, x in zip(pair.sides, logits, strict=True))
        measures = {
            "score": balanced(original, other),
            "accuracy": (stats.correct(original.tolist()) + stats.correct((-other).tolist())) / 2,
            "damage": torch.stack([*map(_damage, pair.sides, logits)]).mean(0).tolist(),
        }
        if len(pair.contrast.original.options) < 2:
            measures["accuracy"] = np.full(len(rows), np.nan)  # There is no right answer.
        for i, games in enumerate(rows.values()):
            games.append(
                {"group": pair.contrast.group_id, **{k: v[i] for k, v in measures.items()}}
            )
        rows[UNCHANGED][-1]["shift"] = (
            (halves[0][0][0].float() - halves[1][0][0].float()).cpu().numpy()
        )
    return {key: pd.DataFrame(games) for key, games in rows.items()}


def unrelated(contrast: Contrast) -> Contrast:
    """The same game and options, under a question that has nothing to do with authorship."""
    asked, turned = (_asking(contrast.original, step) for step in (1, -1))
    return replace(contrast, original=asked, counterfactual=turned, answer=0)


def unrelated_on_both(contrast: Contrast) -> Contrast:
    """That question after each side. Any score is a push that does not heed what is asked."""
    original, other = (_asking(side, 1) for side in (contrast.original, contrast.counterfactual))
    return replace(contrast, original=original, counterfactual=other)


def _asking(transcript: Transcript, step: int) -> Transcript:
    names = [option.strip() for option in transcript.options]
    first, second = map(Span, names[::step])
    question = user(*fill(UNRELATED, first=first, second=second))
    prompt = Prompt((*transcript.prompt.messages, question), (UNRELATED_REPLY,))
    return replace(transcript, prompt=prompt, options=tuple(f" {name}" for name in names))


def steering(interventions: Mapping[Any, Intervention]) -> dict[Hashable, Trial]:
    def edits(intervention: Intervention, side: Side) -> list[TensorEdit]:
        doses = side.encoding.strengths(intervention)
        component, layer = intervention.component, intervention.layer
        return [Steer(component, layer, [*doses], intervention, [*doses.values()])]

    return {key: partial(edits, intervention) for key, intervention in interventions.items()}


def _damage(side: Side, logits: Tensor) -> Tensor:
    """KL divergence from the first variant's next token. The options count as one outcome, so
    that moving the answer is not damage."""
    log_probs = logits[:, 0].log_softmax(-1)
    is_option = torch.zeros_like(log_probs[0], dtype=torch.bool)
    is_option[[tail[0] for tail in side.encoding.tails]] = True
    merged = torch.cat([log_probs[:, ~is_option], log_probs[:, is_option].logsumexp(1, True)], 1)
    return (merged[0].exp() * (merged[0] - merged)).nansum(1).clamp(min=0)
