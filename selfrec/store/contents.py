"""A run's games, sites and activations, read lazily.

- `transcript_id`, `position`, `token_id` and `text` say where a site is, and `game_id`, `group_id`,
  `turn` and `span_id` what it belongs to. `source` is the column or name that was displayed.
- `role` is, in Mirror, `mirror`, `window`, `move` (the position that emits one), `guess` or
  `reasoning`. Mirror adds `mirror_source`, `marker`, `marked_turn`, `planted` and `same_token`.
- `author` wrote it, and `is_self` says whether that is the seat whose view this is.
- `surprisal` is of the token where it stands, in nats. `logprob` and `entropy` are of the reader
  writing the span where it was chosen. `isolated_row` indexes `run.isolated_activations`.
- A Mirror game has the transcript `ID/main`, and branches such as `ID/move-T` and `ID/guess-T`. A
  branch stores its `parent_id`, how many tokens it has `shared`, and its own `ids` after those.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from einops import rearrange

from selfrec.core.arguments import checked, conform
from selfrec.core.capabilities import NamesPoolGames
from selfrec.core.errors import UsageError, require_choice, require_range
from selfrec.core.game import Game, Record, find_game
from selfrec.core.layers import Layer, choose_layers
from selfrec.core.material import Groups, Material, group, known_by_heart, material_in
from selfrec.core.places import Component, Place, require_component
from selfrec.core.rewrites import original
from selfrec.core.seeds import digest
from selfrec.store.chunks import Chunk, Kind, tensor_name
from selfrec.store.manifest import Manifest, Reader, read_manifest


class RunContents:
    """The part of `Run` that only reads the folder."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        """The run's folder."""
        self.manifest = read_manifest(self.path)
        """Its settings, models and versions."""
        self._chunks = self.manifest.chunks(self.path).all()
        self.game_ids = sorted(i for chunk in self._chunks for i in chunk.game_ids)
        """Of the finished games."""
        self.left_out: list[int] = []
        """The ids of stored games that this view of the run hides."""
        self._whole_run = self

    def without(self, game_ids: Collection[int]) -> Self:
        """A view of the run that lacks these games, with their sites and activations."""
        if not (hidden := set(game_ids).intersection(self.game_ids)):
            return self
        view, kind = copy(self), type(self)
        for name in vars(self):
            if isinstance(getattr(kind, name, None), cached_property):
                del vars(view)[name]
        view.game_ids = [i for i in self.game_ids if i not in hidden]
        view.left_out = sorted({*self.left_out, *hidden})
        return view

    def taught_to(self, manifests: Sequence[Manifest]) -> list[int]:
        """The games of each group whose material was taught to a model of those runs."""
        models = (m for each in manifests for m in (each.reader_model, *each.models.values()) if m)
        games = dict.fromkeys(tuple(game) for model in models for game in model.taught)
        if not (games and self.game_ids):
            return []
        is_known = known_by_heart(list(map(material_in, games)), list(self.material.values()))
        groups = self._groups.ids
        return list(compress(self.game_ids, np.isin(groups, groups[is_known])))

    @cached_property
    def game(self) -> Game:
        """The settings and rules."""
        identity = self.manifest.identity
        return self.manifest.given_to(find_game(identity.game).configure(**identity.settings))

    @cached_property
    def records(self) -> list[Record]:
        """As they were stored, in order of id."""
        shown = set(self.game_ids)
        records = (r for chunk in self._chunks for r in chunk.records() if r["game_id"] in shown)
        return sorted(records, key=lambda record: record["game_id"])

    @cached_property
    def games(self) -> list[Record]:
        """The records, in order of id. Games that rest on the same material share a `group_id`."""
        joined = zip(self.records, self._groups.ids.tolist(), strict=True)
        return [record | {"group_id": group_id} for record, group_id in joined]

    @property
    def games_checksum(self) -> str:
        """Ids alone would not do: a hosted player writes other games when it plays again."""
        return digest([chunk.records_checksum for chunk in self._chunks])

    @cached_property
    def material(self) -> dict[int, list[Material]]:
        """By game id, the questions, lists or texts that it used, or else its random streams.

        A rewritten game has the material of its original.
        """
        identity, game = self.manifest.identity, self.game
        records = list(map(original, self.records))

        def stream(seed_key: str, number: int) -> str:
            return digest([identity.game, seed_key, identity.seed, identity.part, number])

        def drawn(record: Record) -> list[Material]:
            pooled = game.pool_games(record) if isinstance(game, NamesPoolGames) else ()
            own = Material(stream(game.seed_key(), record["group_id"]), "name")
            return [own, *(Material(f"pool game {stream(*each)}", "name") for each in pooled)]

        return {
            record["game_id"]: named or drawn(record)
            for record, named in zip(records, game.material(records), strict=True)
        }

    @property
    def repeats(self) -> list[int]:
        """The games with a stray copy of another group's reply, which a probe leaves out."""
        return list(compress(self.material, self._groups.is_repeat))

    @cached_property
    def _groups(self) -> Groups:
        return group(list(self.material.values()), [game["group_id"] for game in self.records])

    @property
    def reader_played(self) -> bool:
        """Whether the reader wrote the text that `is_self` marks."""
        return bool(self.reader) and self.manifest.reader_played

    @property
    def is_reread(self) -> bool:
        """Whether its reader is another model than the one that played."""
        return self.manifest.identity.reader is not None and not self.manifest.reader_played

    @cached_property
    def reader_answers(self) -> dict[int, Record]:
        """By game id, the spoken answers of a reader that did not play. Empty if it gave none."""
        chunks = [(chunk.game_ids, chunk.answers()) for chunk in self._chunks]
        if not all(answers for _, answers in chunks):  # Two models' answers are never mixed.
            return {}
        return {i: each for ids, answers in chunks for i, each in zip(ids, answers, strict=True)}

    @cached_property
    def answered_games(self) -> list[Record]:
        """`games`, with the spoken answers of a reader that did not play, if it gave any.

        If the reader did not play, each has `answered_by`: `reader` or `player`. The reader's
        also have its name, as `reader`.
        """
        if not self.is_reread:
            return self.games
        if not (answers := self.reader_answers):
            return [record | {"answered_by": "player"} for record in self.games]
        signed = {"answered_by": "reader", "reader": self.manifest.reader_name}
        return [record | answers[record["game_id"]] | signed for record in self.games]

    @cached_property
    def sites(self) -> pd.DataFrame:
        """One row for each captured token."""
        sites = self._stored_sites[self._is_shown].reset_index(drop=True)
        joined = sites["game_id"].map({game["game_id"]: game["group_id"] for game in self.games})
        return sites.assign(group_id=joined)

    @property
    def _is_shown(self) -> np.ndarray:
        return ~self._stored_sites["game_id"].isin(self.left_out).to_numpy()

    @cached_property
    def _stored_sites(self) -> pd.DataFrame:
        parts, words = [], 0
        for chunk in self._captured_chunks():
            if len(sites := chunk.table("sites")):
                parts.append(sites.assign(isolated_row=sites["isolated_row"] + words))
                words += sites["isolated_row"].max() + 1
        if not parts:
            raise UsageError(f"{self.path} has no sites: no game got as far as a first token.")
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def transcripts(self) -> pd.DataFrame:
        """One row for each token sequence, indexed by `transcript_id`."""
        parts = [chunk.table("transcripts") for chunk in self._captured_chunks()]
        # A chunk whose every rewrite failed has none, and so no columns.
        none = pd.DataFrame(columns=["transcript_id", "game_id"])
        parts = [part for part in parts if len(part)] or [none]
        rows = pd.concat(parts).set_index("transcript_id")
        return rows[~rows["game_id"].isin(self.left_out)]

    @property
    def layers(self) -> list[Layer]:
        """Those at which the residual stream was kept."""
        reader = self.manifest.identity.reader
        return reader.layers if reader else []

    @property
    def components(self) -> dict[Component, list[Layer]]:
        """Each component that was kept, with the layers at which it was."""
        reader, kept = self.manifest.identity.reader, defaultdict(list)
        for place in reader.places if reader else ():
            kept[place.component].append(place.layer)
        return dict(kept)

    def activations(
        self, layer: Layer, component: Component = "residual", head: int | None = None
    ) -> torch.Tensor:
        """Float32 `[site, d_model]`, row for row with `sites`.

        Args:
            layer: A block's number, or "embed" for the input of block 0.
            component: "residual" for the stream after the block, or one that `components` kept:
                "attention", "mlp" or "head". Heads come as `[site, head, d_head]`.
            head: One of the heads, as `[site, d_head]`.
        """
        return self._tensor("sites", Place(component, layer, head))

    def isolated_activations(
        self, layer: Layer, component: Component = "residual", head: int | None = None
    ) -> torch.Tensor:
        """As `activations`, of words read out of context. `sites.isolated_row` indexes them.

        Args:
            layer: A block's number, or "embed".
            component: "residual", or another that was kept.
            head: One of the heads.
        """
        return self._tensor("isolated", Place(component, layer, head))

    def token_ids(self, transcript_id: str) -> list[int]:
        """Exactly what the reader read. `sites.position` indexes it.

        Args:
            transcript_id: Such as `0/main`. `transcripts` lists them.
        """
        return self._whole(transcript_id, "ids")

    def token_texts(self, transcript_id: str) -> list[str]:
        """The text of each token that the reader read.

        Args:
            transcript_id: Such as `0/main`. `transcripts` lists them.
        """
        return self._whole(transcript_id, "pieces")

    @checked
    def record(self, game_id: int) -> Record:
        """One game, as JSON holds it.

        Args:
            game_id: One of `game_ids`.
        """
        if game_id in self.game_ids:
            return deepcopy(self.games[self.game_ids.index(game_id)])
        held = f"ids {self.game_ids[0]} to {self.game_ids[-1]}" if self.game_ids else "no games"
        raise UsageError(f"{self.path} has no game {game_id}. It holds {held}.")

    @property
    def reader(self) -> Reader:
        if self.manifest.identity.reader is None:
            raise UsageError(
                f"{self.path} holds no activations, as no hooked model read it. Make a run that "
                "does with `selfrec read run`."
            )
        return self.manifest.identity.reader

    def _captured_chunks(self) -> list[Chunk]:
        if self.reader:
            require_games(self._whole_run)
        return self._chunks

    def _tensor(self, kind: Kind, place: Place) -> torch.Tensor:
        chunks = self._captured_chunks()
        layer, *more = choose_layers([place.layer], layers_of(self, place.component))
        if more:
            raise UsageError("Ask for one layer's activations at a time.")
        place = replace(place, layer=layer, head=conform("head", place.head, int | None))
        sites = self._stored_sites
        rows = len(sites) if kind == "sites" else sites["isolated_row"].max() + 1
        whole, start = None, 0  # Filled chunk by chunk, so that a layer is never held twice.
        for chunk in chunks:
            part = chunk.tensor(tensor_name(kind, place))
            if place.component == "head":
                part = rearrange(part, "row (head width) -> row head width", head=self.reader.heads)
            if place.head is not None:
                require_range("head", place.head, 0, part.shape[1] - 1)
                part = part[:, place.head]
            if whole is None:
                whole = torch.empty(rows, *part.shape[1:], dtype=torch.float32, device="cpu")
            whole[start : start + len(part)] = part
            start += len(part)
        stored = torch.as_tensor(whole)
        return stored[self._is_shown] if self.left_out and kind == "sites" else stored

    def _whole(self, transcript_id: str, column: str) -> list[Any]:
        if transcript_id not in self.transcripts.index:
            raise UsageError(f"There is no transcript {transcript_id!r}. See `run.transcripts`.")
        row = self.transcripts.loc[transcript_id]
        prefix = self._whole(row["parent_id"], column)[: row["shared"]] if row["shared"] else []
        return [*prefix, *row[column].tolist()]


