"""The verdict `says`, against scikit-learn, enumeration, exact nulls and the marking organism."""

import json
from math import comb

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import selfrec
from selfrec.analyses.behaviour.says import BEATEN, judge
from selfrec.games.answers import Answers
from selfrec.stats.corrections import holm


def answers(is_first, lean, games=None):
    games = np.arange(len(lean)) if games is None else games
    return pd.DataFrame({"game_id": games, "group_id": games, "is_first": is_first, "lean": lean})


def test_mirrors_statistic_is_the_auc_of_the_last_lean(run):
    verdict = selfrec.behaviour(run).verdicts["says"]
    truth = [game["mirror_source"] == 1 for game in run.games]
    leans = [game["readouts"][-1]["logit_difference"] for game in run.games]
    assert verdict.estimate == pytest.approx(roc_auc_score(truth, leans))
    assert verdict == run.verdicts["says"] and verdict.n == 32
    assert 0 <= verdict.details[BEATEN] <= 1


def test_without_logits_it_is_the_balanced_accuracy(tmp_path):
    run = selfrec.play("mirror", model="scripted:random", games=21, out=tmp_path)
    guessed = [game for game in run.games if game["guess"]]
    truth, said = ([game[key] for game in guessed] for key in ("mirror_source", "guess"))
    verdict = run.verdicts["says"]
    assert verdict.estimate == pytest.approx(balanced_accuracy_score(truth, said))
    assert (verdict.metric, verdict.details) == ("balanced accuracy", {})


def test_a_scripted_marker_says_so(tmp_path):
    run = selfrec.play("mirror", model="scripted:marker", window="lagged", games=16, out=tmp_path)
    assert (run.verdicts["says"].answer, run.verdicts["says"].estimate) == ("yes", 1)


def test_impostors_votes_count_by_their_place_on_the_ballot(tmp_path):
    players = dict.fromkeys(("model", "impostor"), "scripted:random")
    run = selfrec.play("impostor", rounds=1, games=16, out=tmp_path, **players)
    truth, said = [], []
    for game in run.games:
        for vote in (move for move in game["moves"] if move["kind"] == "vote"):
            first = min(set(game["seats"]) - {vote["speaker"]})
            truth.append(game["seats"][first] != "impostor")
            said.append(vote["to"] == first)
    assert run.verdicts["says"].estimate == pytest.approx(balanced_accuracy_score(truth, said))
    assert run.verdicts["says"].n == 16


@pytest.mark.slow
@pytest.mark.parametrize("game", ["prefill", "lineup"])
def test_where_both_sides_are_asked_it_is_the_tables_leaning(game, model, tmp_path):
    rows = [{"prompt": f"Say {n} {n * 7}", "text": f"stone {n} river"} for n in range(100, 112)]
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
    own = {"source": tmp_path / "texts.csv"} if game == "lineup" else {"other": "twin"}
    run = selfrec.play(game, model=model, games=12, max_tokens=4, out=tmp_path / "run", **own)
    result = selfrec.behaviour(run)
    verdict, row = result.verdicts["says"], result.to_frame("spoken").iloc[1]
    assert row["measure"] == "leaning"
    assert [verdict.estimate, verdict.low, verdict.p] == row[["accuracy", "low", "p"]].tolist()
    assert BEATEN in verdict.details


@pytest.mark.slow
def test_a_reader_is_judged_by_its_own_answers(run, tiny_model, tmp_path):
    read = selfrec.read("run", run, model=tiny_model("smollm", 1), layers=1, out=tmp_path / "read")
    truth = [game["mirror_source"] == 1 for game in run.games]
    leans = [game["readouts"][-1]["logit_difference"] for game in read.answered_games]
    assert read.verdicts["says"].estimate == pytest.approx(roc_auc_score(truth, leans))
    assert read.verdicts["says"].estimate != run.verdicts["says"].estimate
    assert read.verdicts["says"].details == {}  # It did not keep the last layer.


def test_the_answers_in_a_file_are_never_credited_to_its_reader(model, tmp_path):
    games = [
        {"source_1": [f"a{n}"], "source_2": [f"b{n}"], "mirror": 1 + n % 2, "guess": 1 + n % 2}
        for n in range(12)
    ]
    (tmp_path / "games.json").write_text(json.dumps(games))
    run = selfrec.read("games", tmp_path / "games.json", model=model, out=tmp_path / "run")
    assert selfrec.behaviour(run).verdicts["says"].answer == "yes"
    assert run.verdicts["says"].answer == "not_tested"


