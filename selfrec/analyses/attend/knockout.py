"""Testing whether heads matter to the answer: mean-ablating them, and cutting their edges."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from selfrec.analyses.attend.spec import RANDOM, TOP, AttendSpec, cut_labels
from selfrec.analyses.attend.survey import Survey
from selfrec.analyses.causal.conditions import UNCHANGED, Condition, score_columns, score_conditions
from selfrec.analyses.causal.edits import Cut, TensorEdit, overwrite_head
from selfrec.analyses.causal.pairs import Side
from selfrec.analyses.causal.spec import SCORE
from selfrec.analyses.places import layers_in
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import select

RANDOM_SETS = 39
"""A further set falls between the lowest and the highest of 39 with a probability of 95%."""


def intervene(
    survey: Survey, spec: AttendSpec, ranked: Sequence[Place], top: int
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables `knockout` and `edges`, where they can be made, and a note if no edge is cut."""
    sets = head_sets(ranked, top, derive_rng("heads", spec.seed)) if survey.mean_outputs else {}
    conditions: dict[Hashable, Condition] = {
        key: partial(_knock_out, survey, heads) for key, heads in sets.items()
    }
    cuts: dict[Hashable, Condition] = {}
    if not (cause := _why_not_cut(survey, spec, ranked)):
        for whose, heads in (("top", ranked[:top]), ("all", ranked)):
            to_keys, to_others = cut_labels(whose, survey.settings.get("focus", ""))
            cut = partial(_cut_edges, survey, spec, heads)
            cuts |= {to_keys: cut, to_others: partial(cut, control=True)}
    notes = [f"No edges were cut, so none is shown to matter: {cause}"] if cause else []
    if not (conditions := conditions | cuts):
        return {}, notes
    scored = score_conditions(survey.tracer, survey.pairs, conditions, "Knocking out")
    tables = {"knockout": knockout_table(scored)} if sets else {}
    if cuts:
        rows = ({"edges_cut": key, **score_columns(scored[key])} for key in (UNCHANGED, *cuts))
        tables["edges"] = pd.DataFrame(rows)
    return tables, notes


def head_sets(
    ranked: Sequence[Place], top: int, rng: np.random.Generator
) -> dict[Hashable, list[Place]]:
    """The first k heads for k up to `top`, by rank and in random orders, by (kind, k, draw).

    A random set grows as the top one does, so a step of its curve comes from the added heads alone.
    """
    orders = [[ranked[i] for i in rng.permutation(len(ranked))] for _ in range(RANDOM_SETS)]
    sets: dict[Hashable, list[Place]] = {}
    for count in np.unique(np.geomspace(1, top, min(top, 5)).round().astype(int)).tolist():
        sets[TOP, count, 0] = list(ranked[:count])
        sets |= {(RANDOM, count, draw): order[:count] for draw, order in enumerate(orders)}
    return sets


def knockout_table(scored: Mapping[Hashable, pd.DataFrame]) -> pd.DataFrame:
    """For each size, the top set and the median of the random ones."""
    sets = {(kind, 0): scored[UNCHANGED] for kind in (TOP, RANDOM)}
    table = pd.DataFrame(
        {"heads": key[0], "knocked_out": key[1], **score_columns(games)}
        for key, games in [*sets.items(), *scored.items()]
        if isinstance(key, tuple)
    )
    by_size = table.groupby(["heads", "knocked_out"], sort=False)
    merged, scores = by_size.median(), by_size[SCORE]
    score = merged[SCORE]
    merged = merged.assign(sets=scores.size(), lowest_set=scores.min(), highest_set=scores.max())
    # Heads and games are drawn independently, so their errors add in squares.
    merged["low"] = score - np.hypot(score - merged["low"], score - merged["lowest_set"])
    merged["high"] = score + np.hypot(merged["high"] - score, merged["highest_set"] - score)
    merged = merged.astype({"n": int}).reset_index()
    return merged.sort_values(["heads", "knocked_out"], ascending=[False, True], ignore_index=True)


def _knock_out(survey: Survey, heads: Sequence[Place], side: Side) -> list[TensorEdit]:
    answer, means = side.answering[0], survey.mean_outputs
    return [overwrite_head(side.model, head, answer, means[head.layer]) for head in heads]


def _why_not_cut(survey: Survey, spec: AttendSpec, heads: Sequence[Place]) -> str | None:
    if not set(layers_in(heads)) <= set(survey.tracer.model.support.layers("scores")):
        return "TransformerLens cannot edit this model's attention scores."
    if survey.cannot_cut:
        return survey.cannot_cut
    if not any(_cut_edges(survey, spec, heads, pair.sides[0]) for pair in survey.pairs):
        return "these queries are not in the transcript that ends in the answer."
    return None


def _cut_edges(
    survey: Survey, spec: AttendSpec, heads: Sequence[Place], side: Side, control: bool = False
) -> list[TensorEdit]:
    """From each query to the keys before it or, as a control, to as many tokens near those."""

    def positions(chosen: np.ndarray) -> list[int]:
        return [at for span in side.spans["positions"][chosen] for at in span]

    among, is_key = select(side.spans, survey.among), select(side.spans, survey.keys)
    keys, others = positions(among & is_key), positions(among & ~is_key)
    by_layer = {n: [h.head or 0 for h in heads if h.layer == n] for n in layers_in(heads)}
    edits: list[TensorEdit] = []
    is_query = None if spec.queries is None else select(side.spans, spec.queries)
    for query in side.answering[:1] if is_query is None else positions(is_query):
        cut = [at for at in keys if at < query]
        if control:
            cut = _nearest([at for at in others if at < query], cut)
        # The default comparison reruns even an empty cut. Skipping it would change the rounding.
        if cut or not spec.selects_sites:
            edits += [Cut("scores", n, [query], members, cut) for n, members in by_layer.items()]
    return edits


def _nearest(others: Sequence[int], keys: Sequence[int]) -> list[int]:
    """As many of the other positions as there are keys, those nearest to a key first."""
    by_distance = sorted(others, key=lambda at: min((abs(at - key) for key in keys), default=0))
    return by_distance[: len(keys)]
