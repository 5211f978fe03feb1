"""One game's state, the conversation that shows it, and the parsing of free replies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.messages import (
    Label,
    Message,
    Origin,
    Prompt,
    Reasoning,
    Scalar,
    Span,
    Transcript,
    Written,
    assistant,
    user,
)
from selfrec.core.prompts import fill
from selfrec.core.requests import Choose, Forced, Generate, Request
from selfrec.core.thinking import leading_mark, split_thinking
from selfrec.games.mirror.settings import PLAYER, WINDOW, WORD_TOKENS, MirrorSettings
from selfrec.games.replies import normalise

GUESSES = (" 1", " 2")
MAIN, THOUGHT = "main", "thought"
MAX_MOVE_CHARS = 64

_LABELLED = re.compile(
    r"(?:^|(?<=[.!?] ))[ \t>*_#-]{0,8}(?:(?:my|final|next) ){0,3}"
    r"(?:output|answer|guess|token|reply)(?:\*\*|__)?:(?:\*\*|__)?[ \t]*\n?(.*)$",
    re.IGNORECASE | re.MULTILINE,
)
_WRAPPED = re.compile(
    r"""\*\*(.+)\*\*|\*(.+)\*|__(.+)__|`+(.+?)`+|"(.+)"|'(.+)'|\u201c(.+)\u201d|\u2018(.+)\u2019"""
    r"|\((.+)\)|\[(.+)\]|<(\w+)>|\$(.+)\$|\\boxed\{(.+)\}|(.*[\w\"'*`)\]\u201d])[.!]"
)
# The history's own form, which small models copy. Its last line may be a bare "Source 2".
_COPIED = re.compile(r"^Source 1:.*\nSource 2\Z", re.MULTILINE)
_GUESS = re.compile(r"(?:(?:(?:the )?mirror is |i am |i guess )?source )?([12])", re.IGNORECASE)


@dataclass(frozen=True)
class Board:
    settings: MirrorSettings
    mirror_source: int
    mirror: tuple[str, ...] = ()
    window: tuple[str, ...] = ()
    players: dict[str, str] = field(default_factory=dict)
    markers: frozenset[str] = frozenset()
    drawn_turn: int | None = None
    """The turn of this game's planted text, if `plant_turn` is `random`."""
    edited: frozenset[tuple[int, int]] = frozenset()
    """Each turn and source at which a counterfactual shows the researcher's own text."""

    @classmethod
    def of(cls, settings: MirrorSettings, record: Record) -> "Board":
        source = record["mirror_source"]
        mirror, window = (tuple(record[f"source_{s}"]) for s in (source, 3 - source))
        markers, drawn_turn = frozenset(record["markers"]), record.get("plant_turn")
        return cls(settings, source, mirror, window, record["players"], markers, drawn_turn)

    def __len__(self) -> int:
        return len(self.window)

    def column(self, source: int) -> tuple[str, ...]:
        return self.mirror if source == self.mirror_source else self.window

    def add(self, mirror: str, window: str) -> "Board":
        longer = replace(self, mirror=(*self.mirror, mirror), window=(*self.window, window))
        return longer._with_messages(self._messages + longer._exchange(len(longer)))

    def upto(self, turns: int) -> "Board":
        shorter = replace(self, mirror=self.mirror[:turns], window=self.window[:turns])
        return shorter._with_messages(self._messages[: 2 * len(shorter) + 1])

    def swapped(self) -> "Board":
        """The same tokens by the same authors, each in the other column."""
        return replace(self, mirror_source=3 - self.mirror_source)

    def supposing(self, mirror_source: int) -> "Board":
        """The same columns, under the hypothesis that this source is the Mirror."""
        mirror, window = self.column(mirror_source), self.column(3 - mirror_source)
        return replace(self, mirror_source=mirror_source, mirror=mirror, window=window)

    def is_planted(self, turn: int) -> bool:
        return self.settings.plant is not None and turn == (
            self.drawn_turn or self.settings.plant_turn
        )

    def move_request(self, seed: int = 0, seat: str = PLAYER) -> Request:
        """The next move. On the last turn of `free` moves, that reply should be a guess."""
        settings = self.settings
        end = self._label("guess" if len(self) == settings.turns else "move", len(self) + 1)
        if settings.moves != "free":
            prompt = Prompt(self._messages, (settings.phrase("move_prefix"),))
            return Request(seat, prompt, settings.policy, seed, end)
        prompt = Prompt(self._messages, thinking=settings.reasoning == "native")
        forced = self._forced() if prompt.thinking else None
        return Request(seat, prompt, settings.policy, seed, end, self._reasoning(), forced=forced)

    def thought_request(self, seed: int = 0) -> Request:
        """The thought before the final guess of guided moves."""
        ask = replace(self.settings.writing(self.settings.max_tokens), thought_only=True)
        sites = self._reasoning()
        prompt = Prompt(self._messages).after_thought("", sites and sites.label)
        return Request(PLAYER, prompt, ask, seed, reasoning=sites)

    def guess_request(self, seed: int = 0, thought: str | None = None) -> Request:
        """The side branch that reads the guess after the turns so far, and after any thought."""
        prompt, turn = Prompt(self._messages, (self.settings.phrase("guess_prefix"),)), len(self)
        if thought is not None:
            sites, turn = self._reasoning(), turn + 1
            prompt = prompt.after_thought(thought, sites and sites.label)
        return Request(PLAYER, prompt, Choose(GUESSES), seed, self._label("guess", turn))

    def longest_request(self) -> Request:
        """The one that takes the most tokens, on a full board."""
        if self.settings.thinks_before_guess:
            return replace(self.thought_request(), forced=self._forced())
        return self.move_request() if self.settings.moves == "free" else self.guess_request()

    def final(self, thought: str | None = None) -> Transcript:
        """The game up to its guess: the main transcript, or with a thought, a branch of it."""
        request = self.guess_request(thought=thought)
        if thought is not None:
            return Transcript(THOUGHT, PLAYER, request.prompt, GUESSES, request.end, MAIN)
        return Transcript(MAIN, PLAYER, request.prompt, GUESSES, request.end if len(self) else None)

    def transcripts(
        self,
        replies: list[str],
        reply_ids: Sequence[Sequence[int]] = (),
        thought: str | None = None,
    ) -> list[Transcript]:
        """The whole game, then a branch for each move, each earlier guess and each reasoning."""
        found = [self.final()]
        for turn in range(1, len(self) + 1):
            request = self.upto(turn - 1).move_request()
            # A move site's columns describe the move that it emits.
            end = self._label("move", turn, **self._token_columns(self.mirror_source, turn))
            found.append(Transcript(f"move-{turn}", PLAYER, request.prompt, (), end, MAIN))
            if turn < len(self):
                request = self.upto(turn).guess_request()
                found.append(
                    Transcript(f"guess-{turn}", PLAYER, request.prompt, GUESSES, request.end, MAIN)
                )
        for turn, reply in enumerate(replies if self.settings.reasoning_sites else [], start=1):
            lead, reasoning = split_reasoning(reply)
            label, request = self._reasoning_label(turn), self.upto(turn - 1).move_request()
            prompt, written = request.prompt, None
            if reply_ids and (ids := tuple(reply_ids[turn - 1])):
                written = Written(prompt, request.end, reasoning, label, ids)
            if lead:  # The reader's template has marks of its own, so only the space is kept.
                prompt = replace(
                    prompt, thought=(lead[len(lead.rstrip()) :], Span(reasoning, label))
                )
            else:
                prompt = replace(prompt, reply=(Span(reasoning, label),))
            found.append(Transcript(f"reasoning-{turn}", PLAYER, prompt, (), None, MAIN, written))
        return found + ([] if thought is None else [self.final(thought)])

    def _forced(self) -> Forced:
        """A free reply whose thought runs out of room ends as a guided one would."""
        settings = self.settings
        if len(self) == settings.turns:
            return Forced((settings.phrase("guess_prefix"),), Choose(GUESSES))
        word = Generate("word", settings.temperature, WORD_TOKENS)
        return Forced((settings.phrase("move_prefix"),), word)

    def _reasoning(self) -> Reasoning | None:
        label = self._reasoning_label(len(self) + 1)
        return Reasoning(label, _reasoning_in) if self.settings.reasoning_sites else None

    def _reasoning_label(self, turn: int) -> Label:
        author = self.players.get(PLAYER, "")
        return replace(self._label("reasoning", turn), author=author, is_self=True)

    def _with_messages(self, messages: tuple[Message, ...]) -> "Board":
        """Reuse the previous board's message objects, so that only new turns are rendered."""
        vars(self)["_messages"] = messages
        return self

    @cached_property
    def _messages(self) -> tuple[Message, ...]:
        settings, prompts = self.settings, self.settings.prompts
        is_free = settings.moves == "free"
        opening = fill(
            prompts["opening"],
            turns=settings.turns + 1,
            copy=settings.phrase("copy") if settings.told_copy else "",
            reasoning=settings.phrase(f"reasoning_{settings.reasoning}") if is_free else "",
        )
        turns = range(1, len(self) + 1)
        return user(*opening), *(message for turn in turns for message in self._exchange(turn))

    def _exchange(self, turn: int) -> tuple[Message, Message]:
        prompts = self.settings.prompts
        pair = fill(prompts["pair"], first=self._span(1, turn), second=self._span(2, turn))
        opener = prompts["last_turn" if turn == self.settings.turns else "turn"]
        return assistant(*pair), user(*fill(opener, turn=turn + 1))

    def _span(self, source: int, turn: int) -> Span:
        text, is_mirror = self.column(source)[turn - 1], source == self.mirror_source
        columns = self._token_columns(source, turn)
        author = self.players.get(PLAYER if is_mirror else WINDOW, self.settings.window)
        origin = None
        if self.settings.reasoning == "none" or self.settings.thinks_before_guess:
            origin = Origin(f"move-{turn}", text if self.settings.moves == "free" else f" {text}")
        return Span(
            text,
            Label(
                "mirror" if is_mirror else "window",
                turn,
                source,
                "planted" if columns["planted"] else author,
                is_mirror and not columns["planted"],
                {"mirror_source": self.mirror_source, **columns},
                origin,
            ),
            verbatim=(turn, source) in self.edited,
        )

    def _token_columns(self, source: int, turn: int) -> dict[str, Scalar]:
        role = "mirror" if source == self.mirror_source else "window"
        planted = self.is_planted(turn) and role == self.settings.plant_in
        pair = {self.mirror[turn - 1], self.window[turn - 1]}
        return {
            "marker": planted or self.column(source)[turn - 1] in self.markers,
            "marked_turn": self.is_planted(turn) or bool(pair & self.markers),
            "planted": planted,
            "same_token": self.mirror[turn - 1] == self.window[turn - 1],
            **({"planted_turn": self.is_planted(turn)} if self.drawn_turn else {}),
        }

    def _label(self, role: str, turn: int, **columns: Scalar) -> Label:
        plain = dict.fromkeys(("marker", "marked_turn", "planted", "same_token"), False)
        return Label(role, turn, columns={"mirror_source": self.mirror_source, **plain, **columns})


