"""Choosing a run's games, and turning them and their counterfactuals into token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, zip_longest
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS
from selfrec.core.capabilities import require_contrasts
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.messages import Contrast, Transcript
from selfrec.core.seeds import derive_rng
from selfrec.models.chat.encoding import Encoding, Marked
from selfrec.models.chat.reasoning import encode_written
from selfrec.models.engine.reading import Reading
from selfrec.models.model import HookedModel
from selfrec.reader import OTHER_TOKENS
from selfrec.run import Run

LEAST_GROUPS_TO_SPLIT = 4


@dataclass(frozen=True)
class Side:
    """One transcript of a contrast. `answer` is the option that is right for the original."""

    model: HookedModel
    encoding: Encoding
    reading: Reading
    answer: int

    @classmethod
    def of(cls, model: HookedModel, transcript: Transcript, answer: int) -> "Side":
        if len(transcript.options) > 2:
            raise UsageError("A contrast must end in one option or two.")
        if transcript.prompt.messages:
            encoding = model.chat.encode_transcript(transcript)
        else:
            text = Marked("".join(map(str, transcript.prompt.reply)), ())
            bare = model.chat.encode_marked(text, transcript.prompt, transcript.options)
            encoding = _with_start_token(bare, model.chat.tokenizer).ending_in(transcript.end)
        if not encoding.ids:
            raise UsageError("A prompt and its option make one token, so nothing comes before it.")
        forced = encoding.tails[0][:-1] if len(encoding.tails) == 1 else []
        return cls(model, encoding, model.reading(encoding, transcript.edits).then(forced), answer)

    @property
    def answering(self) -> range:
        """The positions whose logits give the answer."""
        return range(len(self.encoding.ids) - 1, len(self.reading.ids))

    @cached_property
    def spans(self) -> pd.DataFrame:
        """A row for each span: its label's columns, as in `Run.sites`, and its `positions`."""
        pieces = self.encoding.pieces()
        return pd.DataFrame(
            [
                {
                    **span.label.as_columns(),
                    "text": "".join(pieces[p] for p in span.positions).strip(),
                    "positions": span.positions,
                }
                for span in self.encoding.spans
            ],
            dtype=object,
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """From `[variant, answering position, d_model]`."""
        return self.model.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])

    def margin(self, logits: Tensor) -> Tensor:
        """The logit difference, toward `answer`, at the options' first differing token.

        With one option, its log-probability.
        """
        tails = self.encoding.tails
        if len(tails) == 1:
            return logits.log_softmax(-1)[:, torch.arange(len(tails[0])), tails[0]].sum(-1)
        return logits[:, 0, tails[self.answer][0]] - logits[:, 0, tails[1 - self.answer][0]]


@dataclass(frozen=True)
class Pair:
    contrast: Contrast
    sides: tuple[Side, Side]
    """The original, then the counterfactual."""

    @classmethod
    def of(cls, model: HookedModel, contrast: Contrast) -> "Pair":
        original, other = (
            Side.of(model, transcript, contrast.answer)
            for transcript in (contrast.original, contrast.counterfactual)
        )
        if len(original.encoding.spans) != len(other.encoding.spans):
            raise UsageError("The two transcripts of a contrast must have as many sites.")
        return cls(contrast, (original, other))

    @property
    def readings(self) -> list[Reading]:
        return [side.reading for side in self.sides]


def _with_start_token(encoding: Encoding, tokenizer: Any) -> Encoding:
    """Prepend the tokenizer's start token to bare text, unless the text has it already."""
    sample = tokenizer.backend_tokenizer.encode("a")
    start = sample.ids[: sample.special_tokens_mask.index(0)]
    if encoding.ids[: len(start)] == start:
        return encoding
    ends = list(accumulate(map(len, sample.tokens[: len(start)])))
    return replace(
        encoding,
        ids=[*start, *encoding.ids],
        text="".join(sample.tokens[: len(start)]) + encoding.text,
        ends=[*ends, *(ends[-1] + end for end in encoding.ends)],
    )


def reading_of(run: Run, model: HookedModel, transcript_id: str) -> Reading:
    """A transcript's stored tokens, with the edits that it was read under."""
    ids = run.token_ids(transcript_id)
    model.require_fit(len(ids))
    game, _, name = transcript_id.partition("/")
    shown = next((t for _, t in run.readings([run.record(int(game))]) if t.name == name), None)
    if not (shown and shown.edits):
        return Reading(ids)
    chat, written = model.chat, shown.written
    as_written = written and encode_written(chat, chat.encode(written.prompt), written)
    encoding = as_written or chat.encode_transcript(shown)
    if encoding.ids != ids:
        raise UsageError(f"{model.name} cannot be steered as in this run: {OTHER_TOKENS}.")
    return model.reading(encoding, shown.edits)


def contrasts(run: Run, records: Sequence[Record], limit: int | None = None) -> list[Contrast]:
    """The default contrast of each game. Under a `limit`, the groups take turns to give one."""
    groups: dict[int, list[Record]] = {}
    for record in records:
        groups.setdefault(record["group_id"], []).append(record)
    in_turn = (record for each in zip_longest(*groups.values()) for record in each if record)
    offered = filter(None, map(require_contrasts(run.game).contrast, in_turn))
    if not (found := list(islice(offered, limit))):
        raise UsageError(f"{run.path} has no game that got as far as an answer to read.")
    return list(map(run.as_played, found))


def split_games(run: Run, seed: int) -> tuple[list[Record], list[Record]]:
    """Half the groups to choose on, and half to test on."""
    groups = sorted({record["group_id"] for record in run.games})
    require_groups(groups, LEAST_GROUPS_TO_SPLIT, "are there to split in two")
    tested = set(derive_rng("halves", seed).permutation(groups)[::2].tolist())
    return (
        [record for record in run.games if record["group_id"] not in tested],
        [record for record in run.games if record["group_id"] in tested],
    )


def require_groups(
    group_ids: Iterable[int], least: int = LEAST_TEST_GROUPS, which: str = "are left to test on"
) -> None:
    if (count := len(set(group_ids))) < least:
        raise UsageError(
            f"Too few games: {count} independent groups {which}, and it takes {least}. Play more "
            "`games`."
        )
