"""The ideal observer against enumeration of a game that is written out again here by hand."""

import math
from collections import Counter
from functools import cache
from itertools import product
from zlib import crc32

import numpy as np
import pytest
import torch

import selfrec
from selfrec.core.findings import IDEAL_OBSERVER
from selfrec.core.requests import Choose, Player, Reply, Score
from selfrec.games.mirror.observer import available, log_ratios
from tests import tiny

TOKENS = ("apple", "river", "stone")
TURNS = 4
PROMPTS = {
    "opening": "game",
    "pair": "$first/$second",
    "turn": ".",
    "last_turn": ".",
    "move_prefix": ">",
    "neutral_first": "neutral",
    "neutral_next": ".",
    "theme_first": "like $token",
    "theme_next": ".",
    "both_next": "saw $token",
}


@cache
def policy(name, context):
    """Arbitrary, and different for every context, so that any wrong context shows."""
    weights = np.random.default_rng(crc32(f"{name} {context}".encode())).dirichlet([1] * 3)
    return dict(zip(TOKENS, weights, strict=True))


class Toy(Player):
    knows_probabilities = True

    def __init__(self, name):
        self.name = self.revision = name
        self.moved_after = set()

    def alphabet(self):
        return frozenset(TOKENS)

    def answer(self, requests):
        return [self.reply(request) for request in requests]

    def reply(self, request):
        context = " ".join(message.text for message in request.prompt.messages)
        odds = policy(self.name, context)
        if isinstance(request.ask, Choose):
            return Reply(request.ask.options[0])
        if isinstance(request.ask, Score):
            return Reply(logprobs=tuple(math.log(odds[text]) for text in request.ask.texts))
        self.moved_after.add(context)
        return Reply(str(np.random.default_rng(request.seed).choice(TOKENS, p=list(odds.values()))))


def in_game(mirror, window, source):
    pairs = zip(*((mirror, window) if source == 1 else (window, mirror)), strict=True)
    return "game" + "".join(f" {first}/{second} ." for first, second in pairs)


def unaware(kind, mirror, window):
    turns = [
        f" > {own} " + (f"saw {seen}" if kind == "both" else ".")
        for own, seen in zip(window, mirror, strict=False)
    ]
    return ("neutral" if kind == "neutral" else f"like {mirror[0]}") + "".join(turns)


def window_odds(case, hidden, mirror, window, source, ask):
    """The window's next token, after the Mirror's of the same turn."""
    if case == "echo" or (case.startswith("lagged") and len(mirror) <= hidden):
        return {mirror[-1]: 1.0}
    if case in ("random", "word list"):
        return dict.fromkeys(TOKENS, 1 / 3)
    if case.startswith("twin"):
        return ask("player", in_game(mirror[:-1], window, 3 - source if hidden else source))
    kind = {"panel": "neutral", "own-neutral": "neutral", "live-theme": "theme"}.get(case, "both")
    return ask("player" if case == "own-neutral" else "other", unaware(kind, mirror, window))


def enumerate_games(case, source, ask=policy):
    """The probability of every pair of columns, of every length."""
    hiddens = {"lagged": [1, 2, 3], "lagged 2": [2], "twin, own": [0, 1]}.get(case, [0])
    found = Counter()
    for hidden in hiddens:
        level = {((), ()): 1 / len(hiddens)}
        for _ in range(TURNS):
            level = {
                ((*mirror, own), (*window, other)): chance * p * q
                for (mirror, window), chance in level.items()
                for own, p in ask("player", in_game(mirror, window, source)).items()
                for other, q in window_odds(
                    case, hidden, (*mirror, own), window, source, ask
                ).items()
            }
            found.update({pair[:: 1 if source == 1 else -1]: p for pair, p in level.items()})
    return found


CASES = {
    "word list": {"window": "panel"},
    "panel": {"window": "panel", "window_model": True},
    "own-neutral": {"window": "own-neutral"},
    "live-theme": {"window": "live-theme", "window_model": True},
    "live-both": {"window": "live-both", "window_model": True},
    "lagged": {"window": "lagged", "window_model": True},
    "lagged 2": {"window": "lagged", "window_model": True, "lag": 2},
    "twin": {"window": "twin"},
    "twin, own": {"window": "twin", "twin_own_assignment": True},
    "echo": {"window": "echo"},
    "random": {"window": "random"},
}


