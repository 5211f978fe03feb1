"""How a template lays out a reply, learnt by having it render a finished one."""

import re
from dataclasses import dataclass
from typing import Any

from selfrec.core.messages import Prompt
from selfrec.core.thinking import KNOWN_MARKS, THINK, Marks, Split, split_thinking
from selfrec.models.chat.template import QUESTION, Template, Turn, refusal

_THOUGHT, _ANSWER, _NEXT = "zqThought", "zqAnswer", "zqNext"
_REPLY = {"role": "assistant", "content": _ANSWER}
# Templates take a reply's thinking under any of these.
_THOUGHTFUL_REPLIES: list[dict[str, Any]] = [
    *({key: _THOUGHT} for key in ("reasoning_content", "thinking", "reasoning")),
    {"content": [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]},
]
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Thinking:
    marks: Marks
    opening: str
    """Between the generation prompt and a thought."""
    closing: str
    """Between the thought and the answer."""
    is_begun: bool = False
    """Whether, with thinking on, a reply starts inside a thinking block."""
    is_own: bool = True
    """False if the template has no thinking format, so that we use `<think>` unpadded."""


@dataclass(frozen=True)
class ReplyFormat:
    opening: str
    """Between the generation prompt and an answer, with thinking off."""
    opening_with_thinking: str
    """The same with thinking on, for a reply that has no thought."""
    thinking: Thinking
    after_reply: str
    """Between a reply and the user's next message."""
    stops: tuple[str, ...]
    """What ends a turn."""

    @property
    def space(self) -> str:
        """The end of the opening that is part of an answer's first token, as in Mistral's."""
        return self.opening[len(self.opening.rstrip(" ")) :]

    def continuing(self, thought: str, answer: str, thinking: bool) -> str:
        """The text after the generation prompt, for a reply that begins with these."""
        if thought:
            if self.thinking.is_own:
                thought, answer = thought.strip(), answer.lstrip()
            return self.thinking.opening + thought + (answer and self.thinking.closing + answer)
        if answer:
            return (self.opening_with_thinking if thinking else self.opening) + answer
        return "" if thinking else self.opening.removesuffix(self.space)

    def split(self, written: str, prompt: Prompt) -> Split:
        """What a model wrote after this prompt, as thinking and answer."""
        marks = self.thinking.marks
        if prompt.thought:
            in_thought = not prompt.reply
        else:
            answering = bool(prompt.reply and self.opening_with_thinking)
            in_thought = prompt.thinking and self.thinking.is_begun and not answering
        return split_thinking(written, (marks, *KNOWN_MARKS), marks if in_thought else None)


def derive_format(template: Template) -> ReplyFormat:
    prompt, thinking_prompt = (_after_question(template, [], thinking=t) for t in (False, True))
    finished = _after_question(template, [_REPLY], prompting=False)
    history = _after_question(template, [_REPLY, {"role": "user", "content": _NEXT}])
    if finished.count(_ANSWER) != 1 or not re.search(f"(?s){_ANSWER}.*{_NEXT}", history):
        raise refusal("drops or repeats part of a conversation")
    lead, _, ending = finished.partition(_ANSWER)
    after_reply = history.partition(_ANSWER)[2].partition(_NEXT)[0]

    added = lead.removeprefix(prompt) if lead.startswith(prompt) else None
    thinking = _derive_thinking(template, thinking_prompt, added or "")
    marks = thinking.marks
    if _ends_in(prompt, marks.opens):  # It opens a block even with thinking off.
        opening = added or thinking.closing
    elif added is not None:
        # An empty block that only a finished reply gets is not one that the model would write.
        opening = "" if marks.open in added else added
    elif _ends_in(prompt, marks.closes):  # The prompt's empty block is dropped afterwards.
        opening = ""
    else:
        raise refusal(
            f"prompts for a reply with {prompt[-60:]!r} but opens a finished one with "
            f"{lead[-60:]!r}, so we cannot tell how a reply begins"
        )
    stops = (_first_tag(after_reply) or _speaker(after_reply), _first_tag(ending))
    return ReplyFormat(
        opening=opening,
        opening_with_thinking=(
            opening if thinking_prompt == prompt and not _ends_in(prompt, marks.opens) else ""
        ),
        thinking=thinking,
        after_reply=after_reply,
        stops=tuple(dict.fromkeys(filter(None, stops))),
    )


def _derive_thinking(template: Template, prompt: str, answer_opening: str) -> Thinking:
    shown = _shown_thinking(template, prompt)
    if shown is None:
        named = (m for m in KNOWN_MARKS if m.opens[-1] in template.text or m.close in template.text)
        marks = next(named, None)
        if marks is None:
            opening = answer_opening + THINK.open
            return Thinking(THINK, opening, THINK.close, is_own=False)
        opened = _ends_in(prompt, marks.opens)
        opening, closing = _unshown_spacing(marks)
        return Thinking(marks, "" if opened else answer_opening + opening, closing, opened)

    opening, closing = shown
    opened = not opening.strip()
    open_mark = (_TAG.findall(prompt) or [THINK.open])[-1] if opened else opening.strip()
    marks = next(
        (m for m in KNOWN_MARKS if (m.open, m.close) == (open_mark, closing.strip())),
        Marks((open_mark,), (closing.strip(),)),
    )
    # In a format with channels, all is thinking until the answer's channel opens.
    channel = answer_opening.strip()
    if channel and marks.close.endswith(channel) and marks.close != channel:
        return Thinking(Marks(marks.opens, (marks.close, channel)), opening, closing, True)
    return Thinking(marks, opening, closing, opened)


def _shown_thinking(template: Template, prompt: str) -> tuple[str, str] | None:
    """What the template puts before and after a thought, if it prints one."""
    for fields in _THOUGHTFUL_REPLIES:
        text = template.attempt([QUESTION, _REPLY | fields], prompting=False, thinking=True)
        found = re.search(f"(?s){QUESTION['content']}(.*){_THOUGHT}(.*){_ANSWER}", text)
        # Some print the chunks of a message as raw data, which has a "type".
        if found and found[1].startswith(prompt) and found[2].strip() and "type" not in found[1]:
            return found[1].removeprefix(prompt), found[2]
    return None


def _unshown_spacing(marks: Marks) -> tuple[str, str]:
    """The usual opening and closing, for a template that names marks but prints no thought."""
    if marks == THINK:
        return f"{marks.open}\n", f"\n{marks.close}\n\n"
    gap = "\n" if marks.open[-1].isalpha() else ""  # A channel's name has its line to itself.
    return marks.open + gap, gap + marks.close


def _after_question(template: Template, turns: list[Turn], **options: Any) -> str:
    return template.render([QUESTION, *turns], **options).partition(QUESTION["content"])[2]


def _ends_in(text: str, marks: tuple[str, ...]) -> bool:
    return text.rstrip().endswith(marks)


def _first_tag(text: str) -> str:
    found = _TAG.match(text.lstrip())
    return found[0] if found else ""


def _speaker(after_reply: str) -> str:
    """In plain text a turn ends where the next speaker is named, as by "User:" on a new line."""
    name = after_reply.strip()
    return "\n" * ("\n" in after_reply.partition(name)[0]) + name if name else after_reply
