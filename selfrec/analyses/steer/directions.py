"""Interventions fitted to stored activations, and their placebos."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from concept_erasure import LeaceEraser
from torch import Tensor

from selfrec.analyses.steer.spec import Operation
from selfrec.core.edits import Dose, Intervention
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.selection import Selection, require_known, select
from selfrec.examples import Examples
from selfrec.models.engine.editing import moved

SHUFFLED, RANDOM = "shuffled labels", "random direction"
_DOSED_BY = [name for name in Dose.model_fields if name != "strength"]

Placebos = dict[str, list[Intervention]]
"""By kind."""


class Sample(NamedTuple):
    """The examples of some games, at one place."""

    activations: Tensor
    labels: np.ndarray
    groups: np.ndarray
    sources: np.ndarray

    @classmethod
    def of(cls, examples: Examples, place: Place, games: Sequence[Record]) -> "Sample":
        spans, rows = examples.spans, rows_of(examples, games)
        columns = examples.labels, spans["group_id"].to_numpy(), pd.factorize(spans["source"])[0]
        return cls(examples.activations(place)[rows], *(column[rows] for column in columns))


def rows_of(examples: Examples, games: Sequence[Record]) -> np.ndarray:
    chosen = examples.spans["game_id"].isin(game["game_id"] for game in games)
    return np.flatnonzero(examples.usable & chosen)


def fit(
    operation: Operation,
    where: Place | Layer,
    doses: Sequence[Dose],
    activations: Tensor,
    labels: np.ndarray,
    direction: Tensor | None = None,
) -> Intervention:
    """An intervention that, at strength 1, gives the two classes the same mean along a direction.

    By default, the direction is the difference of the class means.
    """
    place = asdict(Place.of(where))
    x, positive = activations.double(), torch.tensor(labels)
    if positive.all() or not positive.any():
        raise UsageError("The games to fit a direction on hold one class only. Play more `games`.")
    gap = x[positive].mean(0) - x[~positive].mean(0)
    unit = torch.nn.functional.normalize(gap if direction is None else direction.double(), dim=0)
    if operation == "add":
        write = tuple((unit * (unit @ gap) / 2).tolist())
        return Intervention(**place, operation=operation, doses=tuple(doses), write=write)
    read, undo = unit, unit
    if operation == "erase":
        eraser = LeaceEraser.fit(x, positive.double(), svd_tol=1e-9)
        read, undo = eraser.proj_right[0], eraser.proj_left[:, 0]
    return Intervention(
        **place,
        operation=operation,
        doses=tuple(dose.model_copy(update={"strength": 1.0}) for dose in doses),
        write=tuple((-undo).tolist()),
        read=tuple(read.tolist()),
        offset=float(-x.mean(0) @ read),
    )


def along(real: Intervention, fitted: Sample, held_out: Sample) -> np.ndarray:
    """The held-out activations projected on the direction, signed toward the positive class."""
    vector = torch.tensor(real.read or real.write)
    known, unseen = ((sample.activations @ vector).numpy() for sample in (fitted, held_out))
    return np.sign(known[fitted.labels].mean() - known[~fitted.labels].mean()) * unseen


def separation(values: np.ndarray, held_out: Sample) -> pd.Series:
    """For each held-out group, the gap between its classes' values, in standard deviations."""
    scores = pd.Series(values)
    scores /= max(scores.std(ddof=0), 1e-30)
    means = [
        scores[side].groupby(held_out.groups[side]).mean()
        for side in (held_out.labels, ~held_out.labels)
    ]
    return (means[0] - means[1]).dropna()


def placebos(real: Intervention, sample: Sample, count: int, rng: np.random.Generator) -> Placebos:
    """The operation with half the groups' labels swapped, and along random directions.

    Each changes the stream as much as the real one does, but is orthogonal to it and to the
    authors' difference within each source. Those are often the stream's main axes, which any labels
    at all would find, and a placebo along them would be the treatment again.
    """
    x, groups = sample.activations.double(), np.unique(sample.groups)
    axes = torch.stack([x.new_tensor(real.write), *_gaps_by_source(sample)])
    projector = torch.eye(x.shape[1], dtype=x.dtype) - torch.linalg.pinv(axes) @ axes
    rest = x @ projector
    shuffled = []
    for _ in range(count):
        labels = sample.labels ^ np.isin(sample.groups, rng.permutation(groups)[::2])
        shuffled.append(fit(real.operation, real.place, real.doses, rest, labels))
    vectors = torch.tensor(rng.standard_normal((count, len(projector)))) @ projector
    random = [_with_write(real, vector) for vector in vectors]
    size = _change_size(real, x)
    return {
        kind: [
            _with_write(p, x.new_tensor(p.write) * size / (_change_size(p, x) or 1)) for p in each
        ]
        for kind, each in ((SHUFFLED, shuffled), (RANDOM, random))
    }


def _gaps_by_source(sample: Sample) -> Iterator[Tensor]:
    for source in np.unique(sample.sources):
        first, second = (
            sample.activations[(sample.sources == source) & (sample.labels == label)].double()
            for label in (True, False)
        )
        if len(first) and len(second):
            yield first.mean(0) - second.mean(0)


def _change_size(intervention: Intervention, activations: Tensor) -> float:
    """The root mean square of how far strength 1 moves these activations."""
    change = moved(intervention, activations, [1.0] * len(activations)) - activations
    return float(change.square().sum(1).mean().sqrt())


def _with_write(intervention: Intervention, vector: Tensor) -> Intervention:
    return intervention.model_copy(update={"write": tuple(vector.tolist())})


def opposing_doses(examples: Examples, sites: Selection) -> list[Dose]:
    """Strength -1 at the positive class's sites, and 1 at the other class's or any other role's."""
    if unknown := set(sites) - set(_DOSED_BY):
        raise UsageError(f"Steering chooses sites by {', '.join(_DOSED_BY)}, not {min(unknown)}.")
    spans = examples.spans.assign(label=examples.labels)[examples.usable]
    classes = spans.groupby("role")["label"].mean()
    if not classes.isin([0, 1]).all():
        raise UsageError(
            f"Steering needs a target whose classes are roles, not {examples.target.name}."
        )
    require_known(offered := examples.run.sites, sites)
    if not (chosen := select(offered, {"role": list(classes.index), **sites})).any():
        roles = ", ".join(offered["role"].unique())
        raise UsageError(f"No site of this run matches {dict(sites)}. Its roles are: {roles}.")
    columns = list(dict.fromkeys(["role", *sites]))
    values: list[list[Any]] = [offered[column][chosen].unique().tolist() for column in columns]
    kinds = [dict(zip(columns, kind, strict=True)) for kind in product(*values)]
    return [Dose(strength=-1 if classes.get(kind["role"]) else 1, **kind) for kind in kinds]
