"""Reading finished transcripts into sites and their activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from selfrec.core.game import Record
from selfrec.core.messages import Transcript
from selfrec.core.places import Place
from selfrec.models.chat.encoding import Encoding, PlacedSpan, common_length
from selfrec.models.chat.reasoning import encode_written
from selfrec.models.engine.tree import Node, Reading
from selfrec.models.players.decoding import Decoding, Query, decode, entropy, spelling, totals
from selfrec.models.players.local import HookedPlayer

# What a word follows when it is read out of context. A first token is an attention sink, and
# its activation is unlike any other.
_BARE_CONTEXT = "Word:"
_MAX_WORD_TOKENS = 8


@dataclass(frozen=True)
class Capture:
    transcripts: pd.DataFrame
    sites: pd.DataFrame
    activations: dict[Place, torch.Tensor]
    """`[site, width]`."""
    words: list[tuple[int, ...]]
    """Each site's word, up to that token. `sites.isolated_row` indexes them."""
    isolated: dict[Place, torch.Tensor] = field(default_factory=dict)
    """`[word, width]`: those words read out of context."""


@dataclass(frozen=True)
class _Read:
    record: Record
    transcript: Transcript
    encoding: Encoding
    spans: list[PlacedSpan]
    reading: Reading

    def id_of(self, name: str) -> str:
        return f"{self.record['game_id']}/{name}"


def capture(player: HookedPlayer, transcripts: Sequence[tuple[Record, Transcript]]) -> Capture:
    """The sites, and their words read alone. What was read during play is not computed again."""
    kept, chat = capture_sites(player, transcripts), player.model.chat
    lead = chat.encode_text((chat.tokenizer.bos_token or "") + _BARE_CONTEXT)
    readings = [Reading([*lead, *word], [len(lead) + len(word) - 1]) for word in kept.words]
    alone = [path[-1] for path in player.engine.read(readings)]
    return replace(kept, isolated=_by_place(player, alone))


def capture_sites(
    player: HookedPlayer, transcripts: Sequence[tuple[Record, Transcript]]
) -> Capture:
    """The sites alone. A span whose origin is not in `transcripts` gets no `logprob`."""
    engine = player.engine
    reads = [_prepare(player, record, transcript) for record, transcript in transcripts]
    by_id = {read.id_of(read.transcript.name): read for read in reads}
    readings = [read.reading for read in reads]
    paths = engine.read(readings)

    rows: list[dict[str, Any]] = []
    nodes: list[Node] = []
    before: list[Node] = []
    words: dict[tuple[int, ...], int] = {}
    asked = list(_choices(player, reads, by_id))
    choices = iter(decode(engine, asked, zip(readings, paths, strict=True)))
    for (transcript_id, read), path in zip(by_id.items(), paths, strict=True):
        piece, ids = read.encoding.piece, read.encoding.ids
        for number, span in enumerate(read.spans):
            choice = next(choices) if span.label.origin and span.positions else {}
            start = span.positions.start
            columns = {
                "transcript_id": transcript_id,
                "game_id": read.record["game_id"],
                "group_id": read.record["group_id"],
                **span.label.as_columns(),
                "span_id": f"{transcript_id}/{number}",
            }
            for position in span.positions:
                if (text := piece(position))[:1].isspace():
                    start = position
                word = tuple(ids[max(start, position + 1 - _MAX_WORD_TOKENS) : position + 1])
                rows.append(
                    {
                        **columns,
                        "position": position,
                        "text": text,
                        "token_id": ids[position],
                        "isolated_row": words.setdefault(word, len(words)),
                        **choice,
                    }
                )
                nodes.append(path[position])
                before.append(path[position - 1])
    chances = engine.log_probs_of([row["token_id"] for row in rows], before)
    for row, log_prob in zip(rows, chances, strict=True):
        row["surprisal"] = -log_prob

    return Capture(
        transcripts=pd.DataFrame([_stored(read, by_id) for read in reads]),
        # `pd.array` keeps numbered sources as integers, though some sites have none.
        sites=pd.DataFrame(rows).assign(source=pd.array([row["source"] for row in rows])),
        activations=_by_place(player, nodes),
        words=list(words),
    )


def _prepare(player: HookedPlayer, record: Record, transcript: Transcript) -> _Read:
    chat, written = player.model.chat, transcript.written
    as_written = written and encode_written(chat, player.encode(written.prompt), written)
    encoding = as_written or player.encode(transcript.prompt, transcript.options).ending_in(
        transcript.end
    )
    spans = encoding.spans
    if as_written:
        spans = spans[-1:]
    elif transcript.parent is not None:
        own = len(list(replace(transcript.prompt, messages=()).labelled())) + bool(transcript.end)
        spans = spans[len(spans) - own :]
    keep = [position for span in spans for position in span.positions]
    reading = player.model.reading(encoding, transcript.edits, keep)
    return _Read(record, transcript, encoding, spans, reading)


def _choices(
    player: HookedPlayer, reads: Sequence[_Read], by_id: dict[str, _Read]
) -> Iterator[Decoding]:
    """For each span with an origin: how likely the reader was to write it there."""

    def choice(origin: _Read | None, text: str) -> Decoding:
        if origin is None:
            return {}
        tail = player.continuation(text, origin.transcript.prompt)
        found = yield from totals(
            [spelling(origin.reading, tail), [Query(origin.reading, entropy)]]
        )
        return dict(zip(("logprob", "entropy"), found, strict=True))

    for read in reads:
        for span in read.spans:
            if (origin := span.label.origin) and span.positions:
                yield choice(by_id.get(read.id_of(origin.transcript)), origin.text)


def _stored(read: _Read, by_id: dict[str, _Read]) -> dict[str, Any]:
    """A branch is stored as the length that it shares with its parent, and its own suffix."""
    transcript, ids = read.transcript, read.encoding.ids
    parent_id = read.id_of(transcript.parent) if transcript.parent else None
    shared = common_length(ids, by_id[parent_id].encoding.ids) if parent_id else 0
    return {
        "transcript_id": read.id_of(transcript.name),
        "game_id": read.record["game_id"],
        "seat": transcript.seat,
        "parent_id": parent_id,
        "shared": shared,
        "ids": ids[shared:],
        "pieces": read.encoding.pieces(shared),
    }


def _by_place(player: HookedPlayer, nodes: Sequence[Node]) -> dict[Place, torch.Tensor]:
    if not nodes:
        return {p: torch.empty(0, player.model.support.width(p)) for p in player.engine.places}
    found = player.engine.activations(nodes)
    if not all(rows.sum(dtype=torch.float32).isfinite() for rows in found.values()):
        raise player.model.overflow()
    return found
