"""Chats as OpenAI, Anthropic, Gemini, Inspect and ShareGPT write them, and as records hold them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from selfrec.core.game import Record
from selfrec.core.messages import Message, Role, Span, user
from selfrec.core.tables import as_text

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "reasoning_text", "thinking", "redacted_thinking")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|parts)["']\s*:""")
NOT_TEXT = "a part is not text, such as an image"


class LeftOut(Exception):
    """Why one text cannot be read, in words that follow "because". The others still can."""


class Turn(NamedTuple):
    role: Role
    text: str
    """Not stripped, since white space shows how a reply continues its prefill."""


def turns_in(cell: Any) -> list[Turn] | None:
    """The messages in a cell, or None if it holds none."""
    if isinstance(cell, str) and _WRITTEN_OUT.match(cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise LeftOut(
                "a cell looks like chat messages, but is not JSON. pandas writes lists so in CSV: "
                "save the table as JSON Lines or Parquet"
            ) from None
    messages = cell if isinstance(cell, list) else [cell]
    if not any(isinstance(each, dict) and _first(each, "role", "from") for each in messages):
        return None
    if not all(isinstance(each, dict) for each in messages):
        raise LeftOut("a message has no role")
    return [_turn(message) for message in messages if not _is_reasoning(message)]


def exchange(turns: Sequence[Turn]) -> Record:
    """The last message as the `text`, and all that it answered as the `prompt`.

    Two records have the same `prompt` only if the reader is shown the same. Unless that is one
    message of the user's, they also have the messages as `history`, and any `prefill`.
    """
    *before, last = turns
    if last.role != "assistant":
        raise LeftOut(f"the last message is the {last.role}'s, so there is no reply to read")
    prefill = ""
    while before and before[-1].role == "assistant":
        prefill = before.pop().text + prefill
    before = [Turn(role, text.strip()) for role, text in before if role != "system" or text.strip()]
    if before and before[0].role == "assistant":
        raise LeftOut("the chat opens with a reply, which some chat templates cannot show")
    asked = [f"System: {text}" if role == "system" else text for role, text in before]
    row: Record = {"prompt": "\n\n".join(asked).strip(), "text": last.text.strip()}
    if row["prompt"] and (prefill := prefill.lstrip()):
        # Some servers give the prefill back, as the start of the reply.
        is_echoed = last.text.lstrip().startswith(prefill)
        rest = last.text.lstrip().removeprefix(prefill) if is_echoed else last.text
        row["prompt"] += f"\n\nAssistant: {prefill}"
        row |= {"text": rest.strip(), "prefill": prefill + rest.removesuffix(rest.lstrip())}
    if "prefill" in row or any(turn.role != "user" for turn in before):
        row["history"] = list(map(list, before))
    return row


def messages_of(row: Record) -> tuple[Message, ...]:
    """The messages before a row's text, without any `prefill`."""
    if "history" not in row:
        return (user(Span(row["prompt"])),)
    return tuple(Message(role, (Span(text),)) for role, text in row["history"])


def question_of(row: Record) -> str:
    """The row's prompt, without any system message or prefill."""
    return " ".join(m.text for m in messages_of(row) if m.role != "system") or row["prompt"]


def _first(fields: dict[str, Any], *names: str) -> Any:
    # Parquet gives every object every key, so an absent one is None.
    return next(filter(None, map(fields.get, names)), None)


def _is_reasoning(each: dict[str, Any]) -> bool:
    """For a message or a part. Gemini flags a thought, and gpt-oss gives it a channel."""
    is_flagged = each.get("thought") is True or each.get("channel") == "analysis"
    return is_flagged or each.get("type") in _REASONING_PARTS


def _turn(message: dict[str, Any]) -> Turn:
    role = _first(message, "role", "from")
    if _first(message, "tool_calls", "function_call", "call_id"):
        raise LeftOut("a message has a tool call")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise LeftOut(f"a message has the role {role!r:.40}" if role else "a message has no role")
    if _first(message, "images", "audio"):
        raise LeftOut(NOT_TEXT)
    content = _first(message, "content", "value", "parts", "text")
    parts = content if isinstance(content, list) else [content]
    said = (part for part in parts if not (isinstance(part, dict) and _is_reasoning(part)))
    return Turn(_ROLES[role.strip().lower()], "\n".join(map(_text_of, said)))


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        kind = part.get("type")
        if kind in _TEXT_PARTS or (kind is None and part.get("text") is not None):
            part = part.get("text")
        elif "tool" in str(kind):
            raise LeftOut("a message has a tool call")
    if isinstance(part, list | dict | bytes):
        raise LeftOut(NOT_TEXT)
    return as_text(part)
