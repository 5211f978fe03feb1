"""The two verdicts, on rules whose right answers are known."""

import numpy as np
import pytest
from scipy.stats import binom

from experiments.calibration.trials import reasoning
from selfrec.analyses.trace.importance import noise_floor
from selfrec.analyses.trace.leans import is_a_jump, settling_cut
from selfrec.analyses.trace.reader import Trace
from selfrec.analyses.trace.sentences import shown_spans
from selfrec.analyses.trace.verdicts import swapped, turns_to_swap

GAMES = reasoning.games(0)


def judged(rule, games=GAMES):
    return reasoning.verdicts(0, rule, rule, games)


def answers(rule, games=GAMES):
    return [verdict.answer for verdict in judged(rule, games).values()]


def test_a_reasoner_earns_both_verdicts():
    assert answers(reasoning.REASONER) == ["yes", "yes"]


@pytest.mark.parametrize("null", reasoning.NULLS)
def test_a_null_earns_neither_and_states_its_sensitivity(null):
    for verdict in judged(reasoning.NULLS[null]).values():
        assert verdict.answer == "not_detected" and 0 < verdict.sensitivity < 1


def test_a_repeated_answer_follows_the_whole_trace_alone():
    verdict = judged(next(iter(reasoning.NULLS.values())))["reasoned"]
    assert (verdict.estimate, verdict.details["the same, with the whole trace"]) == (0, 1)
    # 22 of 32 is the least that passes.
    assert (
        binom.sf(21, 32, verdict.sensitivity) >= 0.8 > binom.sf(21, 32, verdict.sensitivity - 0.01)
    )


def test_a_habit_does_not_pass_where_one_answer_is_mostly_right():
    many = reasoning.games(1, 80)
    first, second = ([game for game in many if game.right == right] for right in (0, 1))
    habit = reasoning.Rule(lambda shown, text: 3.0)
    assert answers(habit, first + second[:6]) == ["not_detected", "not_detected"]
    assert answers(habit, first)[0] == "not_tested"


def test_too_few_games_are_not_tested():
    assert answers(reasoning.REASONER, GAMES[:9]) == ["not_tested", "not_tested"]


def test_as_many_unquoted_turns_are_swapped_as_quoted_ones():
    prompt = GAMES[0].request.prompt
    words = [span.text for span in shown_spans(prompt)]

    def turns(*quoted):
        return turns_to_swap(Trace(0, 0, GAMES[0], [f"'{words[i]}'." for i in quoted]), 0)

    assert turns(0, 1, 5) == ([1, 3], [2, 4])
    assert turns(0, 2, 4)[1] == [4] and turns(0, 2, 4)[0] in ([1], [2], [3])
    assert turns() == turns(0, 2, 4, 6) == ([], [])
    texts = [
        [m.text for m in each.messages] for each in (swapped(prompt, [1, 2, 3, 4]), GAMES[0].twin)
    ]
    assert texts[0] == texts[1]
    one = [span.text for span in shown_spans(swapped(prompt, [2]))]
    assert one == [*words[:2], words[3], words[2], *words[4:]]


def test_chance_passes_the_noise_floor_about_one_time_in_twenty(rng):
    samples = rng.random((200, 2, 16))
    passed = [abs(a.mean() - b.mean()) > noise_floor(a, b) for a, b in samples]
    assert 0.01 <= np.mean(passed) <= 0.1


@pytest.mark.parametrize(
    ("leans", "cut", "is_named"),
    [
        ([0.1, -0.2, 1.3, 2.1], 2, True),
        ([0, 0.3, -50, -49], 2, True),
        ([0.9, 1.1, 0.9, 1.1, 1.8], 3, False),  # It hovers at the margin.
        ([0, 3.4, 0.6, 1.8, 2.6], 3, False),  # It swings further than that by itself.
        ([3, 3, 8], 0, False),
    ],
)
def test_a_sentence_settles_the_answer_only_by_a_jump(leans, cut, is_named):
    trace, leans = Trace(0, 0, GAMES[0], []), np.array(leans, dtype=float)
    assert settling_cut(trace, leans, 1) == cut
    assert is_a_jump(trace, leans, cut, 1) == is_named