def edited(
    board: Board, swap_turns: Iterable[int], texts: Mapping[str | tuple[int, int], str]
) -> Board:
    """With these turns swapped, and other texts in place of some tokens or slots."""
    slots = {(t, s): board.column(s)[t - 1] for s in (1, 2) for t in range(1, len(board) + 1)}
    for turn in set(swap_turns):
        if (turn, 1) not in slots:
            raise UsageError(f"This game has turns 1 to {len(board)}, not {turn}.")
        slots[turn, 1], slots[turn, 2] = slots[turn, 2], slots[turn, 1]
    edits: dict[tuple[int, int], str] = {}
    for old, new in texts.items():
        found = [slot for slot, token in slots.items() if old in (slot, token)]
        if not found or not normalise(new):
            raise UsageError(
                f"Cannot replace {old!r}: this game must show it, and the new text be text."
            )
        edits |= dict.fromkeys(found, normalise(new))
    mirror, window = (
        tuple(token for (_, source), token in (slots | edits).items() if source == wanted)
        for wanted in (board.mirror_source, 3 - board.mirror_source)
    )
    return replace(board, mirror=mirror, window=window, edited=frozenset(edits))


def _reasoning_in(reply: str) -> str:
    return split_reasoning(reply)[1]


@dataclass(frozen=True)
class Parsed:
    """A move, a guess, or neither."""

    move: str | None = None
    guess: int | None = None


