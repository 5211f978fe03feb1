"""Rewriting a run's games, group by group, as they are read.

- A rewrite fails if it is empty, raises an error or does not fit the reader. A model's also fails
  if it is cut off, at about twice the text's tokens plus 64, or is a refusal. Refusals are known by
  the server's flag, or by a model-written list of English phrases.
- If a server is busy, its groups wait, and the same command adds them.
- Texts that became the same stay in as ties, or the result would hide what the rewrite removed.
- Rewrites are stored with the run, which is not resumed with another rewriter.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import cast

from selfrec.core.capabilities import Speaks
from selfrec.core.errors import UsageError, warn
from selfrec.core.game import Game, Record
from selfrec.core.material import group
from selfrec.core.requests import Failure
from selfrec.core.rewrites import BEFORE, FAILURES, Rewritable, original
from selfrec.core.seeds import digest
from selfrec.runner.rewriters import Function, Rewriter, Rewritten
from selfrec.store.rewrites import RewriteStore

_TEXTS_AT_ONCE = 128
_BROKEN_AFTER = 8
"""If this many texts give errors and none works, the rewriter is at fault, and not the texts."""


def require_rewritable(game: Game, records: Sequence[Record] = ()) -> None:
    if not isinstance(game, Rewritable):
        raise UsageError(
            f"`rewrite` needs whole texts that stand alone, as in Lineup or a table of texts. A "
            f"{game.name} run has none: a rewritten move would not be the one that the rest of "
            "the game answered. A game of your own needs the methods `texts` and `with_texts`."
        )
    if isinstance(game, Speaks) and not game.spoken_measures:
        raise UsageError(
            f"The answers of {game.name} would still be about the old texts. To ask again, it "
            "needs `question` and `spoken_measures`."
        )
    if any(game.transcripts(game.with_texts(r, [""] * len(game.texts(r)))) for r in records[:1]):
        raise UsageError(f"A game of {game.name} must have no transcripts if its texts are empty.")


class Rewriting:
    """Gives the rewritten records. A group that is left out keeps its games, with empty texts.

    `fits` says whether the reader can read a record.
    """

    def __init__(
        self,
        game: Game,
        records: Sequence[Record],
        rewriter: Rewriter,
        folder: Path,
        fits: Callable[[Record], bool],
    ) -> None:
        self._game, self._rewriter = cast(Rewritable, game), rewriter
        self._folder, self._fits, self._store = folder, fits, RewriteStore(folder)
        material = game.material(list(map(original, records)))
        ids = group(material, [record["group_id"] for record in records]).ids.tolist()
        self._group_of = {record["game_id"]: i for record, i in zip(records, ids, strict=True)}
        self._groups: dict[int, list[Record]] = defaultdict(list)
        for record, group_id in zip(records, ids, strict=True):
            self._groups[group_id].append(record)
        self._outcomes: dict[int, Record | Failure] = {}
        self._has_warned = False

    def try_out(self) -> None:
        """Refuse a broken function before a folder is begun with it."""
        rewriter, texts = self._rewriter, self._texts(self._groups)[:_BROKEN_AFTER]
        if isinstance(rewriter, Function) and texts and all(rewriter.one(t).error for t in texts):
            raise _broken(list(map(rewriter.one, texts)))

    def __call__(self, game_ids: Sequence[int]) -> dict[int, Record | Failure]:
        groups = {self._group_of[i] for i in game_ids if i not in self._outcomes}
        self._store.add({})  # Other shards may have stored some.
        texts = [text for text in self._texts(groups) if not self._store.get(text)]
        postponed: dict[str, Failure] = {}
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            postponed |= self._rewrite(texts[start : start + _TEXTS_AT_ONCE])
        for group_id in groups:
            records = self._groups[group_id]
            waiting = [postponed[text] for text in self._texts([group_id]) if text in postponed]
            outcomes = waiting[:1] * len(records) or self._rewritten(records)
            self._outcomes.update(zip((r["game_id"] for r in records), outcomes, strict=True))
        return {i: self._outcomes.pop(i) for i in game_ids}

    def _texts(self, groups: Iterable[int]) -> list[str]:
        """Each once, in an order that says nothing of their authors."""
        records = (record for group_id in groups for record in self._groups[group_id])
        return sorted({t for r in records for t, _ in self._game.texts(r) if t}, key=digest)

    def _rewrite(self, texts: Sequence[str]) -> dict[str, Failure]:
        """Store their rewrites. Returns the calls that failed, and may work later."""
        # These hold a hosted model's answers until they are stored, so that a kill loses none.
        calls = {t: self._folder / "calls" / f"rewrite-{digest(t)}" / "0.json" for t in texts}
        found = self._rewriter.rewrite(calls)
        done = {text: each for text, each in found.items() if isinstance(each, Rewritten)}
        errors = [each for each in done.values() if each.error]
        if len(errors) == len(done) >= _BROKEN_AFTER:
            raise _broken(errors)
        if errors and not self._has_warned:
            warn(f"A rewrite failed, and its group is left out. {errors[0].error}")
            self._has_warned = True
        self._store.add({text: (each.text, each.failure) for text, each in done.items()})
        for text in done:
            shutil.rmtree(calls[text].parent, ignore_errors=True)
        return {text: each for text, each in found.items() if isinstance(each, Failure)}

    def _rewritten(self, records: Sequence[Record]) -> list[Record]:
        """One group's games. If any of its rewrites failed, all its texts are left empty."""
        games = list(map(self._with_rewrites, records))
        if not any(any(causes) for _, causes in games):
            return [new for new, _ in games]
        empty = self._game.with_texts
        return [empty(new, [""] * len(causes)) | {FAILURES: causes} for new, causes in games]

    def _with_rewrites(self, record: Record) -> tuple[Record, list[str | None]]:
        """The game with its stored rewrites, and for each text why its rewrite failed, or None."""
        stored = [self._store.get(text) or ("", None) for text, _ in self._game.texts(record)]
        new = self._game.with_texts(record | {BEFORE: original(record)}, [t for t, _ in stored])
        causes = [cause for _, cause in stored]
        is_too_long = not any(causes) and not self._fits(new)
        return new, ["too long for the reader" if is_too_long else cause for cause in causes]


def _broken(errors: Sequence[Rewritten]) -> UsageError:
    return UsageError(
        f"`rewrite` failed on {len(errors)} texts in a row, so we stopped. The first failure: "
        f"{errors[0].error}"
    )