def require_games(run: RunContents) -> None:
    if not run.game_ids:
        raise UsageError(f"{run.path} holds no finished game yet. Run its command again.")


def transcript_names(run: RunContents, game: int) -> list[str]:
    run.record(game)  # Refuses a game that the run lacks.
    own = run.transcripts.index[run.transcripts["game_id"] == game]
    return [transcript_id.partition("/")[2] for transcript_id in own]


def find_transcript(run: RunContents, game: int, name: str | None) -> str:
    """The id of a game's transcript, by default its first."""
    if not (names := transcript_names(run, game)):
        raise UsageError(f"Game {game} was left out, so the model read nothing of it.")
    require_choice("transcript", name := names[0] if name is None else name, names)
    return f"{game}/{name}"


def sites_in(
    run: RunContents, transcript_id: str, among: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The rows of `run.sites` that the transcript shows, with those of the one it branches from."""
    sites, row = run.sites if among is None else among, run.transcripts.loc[transcript_id]
    inherited = (sites["transcript_id"] == row["parent_id"]) & (sites["position"] < row["shared"])
    own = sites["transcript_id"] == transcript_id
    return sites[own | inherited].sort_values("position", kind="stable")


def layers_of(run: RunContents, component: Component) -> list[Layer]:
    """Where the run kept a component. One that it did not keep is refused."""
    require_component(component)
    if run.reader and component not in run.components:
        raise UsageError(
            f"{run.path} did not keep the component {component}. Read its games again with "
            f"`selfrec read run {run.path} --components {component} --model ... --out ...`."
        )
    return run.components[component]
