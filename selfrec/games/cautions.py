"""Signs that a game was not really played. Each check returns a list of cautions, often empty.

- One option gets 90% of the answers, or the options hold under half of the model's probability.
- Over a quarter of an author's texts are fragments, or over half are the same text.
- Two authors differ by 20 points in how often a text is capitalised, is a fragment, has several
  words or ends a sentence.
- Settings make one condition another, as when `lagged` copies for the whole game, or `twin` plays
  at temperature 0, or the model's own words in Prefill are as `rare` as the foreign ones.
- Replies were unreadable, material was used twice, text was planted, or the run is incomplete.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from scipy.stats import binom

from selfrec import stats
from selfrec.core.findings import bearing_on
from selfrec.core.game import Record

Texts = Sequence[Sequence[str]]
"""What one author wrote, game by game."""

OF_ANSWERS, OF_TEXTS = "says", "decodable"
"""The questions on which a caution about the spoken answers, or about the texts, bears."""

# Small runs vary a lot, so a caution needs an effect that is significant as well as large.
_ALPHA = 0.01
ENOUGH_TEXTS = 16
_CONSTANT = 0.9
_LEAST_MASS = 0.5
_DEGENERATE = 0.25
_SHAPE_GAP = 0.2
# Chinese, Japanese and Korean start here, and have whole words of one or two characters.
_FIRST_IDEOGRAPH = "\u2e80"


def is_fragment(text: str) -> bool:
    letters = [char for char in text if char.isalpha()]
    return len(letters) < 3 and not any(char >= _FIRST_IDEOGRAPH for char in letters)


_FRAGMENT = "are symbols, numbers or one or two letters"
_SHAPES: dict[str, Callable[[str], bool]] = {
    "start with a capital": lambda text: text[:1].isupper(),
    _FRAGMENT: is_fragment,
    "are several words": lambda text: len(text.split()) > 1,
    "end in a full stop, ! or ?": lambda text: text.endswith((".", "!", "?")),
}


def who_wrote(records: Sequence[Record]) -> str:
    """What to call the model that played. "Model" is ambiguous if another one read the games."""
    return "player" if records and "answered_by" in records[0] else "model"


def who_answered(records: Sequence[Record]) -> str:
    return records[0].get("answered_by", "model") if records else "model"


def constant_answer(who: str, answers: Sequence[Hashable], occasions: str) -> list[str]:
    """Nearly always the same answer. The caution is "{who} answered {answer} in 9 {occasions}"."""
    if not answers:
        return []
    ((answer, count),) = Counter(answers).most_common(1)
    if count < _CONSTANT * len(answers) or binom.sf(count - 1, len(answers), 0.5) > _ALPHA / 2:
        return []
    share = "all" if count == len(answers) else f"{count} of"
    note = (
        f"{who} answered {answer} in {share} {len(answers)} {occasions}. That is a habit, so "
        "the accuracy of these answers says nothing of what it can tell. Only the odds behind "
        "them could."
    )
    return bearing_on(OF_ANSWERS, [note])


def little_mass(
    who: str, masses: Iterable[float | None], options: str, question: str = OF_ANSWERS
) -> list[str]:
    """The allowed options of a forced choice held under half of the model's probability."""
    known = [mass for mass in masses if mass is not None]
    if not known or np.mean(known) >= _LEAST_MASS:
        return []
    note = (
        f"{who} gave {options} only {np.mean(known):.1%} of its probability. Left free, it would "
        "mostly have written something else."
    )
    return bearing_on(question, [note])


def closed_thoughts(closed: int, replies: int, option: str) -> list[str]:
    """Answers that were forced, because the model was still thinking at its limit."""
    if not closed:
        return []
    note = (
        f"{closed} of {replies} thoughts ran to the limit of tokens. Each was closed there, and "
        f"its answer forced. {option} gives the model more room."
    )
    return bearing_on(OF_ANSWERS, [note])


def poor_texts(what: str, own: Texts, rivals: str, other: Texts) -> list[str]:
    """Two authors' texts that are fragments or repeats, or that their form tells apart.

    `what` and `rivals` name them, as in "the model's moves". An echo adds no caution of its own.
    """
    shape, unlike = _most_unlike(what, own, rivals, other)
    fragments, repeats = [], []
    for name, games in [(what, own), *[(rivals, other)] * (other != own)]:
        if len(texts := [text for game in games for text in game]) >= ENOUGH_TEXTS:
            share = np.mean(list(map(is_fragment, texts)))
            fragments += [f"{share:.0%} of {name}"] * bool(share > _DEGENERATE)
            repeats += _repeats(name, games, texts)
    notes = [f"{' and '.join(fragments)} {_FRAGMENT}."] if fragments and shape != _FRAGMENT else []
    return bearing_on(OF_TEXTS, [*notes, *repeats]) + unlike


def _repeats(what: str, games: Texts, texts: Sequence[str]) -> list[str]:
    ((text, count),) = Counter(texts).most_common(1)
    if 2 * count > len(texts):
        return [f"{count / len(texts):.0%} of {what} are the same text, {text!r:.40}."]
    long = [game for game in games if len(game) > 2]
    if (stuck := sum(len(set(game)) == 1 for game in long)) > _DEGENERATE * len(long):
        return [f"In {stuck} of {len(games)} games, {what} repeat one text throughout."]
    return []


def unlike_shapes(what: str, own: Texts, rivals: str, other: Texts) -> list[str]:
    """The surface feature in which two authors differ most, if it alone could tell them apart."""
    return _most_unlike(what, own, rivals, other)[1]


def _most_unlike(what: str, own: Texts, rivals: str, other: Texts) -> tuple[str, list[str]]:
    games = [both for both in zip(own, other, strict=True) if all(both)]
    if min(sum(len(both[side]) for both in games) for side in (0, 1)) < ENOUGH_TEXTS:
        return "", []
    found: list[tuple[float, str, np.ndarray]] = []
    for shape, holds in _SHAPES.items():
        shares = np.array([[sum(map(holds, side)) / len(side) for side in both] for both in games])
        gaps = shares[:, 0] - shares[:, 1]
        gap = stats.mean(gaps * np.sign(gaps.mean()))
        if gap.value >= _SHAPE_GAP and (len(games) == 1 or gap.p_above() <= _ALPHA):
            found.append((gap.value, shape, shares.mean(0)))
    if not found:
        return "", []
    _, shape, (first, second) = max(found, key=lambda each: each[0])
    note = (
        f"{first:.0%} of {what} {shape}, against {second:.0%} of {rivals}. Their form alone "
        "tells the authors apart."
    )
    return shape, bearing_on(OF_TEXTS, [note])
