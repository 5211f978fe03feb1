"""The commands that repeat a run or a saved analysis, worked out from what is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from selfrec.core.guessed_calls import Call, Code, Missing
from selfrec.core.layers import Layer
from selfrec.core.recipes import Files, ModelRecord
from selfrec.core.requests import NOT_LOCAL
from selfrec.run import Run
from selfrec.store.manifest import Manifest

_SHELL_GAMES = ("mirror", "impostor", "categories", "prefill", "lineup")
_HOSTED = "A hosted model may answer otherwise, and needs the `base_url` that you gave it."


@dataclass(frozen=True)
class Command:
    text: str
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, calls: Sequence[Call], notes: Sequence[str] = ()) -> Self:
        """For a shell if flags can say it all, and otherwise in Python."""
        lines = [call.shell() for call in calls]
        own_game = any(c.function == "play" and c.arguments[0] not in _SHELL_GAMES for c in calls)
        if own_game or None in lines:
            lines = ["import selfrec", *(call.python() for call in calls)]
        missing = dict.fromkeys(each for call in calls for each in call.missing)
        needs = [f"For {each.name}, give {each.what}." for each in missing]
        return cls("\n".join(map(str, lines)), [*needs, *notes])


def run_command(run: Run) -> Command | None:
    """It plays the same games into a new folder."""
    manifest, again = run.manifest, f"{run.path if run.path.name else run.path.resolve()}-again"
    call = run.game.made_by({seat: _player(manifest, seat) for seat in manifest.player_names})
    if call is None:
        return None
    keeping: dict[str, Any] = {"layers": "none" if manifest.models else None}
    if reader := manifest.identity.reader:
        keeping = {"layers": _layers(reader.layers), "components": list(reader.components) or None}
    reading = {}
    if record := manifest.reader_model:
        reading = {"model": _model(record, "READER"), **keeping, "dtype": _dtype(run.reader.dtype)}
        reading["part"] = manifest.identity.part_read
    if call.function == "read":
        return Command.of([_pinned(call.given(**reading, out=again))])

    call = _pinned(call.given(games=manifest.games, seed=manifest.identity.seed, **_playing(run)))
    is_hosted = any(name.startswith("openai:") for name in manifest.player_names.values())
    notes = [_HOSTED] if is_hosted else []
    if manifest.identity.part_read:
        call = call.given(games=Missing("GAMES", "the number of games of the whole run"))
    elif not reader or manifest.reader_played:
        return Command.of([call.given(**keeping, out=again)], notes)
    played = call.given(layers="none", out=f"{again}-games")
    read = Call("read", ("run", f"{again}-games")).given(**reading, out=again)
    return Command.of([played, _pinned(read)], notes)


def _playing(run: Run) -> dict[str, Any]:
    identity, names = run.manifest.identity, run.manifest.player_names
    earlier = ", ".join(run.manifest.apart_from)
    stored = f"selfrec.open_run({str(run.path)!r}).manifest.identity.interventions"
    steered = {s: Code(f"selfrec.Intervention(**{stored}[{s!r}])") for s in identity.interventions}
    return {
        "dtype": _dtype(next(iter(identity.dtypes.values()), None)),
        "part": identity.part,
        "apart_from": Missing("EARLIER", f"each of the runs {earlier}") if earlier else None,
        "interventions": steered or None,
        "request_options": {names[s]: sent for s, sent in identity.request_options.items()} or None,
    }


def _player(manifest: Manifest, seat: str) -> Any:
    if record := manifest.models.get(seat):
        return _model(
            record, "MODEL" if record == next(iter(manifest.models.values())) else "OTHER"
        )
    name = manifest.player_names[seat]
    if name.startswith(NOT_LOCAL):
        return name
    return Missing(seat.upper().replace("-", "_"), f"the player {name}", is_object=True)


def _model(record: ModelRecord, placeholder: str) -> Any:
    recipe = record.recipe
    if record.edited or record.hooks or any(files.in_memory for files in recipe.files):
        return Missing(
            placeholder, "the model, loaded, edited and hooked as it was", is_object=True
        )
    parts = {"adapter": recipe.adapter, "tokenizer": recipe.tokenizer}
    loading = Call("load_model", (_files(recipe.weights),)).given(
        **{name: files and _files(files) for name, files in parts.items()},
        chat_template=recipe.chat_template,
        quantize=recipe.quantize,
        random_weights=recipe.random_weights or None,
    )
    return (
        loading.given(dtype=_dtype(record.precision)) if loading.options else loading.arguments[0]
    )


def _files(files: Files) -> str:
    return files.name if Path(files.name).is_absolute() else f"{files.name}@{files.revision}"


def _pinned(call: Call) -> Call:
    """The commit goes into an option of its own, or it would become part of the run's title."""
    model = call.options.get("model")
    if not isinstance(model, str) or Path(model).is_absolute() or model.startswith("openai:"):
        return call
    name, _, revision = model.partition("@")
    return call.given(model=name, revision=revision or None)


def _dtype(dtype: str | None) -> str | None:
    return None if dtype == "float32" else dtype


def _layers(layers: Sequence[Layer]) -> str:
    """Such as `embed,0-3,8`."""
    blocks = [layer for layer in layers if isinstance(layer, int)]
    rows = [[n for _, n in row] for _, row in groupby(enumerate(blocks), lambda at: at[1] - at[0])]
    words = [f"{row[0]}-{row[-1]}" if len(row) > 1 else str(row[0]) for row in rows]
    return ",".join([*(["embed"] if "embed" in layers else []), *words])
