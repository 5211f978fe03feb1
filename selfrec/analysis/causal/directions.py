"""Interventions fitted to stored activations, and their placebos."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from concept_erasure import LeaceEraser
from torch import Tensor

from selfrec.analysis.probes.examples import Examples
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.layers import Layer
from selfrec.core.selection import Selection, select
from selfrec.models.interventions import Dose, Intervention

Operation = Literal["add", "ablate", "erase"]

SHUFFLED, RANDOM = "shuffled labels", "random direction"
_DOSED_BY = ("role", "source", "turn", "is_self")


class Sample(NamedTuple):
    activations: Tensor
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, examples: Examples, layer: Layer, games: Sequence[Record]) -> "Sample":
        spans = examples.spans
        rows = np.flatnonzero(examples.usable & spans["game_id"].isin(g["game_id"] for g in games))
        groups = spans["group_id"].to_numpy()
        return cls(examples.activations(layer)[rows], examples.labels[rows], groups[rows])


def fit(
    operation: Operation,
    layer: Layer,
    doses: Sequence[Dose],
    activations: Tensor,
    labels: np.ndarray,
    direction: Tensor | None = None,
) -> Intervention:
    """At strength 1, each operation leaves the two classes with one mean along its direction.

    That is the difference of the class means, unless a probe's is given.
    """
    x, positive = activations.double(), torch.tensor(labels)
    if positive.all() or not positive.any():
        raise UsageError("The games to fit a direction on hold one class only. Play more --games.")
    gap = x[positive].mean(0) - x[~positive].mean(0)
    unit = torch.nn.functional.normalize(gap if direction is None else direction.double(), dim=0)
    if operation == "add":
        write = tuple((unit * (unit @ gap) / 2).tolist())
        return Intervention(layer=layer, operation=operation, doses=tuple(doses), write=write)
    read, undo = unit, unit
    if operation == "erase":
        eraser = LeaceEraser.fit(x, positive.double(), svd_tol=1e-9)
        read, undo = eraser.proj_right[0], eraser.proj_left[:, 0]
    return Intervention(
        layer=layer,
        operation=operation,
        doses=tuple(dose.model_copy(update={"strength": 1.0}) for dose in doses),
        write=tuple((-undo).tolist()),
        read=tuple(read.tolist()),
        offset=float(-x.mean(0) @ read),
    )


def separation(real: Intervention, fitted: Sample, held_out: Sample) -> pd.Series:
    """For each held-out group, how far its classes lie apart along the direction, in deviations."""
    vector = torch.tensor(real.read or real.write)
    known, unseen = ((sample.activations @ vector).numpy() for sample in (fitted, held_out))
    sign = np.sign(known[fitted.labels].mean() - known[~fitted.labels].mean())
    scores = pd.Series(sign * unseen / max(unseen.std(), 1e-30))
    means = [
        scores[side].groupby(held_out.groups[side]).mean()
        for side in (held_out.labels, ~held_out.labels)
    ]
    return (means[0] - means[1]).dropna()


def placebos(
    real: Intervention, sample: Sample, count: int, rng: np.random.Generator
) -> dict[str, list[Intervention]]:
    """The operation with half the groups' labels swapped, and as large a change at random."""
    groups, shuffled = np.unique(sample.groups), []
    for _ in range(count):
        labels = sample.labels ^ np.isin(sample.groups, rng.permutation(groups)[::2])
        shuffled.append(fit(real.operation, real.layer, real.doses, sample.activations, labels))
    vectors = rng.standard_normal((count, len(real.write)))
    vectors *= np.linalg.norm(real.write) / np.linalg.norm(vectors, axis=1, keepdims=True)
    random = [real.model_copy(update={"write": tuple(vector.tolist())}) for vector in vectors]
    return {SHUFFLED: shuffled, RANDOM: random}


def opposing_doses(examples: Examples, sites: Selection) -> list[Dose]:
    """Down at the positive class's sites, and up at the other's or any further role's."""
    if unknown := set(sites) - set(_DOSED_BY):
        raise UsageError(f"Steering chooses sites by {', '.join(_DOSED_BY)}, not {min(unknown)}.")
    spans = examples.spans.assign(label=examples.labels)[examples.usable]
    classes = spans.groupby("role")["label"].mean()
    if not classes.isin([0, 1]).all():
        raise UsageError(
            f"Steering needs a target whose classes are roles, not {examples.target.name}."
        )
    offered = examples.run.sites
    if not (chosen := select(offered, {"role": list(classes.index), **sites})).any():
        roles = ", ".join(offered["role"].unique())
        raise UsageError(f"No site of this run matches {dict(sites)}. Its roles are: {roles}.")
    columns = list(dict.fromkeys(["role", *sites]))
    values: list[list[Any]] = [offered[column][chosen].unique().tolist() for column in columns]
    kinds = [dict(zip(columns, kind, strict=True)) for kind in product(*values)]
    return [Dose(strength=-1 if classes.get(kind["role"]) else 1, **kind) for kind in kinds]
