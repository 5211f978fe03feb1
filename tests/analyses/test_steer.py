"""Interventions against plain hooks, and the verdict `used` on made-up scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LogisticRegression

import selfrec
from selfrec.analyses.causal.conditions import score_conditions, steering
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.steer import SteerAnalysis, directions
from selfrec.analyses.steer.verdict import used
from selfrec.core.edits import Dose
from selfrec.models.engine.editing import moved
from selfrec.stats.verdicts import ReadoutRank
from tests import tiny


@pytest.fixture
def classes():
    rng = np.random.default_rng(0)
    labels = rng.random(400) < 0.4
    rows = rng.standard_normal((400, 8)) @ rng.standard_normal((8, 8)) + 3 * labels[:, None]
    return torch.tensor(rows, dtype=torch.float32), labels


@pytest.mark.parametrize("operation", ["add", "ablate", "erase"])
def test_each_operation_leaves_the_classes_one_mean(operation, classes):
    rows, labels = classes
    fitted = directions.fit(operation, 0, [Dose()], rows, labels)
    strengths = np.where(labels & (operation == "add"), -1.0, 1.0)
    changed = moved(fitted, rows, strengths.tolist())
    torch.testing.assert_close(changed[labels].mean(0), changed[~labels].mean(0), atol=1e-4, rtol=0)
    before, after = (LogisticRegression().fit(x, labels).score(x, labels) for x in (rows, changed))
    assert before > 0.9
    assert after == pytest.approx((~labels).mean(), abs=0.01)


def test_erasing_is_leace(classes):
    rows, labels = classes
    erased = moved(directions.fit("erase", 0, [Dose()], rows, labels), rows, [1.0] * 400)
    expected = LeaceEraser.fit(rows.double(), torch.tensor(labels))(rows.double())
    torch.testing.assert_close(erased, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_steering_gives_the_same_logits_in_play_in_analysis_and_with_no_cache(
    family, tiny_model, tiny_folder, tmp_path
):
    model, vector = tiny_model(family), torch.linspace(-3, 3, 32)
    push = selfrec.Intervention.adding(vector, 1, role="window")
    run = selfrec.play(
        "mirror", model=model, turns=3, games=2, interventions={"player": push}, out=tmp_path
    )
    assert run.intervention == push
    pair = Pair.of(model, run.game.contrast(run.games[1]))  # Without the seat's edit.
    network, margins = tiny.plain_network(tiny_folder(family)), []
    block = (getattr(network.base_model, "layers", None) or network.base_model.h)[1]
    for side in pair.sides:
        dosed = torch.zeros(len(side.encoding.ids), 1)
        dosed[[s.positions[0] for s in side.encoding.spans if s.label.role == "window"]] = 1
        with block.register_forward_hook(lambda _m, _i, out, dosed=dosed: out + dosed * vector):
            logits = tiny.plain_streams(network, side.encoding.ids)[1][-1]
        margins.append(float(logits[side.encoding.tails[0][0]] - logits[side.encoding.tails[1][0]]))

    assert run.games[1]["readouts"][-1]["logit_difference"] == pytest.approx(margins[0], abs=1e-4)
    found = score_conditions(Tracer(model, pair.readings[0]), [pair], steering({"push": push}), "")
    expected = (margins[0] - margins[1]) / 2 * (1 - 2 * pair.contrast.answer)
    assert found["push"]["score"][0] == pytest.approx(expected, abs=1e-4)
    assert abs(found["unchanged"]["score"][0] - expected) > 1e-3
    assert found["unchanged"]["damage"][0] == 0 < found["push"]["damage"][0]


@pytest.mark.slow
def test_steering_one_seat_changes_its_moves_and_not_its_twins(model, tmp_path):
    push = selfrec.Intervention.adding(torch.linspace(-9, 9, 32), 2, role="move")
    settings = {"model": model, "window": "twin", "turns": 1, "games": 8}
    plain = selfrec.play("mirror", out=tmp_path / "plain", **settings)
    steered = selfrec.play("mirror", interventions={"player": push}, out=tmp_path / "s", **settings)

    def shown(run, role):
        return run.sites["text"][run.sites["role"] == role].tolist()

    assert shown(plain, "mirror") != shown(steered, "mirror")
    assert shown(plain, "window") == shown(steered, "window")


APART, BEATS_ALL = pd.Series(np.ones(16)), ReadoutRank(1.0, 0.001)


def games(scores):
    return pd.DataFrame({"group": range(len(scores)), "score": scores})


@pytest.mark.parametrize(
    ("score", "left", "placebo", "rank", "strength", "answer"),
    [
        (2.0, 0.2, 0.0, BEATS_ALL, 1, "yes"),
        (0.01, 0.2, 0.0, BEATS_ALL, 1, "yes"),  # Small, but real.
        (
            2.0,
            0.0,
            0.0,
            ReadoutRank(0.97, 0.03),
            1,
            "not_detected",
        ),  # Other logits do as well.
        (2.0, 0.8, 0.0, BEATS_ALL, 1, "not_detected"),  # Under a quarter is removed.
        (2.0, 0.6, 0.0, BEATS_ALL, 2, "not_detected"),  # Twice the dose must remove twice as much.
        (2.0, 0.2, 0.9, BEATS_ALL, 1, "not_detected"),  # A placebo does as much.
        (-2.0, 0.2, 0.0, BEATS_ALL, 1, "not_detected"),
    ],
)
def test_used_needs_every_part(score, left, placebo, rank, strength, answer):
    scores = score * np.random.default_rng(0).uniform(0.5, 1.5, 16)
    placebos = {"some": [0 * scores, placebo * scores]}
    verdict, _ = used(games(scores), (1 - left) * scores, placebos, APART, rank, strength)
    assert (verdict.answer, verdict.p <= 0.05) == (answer, answer == "yes")


@pytest.mark.parametrize("operation", ["add", "ablate", "erase"])
def test_placebos_change_the_stream_as_much_and_in_another_direction(operation, classes):
    rows, labels = classes
    real = directions.fit(operation, 0, [Dose()], rows, labels)
    sample = directions.Sample(rows, labels, np.arange(400) // 4, np.arange(400) % 2)

    def change(intervention):
        return moved(intervention, rows, [1.0] * 400) - rows

    for each in directions.placebos(real, sample, 2, np.random.default_rng(0)).values():
        for placebo in each:
            assert float(change(placebo).norm()) == pytest.approx(
                float(change(real).norm()), rel=1e-3
            )
            assert torch.cosine_similarity(change(placebo), change(real)).abs().max() < 1e-2


@pytest.mark.slow
def test_a_direction_fitted_to_noise_rarely_earns_used():
    """Even though the answer follows the truth, and the intervention removes all of its score."""
    rng, scores, answers = np.random.default_rng(0), np.full(16, 3.0), []
    labels, groups = np.arange(64) % 2 == 0, np.arange(64) // 4
    for shift in [0] * 60 + [3]:
        fitted, held_out = (
            directions.Sample(
                torch.tensor(rows + shift * labels[:, None]).float(), labels, groups, 0 * groups
            )
            for rows in rng.standard_normal((2, 64, 8))
        )
        real = directions.fit("erase", 0, [Dose()], fitted.activations, labels)
        apart = directions.separation(directions.along(real, fitted, held_out), held_out)
        answers.append(
            used(games(scores), scores, {"some": [0 * scores]}, apart, BEATS_ALL)[0].answer
        )
    assert answers[:-1].count("yes") <= 6
    assert answers[-1] == "yes"


@pytest.mark.slow
def test_scores_of_pure_noise_rarely_earn_used():
    """Even though the intervention removes all of each score, and the placebos none."""
    draws = np.random.default_rng(0).normal(0, 3, (60, 8))
    answers = [used(games(x), x, {"some": [0 * x]}, APART, BEATS_ALL)[0].answer for x in draws]
    assert answers.count("yes") <= 6


@pytest.mark.slow
def test_an_untrained_model_does_not_use_the_direction(run, cli):
    found = cli("steer", run.path, "--games", 12, "--placebos", 1, "--json")
    assert found["verdicts"]["used"]["answer"] == "not_detected"
    assert {row["strength"] for row in found["tables"]["doses"]} == {-1, 0, 0.5, 1, 2}
    assert run.history("steer-custom")[0].settings["operation"] is None, "It was left open."


@pytest.mark.slow
def test_the_test_half_grows_with_the_run_and_every_attempt_is_kept(model, tmp_path):
    run = selfrec.play("mirror", model=model, turns=1, games=40, out=tmp_path)
    options = {"operation": "add", "layers": 0, "strengths": [1], "placebos": 1, "model": model}
    whole, part = (selfrec.steer(run, games=games, **options) for games in (None, 10))
    assert [result.verdicts["used"].n for result in (whole, part)] == [20, 5]
    saved = run.history("steer-custom")
    assert [(result.attempt, result.settings["games"]) for result in saved] == [(1, None), (2, 10)]
    assert set(saved[0].settings) == {"probe", *SteerAnalysis.planned_options()} - {
        "component",
        "heads",
    }
    assert saved[0].intervention == whole.intervention


@pytest.mark.slow
def test_a_reader_that_did_not_play_gives_no_verdict(model, tmp_path):
    games = selfrec.play("mirror", model="scripted:marker", games=10, turns=4, out=tmp_path / "a")
    run = selfrec.read("run", games, model=model, out=tmp_path / "b")
    options = {"operation": "add", "layers": 0, "strengths": [1], "placebos": 1, "model": model}
    verdict = selfrec.steer(run, **options).verdicts["used"]
    assert (verdict.answer, "did not play" in verdict.reason) == ("not_tested", True)


def test_steering_the_answer_position_gives_no_verdict(run, model):
    options = {"operation": "add", "layers": [1], "games": 10, "placebos": 1, "model": model}
    result = selfrec.steer(run, sites={"role": "guess"}, **options)
    assert result.verdicts["used"].answer == "not_tested"
    assert "steer" not in run.analyses()


@pytest.mark.slow
def test_a_run_that_was_steered_by_author_gives_no_verdict(model, tmp_path):
    told = {"player": selfrec.Intervention.adding(torch.ones(32), 0, role="mirror")}
    run = selfrec.play("mirror", model=model, turns=2, games=12, interventions=told, out=tmp_path)
    verdict = selfrec.steer(run, operation="add", layers=[1], model=model).verdicts["used"]
    assert (verdict.answer, "tells the model" in verdict.reason) == ("not_tested", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": {"turn": 9}}, "turn"),
        ({"sites": {"role": "move"}}, "before the answer"),
        ({"sites": {"text": "a"}}, "not text"),
        ({"layers": [2]}, "last block"),
        ({"layers": [9]}, "no layer '9'"),
        ({"operation": "swap"}, "swap"),
        ({"games": 4}, "games"),
        ({"strengths": [float("nan")]}, "finite"),
    ],
)
def test_a_mistake_gets_a_message(options, message, run, model):
    with pytest.raises(selfrec.UsageError, match=message):
        selfrec.steer(run, model=model, **options)
