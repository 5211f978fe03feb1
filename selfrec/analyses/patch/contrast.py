"""Pairs of the user's own prompts, and which tokens of a pair's two sides correspond."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd

from selfrec.analyses.causal.pairs import Pair
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.messages import Contrast, Label, Prompt, Transcript, user
from selfrec.core.seeds import derive_seed
from selfrec.models.chat.encoding import common_length

LAST = "last"
"""The role of a prompt's last token, where the answer is read."""
TEMPLATE = "template"
"""The role of the tokens between sites. They carry the turn of the site before them."""

RelativePosition = tuple[int, int]
"""A token's segment, and its distance from that segment's end. The last two segments hold the
question and the answer position, and are numbered -2 and -1."""
_Token = tuple[dict[str, Any], int | None, int | None]
"""Its label's columns, its position in the original, and that in the counterfactual."""


@dataclass(frozen=True)
class PromptContrast(Contrast):
    """A contrast from no game. It has no spans, so it is lined up token by token.

    A prompt with no messages is bare text, which stands in its `reply`.
    """


@checked
def contrast(
    original: str,
    counterfactual: str,
    options: str | Sequence[str] = (),
    *,
    chat: bool = False,
    reply: str = "",
) -> Contrast:
    """A pair of prompts for `selfrec.patch`. All is taken as written, control tokens too.

    Args:
        original: The prompt on which the model does what you are studying.
        counterfactual: A prompt that differs from it in the one thing that matters.
        options: Two continuations, such as `(" Mary", " John")`, of which the first is right for
            the original. Their logit difference is the metric. With one, its log-probability is.
            With none, give `patch` a `metric`.
        chat: Show each prompt as a user's message, in the model's chat template. Otherwise it is
            the whole text, after the start token if the tokenizer adds one.
        reply: With `chat`, the words that open the model's reply, before the options.
    """
    choices = (options,) if isinstance(options, str) else tuple(options or ())
    if len(choices) > 2 or not all(isinstance(choice, str) and choice for choice in choices):
        raise UsageError(f"`options` takes one text or two, not {options!r:.60}.")
    if len(set(choices)) < len(choices):
        raise UsageError("The two options are the same, so their logit difference is always 0.")
    if not (original and counterfactual):
        raise UsageError("A contrast needs both an `original` and a `counterfactual` prompt.")
    if reply and not chat:
        raise UsageError("`reply` needs `chat=True`. Without it, put those words in the prompts.")

    def transcript(name: str, text: str) -> Transcript:
        asked = Prompt((user(text),), (reply,) if reply else ())
        return Transcript(name, "", asked if chat else Prompt((), (text,)), choices, Label(LAST, 0))

    # A pair that is repeated or turned round is no new evidence, so it falls in the same group.
    group = derive_seed(sorted([original, counterfactual]))
    sides = transcript("original", original), transcript("counterfactual", counterfactual)
    return PromptContrast(group, group, *sides, answer=0)


def token_table(pair: Pair) -> pd.DataFrame:
    """A row for each token, with its `position` in the original and its `partner` in the other.

    Segments of unequal length are aligned at their last token, which has read the whole segment.
    The first tokens of the longer one then lack a `position` or a `partner`.
    """
    pieces = pair.sides[0].encoding.pieces()
    rows = _prompt_tokens(pair) if isinstance(pair.contrast, PromptContrast) else _game_tokens(pair)
    table = []
    for label, position, partner in rows:
        from_end = None if position is None else len(pieces) - 1 - position
        token = None if position is None else pieces[position]
        row = {"position": position, "partner": partner, "from_end": from_end, "token": token}
        table.append(label | row)
    return pd.DataFrame(table, dtype=object)


def segments(pair: Pair, side: int) -> list[range]:
    """A side's positions in order: the tokens that lead up to a span, that span, and so on."""
    encoding = pair.sides[side].encoding
    if isinstance(pair.contrast, PromptContrast):
        # The first token's activations are outliers, so it corresponds only to another first one.
        last = len(encoding.ids) - 1
        first = min(1, last)
        return [range(first), range(first, first), range(first, last), range(last, last + 1)]
    found, done = [], 0
    for span in encoding.spans:
        found += [range(done, span.positions.start), span.positions]
        done = max(done, span.positions.stop)
    return found


def relative_positions(parts: list[range]) -> dict[int, RelativePosition]:
    """By position, for a prompt with these segments."""
    return {
        position: (number if number < len(parts) - 2 else number - len(parts), back)
        for number, segment in enumerate(parts)
        for back, position in enumerate(reversed(segment))
    }


def position_at(parts: list[range], relative: RelativePosition) -> int:
    """The token there, or the nearest one if a prompt with these segments is too short."""
    number, back = relative
    if number >= len(parts) - 2:
        number = max(len(parts) - 4, 0) + number % 2
    segment = parts[number]
    return segment[-1 - min(back, len(segment) - 1)] if segment else max(segment.start - 1, 0)


def _game_tokens(pair: Pair) -> Iterator[_Token]:
    labels, turn = [], 0
    for span in pair.sides[0].spans.drop(columns="positions").to_dict("records"):
        labels += [{"role": TEMPLATE, "turn": turn}, span]
        turn = span["turn"]
    for label, own, other in zip(labels, segments(pair, 0), segments(pair, 1), strict=True):
        yield from ((label, *both) for both in _align_ends(own, other))


def _prompt_tokens(pair: Pair) -> Iterator[_Token]:
    own, other = (side.encoding.ids[:-1] for side in pair.sides)
    shared = common_length(own, other)
    rest = _align_ends(range(shared, len(own)), range(shared, len(other)))
    for here, there in [*((i, i) for i in range(shared)), *rest]:
        is_same = here is not None and there is not None and own[here] == other[there]
        yield {"role": "same" if is_same else "changed"}, here, there
    yield {"role": LAST}, len(own), len(other)


def _align_ends(own: range, other: range) -> list[tuple[int | None, int | None]]:
    return list(zip_longest(reversed(own), reversed(other)))[::-1]
