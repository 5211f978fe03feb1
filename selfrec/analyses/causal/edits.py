"""The changes that can be made inside one forward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfrec.core.layers import Layer
from selfrec.models.interventions import Intervention


def depth(layer: Layer) -> int:
    return -1 if layer == "embed" else layer


@dataclass(frozen=True)
class Edit:
    component: str
    layer: Layer
    positions: Sequence[int]

    @property
    def entry(self) -> int:
        """The last block whose output can be taken from the unedited pass."""
        return depth(self.layer) - (self.component != "residual")

    def change(self, row: Tensor, rows: list[int], padding: int) -> None:
        """In place. `rows` index our positions in the pass, whose keys start after `padding`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Overwrite(Edit):
    values: Tensor
    """`[position, width]`, of which only `columns` are used. Or those columns alone."""
    columns: range | None = None

    def change(self, row: Tensor, rows: list[int], padding: int) -> None:
        part = slice(self.columns.start, self.columns.stop) if self.columns else slice(None)
        is_cut = self.columns and len(self.columns) == self.values.shape[1]
        row.flatten(1)[rows, part] = (self.values if is_cut else self.values[:, part]).to(row)


@dataclass(frozen=True)
class OverwritePattern(Edit):
    weights: Tensor
    """`[position, key]`."""
    head: int

    def change(self, row: Tensor, rows: list[int], padding: int) -> None:
        # A pass may stop before the last keys, to which no earlier token attends.
        weights = self.weights[:, : row.shape[-1] - padding]
        row[self.head, rows, padding : padding + weights.shape[1]] = weights.to(row)


@dataclass(frozen=True)
class Steer(Edit):
    intervention: Intervention
    strengths: Sequence[float]

    def change(self, row: Tensor, rows: list[int], padding: int) -> None:
        row[rows] = self.intervention.apply(row[rows], torch.tensor(self.strengths))


@dataclass(frozen=True)
class Cut(Edit):
    """Stop these heads attending to these keys. What they would have had is shared out."""

    heads: Sequence[int]
    keys: Sequence[int]

    def change(self, row: Tensor, rows: list[int], padding: int) -> None:
        for head in self.heads:
            for query in rows:
                row[head, query, [padding + key for key in self.keys]] = -math.inf


def head_columns(head: int, heads: int, values: Tensor) -> range:
    """Where one head lies among all the heads' outputs. Its width need not be d_model / heads."""
    width = values.shape[-1] // heads
    return range(head * width, (head + 1) * width)
