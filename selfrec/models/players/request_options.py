"""The user's own fields for the requests to hosted models."""

import json
import re
from collections.abc import Mapping
from typing import Any

from selfrec.core.errors import UsageError

RequestOptions = Mapping[str, Any]
"""Field to value, where None leaves the field out. `"openai:NAME"` holds one model's own."""

_OURS = {"messages", "stream", "n"}
_SECRET = re.compile(r"(?i)api[_-]?key|authorization|access[_-]?token|secret|password|headers")
# For billing and logs. They change no reply.
_BOOKKEEPING = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}


def checked(options: RequestOptions | None) -> dict[str, Any]:
    """Validate the options, and return them as JSON will store them."""
    if options is None:
        return {}
    try:
        plain = json.loads(json.dumps({**options}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Request options must be a dict of JSON values: {error}.") from None
    for key, value in plain.items():
        if not _is_model(key):
            _check_field(key, value)
        elif isinstance(value, dict):
            for field in value.items():
                _check_field(*field)
        else:
            raise UsageError(f"The request options of {key} must be a dict of fields.")
    return plain


def options_of(model: str, options: RequestOptions) -> dict[str, Any]:
    shared = {field: value for field, value in options.items() if not _is_model(field)}
    return shared | options.get(model, {})


def require_used(options: RequestOptions, hosted: list[str]) -> None:
    if options and not hosted:
        raise UsageError("Request options need a hosted model, named as openai:NAME.")
    for key in options:
        if _is_model(key) and key not in hosted:
            raise UsageError(
                f"There are request options for {key}, which does not play. The hosted models "
                f"are: {', '.join(hosted)}."
            )


def deciding(options: RequestOptions) -> dict[str, Any]:
    """The options that can change a game, and so are part of a run's identity."""
    return {field: options[field] for field in sorted(options) if field not in _BOOKKEEPING}


def _is_model(key: str) -> bool:
    return key.startswith("openai:")


def _check_field(field: str, value: Any) -> None:
    if names_secret({field: value}):
        raise UsageError(
            "Request options are stored with the run, so they cannot hold a key or headers. "
            "Put the key in OPENAI_API_KEY."
        )
    if not re.fullmatch(r"[\w.-]+", field):
        raise UsageError(
            f"{field!r:.60} is not a request field. One model's options go under its whole name, "
            "openai:NAME."
        )
    if field in _OURS or (field == "model" and not (value and isinstance(value, str))):
        raise UsageError(f"The request field {field!r} cannot be {value!r:.60}: games rely on it.")


def names_secret(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_SECRET.search(str(key)) or names_secret(inner) for key, inner in value.items())
    return isinstance(value, list) and any(map(names_secret, value))
