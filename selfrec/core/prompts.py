"""Prompt templates: TOML files of `$name` templates, whose entries a user can replace."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from string import Template

from selfrec.core.errors import UsageError
from selfrec.core.files import read_text
from selfrec.core.messages import Part, Parts, Span

Replacements = str | Path | Mapping[str, str] | None


def load_prompts(defaults: Path, replacements: Replacements = None) -> dict[str, str]:
    """A game's templates, with the entries of a user's file or mapping in their place."""
    prompts = _read(defaults)
    given = _read(replacements) if isinstance(replacements, str | Path) else replacements or {}
    for key, text in given.items():
        if key not in prompts:
            raise UsageError(f"There is no prompt {key!r}. Choose from: {', '.join(prompts)}.")
        if not isinstance(text, str) or not Template(text).is_valid():
            raise UsageError(f"The prompt {key!r} must be text, with $$ for a dollar sign.")
        known = set(placeholders(prompts[key]))
        if unknown := set(placeholders(text)) - known:
            offered = ", ".join(f"${name}" for name in sorted(known)) or "no placeholder"
            raise UsageError(f"The prompt {key!r} uses ${min(unknown)}, but takes {offered}.")
    return {**prompts, **given}


def placeholders(template: str) -> list[str]:
    """The names that it uses, in order and with repeats."""
    names = (match["named"] or match["braced"] for match in Template.pattern.finditer(template))
    return list(filter(None, names))


def fill(template: str, **values: Span | Parts | str | int) -> Parts:
    """Substitute the placeholders, keeping spans as spans."""
    parts: list[Part] = []
    done = 0
    for match in Template.pattern.finditer(template):
        name = match["named"] or match["braced"]
        value = values[name] if name else "$"
        parts.append(template[done : match.start()])
        if isinstance(value, tuple):
            parts.extend(value)
        else:
            parts.append(value if isinstance(value, Span) else str(value))
        done = match.end()
    return (*parts, template[done:])


def _read(path: str | Path) -> dict[str, str]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
