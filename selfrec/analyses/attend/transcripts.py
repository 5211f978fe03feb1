"""A stored transcript: its sites, and its tokens as the reader must be given them again."""

import pandas as pd

from selfrec.core.errors import UsageError
from selfrec.models.chat.reasoning import encode_written
from selfrec.models.engine.reading import Reading
from selfrec.models.model import HookedModel
from selfrec.reader import OTHER_TOKENS
from selfrec.run import Run


def transcript_names(run: Run, game: int) -> list[str]:
    run.record(game)  # Refuses a game that the run lacks.
    own = run.transcripts.index[run.transcripts["game_id"] == game]
    return [transcript_id.partition("/")[2] for transcript_id in own]


def find_transcript(run: Run, game: int, name: str | None) -> str:
    """The id of a game's transcript, by default its first."""
    names = transcript_names(run, game)
    if name not in (None, *names):
        raise UsageError(f"There is no transcript {name!r}. Choose from: {', '.join(names)}.")
    return f"{game}/{name or names[0]}"


def sites_in(run: Run, transcript_id: str, among: pd.DataFrame | None = None) -> pd.DataFrame:
    """The rows of `run.sites` that the transcript shows, with those of the one it branches from."""
    sites, row = run.sites if among is None else among, run.transcripts.loc[transcript_id]
    inherited = (sites["transcript_id"] == row["parent_id"]) & (sites["position"] < row["shared"])
    return sites[(sites["transcript_id"] == transcript_id) | inherited].sort_values(
        "position", kind="stable"
    )


def reading_of(run: Run, model: HookedModel, transcript_id: str) -> Reading:
    """The stored tokens, with the transcript's edits."""
    ids = run.token_ids(transcript_id)
    model.require_fit(len(ids))
    game, _, name = transcript_id.partition("/")
    shown = next((t for _, t in run.readings([run.record(int(game))]) if t.name == name), None)
    if not (shown and shown.edits):
        return Reading(ids)
    chat, written = model.chat, shown.written
    as_written = written and encode_written(chat, chat.encode(written.prompt), written)
    encoding = as_written or chat.encode_transcript(shown)
    if encoding.ids != ids:
        raise UsageError(f"{model.name} cannot be steered as in this run: {OTHER_TOKENS}.")
    return model.reading(encoding, shown.edits)