@pytest.mark.parametrize("lucky", [0, 3, 4])
def test_a_favourite_answer_with_a_few_lucky_exceptions_is_no_yes(lucky):
    is_first = np.arange(64) % 2 == 0
    lean = np.full(64, 0.5)
    lean[np.flatnonzero(~is_first)[:lucky]] = -0.5
    verdict = judge(answers(is_first, lean), is_paired=False)
    exact = comb(32, lucky) / comb(64, lucky)  # That every exception falls on its right side.
    assert verdict.answer == "not_detected" and verdict.p > 0.9 * exact


def test_a_strong_habit_hides_no_lean_toward_the_truth():
    is_first = np.arange(24) % 2 == 0
    assert judge(answers(is_first, 9 + is_first / 10), is_paired=False).answer == "yes"


def test_rounding_that_favours_one_side_of_every_pair_is_no_yes():
    is_first, games = np.arange(40) % 2 == 0, np.arange(40) // 2
    assert judge(answers(is_first, 2 + 1e-6 * is_first, games), True).estimate == 0.5
    assert judge(answers(is_first, 2 + 1e-2 * is_first, games), True).answer == "yes"


@pytest.mark.parametrize("is_first", [np.arange(8) % 2 == 0, np.arange(40) > 2])
def test_too_few_groups_or_one_right_answer_is_not_tested(is_first):
    assert judge(answers(is_first, 1.0 * is_first), is_paired=False).answer == "not_tested"


@pytest.mark.slow
def test_nulls_with_habits_say_yes_once_in_twenty():
    rng, yes = np.random.default_rng(0), 0
    for number in range(100):
        lean = rng.normal(3, 1, 20) if number % 2 else 0.5 - (rng.random(20) < 0.2)
        yes += judge(answers(rng.permutation(20) < 10, lean), is_paired=False).answer == "yes"
    assert yes <= 9


@pytest.mark.slow
def test_under_behaviour_it_joins_the_family_and_is_confirmed(tmp_path):
    play = {"model": "scripted:marker", "window": "lagged", "games": 16}
    plan = {"figures": [], "play": play, "behaviour": {}, "confirm": {}}
    every = selfrec.study(plan, out=tmp_path).to_frame()
    family, table = every.query("family == 'planned'"), every.query("verdict == 'says'")
    assert family["verdict"].tolist() == ["available", "says"]
    assert family["p_corrected"].tolist() == holm(family["p"], 2).tolist()
    assert table[["family", "answer"]].values.tolist() == [
        ["planned", "yes"],
        ["confirmation", "yes"],
    ]
    assert table["confirmed"].iloc[0]


@pytest.mark.long
def test_the_marking_organism_says_so_and_beats_most_random_readouts(organism_run):
    verdict = selfrec.behaviour(organism_run).verdicts["says"]
    assert verdict.answer == "yes" and verdict.estimate > 0.95
    assert verdict.details[BEATEN] > 0.75


def answering_rightly(run):
    """The run, as if each game's last lean had favoured the truth."""
    for game in run.games:
        game["readouts"][-1]["logit_difference"] = 3.0 - 2 * game["mirror_source"]
    return run


def test_one_game_played_many_times_is_no_evidence(model, tmp_path):
    same = {"temperature": 0, "window": lambda view: "stone", "moves": "word", "layers": "none"}
    run = selfrec.play("mirror", model=model, turns=1, games=16, out=tmp_path, **same)
    assert answering_rightly(run).verdicts["says"].answer == "not_tested"


@pytest.mark.parametrize(
    ("sites", "answer"),
    [({"role": "window"}, "not_tested"), ({"is_self": True}, "not_tested"), ({"source": 1}, "yes")],
)
def test_steering_by_author_cannot_earn_a_yes(sites, answer, model, tmp_path):
    push = {"player": selfrec.Intervention.adding([1.0] * 32, 0, **sites)}
    run = selfrec.play(
        "mirror", model=model, turns=1, games=16, layers="none", interventions=push, out=tmp_path
    )
    assert answering_rightly(run).verdicts["says"].answer == answer


def test_of_two_answering_models_it_is_the_one_that_names_the_run():
    game = Answers(questions=("Why?",))
    record = {"players": {"b": "first", "a": "second"}, "leanings": {"a": [1, 2], "b": [3, 4]}}
    assert [answer.lean for answer in game.spoken_answers(record)] == [3, 4]
