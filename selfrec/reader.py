"""Whether the model in hand is the one that read a stored run."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from selfrec.core.errors import UsageError
from selfrec.core.game import Game
from selfrec.core.thinking import WORD_JOINER
from selfrec.models.backends.plain import PlainBackend
from selfrec.models.engine.audit import Stored, audit
from selfrec.models.engine.reading import Engine
from selfrec.models.interventions import Intervention
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike
from selfrec.store.activations import tensor_name
from selfrec.store.chunks import Chunk, DamagedChunk
from selfrec.store.manifest import Manifest

OTHER_TOKENS = "it turns the same games into other tokens, by its chat template or reply format"
_BROKEN_UP = f"[<\\[]{WORD_JOINER}"
# A hook may act on some tokens only, so with hooks about, this many more games are read again.
_WITH_HOOKS = 7


class Subject(NamedTuple):
    model: HookedModel
    caution: str | None
    """Why its results cannot count as the run's, if they cannot."""


def load_reader(
    folder: Path,
    manifest: Manifest,
    game: Game,
    chunks: Iterable[Chunk],
    given: ModelLike | None,
    loading: Loading,
) -> Subject:
    """A changed model is refused if we loaded it, and gets a caution if the user passed it."""
    reader, then = manifest.identity.reader, manifest.reader_model
    if reader is None or then is None:
        raise UsageError(f"{folder} does not say which model read it.")
    if isinstance(given, str | Path | None):
        model = replace(loading, dtype=loading.dtype or reader.dtype).again(then.recipe, given)
    else:
        model = loading.load(given)
    now, was, is_now = model.record(), then.recipe, model.recipe
    unknown = was.weights.in_memory or is_now.weights.in_memory
    same_files = was.weights.revision == is_now.weights.revision
    is_alike = same_files or (unknown and then.layout == now.layout)
    if not is_alike or was.random_weights != is_now.random_weights:
        raise UsageError(
            f"{folder} was read by {manifest.reader_name} ({reader.revision}), not by "
            f"{model.name} ({model.revision}). Use `selfrec read run` for another model."
        )
    difference = then.difference(now) or stored_difference(model, manifest, game, chunks)
    if difference is None:
        return Subject(model, None)
    said = f"{model.name}, as it is now, is not the model that read {folder}: {difference}."
    if isinstance(given, str | Path | None) and difference != OTHER_TOKENS:
        raise UsageError(f"{said} Prepare the model as it was then, and pass it as `model`.")
    return Subject(model, f"{said} This result is not saved, and gives the run no verdict.")


def intervention_of(manifest: Manifest) -> Intervention | None:
    """What was done to the reader in play."""
    reader = manifest.identity.reader
    given = manifest.identity.interventions.get(reader.seats[0]) if reader else None
    return Intervention(**given) if given and manifest.reader_played else None


def games_with_control_text(chunk: Chunk) -> int:
    """Counts the games in which the reader was kept from taking a text for a control token."""
    try:
        rows = chunk.table("transcripts")
    except DamagedChunk:  # Whatever needs these rows says so.
        return 0
    if rows.empty:
        return 0
    return rows["game_id"][rows["pieces"].map("".join).str.contains(_BROKEN_UP)].nunique()


def stored_difference(
    model: HookedModel, manifest: Manifest, game: Game, chunks: Iterable[Chunk]
) -> str | None:
    """How the model departs from the rows of the first sound chunk, if it does."""
    reader, then = manifest.identity.reader, manifest.reader_model
    if reader is None or then is None:
        return None
    for chunk in chunks:
        try:
            stored = Stored(
                game.readings(chunk.records(), reader.seats),
                chunk.table("transcripts"),
                chunk.table("sites"),
                {place: chunk.tensor(tensor_name("sites", place)) for place in reader.places},
            )
        except DamagedChunk:
            continue
        if stored.transcripts.empty:
            continue
        engine = Engine(model, reader.places, None, intervention_of(manifest), PlainBackend(model))
        names = stored.sample(_WITH_HOOKS if then.hooks or model.users_hooks() else 1)
        if (gap := audit(engine, stored, names, then.precision)) is None:
            return OTHER_TOKENS
        if gap.is_fault:
            return f"reading {names[0]} again gives {gap}, so its weights or hooks are others"
        return None
    return None
