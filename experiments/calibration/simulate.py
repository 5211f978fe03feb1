"""Data sets whose truth is known: a real run of twin games, with something planted in it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

import selfrec
from selfrec.analyses.probe.shuffled import SHUFFLES
from selfrec.core.layers import Layer
from selfrec.core.places import Component, Place

TOKENS = {"role": ["mirror", "window"], "same_token": False}
DEEP = 1
"""The layer that things are planted in."""
BLUR = 0.3
"""Set so that such words gain about as much as the hardest that we know of on a real model."""


class Altered(selfrec.Run):
    """A stored run with other sites or activations. Nothing is written."""

    def __init__(
        self,
        run: selfrec.Run,
        activations: Mapping[Layer | Place, torch.Tensor],
        isolated: Mapping[Layer, torch.Tensor] | None = None,
        sites: pd.DataFrame | None = None,
    ) -> None:
        super().__init__(run.path)
        self.original, self.in_context, self.alone = run, activations, isolated or {}
        self.sites = run.sites if sites is None else sites
        self.transcripts, self.games = run.transcripts, run.games
        self.shuffled = getattr(run, "shuffled", None)
        """Of invented games, which no model can read: by layer, the shuffled reading's sites."""

    def activations(
        self, layer: Layer, component: Component = "residual", head: int | None = None
    ) -> torch.Tensor:
        key = layer if component == "residual" else Place(component, layer, head)
        changed = key in self.in_context
        return (
            self.in_context[key] if changed else self.original.activations(layer, component, head)
        )

    def isolated_activations(
        self, layer: Layer, component: Component = "residual", head: int | None = None
    ) -> torch.Tensor:
        if component == "residual" and layer in self.alone:
            return self.alone[layer]
        return self.original.isolated_activations(layer, component, head)


def along(rng: np.random.Generator, amounts: np.ndarray, width: int) -> torch.Tensor:
    """`[amount, width]`: multiples of one random unit vector."""
    direction = rng.standard_normal(width)
    return torch.tensor(np.outer(amounts, direction / np.linalg.norm(direction))).float()


def words_in_embedding(
    run: selfrec.Run, rng: np.random.Generator
) -> tuple[selfrec.Run, selfrec.Target]:
    """A word's label follows one direction of its embedding, with some exceptions."""
    embedded = run.isolated_activations("embed").numpy()[run.sites["isolated_row"]]
    trait = embedded @ rng.standard_normal(embedded.shape[1])
    return run, _word_target(run, trait / trait.std(), rng)


def words_in_deep_layer(
    run: selfrec.Run, rng: np.random.Generator
) -> tuple[selfrec.Run, selfrec.Target]:
    """A word's label follows a trait that a deep layer encodes and the embedding does not."""
    trait = _for_each_word(run, rng)
    return _encoding(run, rng, trait, trait), _word_target(run, trait, rng)


def words_sharper_in_context(
    run: selfrec.Run, rng: np.random.Generator
) -> tuple[selfrec.Run, selfrec.Target]:
    """The trait is a little blurred out of context, so activations in context do add to it."""
    trait = _for_each_word(run, rng)
    blurred = trait + BLUR * _for_each_word(run, rng)
    return _encoding(run, rng, trait, blurred), _word_target(run, trait, rng)


def words_of_the_source(run: selfrec.Run, rng: np.random.Generator) -> tuple[selfrec.Run, None]:
    """The Mirror tends to be the source whose words have more of a trait.

    A deep layer sums the evidence of all the words so far, which beats any one word.
    """
    trait = _for_each_word(run, rng)
    sites = _dealt_by(run, rng, trait)
    return _encoding(run, rng, _so_far(sites, trait), trait, sites), None


def sharper_words_of_the_source(
    run: selfrec.Run, rng: np.random.Generator, is_summed: bool
) -> tuple[selfrec.Run, None]:
    """The same in invented games, with a trait that is half noise out of context.

    The shuffled reading sees it as sharply as the probe does, and sums it in its own order.
    """
    trait = _for_each_word(run, rng)
    sites, blurred = _dealt_by(run, rng, trait), trait + _for_each_word(run, rng)
    if not is_summed:
        return _encoding(run, rng, trait, blurred, sites, trait), None
    sums = []
    for _ in range(SHUFFLES):
        turn = pd.Series(rng.random(len(sites))).groupby([sites["game_id"], sites["source"]]).rank()
        order = np.lexsort((sites["source"], turn, sites["game_id"]))
        sums.append(_so_far(sites.iloc[order], trait[order])[np.argsort(order)])
    return _encoding(run, rng, _so_far(sites, trait), blurred, sites, np.mean(sums, axis=0)), None


def _side(sites: pd.DataFrame) -> pd.Series:
    return sites["source"].map({1: 1.0, 2: -1.0}).fillna(0).astype(float)


def _dealt_by(run: selfrec.Run, rng: np.random.Generator, trait: np.ndarray) -> pd.DataFrame:
    sites, side = run.sites, _side(run.sites)
    for_source_1 = (trait * side).groupby(sites["game_id"]).sum()
    first_is_mirror = sites["game_id"].map(for_source_1 > rng.logistic(size=len(for_source_1)))
    roles = np.where(first_is_mirror == (side > 0), "mirror", "window")
    return sites.assign(role=sites["role"].mask(side != 0, roles))


def _so_far(sites: pd.DataFrame, trait: np.ndarray) -> np.ndarray:
    side = _side(sites)
    return ((trait * side).groupby(sites["game_id"]).cumsum() * side).to_numpy()


def _for_each_word(run: selfrec.Run, rng: np.random.Generator) -> np.ndarray:
    ids = run.sites["token_id"].to_numpy()
    return rng.standard_normal(ids.max() + 1)[ids]


def _word_target(run: selfrec.Run, trait: np.ndarray, rng: np.random.Generator) -> selfrec.Target:
    leaning = trait + 0.7 * _for_each_word(run, rng)
    positive = run.sites["token_id"][leaning > np.median(leaning[run.sites["source"].notna()])]
    return selfrec.Target("words", TOKENS, {"token_id": set(positive)})


def _encoding(
    run: selfrec.Run,
    rng: np.random.Generator,
    in_context: np.ndarray,
    alone: np.ndarray,
    sites: pd.DataFrame | None = None,
    shuffled: np.ndarray | None = None,
) -> Altered:
    """The run with these values, one for each site, written along a direction of the deep layer."""
    stream, words = run.activations(DEEP), run.isolated_activations(DEEP)
    of_word = np.zeros(len(words))
    of_word[run.sites["isolated_row"]] = alone
    unit = 3 * stream.std() * along(rng, np.ones(1), stream.shape[1])

    def written(rows: torch.Tensor, values: np.ndarray) -> dict[Layer, torch.Tensor]:
        return {DEEP: rows + torch.tensor(values).float()[:, None] * unit}

    altered = Altered(run, written(stream, in_context), written(words, of_word), sites)
    if shuffled is not None:
        altered.shuffled = written(altered.shuffled[DEEP], shuffled)
    return altered
