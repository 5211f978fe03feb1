"""Encoding a conversation that grows, by rendering and tokenising only its new turns."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from selfrec.core.errors import UsageError
from selfrec.core.messages import Label, Message, Prompt, Span, assistant, user
from selfrec.models.chat.encoding import Chat, Encoding, Marked, SharedPrefix
from selfrec.models.chat.template import QUESTION

_MOST_KEPT = 2048
_FIRST = user(QUESTION["content"])


@dataclass(frozen=True)
class _History:
    messages: tuple[Message, ...]
    settled: Encoding
    """The tokens up to a control token. Tokenizers split there, so they never change."""
    rest: Marked
    """The text from there to the end of the generation prompt."""


class IncrementalEncoder:
    """Equal to `Chat.encode`, but reuses a history that has the same `Message` objects."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._kept: OrderedDict[tuple[int, bool], _History] = OrderedDict()
        self._tried: set[tuple[int, bool]] = set()

    def encode(self, prompt: Prompt, options: Sequence[str] = ()) -> Encoding:
        """The first history of each length is checked whole, since a template may count turns."""
        thinking = prompt.thinking or bool(prompt.thought)
        # A template may move a system message as the conversation grows.
        has_system = any(message.role == "system" for message in prompt.messages)
        if has_system or (closing := self._closings[thinking]) is None:
            return self.chat.encode(prompt, options)
        encoding = self._encode(prompt, options, thinking, closing)
        if (length := (len(prompt.messages), thinking)) not in self._tried:
            self._tried.add(length)
            if (whole := self.chat.encode(prompt, options)) != encoding:
                self._closings[thinking] = None
                return whole
        return encoding

    def forget(self) -> None:
        self._kept.clear()

    @cached_property
    def _closings(self) -> dict[bool, str | None]:
        return {thinking: self._try(thinking) for thinking in (False, True)}

    def _try(self, thinking: bool) -> str | None:
        """The text after the last message, or None if a turn's text depends on other turns."""
        messages = [user("Begin.")]
        try:
            closing = self._after_first((), thinking).text
            for turn in range(4):
                prompt = Prompt(tuple(messages), ("So:",), thinking)
                if self._encode(prompt, (), thinking, closing) != self.chat.encode(prompt):
                    return None
                said = Span(f"Reply {turn}", Label("trial", turn))
                messages += [assistant(said, " "), user(f" Turn {turn}\n")]
        except UsageError:
            return None
        return closing

    def _encode(
        self, prompt: Prompt, options: Sequence[str], thinking: bool, closing: str
    ) -> Encoding:
        history = self._history(prompt.messages, thinking, closing)
        rest = history.rest + self.chat.mark_reply(prompt)
        return history.settled.then(self.chat.encode_marked(rest, prompt, options))

    def _history(self, messages: tuple[Message, ...], thinking: bool, closing: str) -> _History:
        before = self._longest_known(messages, thinking)
        if before and len(before.messages) == len(messages):
            return before
        if before and messages[len(before.messages)].role == "assistant":
            kept = replace(before.rest, text=before.rest.text.removesuffix(closing))
            settled = before.settled
            rest = kept + self._after_first(messages[len(before.messages) :], thinking)
        else:
            settled, rest = Encoding([], [], "", []), self.chat.mark_turns(messages, thinking)
        if messages[-1].role != "user" or not rest.text.endswith(closing):
            return _History(messages, settled, rest)

        closed, rest = rest.split(self.chat.last_control(rest.text, len(rest.text) - len(closing)))
        longer = settled.then(self.chat.encode_marked(closed))
        longer = replace(longer, prefix=SharedPrefix(len(longer.ids), settled.prefix))
        history = self._kept[id(messages[-1]), thinking] = _History(messages, longer, rest)
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return history

    def _longest_known(self, messages: tuple[Message, ...], thinking: bool) -> _History | None:
        for count in range(len(messages), 0, -1):
            known = self._kept.get((id(messages[count - 1]), thinking))
            if known and known.messages == messages[:count]:
                return known
        return None

    def _after_first(self, messages: Sequence[Message], thinking: bool) -> Marked:
        """The messages as they are rendered after a first one."""
        marked = self.chat.mark_turns((_FIRST, *messages), thinking)
        return replace(marked, text=marked.text.partition(_FIRST.text)[2])
