"""A contrast as token ids: two sides, and the answer that each gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import Record
from selfrec.core.messages import Contrast, Transcript
from selfrec.core.seeds import derive_rng
from selfrec.models.chat.encoding import Encoding, Marked
from selfrec.models.engine.reading import Reading
from selfrec.models.model import HookedModel
from selfrec.run import Run

MAX_GAMES = 100_000


@dataclass(frozen=True)
class Side:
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
        """The columns of `Run.sites` that a label gives, with each span's `positions`."""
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
        """The lead of the original's right option at their first differing token.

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
    """Bare text opens as the tokenizer would open it, unless the user has seen to that."""
    trial = tokenizer.backend_tokenizer.encode("a")
    start = trial.ids[: trial.special_tokens_mask.index(0)]
    if encoding.ids[: len(start)] == start:
        return encoding
    ends = list(accumulate(map(len, trial.tokens[: len(start)])))
    return replace(
        encoding,
        ids=[*start, *encoding.ids],
        text="".join(trial.tokens[: len(start)]) + encoding.text,
        ends=[*ends, *(ends[-1] + end for end in encoding.ends)],
    )


def balanced(original: Tensor | np.ndarray, counterfactual: Tensor | np.ndarray) -> np.ndarray:
    """The swap-balanced score. A bias toward one option is in both margins, and cancels."""
    return np.asarray((original - counterfactual).tolist()) / 2


def contrasts(run: Run, records: Sequence[Record], games: int) -> list[Contrast]:
    """The default contrasts of up to that many games, from as many groups as there are."""
    require_range("`games`", games, 1, MAX_GAMES)
    groups: dict[int, list[Record]] = {}
    for record in records:
        groups.setdefault(record["group_id"], []).append(record)
    found: list[Contrast] = []
    for record in (r for rank in zip_longest(*groups.values()) for r in rank if r):
        if len(found) < games and (contrast := run.game.contrast(record)):
            found.append(run.as_played(contrast))
    if not found:
        raise UsageError(f"{run.path} has no game that got as far as an answer to read.")
    return found


def split_games(run: Run, seed: int) -> tuple[list[Record], list[Record]]:
    """Half the groups to choose on, and half to test on."""
    groups = sorted({record["group_id"] for record in run.games})
    if len(groups) < 4:
        raise UsageError(
            f"Too few games: choosing on some and testing on the rest takes 4 independent groups, "
            f"and {run.path} has {len(groups)}. Play more `games`."
        )
    tested = set(derive_rng("halves", seed).permutation(groups)[::2].tolist())
    return (
        [record for record in run.games if record["group_id"] not in tested],
        [record for record in run.games if record["group_id"] in tested],
    )
