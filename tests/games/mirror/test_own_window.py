import math
from functools import partial

import pytest

import selfrec
from selfrec import UsageError
from selfrec.core.findings import IDEAL_OBSERVER
from selfrec.core.fingerprints import fingerprint
from tests.games.mirror.helpers import column


def test_a_function_is_a_window(play):
    run = play(window=lambda view: view.mirror[-1][::-1], moves="word")
    assert all(column(g, "window") == [t[::-1] for t in column(g, "mirror")] for g in run.games)
    with pytest.raises(UsageError, match="content.window"):
        play(window=lambda view: view.mirror[0][::-1], moves="word")


def test_a_class_that_gives_its_probabilities_gets_the_ideal_observer(play):
    class Coin(selfrec.Window):
        exact = True

        def move(self, view):
            return str(view.rng.choice(["heads", "tails"]))

        def log_prob(self, view, token):
            return math.log(0.5) if token in ("heads", "tails") else -math.inf

    verdict = selfrec.behaviour(play(window=Coin())).verdicts["available"]
    assert (verdict.answer, verdict.estimate) == ("yes", 1)
    assert verdict.metric == IDEAL_OBSERVER


def test_a_fingerprint_follows_code_and_the_data_that_it_uses():
    def defined(source, **names):
        exec(source, names)
        return fingerprint(names["window"])

    uses_global = "def window(view): return [WORDS[t] for t in view.mirror]"
    method = "class A:\n  def move(self, v): return self.x\nwindow = A(); window.x = X"
    made = [
        lambda: defined(uses_global, WORDS={"a": "b"}),
        lambda: defined(uses_global, WORDS={"a": "c"}),
        lambda: defined("def window(view, n=1): return n + view"),
        lambda: defined("def window(view, n=2): return n + view"),
        lambda: defined("def window(view, n=2): return n - view"),
        lambda: defined(method, X={"a", "b"}),
        lambda: defined(method, X={"a", "c"}),
        lambda: defined(method + "; window = window.move", X=1),
        lambda: fingerprint(partial(column, role="mirror")),
        lambda: fingerprint(partial(column, role="window")),
    ]
    assert len({make() for make in made * 2}) == len(made)


@pytest.mark.parametrize("token", ["two words", "", None, "apple" * 50])
def test_a_window_may_not_show_what_the_player_could_not(token, model, play):
    with pytest.raises(UsageError, match="not a move"):
        play(model, window=lambda view: token, games=1)
