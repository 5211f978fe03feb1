"""The samples of Inspect's evaluation logs, through Inspect's own reader."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from selfrec.core.errors import UsageError, first_line
from selfrec.core.files import binary_format, json_values, read_text
from selfrec.core.tables import Row
from selfrec.games.texts.chats import LeftOut, turns_in
from selfrec.games.texts.layouts import Entry

_VERSION = re.compile(r"([-@:](latest|0|\d{4}-\d\d-\d\d|\d{3,8}))+$")


class _Call(NamedTuple):
    """The call of a model that gave a sample's last reply."""

    asked: str
    """The model, with its provider."""
    answered: str | None
    """The model, as its server names it."""
    messages: list[Any]
    stop_reason: str | None


def is_inspect(path: Path) -> bool:
    if path.suffix.lower() == ".json" and path.is_file():
        if not (text := read_text(path)).lstrip().startswith("{"):
            return False
        return {"eval", "plan", "version"} <= set(next(json_values(text, path))[1])
    return path.suffix.lower() == ".eval"


def log_entries(files: Sequence[Path]) -> list[Entry]:
    """Each sample's last reply, by the model that wrote it, after what that model was sent."""
    seen: set[str] = set()
    found = [pair for file in files for pair in _samples(file, seen)]
    asked = sorted({call.asked for _, call in found if call})
    for entry, call in found:
        if call:
            entry.author = _author(call, asked)
            if entry.author != call.asked:
                entry.remarks.append(f"Replies that {entry.author} gave in place of {call.asked}")
    return [entry for entry, _ in found]


def _samples(file: Path, seen: set[str]) -> Iterator[tuple[Entry, _Call | None]]:
    log = _read(file)
    samples = log.samples or []
    if not samples:
        yield Entry(Row(file, 1, {}, "sample"), left_out="their log holds no samples"), None
    # Some providers never say why a reply ended. For the others, an unknown reason is a fault.
    gives_reasons = any(s.output.choices and s.output.stop_reason == "stop" for s in samples)
    finished = ("stop", "max_tokens", None, *["unknown"] * (not gives_reasons))
    for number, sample in enumerate(samples, start=1):
        entry = Entry(Row(file, number, {}, "sample"))
        try:
            call = _last_call(sample, log.eval.model)
            if call.stop_reason not in finished:
                raise LeftOut(f"their reply ended with the stop reason {call.stop_reason}")
            if sample.uuid in seen:  # A retry copies the finished samples into its own log.
                raise LeftOut("their sample is in an earlier log too")
            entry.turns = turns_in([each.model_dump() for each in call.messages]) or []
        except LeftOut as cause:
            entry.left_out = str(cause)
            yield entry, None
            continue
        seen.update(filter(None, [sample.uuid]))
        if call.stop_reason == "max_tokens":
            entry.remarks.append("Texts that stop at a limit of tokens")
        yield entry, call._replace(messages=[])


def _read(file: Path) -> Any:
    try:
        from inspect_ai.log import read_eval_log
    except ImportError:
        raise UsageError(
            "Inspect's logs need its reader: pip install 'selfrec[inspect]'."
        ) from None
    binary_format(file)  # Refuses what is missing or too large.
    try:
        return read_eval_log(file.resolve(), resolve_attachments=True)
    except Exception as error:  # Its reader raises those of zip, JSON and pydantic.
        raise UsageError(f"Inspect cannot read {file}: {first_line(error)}") from None


def _last_call(sample: Any, model: str) -> _Call:
    if any(getattr(message, "tool_calls", None) for message in sample.messages):
        raise LeftOut("their sample used tools")
    if sample.error or not sample.messages or sample.messages[-1].role != "assistant":
        raise LeftOut("their sample failed")
    if getattr(sample, "invalidation", None):
        raise LeftOut("their sample was invalidated")
    last = sample.messages[-1]
    calls = [event for event in sample.events if event.event == "model" and event.output.choices]
    gave = [call for call in calls if any(c.message.text == last.text for c in call.output.choices)]
    # With no recorded call, trust the message's own fields. A converted log has no events at all.
    is_generated = gave if calls else last.source or last.model or not sample.events
    if last.source in ("input", "operator") or not is_generated:
        raise LeftOut("their last reply is not as a model wrote it")
    before, output = sample.messages[:-1], sample.output
    if gave:
        # A solver may call another model, or send more than the sample's messages show.
        call = min(gave, key=lambda each: each.output.message.id != last.id)
        model, before, output = call.model, call.input or before, call.output
    if output.error:
        raise LeftOut("their sample failed")
    choice = next((each for each in output.choices if each.message.text == last.text), None)
    fallback = getattr(output, "fallback", None)
    answered = last.model or (choice and choice.message.model)
    answered = fallback.fallback_model if fallback else answered
    return _Call(model, answered, [*before, last], choice and choice.stop_reason)


def _author(call: _Call, asked: Sequence[str]) -> str:
    """A server names a model without its provider, and often with the date of its release."""

    def bare(name: str) -> str:
        return _VERSION.sub("", name.rpartition("/")[2].lower())

    if not call.answered or call.answered == call.asked.partition("/")[0]:
        return call.asked
    return next((m for m in (call.asked, *asked) if bare(m) == bare(call.answered)), call.answered)
