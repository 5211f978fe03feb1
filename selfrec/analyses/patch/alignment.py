"""Which token of one prompt corresponds to which of another, and what each token is called."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import pandas as pd

from selfrec.analyses.causal.pairs import Pair, Side
from selfrec.analyses.patch.contrast import LAST, PromptContrast
from selfrec.models.chat.encoding import common_length

TEMPLATE = "template"
"""The role of the tokens between sites. They carry the turn of the site before them."""

POSITIONS = ("position", "from_end")
"""The columns that name one token."""

Landmark = tuple[int, int]
"""A token's stretch, and how far it lies from that stretch's end. The last two stretches hold the
question and the answer position, and are numbered -2 and -1."""


def token_table(pair: Pair) -> pd.DataFrame:
    """A row for each token, with its `position` in the original and its `partner` in the other.

    Stretches of unequal length are lined up from their last token, which has read the whole
    stretch. The first tokens of the longer one then lack a `position` or a `partner`.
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


def stretches(pair: Pair, side: int) -> list[range]:
    """Each span, after the tokens that lead up to it."""
    encoding = pair.sides[side].encoding
    if isinstance(pair.contrast, PromptContrast):
        # The first token's activations are like no other's, so it corresponds only to a first one.
        last = len(encoding.ids) - 1
        first = min(1, last)
        return [range(first), range(first, first), range(first, last), range(last, last + 1)]
    found, done = [], 0
    for span in encoding.spans:
        found += [range(done, span.positions.start), span.positions]
        done = max(done, span.positions.stop)
    return found


def landmarks(parts: list[range]) -> dict[int, Landmark]:
    """By position, for a prompt with these stretches."""
    return {
        position: (number if number < len(parts) - 2 else number - len(parts), back)
        for number, stretch in enumerate(parts)
        for back, position in enumerate(reversed(stretch))
    }


def position_at(parts: list[range], landmark: Landmark) -> int:
    """The token there, or the nearest like it in a prompt that is too short to have one."""
    number, back = landmark
    if number >= len(parts) - 2:
        number = max(len(parts) - 4, 0) + number % 2
    stretch = parts[number]
    return stretch[-1 - min(back, len(stretch) - 1)] if stretch else max(stretch.start - 1, 0)


_Row = tuple[dict[str, Any], int | None, int | None]


def _game_tokens(pair: Pair) -> Iterator[_Row]:
    labels, turn = [], 0
    for span in pair.sides[0].spans.drop(columns="positions").to_dict("records"):
        labels += [{"role": TEMPLATE, "turn": turn}, span]
        turn = span["turn"]
    for label, own, other in zip(labels, stretches(pair, 0), stretches(pair, 1), strict=True):
        yield from ((label, *both) for both in _from_the_end(own, other))


def _prompt_tokens(pair: Pair) -> Iterator[_Row]:
    own, other = (_before_the_last(side) for side in pair.sides)
    shared = common_length(own, other)
    rest = _from_the_end(range(shared, len(own)), range(shared, len(other)))
    for here, there in [*((i, i) for i in range(shared)), *rest]:
        is_same = here is not None and there is not None and own[here] == other[there]
        yield {"role": "same" if is_same else "changed"}, here, there
    yield {"role": LAST}, len(own), len(other)


def _before_the_last(side: Side) -> list[int]:
    return side.encoding.ids[:-1]


def _from_the_end(own: range, other: range) -> list[tuple[int | None, int | None]]:
    return list(zip_longest(reversed(own), reversed(other)))[::-1]
