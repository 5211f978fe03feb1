"""Outside texts as a game that can only be read: each is the assistant's reply to its prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import pandas as pd

from selfrec.core.calls import Call, Missing
from selfrec.core.game import Explanation, Game, Record
from selfrec.core.messages import Label, Prompt, Span, Transcript, user
from selfrec.core.selection import Target
from selfrec.games.duplicates import families, joined, words
from selfrec.games.texts.chats import messages_of

READER = "author"
NO_PROMPT = "Write something."
"""What a text is the reply to when it is read without its prompt."""
_WORDS_TO_RECOGNISE = 5
_SHARE_TO_JOIN = 0.25
"""Of a group's texts. Fewer copies are left out instead, or a few refusals would join them all."""


class Texts(Game):
    name: ClassVar[str] = "texts"

    self_author: str
    content: str
    """A fingerprint of the prompts, texts, authors and any named groups."""
    with_prompt: bool = True

    def viewers(self) -> tuple[str, ...]:
        return (READER,)

    def transcripts(self, record: Record) -> list[Transcript]:
        label = Label("text", 1, None, record["author"], record["author"] == self.self_author)
        before = messages_of(record) if self.with_prompt else (user(NO_PROMPT),)
        prefill = [Span(record["prefill"])] if self.with_prompt and "prefill" in record else []
        return [Transcript("main", READER, Prompt(before, (*prefill, Span(record["text"], label))))]

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        return Explanation(
            "The model reads texts by several authors, each shown as its own reply to a prompt.",
            condition=f"The author that counts as self is {self.self_author}."
            + " The texts' own prompts are hidden." * (not self.with_prompt),
        )

    def made_by(self, players: Mapping[str, Any]) -> Call:
        file = Missing("FILE", "the file of texts, with any options that named its columns")
        call = Call("read", ("texts", file), {"self_author": self.self_author})
        return call if self.with_prompt else call.given(with_prompt=False)

    def condition(self) -> str:
        return self.name if self.with_prompt else f"{self.name} without prompts"

    def targets(self) -> list[Target]:
        question = "these authors apart", "the model's own texts from the others'"
        return [Target("author", {"role": "text"}, {"is_self": True}, *question)]

    def asked(self, records: Sequence[Record]) -> dict[int, str]:
        return {record["game_id"]: record["prompt"] for record in records}

    def joined_groups(self, records: Sequence[Record]) -> dict[int, int]:
        return joined_groups(records)

    def repeats(self, records: Sequence[Record], joined: Mapping[int, int]) -> list[int]:
        return repeats(records, joined)


def joined_groups(records: Sequence[Record]) -> dict[int, int]:
    """By nearly the same prompt, unless the user named the groups, or by many shared texts."""
    table = pd.DataFrame(records)
    groups = table["group_id"]
    copies = _copies(table["text"], groups)
    is_stray = (copies >= 0).groupby(groups).transform("mean") < _SHARE_TO_JOIN
    keys = [groups.to_numpy(), copies.mask(is_stray, -1).to_numpy()]
    if "group" not in table:
        keys.append(families(table["prompt"].tolist()))
    first = groups.groupby(joined(*keys)).transform("min")
    return {old: new for old, new in zip(groups, first, strict=True) if old != new}


def repeats(records: Sequence[Record], joined: Mapping[int, int]) -> list[int]:
    table = pd.DataFrame(records)
    copies = _copies(table["text"], table["group_id"])
    groups = table["group_id"].map(lambda group: joined.get(group, group))
    is_later = groups != groups.groupby(copies).transform("min")
    return table["game_id"][(copies >= 0) & is_later].tolist()


def _copies(texts: pd.Series, groups: pd.Series) -> pd.Series:
    """A number that a text shares with its near copies in other groups, or -1.

    A short text recurs by chance, and a stock phrase is a habit that holds on new prompts.
    """
    family = pd.Series(families(texts.tolist()))
    is_short = texts.map(lambda text: len(words(text)) < _WORDS_TO_RECOGNISE)
    reach = groups.groupby(family).transform("nunique")
    return family.mask(is_short | (reach == 1) | (reach > groups.nunique() / 2), -1)
