"""What the tests of probes share."""

import numpy as np

from experiments.calibration import invented
from experiments.calibration.probing import PERMUTATIONS, read_shuffled
from experiments.calibration.simulate import DEEP, Altered, along
from experiments.calibration.trials.texts import AUTHORS, some
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.core.places import Place
from selfrec.examples import find_target, gather_examples

QUICK = {"permutations": 19, "layers": [1], "save": False}


def planted(run, where=1, strength=3, amounts=None):
    """The run with one fixed direction added at a place, by default at the Mirror's tokens."""
    place = Place.of(where)
    stored = run.activations(place.layer, place.component, place.head)
    amounts = run.sites["role"] == "mirror" if amounts is None else amounts
    added = along(np.random.default_rng(0), amounts.to_numpy(), stored.shape[1])
    return Altered(run, {where: stored + strength * stored.std() * added})


def answers(result):
    return [verdict.answer for verdict in result.verdicts.values()]


def examples_of(run, target=None, pooling="last"):
    return gather_examples(run, find_target(run, target), pooling)


def answered(rng, authors=AUTHORS, prompts=12, words=6):
    """Rows of prompt, text and author, in random words."""
    asked = [some(rng, 6) for _ in range(prompts)]
    return [(prompt, some(rng, words), author) for prompt in asked for author in authors]


class Invented:
    """Games with no model behind them, and one reader of them."""

    def __init__(self, scratch):
        self.rng, self.folder = np.random.default_rng(0), invented.folder_for(scratch)
        self.words = invented.Words.draw(self.rng)
        self.reader = invented.Reader.draw(self.words, self.rng)

    def deal(self, games):
        return invented.deal(self.words, self.rng, games)

    def __call__(self, games, auc=0.5, planted=None):
        """A sweep of new or given games, with a direction of some AUC at the Mirror's tokens."""
        sites = self.deal(games) if isinstance(games, int) else games
        planted = invented.gap(auc) * sites["is_self"] if planted is None else planted
        examples = examples_of(self.reader.read(self.folder, sites, self.rng, planted))
        return sweep_layers(examples, [DEEP], permutations=PERMUTATIONS, reader=read_shuffled)