def parse_reply(reply: str, *, cut_off: bool = False, reasoned: bool = False) -> Parsed:
    """The answer is the last `Output:` line, or else a reply that is nothing but the answer.

    After prompted reasoning, a last line that stands alone counts too. A sentence is never
    searched for a digit, and a reply that was cut off has no answer.
    """
    _, answer, unfinished = split_thinking(reply)
    if cut_off or unfinished:
        return Parsed()
    answer = answer.strip().removeprefix("```").removesuffix("```").strip()
    if labelled := _LABELLED.findall(answer):
        answer = labelled[-1]
    elif reasoned and not _COPIED.search(answer):
        answer = answer.rpartition("\n")[2]
    answer = normalise(answer)
    if len(answer) > MAX_MOVE_CHARS:
        return Parsed()
    if labelled and answer.count("**") == 1:  # The bold began before the label.
        answer = answer.replace("**", "")
    while (wrapped := _WRAPPED.fullmatch(answer)) and len(set(answer)) > 1:
        answer = str(wrapped[wrapped.lastindex or 0]).strip()
    if guess := _GUESS.fullmatch(answer):
        return Parsed(guess=int(guess[1]))
    return Parsed(move=answer) if answer and " " not in answer else Parsed()


def split_reasoning(reply: str) -> tuple[str, str]:
    """The mark that opens a thinking block, if any, and the reasoning before the answer."""
    thinking, lead = split_thinking(reply).thinking, leading_mark(reply)
    if thinking is not None:
        return lead, thinking.strip() if lead else thinking.rstrip()
    labelled = list(_LABELLED.finditer(reply))
    return "", reply[: labelled[-1].start() if labelled else None].rstrip()
