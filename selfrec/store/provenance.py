"""Whether a chunk that names no run, as those of formats 1 and 2, can be of this one."""

from typing import TYPE_CHECKING, Any

from selfrec.core.game import Record, find_game
from selfrec.core.seeds import derive_rng
from selfrec.store.activations import tensor_name
from selfrec.store.chunks import Chunk, DamagedChunk

if TYPE_CHECKING:
    from selfrec.store.manifest import Manifest

# Their records repeat the manifest's `player_names`. Another package's game may not.
_NAME_THEIR_PLAYERS = ("answers", "categories", "impostor", "mirror", "prefill")


def mismatch(manifest: "Manifest", chunk: Chunk) -> str | None:
    """How the chunk's content contradicts the manifest, if it does."""
    identity = manifest.identity
    places = identity.reader.places if identity.reader else []
    kept = {name for name in chunk.checksums if name.startswith("sites/")}
    if kept != {tensor_name("sites", place) for place in places}:
        return "it keeps other layers"
    if identity.game not in _NAME_THEIR_PLAYERS or identity.settings.get("window") == "imported":
        return None
    try:
        records = chunk.records()
    except DamagedChunk:  # Whatever needs the records says so.
        return None
    if any(record.get("players") != manifest.player_names for record in records):
        return "others played its games"
    if identity.game == "mirror":
        game: Any = find_game("mirror").configure(**identity.settings)
        if not all(_is_dealt(record, identity.seed, game.seed_key()) for record in records):
            return "its games were dealt for another seed or condition"
    return None


def _is_dealt(record: Record, seed: int, condition: str) -> bool:
    """As those formats drew the Mirror's source: one bit for each pair of games."""
    first_of_pair = int(derive_rng(seed, condition, "pair", record["game_id"] // 2).integers(2))
    return record["mirror_source"] == 1 + (first_of_pair + record["game_id"]) % 2
