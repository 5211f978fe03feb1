"""Whether a run or a study will fit on its disk."""

import shutil
from pathlib import Path

from selfrec.core.atomic import writing_to
from selfrec.core.errors import UsageError
from selfrec.store.chunks import ChunkStore


def require_room(store: ChunkStore, games: int, guess: float = 0) -> None:
    """For the whole run, since shards share the disk.

    `guess` is one game's size in bytes, for as long as no stored game can be measured.
    """
    with writing_to(store.folder.parent):
        chunks = list(store.readable())
        if sample := chunks[:: max(1, len(chunks) // 8)]:
            guess = sum(c.bytes_on_disk() for c in sample) / sum(len(c.game_ids) for c in sample)
        left = max(0, games - sum(len(chunk.game_ids) for chunk in chunks))
        require_free_space(store.folder.parent, guess * left, "run")


def require_free_space(folder: Path, need: float, what: str) -> None:
    """Refuse to start what would not fit on the folder's disk. The folder need not exist."""
    place = next(each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())
    if need > (free := shutil.disk_usage(place).free):
        raise UsageError(
            f"This {what} needs about {size_in_words(need)} more, and {place} has "
            f"{size_in_words(free)} free. Keep fewer `layers`, ask for fewer `games`, or choose an "
            "`out` on another disk."
        )


def size_in_words(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.2f} MB"
