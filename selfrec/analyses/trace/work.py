"""Doing the work in stages, within a budget of tokens, and keeping each piece that is done."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar
from zipfile import BadZipFile

import numpy as np

from selfrec.analyses.trace.reader import Reader, Trace
from selfrec.analyses.trace.spec import TraceSpec
from selfrec.core.atomic import replace_file
from selfrec.core.errors import UsageError, warn
from selfrec.core.progress import progress
from selfrec.core.seeds import digest

Arrays = dict[str, np.ndarray]
"""What one stage found in one trace."""

_FORMAT = 1
"""Raise it when a stage changes what it finds, so that stored pieces are not used."""


class Stage:
    """One measurement, made on each of some traces."""

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """Those that change what it finds in a trace."""
    at_once: ClassVar[int] = 16
    """How many traces share a batch, which is the most that a kill can lose."""

    def __init__(self, reader: Reader, spec: TraceSpec, traces: Sequence[Trace]) -> None:
        self.reader, self.spec, self.traces = reader, spec, traces
        self.found: dict[int, Arrays] = {}
        """By index in `traces`."""
        self.spent = 0
        """Tokens that it computed outside the reader's engine."""

    def tokens(self, trace: Trace) -> tuple[int, int]:
        """About how many the model must read and write for it, and at most."""
        raise NotImplementedError

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        raise NotImplementedError

    @property
    def done(self) -> list[tuple[Trace, Arrays]]:
        return [(self.traces[i], self.found[i]) for i in sorted(self.found)]

    @property
    def is_complete(self) -> bool:
        return len(self.found) == len(self.traces)


class Work:
    """The stages in order. A piece's file is named after all that decides it."""

    def __init__(self, stages: Sequence[Stage], reader: Reader, folder: Path | None) -> None:
        self.stages, self.reader, self.folder = stages, reader, folder
        model = reader.model
        self._model = folder and [model.revision, model.precision, model.checksum()]
        self._costs: dict[Stage, dict[int, tuple[int, int]]] = {}
        """Of the pieces that are left to do."""
        for stage in stages:
            stored = (self._load(stage, trace) for trace in stage.traces)
            stage.found = {i: arrays for i, arrays in enumerate(stored) if arrays is not None}
            left = (i for i in range(len(stage.traces)) if i not in stage.found)
            self._costs[stage] = {i: stage.tokens(stage.traces[i]) for i in left}

    @property
    def spent(self) -> int:
        return self.reader.engine.tokens_computed + sum(stage.spent for stage in self.stages)

    def cost_in_words(self) -> str:
        """The tokens that are left to compute, in all and by stage."""
        left = {s.name: np.sum([*each.values()], axis=0) for s, each in self._costs.items() if each}
        parts = ", ".join(f"{name} {about:,}" for name, (about, _) in left.items())
        about, most = np.sum([*left.values()], axis=0)
        return f"about {about:,} tokens, and at most {most:,} ({parts})"

    def do(self, budget: int | None) -> None:
        """Stop at the first piece that might not fit, so that no outcome decides what is done."""
        if not any(self._costs.values()):
            return
        if budget is not None and budget < self.next_piece():
            raise UsageError(
                f"Tracing would take {self.cost_in_words()}. Nothing was done, since it needs a "
                f"`budget` of {self.next_piece():,} to begin."
            )
        within = "" if budget is None else f" The budget is {budget:,}."
        print(f"Tracing will take {self.cost_in_words()}.{within}", file=sys.stderr)
        for stage, left in self._costs.items():
            with progress(stage.name.capitalize(), total=len(left)) as bar:
                while left:
                    batch = list(left)[: stage.at_once]
                    if budget is not None:
                        most = np.cumsum([left[i][1] for i in batch])
                        if not (batch := batch[: (most <= budget - self.spent).sum()]):
                            return
                    self.reader.forget()
                    found = stage.measure([stage.traces[i] for i in batch])
                    for i, arrays in zip(batch, found, strict=True):
                        self._save(stage, stage.traces[i], arrays)
                        stage.found[i] = arrays
                        del left[i]
                    bar.update(len(batch))

    def next_piece(self) -> int:
        """The budget that the next piece needs."""
        return next(most for left in self._costs.values() for _, most in left.values())

    def _file(self, stage: Stage, trace: Trace) -> Path:
        assert self.folder
        thought, options = trace.thought, [vars(stage.spec)[name] for name in stage.options]
        whole = self.reader.encode(thought)
        tokens = whole.ids, whole.tails, trace.bounds
        key = digest([_FORMAT, self._model, options, trace.game_id, thought.name, tokens])
        return self.folder / f"{stage.name}-{key}.npz"

    def _load(self, stage: Stage, trace: Trace) -> Arrays | None:
        """A damaged file fails its checksum, and its piece is done again."""
        if self.folder:
            errors = OSError, ValueError, EOFError, RuntimeError, BadZipFile
            with suppress(*errors), self._file(stage, trace).open("rb") as file:
                return dict(np.load(file, allow_pickle=False)) or None
        return None

    def _save(self, stage: Stage, trace: Trace, arrays: Arrays) -> None:
        if not self.folder:
            return
        np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        try:
            replace_file(self._file(stage, trace), content.getvalue())
        except UsageError:  # A run that is read-only can still be analysed.
            warn(f"{self.folder} cannot be written to, so this call cannot be resumed.")
            self.folder = None