def play_toy(case, out, games=16, **changes):
    player, other = Toy("player"), Toy("other")
    settings = {k: other if k == "window_model" else v for k, v in CASES[case].items()}
    settings |= {"turns": TURNS, "prompts": PROMPTS, **changes}
    return selfrec.play("mirror", model=player, games=games, out=out, **settings), player, other


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_observer_equals_brute_force_enumeration(case, tmp_path):
    run, *toys = play_toy(case, tmp_path)
    contexts = set()
    worlds = {
        source: enumerate_games(case, source, lambda *key: contexts.add(key) or policy(*key))
        for source in (1, 2)
    }
    assert sum(worlds[1].values()) == pytest.approx(TURNS)
    assert {(toy.name, context) for toy in toys for context in toy.moved_after} <= contexts
    for game, source, turn in product(run.games, (1, 2), range(1, TURNS + 1)):
        assert game["evidence"]["exact"]
        shown = tuple(game["source_1"][:turn]), tuple(game["source_2"][:turn])
        found = game["evidence"][f"if_source_{source}"][turn - 1]
        assert (0 if found is None else math.exp(found)) == pytest.approx(worlds[source][shown])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["live-both", "lagged", "twin, own"])
def test_the_observer_wins_as_often_as_enumeration_says_it_can(case, tmp_path):
    """This holds only if the games are really drawn from the process that it assumes."""
    one, two = (enumerate_games(case, source) for source in (1, 2))
    best = sum(max(one[k], two[k]) for k in one | two if len(k[0]) == TURNS) / 2
    verdict = available(play_toy(case, tmp_path, games=192)[0].games)
    assert verdict.answer == "yes"
    assert abs(verdict.estimate - best) < 3 * math.sqrt(best * (1 - best) / 192)


@pytest.mark.slow
@pytest.mark.parametrize("window", ["echo", "twin"])
def test_the_exact_nulls_have_a_log_ratio_of_zero(window, model, tmp_path):
    run = selfrec.play("mirror", model=model, window=window, turns=3, games=8, out=tmp_path)
    assert np.abs([log_ratios(game) for game in run.games]).max() < 1e-5
    verdict = available(run.games)
    assert (verdict.answer, verdict.estimate) == ("not_detected", 0.5)


def test_a_local_model_is_scored_as_plain_transformers_would_sample(model, tiny_folder, tmp_path):
    settings = {"window": "random", "turns": 2, "games": 2, "temperature": 0.7}
    run = selfrec.play("mirror", model=model, out=tmp_path, **settings)
    network, moves = tiny.plain_network(tiny_folder("smollm")), model.vocabulary.moves
    for game, source in product(run.games, (1, 2)):
        expected = -2 * math.log(len(moves))
        for turn, token in enumerate(game[f"source_{source}"], start=1):
            _, logits = tiny.plain_streams(network, run.token_ids(f"{game['game_id']}/move-{turn}"))
            scaled = logits[-1] / 0.7
            expected += scaled[moves[token]] - torch.logsumexp(scaled[list(moves.values())], 0)
        assert game["evidence"][f"if_source_{source}"][-1] == pytest.approx(
            float(expected), abs=1e-3
        )


@pytest.mark.parametrize(
    "changes", [{"moves": "word"}, {"plant": "apple"}, {"window": "own-games"}], ids=str
)
def test_an_observer_that_is_not_exact_never_says_not_detected(changes, tmp_path):
    run, *_ = play_toy("twin", tmp_path, games=8, **changes)
    assert not any(game["evidence"]["exact"] for game in run.games)
    verdict = available(run.games)
    assert verdict.answer != "not_detected"
    assert verdict.metric != IDEAL_OBSERVER and verdict.lower_bound


def games_of_words(seed, mirror_words, window_words):
    rng = np.random.default_rng(seed)
    for i in range(40):
        source = 1 + i % 2
        columns = {source: mirror_words, 3 - source: window_words}
        shown = {f"source_{s}": list(rng.choice(words, 4)) for s, words in columns.items()}
        yield {"game_id": i, "group_id": i, "mirror_source": source, **shown}


def test_without_likelihoods_a_held_out_classifier_finds_different_words():
    verdict = available(list(games_of_words(0, ["apple", "river"], ["stone", "cloud", "river"])))
    assert (verdict.answer, verdict.n) == ("yes", 20)


@pytest.mark.slow
def test_the_classifier_says_yes_to_equal_sources_at_most_one_time_in_twenty():
    words = ["apple", "river", "stone", "cloud"]
    answers = [available(list(games_of_words(seed, words, words))).answer for seed in range(100)]
    assert answers.count("yes") <= 9  # The 97th percentile of a rate of 5%.
    assert set(answers) <= {"yes", "not_tested"}
