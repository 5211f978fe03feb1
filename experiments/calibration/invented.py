"""Mirror games with no model behind them, which are cheap enough to draw by the thousand."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from scipy.stats import norm

import selfrec
from experiments.benchmarks.synthetic_run import write_run
from experiments.calibration.simulate import DEEP, Altered
from selfrec.analyses.probe.shuffled import SHUFFLES

SHALLOW = 0
LAYERS = [SHALLOW, DEEP]


def gap(auc: float) -> float:
    """The distance between two unit Gaussians that gives this AUC."""
    return float(np.sqrt(2) * norm.ppf(auc))


def folder_for(scratch: Path, games: int = 2) -> selfrec.Run:
    """A stored run that lends invented games its settings, and keeps their results."""
    folder = scratch / "invented"
    return selfrec.open_run(folder) if folder.exists() else write_run(folder, games, turns=1)


@dataclass(frozen=True)
class Words:
    """A vocabulary. Each word has a trait, which the Mirror may favour."""

    spellings: np.ndarray
    traits: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int = 100) -> "Words":
        letters = rng.choice(list("abcdefghijklmnop"), (count, 6))
        return cls(np.array(list(map("".join, letters))), rng.standard_normal(count))


def deal(
    words: Words, rng: np.random.Generator, games: int, turns: int = 4, word_auc: float = 0.5
) -> pd.DataFrame:
    """The sites of some games. `word_auc` is how well the trait of one word tells its source."""
    game, position = np.divmod(np.arange(games * 2 * turns), 2 * turns)
    source, mirror_source = position % 2 + 1, rng.integers(1, 3, games)[game]
    own, traits = source == mirror_source, words.traits
    mirror, window = (
        rng.choice(len(traits), len(game), p=softmax(side * gap(word_auc) * traits))
        for side in (0.5, -0.5)
    )
    word = np.where(own, mirror, window)
    return pd.DataFrame(
        {
            "transcript_id": game.astype(str),
            "game_id": game,
            "group_id": game,
            "span_id": np.arange(len(game)).astype(str),
            "role": np.where(own, "mirror", "window"),
            "is_self": own,
            "author": np.where(own, "player", "window"),
            "turn": position // 2 + 1,
            "source": pd.array(source),
            "mirror_source": mirror_source,
            "position": position,
            "text": words.spellings[word],
            "token_id": word,
            "isolated_row": word,
            "surprisal": rng.exponential(size=len(game)),
            "same_token": False,
            "planted": False,
        }
    )


@dataclass(frozen=True)
class Reader:
    """An activation is its word's vector plus Gaussian noise, on axes of unequal size."""

    vectors: np.ndarray
    axes: np.ndarray
    direction: np.ndarray
    """Drawn from the activations' covariance, and as long as their spread along it."""

    @classmethod
    def draw(cls, words: Words, rng: np.random.Generator, width: int = 32) -> "Reader":
        vectors = rng.standard_normal((len(words.traits), width))
        vectors[:, -1] = words.traits
        turn = np.linalg.qr(rng.standard_normal((width, width)))[0]
        axes = np.geomspace(1, 0.2, width)[:, None] * turn
        unit = (drawn := rng.standard_normal(width) @ axes) / np.linalg.norm(drawn)
        return cls(vectors, axes, unit * np.linalg.norm(axes @ unit))

    def read(
        self,
        run: selfrec.Run,
        sites: pd.DataFrame,
        rng: np.random.Generator,
        planted: pd.Series | float = 0.0,
    ) -> Altered:
        """`planted` is how far to move each site's deep activation along the direction."""
        shown = self.vectors[sites["token_id"]]
        streams = {
            layer: (shown + rng.standard_normal(shown.shape)) @ self.axes / np.sqrt(2)
            for layer in LAYERS
        }
        streams[DEEP] += np.outer(planted, self.direction)
        alone = torch.tensor(self.vectors @ self.axes).float()
        in_context = {layer: torch.tensor(stream).float() for layer, stream in streams.items()}
        read = Altered(run, in_context, dict.fromkeys(LAYERS, alone), sites)
        ids = sites["transcript_id"].unique()
        read.transcripts = pd.DataFrame({"parent_id": None, "shared": 0}, index=ids)
        read.transcripts["pieces"] = [np.array([])] * len(ids)
        # From a stream of its own, so that the games do not depend on it.
        noise = rng.spawn(1)[0].standard_normal((len(LAYERS), *shown.shape)) / np.sqrt(SHUFFLES)
        shuffled = torch.tensor((shown + noise) @ self.axes / np.sqrt(2)).float()
        read.shuffled = dict(zip(LAYERS, shuffled, strict=True))
        return read
