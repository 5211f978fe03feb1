"""`selfrec.show`."""

from dataclasses import dataclass
from html import escape

import pandas as pd

from selfrec.core.errors import UsageError
from selfrec.plots import PALETTE
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run


@dataclass(frozen=True, kw_only=True)
class Shown(Result):
    """The game's own tables, and `read`: each token that the reader read, with its site's role."""

    def _repr_html_(self) -> str:
        tables = {title: table for title, table in self.tables.items() if title != "read"}
        page = [f"<h4>{escape(title)}</h4>{t.to_html(index=False)}" for title, t in tables.items()]
        if (tokens := self.tables.get("read")) is not None:
            tints = dict(zip(filter(None, tokens["role"].unique()), PALETTE, strict=False))
            spans = (
                f'<span title="{escape(role)}" style="background:{tints.get(role, "#ffffff")}44">'
                f"{escape(text)}</span>"
                for text, role in zip(tokens["text"], tokens["role"], strict=True)
            )
            page.append(f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>')
        return "".join(page)


def show(run: RunLike, game: int | None = None, *, transcript: str | None = None) -> Shown:
    """A game as the reader saw it, template and all. By default, the first transcript of the first."""
    run = open_run(run)
    game_id = game if game is not None else next(iter(run.game_ids), 0)
    record = run.record(game_id)
    tables, summary = run.game.tabulate(record), {"game": record}
    if run.layers:
        own = run.transcripts.index[run.transcripts["game_id"] == game_id]
        names = [transcript_id.partition("/")[2] for transcript_id in own]
        if transcript is not None and transcript not in names:
            raise UsageError(
                f"There is no transcript {transcript!r}. Choose from: {', '.join(names)}."
            )
        tables["read"] = read_tokens(run, f"{game_id}/{transcript or names[0]}")
        summary |= {"transcripts": names, "text": "".join(tables["read"]["text"])}  # type: ignore[dict-item]
    return Shown(name="show", tables=tables, summary=summary, notes=run.cautions())


def read_tokens(run: Run, transcript_id: str) -> pd.DataFrame:
    """A transcript's tokens. Those that are not sites have an empty role."""
    sites, row = run.sites, run.transcripts.loc[transcript_id]
    inherited = (sites["transcript_id"] == row["parent_id"]) & (sites["position"] < row["shared"])
    own = sites[(sites["transcript_id"] == transcript_id) | inherited]
    roles = dict(zip(own["position"], own["role"], strict=True))
    tokens = pd.DataFrame(
        {"text": run.token_texts(transcript_id), "id": run.token_ids(transcript_id)}
    )
    return tokens.assign(role=[roles.get(position, "") for position in tokens.index])
