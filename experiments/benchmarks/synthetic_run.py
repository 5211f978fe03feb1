"""A run of any size without a model: Mirror games whose words and activations are noise."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import selfrec
from selfrec.core.layers import Layer
from selfrec.games.mirror import Mirror
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.rules import describe
from selfrec.store.manifest import Identity, Manifest, Reader, claim

# The shape of SmolLM2-135M.
LAYERS: list[Layer] = ["embed", *range(30)]
WIDTH = 576
PLANTED_LAYER = 17
PLAYERS = {"player": "noise", "window": "noise"}


def write_run(folder: Path, games: int, turns: int = 8) -> selfrec.Run:
    """One layer holds a direction that marks the Mirror's tokens.

    Each turn also has a move site and a guess site, as a played run does.
    """
    game = Mirror(window="twin", turns=turns)
    reader = Reader(revision="noise", dtype="float32", layers=LAYERS, seats=["player"])
    settings = game.model_dump(mode="json")
    identity = Identity(game=game.name, settings=settings, seed=0, players=PLAYERS, reader=reader)
    manifest = Manifest(identity=identity, games=games, player_names=PLAYERS, reader_name="noise")
    store = claim(folder, manifest).chunks(folder)
    rng, words = np.random.default_rng(0), builtin_words()
    alone = torch.randn(len(LAYERS), len(words), WIDTH)
    # Chunks are cut from one stock of noise, which is far quicker than drawing them all.
    stock = torch.randn(2**16, WIDTH)
    for start in range(0, games, store.size):
        ids = range(start, min(start + store.size, games))
        boards = {
            i: Board(game, 1 + i % 2, *map(tuple, rng.choice(words, (2, turns)).tolist()), PLAYERS)
            for i in ids
        }
        sites = pd.DataFrame(row for i in ids for row in _sites(i, boards[i]))
        sites["source"] = sites["source"].astype("Int64")
        sites["isolated_row"], shown = pd.factorize(sites["text"])
        rows = [words.index(word) for word in shown]
        tensors = {}
        for layer, table in zip(LAYERS, alone, strict=True):
            stream = stock[rng.integers(len(stock), size=len(sites))]
            stream[:, 0] += (layer == PLANTED_LAYER) * torch.tensor(sites["is_self"].tolist())
            tensors |= {f"sites/{layer}": stream, f"isolated/{layer}": table[rows]}
        ending = {"outcome": "guessed", "guess": 1, "guess_turn": turns + 1}
        records = [{"game_id": i, "group_id": i, **describe(boards[i]), **ending} for i in ids]
        transcripts = pd.DataFrame({"transcript_id": map(str, ids), "parent_id": None, "shared": 0})
        transcripts = transcripts.assign(game_id=ids, pieces=[[""]] * len(ids))
        store.commit(records, {"sites": sites, "transcripts": transcripts}, tensors)
    return selfrec.open_run(folder)


def _sites(game_id: int, board: Board) -> list[dict[str, object]]:
    shown = list(board.final().prompt.labelled())
    shown += [(shown[0][0], t.end) for t in board.transcripts([]) if t.end]
    return [
        {
            "transcript_id": str(game_id),
            "game_id": game_id,
            "group_id": game_id,
            **label.as_columns(),
            "span_id": f"{game_id}/{position}",
            "position": position,
            "text": text,
            "surprisal": float(len(text)),
        }
        for position, (text, label) in enumerate(shown)
    ]
