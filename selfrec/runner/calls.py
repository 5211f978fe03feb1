"""Writing down a call that seats players, so that it gives the same games anywhere."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import Secret, SecretBytes, SecretStr

from selfrec.core.calls import Call
from selfrec.core.game import Game
from selfrec.core.recipes import Files
from selfrec.core.requests import NOT_LOCAL, Player
from selfrec.core.spec import Flag, Spec, flag_of
from selfrec.models.options import LoadingOptions, ModelParts
from selfrec.models.players.local import HookedPlayer
from selfrec.runner.players import leaves, map_leaves

_HOSTED = "A hosted model may answer otherwise, and needs the `base_url` that you gave it."


class _Code(str):
    """A Python expression, which `repr` leaves as it is."""

    def __repr__(self) -> str:
        return self


def secret_settings(game: Game) -> set[str]:
    """The settings that hold one of pydantic's secrets. Their values must be written nowhere."""
    secrets = Secret, SecretStr, SecretBytes
    return {name for name, value in game.model_dump().items() if leaves(value, secrets)}


def describe_call(call: Call, spec: Spec, options: Mapping[str, Any]) -> Call:
    """`call` with those of the spec's `options` that decide its result and are not the default.

    Local models must be given as their players, whose records say how they were loaded.
    """
    fields, writer = type(spec).model_fields, _Writer(leaves(options, HookedPlayer))
    loading = {*ModelParts.model_fields, *LoadingOptions.model_fields}
    options = {name: value for name, value in options.items() if name not in loading}
    for name, value in (options | writer.model_options(options.get("model"))).items():
        field = fields.get(name)
        flag = flag_of(field) if field else Flag()
        is_default = field and type(value) is type(field.default) and value == field.default
        if is_default or (field and field.exclude):
            continue
        if flag.names == "file" and name not in loading:
            value = _absolute(value, flag)
        value = map_leaves(value, partial(writer.write, name), object)
        if flag.is_argument and type(value) is str:
            call = call.model_copy(update={"arguments": [*call.arguments, value]})
        elif field is None or flag.is_argument or leaves(value, _Code):
            call = call.given_code(name, repr(value))
        else:
            call = call.given(name, value, field)
    return call.model_copy(update={"notes": [*call.notes, *dict.fromkeys(writer.notes)]})


class _Writer:
    """Turns a value into what JSON holds, into code, or into a name for the user to fill in."""

    def __init__(self, local: list[HookedPlayer]) -> None:
        self.notes: list[str] = []
        self._placeholders: dict[int, str] = {}
        each = [_loading_options(player) for player in local]
        self._shared = {
            name: value
            for name, value in (each[0] if each else {}).items()
            if name in LoadingOptions.model_fields and all(o.get(name) == value for o in each)
        }

    def model_options(self, model: Any) -> dict[str, Any]:
        """What holds for every local model, and the parts of the one that is `model`.

        Its commit goes into `revision`, or it would become part of the run's title.
        """
        if not (isinstance(model, HookedPlayer) and _can_be_loaded_again(model)):
            return self._shared
        weights, own = model.record.recipe.weights, self._own_options(model)
        if not own.keys() <= ModelParts.model_fields.keys():
            return self._shared
        revision = None if Path(weights.name).is_absolute() else weights.revision
        return {"model": weights.name, "revision": revision, **own, **self._shared}

    def write(self, option: str, value: Any) -> Any:
        if isinstance(value, HookedPlayer):
            return self._model(option, value)
        if isinstance(value, Player) and value.name.startswith(NOT_LOCAL):
            value = value.name
        if isinstance(value, str) and value.startswith("openai:"):
            self.notes.append(_HOSTED)
        if isinstance(value, str | PathLike):
            return str(value)
        if isinstance(value, int | float | None):
            return value
        return self._placeholder(option, value, f"what you gave as `{option}`")

    def _model(self, option: str, player: HookedPlayer) -> str:
        if not _can_be_loaded_again(player):
            what = f"the model {player.name}, loaded, edited and hooked as it was"
            return self._placeholder(option, player, what)
        name = _pinned(player.record.recipe.weights)
        if not self._own_options(player):
            return name
        keywords = (f"{key}={value!r}" for key, value in _loading_options(player).items())
        return _Code(f"selfrec.load_model({name!r}, {', '.join(keywords)})")

    def _own_options(self, player: HookedPlayer) -> dict[str, Any]:
        return {k: v for k, v in _loading_options(player).items() if k not in self._shared}

    def _placeholder(self, option: str, value: Any, what: str) -> _Code:
        count = len(self._placeholders)
        name = self._placeholders.setdefault(
            id(value), option.upper() + f"_{count + 1}" * bool(count)
        )
        self.notes.append(f"For {name}, give {what}.")
        return _Code(name)


def _can_be_loaded_again(player: HookedPlayer) -> bool:
    record = player.record
    return not (record.edited or record.hooks or any(f.in_memory for f in record.recipe.files))


def _loading_options(player: HookedPlayer) -> dict[str, Any]:
    """The arguments of `load_model` that are not the default."""
    recipe, dtype = player.record.recipe, player.model.dtype
    options = {k: _pinned(v) if isinstance(v, Files) else v for k, v in recipe if k != "weights"}
    options["dtype"] = None if dtype == "float32" else dtype
    return {name: value for name, value in options.items() if value}


def _pinned(files: Files) -> str:
    return files.name if Path(files.name).is_absolute() else f"{files.name}@{files.revision}"


def _absolute(value: Any, flag: Flag) -> Any:
    """A list holds paths only if its flag repeats. Otherwise it is the content itself."""
    if flag.words and isinstance(value, list | tuple):
        return [_absolute(item, flag) for item in value]
    return Path(value).expanduser().absolute() if isinstance(value, str | PathLike) else value
