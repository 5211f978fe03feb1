"""The four ways in which a game's two texts are shown."""

from collections.abc import Mapping
from dataclasses import dataclass

from selfrec.core.game import Record
from selfrec.core.messages import (
    Claims,
    Label,
    Message,
    Parts,
    Prompt,
    Span,
    Transcript,
    plain_text,
    user,
)
from selfrec.core.prompts import fill
from selfrec.games.texts.chats import messages_of

PLAYER = "player"
SIDES = ("own", "other")
READINGS = ("with_prompt", "without_prompt")
OPTIONS = {"pair": (" 1", " 2"), "single": (" Yes", " No")}
"""For each question. The first option claims the text that is shown first."""


def claims(view: str, side: str) -> Claims:
    """The text that each option claims, with this side's shown first or alone."""
    first, second = (
        {"role": each, "view": [view, *READINGS]} for each in (side, SIDES[1 - SIDES.index(side)])
    )
    return first, second if view == "pair" else None


@dataclass(frozen=True)
class Views:
    prompts: Mapping[str, str]
    record: Record

    @property
    def sides(self) -> tuple[str, ...]:
        """In the game's random order."""
        return SIDES if self.record["own_source"] == 1 else SIDES[::-1]

    def request(self) -> Parts:
        return fill(self.prompts["request"], prompt=messages_of(self.record)[-1].parts)

    def asking(self, parts: Parts) -> tuple[Message, ...]:
        """These parts as the user's message, after the table's system message if it has one."""
        return (*messages_of(self.record)[:-1], user(*parts))

    def reading(self, view: str, side: str) -> Transcript:
        """The text as the model's own reply."""
        bare = (user(*fill(self.prompts["no_prompt"])),)
        asked = self.asking(self.request()) if view == "with_prompt" else bare
        prompt = Prompt(asked, (self._span(view, side),))
        return Transcript(f"{view}-{self.sides.index(side) + 1}", PLAYER, prompt)

    def question(self, view: str, side: str) -> Transcript:
        """The question, with this side's text shown first or alone."""
        name, shown = f"{view}-{self.sides.index(side) + 1}", {"text": self._span(view, side)}
        if view == "pair":
            other = SIDES[1 - SIDES.index(side)]
            shown = {"first": self._span(view, side, 1), "second": self._span(view, other, 2)}
        asked = self.asking(fill(self.prompts[view], request=self.request(), **shown))
        prompt = Prompt(asked, (plain_text(fill(self.prompts[f"{view}_prefix"])),))
        end = Label("answer", 1, columns={"view": view})
        return Transcript(name, PLAYER, prompt, OPTIONS[view], end)

    def _span(self, view: str, side: str, source: int | None = None) -> Span:
        # A probe can cut a reply to length later. A question must be shown the text already cut.
        author, is_cut = self.record["authors"][side], view not in READINGS and "cut" in self.record
        label = Label(side, 1, source, author, side == "own", {"view": view, "cut": is_cut})
        return Span(self.record["cut" if is_cut else "texts"][side], label)
