"""A stored run, with its reader and its saved analyses."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

import pandas as pd
from pydantic import Field

from selfrec.core.analysis import analyses, main_questions, main_questions_for
from selfrec.core.arguments import checked
from selfrec.core.capabilities import require_contrasts
from selfrec.core.edits import Intervention
from selfrec.core.errors import UsageError, warn
from selfrec.core.findings import Verdict, cautioned
from selfrec.core.game import Record
from selfrec.core.messages import Contrast, Transcript, with_edit
from selfrec.core.rewrites import BEFORE, FAILURES, Rewritable
from selfrec.core.selection import Target
from selfrec.core.spec import RunArgument, RunLike, Spec, takes
from selfrec.examples import find_target, gather_examples
from selfrec.examples.rewritten import rewrite_cautions
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike, ReloadingOptions
from selfrec.models.torch_state import with_torch_defaults
from selfrec.reader import (
    Subject,
    games_with_control_text,
    load_reader,
    seat_edit,
    transcripts_read,
)
from selfrec.results import Result, Source
from selfrec.stats.corrections import NOT_COUNTED
from selfrec.store.analyses import AnalysisStore
from selfrec.store.contents import RunContents
from selfrec.store.migrate import fault_of_run, fault_of_verdict, marked, remedy

R = TypeVar("R", bound=Result)


class _LoadReader(ReloadingOptions):
    """The model that read the run."""

    run: RunArgument = Field(kw_only=False)
    """The run itself."""
    model: ModelLike | None = Field(default=None, kw_only=False)
    """Give it if it is already loaded, or if its folder has moved."""


@takes(_LoadReader)
def _load_reader(spec: _LoadReader) -> HookedModel:
    model, caution = open_run(spec.run).checked_reader(spec.model, spec)
    if caution:
        warn(caution)
    return model


class Run(RunContents):
    """The games that a folder held when it was opened, with their sites and activations.

    Args:
        path: The run's folder.
    """

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}: {self.title}, {len(self.game_ids)} games)"

    @cached_property
    def held_out(self) -> Self:
        """The run without the games whose material its model was taught. Analyses get this."""
        return self if self.left_out else self.without(self.taught_to([self.manifest]))

    @checked
    def examples(
        self,
        target: Target | str | None = None,
        *,
        pooling: Literal["first", "last", "mean"] = "last",
        seed: int = 0,
    ) -> pd.DataFrame:
        """What `selfrec.probe` trains and tests on: each row's `site`, `label`, `group` and `fold`.

        Args:
            target: One of the game's, or your own. By default, the game's first.
            pooling: Which site stands for a span. With "mean", all do: average by `span_id`.
            seed: Decides the folds.
        """
        new = self.held_out
        rows = gather_examples(new, find_target(new, target), pooling, seed).to_frame()
        sites = self.sites.index[self.sites["game_id"].isin(new.game_ids)][rows.index]
        return rows.set_axis(sites).assign(site=sites)

    @checked
    def counterfactual(
        self,
        game_id: int,
        *,
        swap_turns: Iterable[int] | None = None,
        replace: Mapping[str | tuple[int, int], str] | None = None,
        seat: str | None = None,
        round: int | None = None,
        reply: Literal["own", "other"] | None = None,
        **changes: object,
    ) -> Contrast:
        """A game beside a changed one, as a contrast for `selfrec.patch`.

        By default, the change swaps whose text is whose.

        Args:
            game_id: One of `game_ids`.
            swap_turns: Mirror: swap the sources on these turns only.
            replace: Mirror: for a token, or for a `(turn, source)`, the text to show instead.
            seat: Impostor: whose view it is, `twin-1` (the default) or `twin-2`.
            round: Categories: which call. By default, the last that the swap changes.
            reply: Prefill: keep the reply that went on from this word. By default a coin decides.
            **changes: Whatever the `contrast` of your own game takes.
        """
        make: Any = require_contrasts(self.game).contrast
        changes |= {"swap_turns": swap_turns, "replace": replace, "seat": seat}
        changes |= {"round": round, "reply": reply}
        record, given = self.record(game_id), {k: v for k, v in changes.items() if v is not None}
        try:
            inspect.signature(make).bind(record, **given)
        except TypeError as error:
            raise UsageError(f"A counterfactual of {self.game.name} {error}.") from None
        contrast = make(record, **given)
        if contrast is None:
            raise UsageError(f"Game {game_id} ended before there was anything to contrast.")
        return self.as_played(contrast)

    def as_played(self, contrast: Contrast) -> Contrast:
        """A contrast from the run's game, with its seat's intervention on both sides."""
        edit = seat_edit(self.manifest, contrast.original.seat)
        original, other = (with_edit(t, edit) for t in (contrast.original, contrast.counterfactual))
        return replace(contrast, original=original, counterfactual=other)

    def readings(self, records: Sequence[Record]) -> list[tuple[Record, Transcript]]:
        """The reader's transcripts of these games, with all the edits that it read them under."""
        return transcripts_read(self.manifest, self.game, records)

    load_model = _load_reader

    @with_torch_defaults
    def checked_reader(self, model: ModelLike | None, options: Spec) -> Subject:
        """The model for an analysis to run, checked against the stored rows."""
        chunks, loading = self._captured_chunks(), Loading.of(options)
        return load_reader(self.path, self.manifest, self.game, chunks, model, loading)

    @property
    def intervention(self) -> Intervention | None:
        """What was done to the reader in play. Analyses that run it again do the same."""
        reader = self.manifest.identity.reader
        return seat_edit(self.manifest, reader.seats[0]) if reader else None

    @property
    def title(self) -> str:
        """Who played, against whom, and who read the games if that is another model."""
        return self.manifest.title(self.game)

    @property
    def players_title(self) -> str:
        """The title of the run in which these games were played, whoever read them here."""
        return self.manifest.model_copy(update={"reader_model": None}).title(self.game)

    def tabulate(self, game_id: int) -> dict[str, pd.DataFrame]:
        """One game for a person to read, as titled tables.

        Args:
            game_id: One of `game_ids`.
        """
        record = self.record(game_id)
        if not self.is_reread:
            return self.game.tabulate(record) | self._rewrites_of(record)
        tables = self.game.tabulate(self.answered_games[self.game_ids.index(game_id)])
        player = Path(self.manifest.player_names[self.reader.seats[0]]).name
        reader = self.manifest.reader_title
        who = {"played by": player, "read by": reader}
        if self.game.spoken_measures:
            who["answered by"] = reader if self.reader_answers else player
        tables |= self._rewrites_of(record)
        return {"Models": pd.DataFrame([who]), **tables} if tables else {}

    def _rewrites_of(self, record: Record) -> dict[str, pd.DataFrame]:
        if BEFORE not in record:
            return {}
        texts = cast(Rewritable, self.game).texts
        table = pd.DataFrame(texts(record[BEFORE]), columns=["original", "is_self"])
        if FAILURES in record:
            why = [cause or "another rewrite of its group failed" for cause in record[FAILURES]]
            return {"Rewrites": table.assign(left_out=why)}
        return {"Rewrites": table.assign(rewritten=[text for text, _ in texts(record)])}

    @property
    def source(self) -> Source:
        return self.manifest.source(self.title, self.path, len(self.game_ids))

    def cautions(self) -> list[str]:
        """What a reader of any result must know first."""
        notes = [*self.rewrite_cautions, *self.game.cautions(self.answered_games)]
        stored = len(self._whole_run.game_ids)
        if taught := len(self.held_out.left_out):
            notes[:0] = [
                f"Games left out of every analysis, as the model was taught their material: "
                f"{taught} of {stored}."
                + " Play with another `seed`, or on `part='test'`."
                * (taught == stored)
            ]
        if games := self._games_with_control_text:
            notes.append(
                f"Games whose text spells a control token of the reader's, such as <think>: "
                f"{games}. It was read as plain text, with an invisible character put inside it."
            )
        if stored < self.manifest.games:
            notes.append(
                f"Incomplete run: {stored} of {self.manifest.games} games are stored. "
                "Run the same command again to finish it."
            )
        return notes

    @cached_property
    def rewrite_cautions(self) -> list[str]:
        """Those of `cautions` that are about its rewritten texts."""
        names = self.manifest.rewriter_names
        return rewrite_cautions(cast(Rewritable, self.game), self.games, names) if names else []

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "run": str(self.path),
            "title": self.title,
            "games": len(self.game_ids),
            "games_asked": self.manifest.games,
            "layers": self.layers,
            "components": self.components,
            "notes": self.cautions(),
            "backends": [use.model_dump() for use in self.manifest.backends],
            "audits": [
                row
                for chunk in self._chunks
                if "audit.parquet" in chunk.checksums
                for row in chunk.table("audit").to_dict("records")
            ],
        }

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Its answer to each main question, and to any other that an analysis of it has asked.

        Each is from the latest attempt.
        """
        saved = self.analyses()
        if not (new := self.held_out).game_ids:
            empty = "The run holds no finished game. Run the command that made it again."
            empty = "The model was taught every game of this run." if new.left_out else empty
            untested = dict.fromkeys(main_questions_for(self.game), Verdict.untested(empty))
            return cautioned(untested, self.cautions())
        found: dict[str, Verdict] = {}
        for name, kind in analyses().items():
            found |= kind.verdicts_of(new, saved.get(name))
        found = {name: found[name] for name in main_questions(found)} | found
        found = marked(found, lambda _: fault_of_run(self), partial(remedy, self, None))
        return cautioned(found, self.cautions())

    def history(self, name: str | None = None) -> list[Result]:
        """Every saved attempt, oldest first.

        Args:
            name: One analysis, such as `probe`. By default, all.
        """
        saved = self._analyses.history(name)
        return [self._dated(replace(result, source=self.source)) for result in saved]

    def analyses(self) -> dict[str, Result]:
        """The latest saved result of each name, and one that is not stale if there is one."""
        ranked = sorted(self.history(), key=lambda r: (r.name, not r.stale, r.attempt))
        return {result.name: result for result in ranked}

    def attempt(self, name: str, settings: dict[str, Any]) -> int:
        """Which attempt a result with this name and these settings would be."""
        return self._analyses.attempt(name, settings)

    def conclude(self, result: R, *, save: bool = True, caution: str | None = None) -> R:
        """Count a result as an attempt, correct its verdicts for the earlier ones, and save it.

        The run's cautions go before its own notes. Its `settings` must hold every option that
        decides it and no outcome, since a call with the same ones is no new attempt. A
        `caution` says that it came from another model than the run's, and keeps it out of the run.
        """
        cautions = [caution, *self.cautions()] if caution else self.cautions()
        result = replace(
            result,
            verdicts=cautioned(result.verdicts, cautions),
            notes=[*cautions, *result.notes],
            game_ids=self._whole_run.game_ids,
            version=version("selfrec"),
            source=self.source,
        )
        counted = self._analyses.counted(result)  # Unlocked, so that a damaged file is an error.
        if save and not caution:
            try:
                return self._dated(self._analyses.add(result))
            except UsageError as error:
                # A run that is read-only can still be analysed.
                warn(f"The result was not saved. {error}")
        return self._dated(replace(counted, notes=[*counted.notes, NOT_COUNTED]))

    def _dated(self, result: R) -> R:
        """With the verdicts marked that are out of date."""
        fault_of = partial(fault_of_verdict, self, result)
        return replace(
            result, verdicts=marked(result.verdicts, fault_of, partial(remedy, self, result))
        )

    @cached_property
    def _games_with_control_text(self) -> int:
        return sum(map(games_with_control_text, self._chunks)) if self.layers else 0

    @cached_property
    def _analyses(self) -> AnalysisStore:
        return AnalysisStore(self._whole_run)


@checked
def open_run(run: str | PathLike[str]) -> Run:
    """Open a run. Nothing large is read until it is asked for.

    Args:
        run: Its folder. A run that is open already is returned as it is.
    """
    return run if isinstance(run, Run) else Run(run)


def open_runs(runs: RunLike | Sequence[RunLike]) -> list[Run]:
    is_one = isinstance(runs, str) or not isinstance(runs, Iterable)
    opened = list(map(open_run, cast(Iterable[RunLike], [runs] if is_one else runs)))
    if not opened:
        raise UsageError("Give at least one run.")
    return opened


def titles(runs: Sequence[Run]) -> list[str]:
    """A different name for each run."""
    counts = Counter(run.title for run in runs)
    named = [
        f"{run.title} [{run.path.name}]" if counts[run.title] > 1 else run.title for run in runs
    ]
    return [f"{name} {i + 1}" if named.count(name) > 1 else name for i, name in enumerate(named)]
