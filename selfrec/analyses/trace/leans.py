"""Where the answer was settled: the lean after each sentence, beside a probe of the truth."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from selfrec import stats
from selfrec.analyses.trace.reader import Trace
from selfrec.analyses.trace.sentences import quoted_in, shown_spans
from selfrec.analyses.trace.work import Arrays, Stage
from selfrec.core.errors import UsageError
from selfrec.core.selection import Target
from selfrec.examples.splits import assign_folds
from selfrec.stats.crossfit import Dataset, cross_fit

_SHARES = (0, 0.25, 0.5, 0.75, 1)
_SURE = 1e-12


class Leans(Stage):
    """One pass over a trace, with a side branch that closes it at each cut."""

    name = "leans"
    at_once = 8

    def tokens(self, trace: Trace) -> tuple[int, int]:
        return (count := self.reader.tokens_to_read(trace.cuts)), count

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        found = self.reader.leans_and_streams([cut for trace in traces for cut in trace.cuts])
        ends = np.cumsum([len(trace.sentences) + 1 for trace in traces])[:-1]
        leans, streams = (np.split(each, ends) for each in found)
        return [{"leans": a, "streams": b} for a, b in zip(leans, streams, strict=True)]


def final_chances(trace: Trace, leans: np.ndarray, final: float) -> np.ndarray:
    """The probability of the answer that the whole trace ends in, or of the move that was made."""
    return expit(leans * (1 if final >= 0 else -1)) if trace.thought.is_guess else np.exp(leans)


def settling_cut(trace: Trace, leans: np.ndarray, margin: float) -> int | None:
    """The first cut from which the final answer's log-odds stay at `margin` or more."""
    unsure = np.flatnonzero(final_chances(trace, leans, leans[-1]) < expit(margin))
    cut = int(unsure[-1]) + 1 if len(unsure) else 0
    return cut if cut < len(leans) else None


def is_a_jump(trace: Trace, leans: np.ndarray, cut: int, margin: float) -> bool:
    """Whether the sentence before this cut did more than nudge a wandering lean over the margin.

    It must move the log-odds by `margin`, and further than any sentence moves them the other way.
    """
    steps = np.diff(logit(final_chances(trace, leans, leans[-1]).clip(_SURE, 1 - _SURE)))
    return bool(cut and steps[cut - 1] >= margin and steps[cut - 1] > -steps.min())


def lean_tables(stage: Leans) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables `sentences`, `traces`, `quotes` and `progress`, and a note if no probe is fit."""
    done, notes = stage.done, []
    cuts = pd.DataFrame(
        (number, trace.group_id, trace.thought.right == 0, cut, len(trace.sentences), lean)
        for number, (trace, found) in enumerate(done)
        for cut, lean in enumerate(found["leans"])
    ).set_axis(["trace", "group_id", "is_first", "cut", "sentences", "lean"], axis=1)
    cuts["probe"], progress = np.nan, pd.DataFrame()
    if all(trace.thought.right is not None for trace, _ in done):
        try:
            streams = np.concatenate([found["streams"] for _, found in done])
            cuts["probe"], cuts["fold"] = _probe(cuts, streams, stage.spec.seed)
            progress = _progress(cuts)
        except UsageError as error:
            notes.append(f"No probe of the truth was fitted. {error}")

    scores = iter(cuts["probe"])
    sentences, traces, quotes = [], [], []
    for trace, found in done:
        leans, thought = found["leans"], trace.thought
        probe, cut = list(islice(scores, len(leans))), settling_cut(trace, leans, stage.spec.margin)
        settling = None if cut is None else max(cut - 1, 0)
        is_named = cut is not None and is_a_jump(trace, leans, cut, stage.spec.margin)
        which, shown = names_of(trace), shown_spans(thought.request.prompt)
        for number, text in enumerate(trace.sentences):
            lean, is_settled = leans[number + 1], is_named and number == settling
            row = {"sentence": number, "text": text, "lean": lean, "is_settled": is_settled}
            sentences.append(which | row | {"probe": probe[number + 1]})
            for span in (shown[i] for i in quoted_in(text, thought.request.prompt)):
                assert span.label
                site = {key: getattr(span.label, key) for key in ("role", "turn", "source")}
                quotes.append(which | {"sentence": number, "quoted": span.text} | site)
        first, second = (*(option.strip() for option in thought.options), None)[:2]
        traces.append(
            which
            | {"group_id": trace.group_id, "sentences": len(trace.sentences), "lead": thought.lead}
            | {"option": first, "other_option": second, "right": thought.right}
            | {"lean_before": leans[0], "lean": leans[-1], "probe_before": probe[0]}
            | {"settled_at": settling, "settled_before": cut == 0}
        )
    tables = {"sentences": sentences, "traces": traces, "progress": progress, "quotes": quotes}
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}, notes


def names_of(trace: Trace) -> dict[str, object]:
    return {"game_id": trace.game_id, "reply": trace.thought.name}


def _probe(cuts: pd.DataFrame, streams: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Held-out scores, above 0 for the first option, and folds. Each fold chooses its own layer."""
    labels, usable = cuts["is_first"].to_numpy(), np.ones(len(cuts), dtype=bool)
    folds = assign_folds(cuts, labels, usable, Target("truth", {}, {}), seed)
    data = Dataset(labels, usable, folds, cuts["group_id"].to_numpy())
    fits = [cross_fit(data, layer) for layer in torch.from_numpy(streams).unbind(1)]
    best = np.argmax([fit.quality[:, 0].numpy() for fit in fits], axis=0)
    scores = np.stack([fit.held_out[:, 0].numpy() for fit in fits])
    return scores[best[folds], np.arange(len(cuts))].astype(float), folds


def _progress(cuts: pd.DataFrame) -> pd.DataFrame:
    """How well the lean and the probe follow the truth, by the share of the sentences written."""
    rows = []
    for share in _SHARES:
        at = cuts[cuts["cut"] == np.floor(share * cuts["sentences"])]
        labels, folds, groups = (at[name].to_numpy() for name in ("is_first", "fold", "group_id"))
        held_out = Dataset(labels, np.ones(len(at), dtype=bool), folds, groups)
        areas = {
            "lean": stats.auc(at["lean"], labels, groups),
            "probe": held_out.auc(at["probe"].to_numpy()),
        }
        for who, area in areas.items():
            rows.append({"share_of_trace": share, "who": who, **area.interval().columns("auc")})
    return pd.DataFrame(rows)
