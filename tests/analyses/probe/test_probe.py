import numpy as np
import pytest
import torch

import selfrec
from experiments.calibration.simulate import TOKENS, Altered
from tests.probing import QUICK, answers, planted

pytestmark = pytest.mark.filterwarnings("ignore:Possible leak")


def by(table, column):
    return table.set_index(column)["auc"]


@pytest.mark.parametrize(
    ("kind", "layer", "among"),
    [
        ("ridge", 0, "all"),
        pytest.param("mass-mean", 1, "1-2", marks=pytest.mark.slow),
        pytest.param("logistic", 2, "1-2", marks=pytest.mark.slow),
    ],
)
def test_a_planted_direction_is_found_at_its_layer_and_no_other(twins, kind, layer, among):
    run = planted(twins, layer, strength=4)
    direction = (run.activations(layer) - twins.activations(layer)).sum(0)
    result = selfrec.probe(run, kind=kind, layers=among, permutations=39, save=False)
    assert answers(result) == ["yes", "yes"]
    assert result.summary["best_layer"] == result.probe.layer == layer
    assert result.to_frame("layers").query("p <= 0.05")["layer"].tolist() == [str(layer)]
    assert torch.cosine_similarity(result.probe.direction, direction, dim=0) > 0.7


@pytest.mark.slow
def test_scores_by_token_turn_and_game_follow_the_planted_signal(twins):
    late = (twins.sites["role"] == "mirror") & (twins.sites["turn"] > 2)
    result = selfrec.probe(planted(twins, 1, 6, late), **QUICK)
    turns = by(result.to_frame("turns").query("model == 'probe'"), "turn")
    assert turns[[1, 2]].max() < 0.7 < 0.95 < turns[[3, 4]].min()
    accuracy = result.to_frame("game_accuracy")["accuracy"]
    assert accuracy.iloc[0] < 0.75 < 0.9 < accuracy.iloc[-1]
    tokens = result.to_frame("tokens").merge(twins.sites.assign(late=late))
    assert tokens.query("late")["score"].quantile(0.1) > tokens.query("~late")["score"].quantile(
        0.9
    )


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "answer"), [(4, "yes"), (0, "not_detected")])
def test_a_coming_marker_is_found_only_if_the_move_site_holds_it(twins, strength, answer):
    coin = np.random.default_rng(0).random(len(twins.sites)) < 0.4
    coming = (twins.sites["role"] == "move") & coin
    run = planted(twins, 1, strength, coming)
    run.sites = twins.sites.assign(marker=coming)
    assert answers(selfrec.probe(run, target="marker", layers=[1], save=False))[0] == answer


@pytest.mark.slow
def test_a_signal_that_is_only_likelihood_is_no_gain_over_likelihood(twins):
    noise = np.random.default_rng(0).standard_normal(len(twins.sites))
    logprob = (twins.sites["role"] == "mirror") * 1.5 + noise
    run = planted(twins, 1, 6, logprob)
    run.sites = twins.sites.assign(logprob=logprob)
    result = selfrec.probe(run, layers=[1], save=False)
    p = result.to_frame("gains").set_index("over")["p"]
    assert p["surface"] <= 0.05 < p["surface + likelihood"]
    assert answers(result) == ["yes", "yes"]


def test_the_controls_expose_a_probe_that_memorises_words(twins):
    """Twelve words, each with a vector of its own."""
    word = twins.sites["token_id"] % 12
    sites = twins.sites.assign(text=word.astype(str))
    run = Altered(twins, {1: torch.eye(32)[word.tolist()]}, sites=sites)
    target = selfrec.Target("even", TOKENS, {"text": ["0", "2", "4", "6", "8", "10"]})
    result = selfrec.probe(run, target=target, **QUICK)
    controls = by(result.to_frame("controls"), "control")
    assert controls["the probe"] == controls["random labels for each token type"] == 1
    assert controls["held-out token types"] == 0.5
    assert answers(result) == ["yes", "not_tested"]
    assert by(result.to_frame("comparisons"), "model")["surface"] == 1


@pytest.mark.slow
def test_the_random_reader_is_a_control_until_the_run_outgrows_it(tiny_model, tmp_path):
    settings = {"model": tiny_model("smollm", 1), "turns": 2, "out": tmp_path / "run"}
    run = selfrec.play("mirror", games=16, **settings)
    untrained = selfrec.random_reader(run, device="cpu")
    assert untrained.sites["token_id"].equals(run.sites["token_id"])
    assert not torch.allclose(untrained.activations(1), run.activations(1), atol=0.1)
    controls = by(selfrec.probe(run, layers=[1]).to_frame("controls"), "control")
    alone = selfrec.probe(untrained, layers=[1])
    assert controls["random-weight reader"] == alone.verdicts["decodable"].estimate
    assert run.game.targets()[0].question in alone.verdicts["decodable"].reason

    longer = selfrec.play("mirror", games=18, **settings)
    with pytest.warns(selfrec.SelfrecWarning, match="random_reader"):
        result = selfrec.probe(longer, layers=[1])
    assert "random-weight reader" not in set(result.to_frame("controls")["control"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["author", "guess"])
def test_a_probe_that_beats_the_ideal_observer_is_called_a_leak(twins, target):
    tells = twins.sites["mirror_source"] == 1 if target == "guess" else None
    with pytest.warns(selfrec.SelfrecWarning, match="leak") as warned:
        result = selfrec.probe(planted(twins, amounts=tells), target=target, **QUICK)
    assert str(warned[0].message) in result.notes


@pytest.mark.slow
def test_a_probe_as_good_as_the_ideal_observer_is_no_leak(run):
    result = selfrec.probe(planted(run), permutations=19)
    assert answers(result)[0] == "yes"
    assert result.notes == run.cautions()


@pytest.mark.slow
def test_only_the_games_first_target_gives_the_run_its_verdicts(run):
    selfrec.probe(run, target="guess", layers=[0])
    assert run.verdicts["decodable"].answer == "not_tested"
    result = selfrec.probe(run, layers=[0])
    assert run.verdicts["decodable"] == result.verdicts["decodable"]
    assert set(run.analyses()) == {"probe", "probe-guess"}
    assert "4 layers" in result.notes[-1]
    assert all(result.plot(chart.table).data for chart in result.charts)


@pytest.mark.slow
def test_one_seed_gives_one_result(run):
    first, again, other = (
        selfrec.probe(run, layers=[0], permutations=19, seed=s).to_dict() for s in (1, 1, 2)
    )
    assert first == again
    assert first["tables"] != other["tables"]


def test_identical_sources_are_not_tested(model, tmp_path):
    run = selfrec.play("mirror", model=model, window="echo", turns=1, games=2, out=tmp_path / "run")
    result = selfrec.probe(run)
    assert answers(result) == ["not_tested", "not_tested"]
    with pytest.raises(selfrec.UsageError, match="identical"):
        _ = result.probe


@pytest.mark.slow
def test_games_that_share_a_pool_count_as_one_when_they_are_too_few(model, tmp_path, cli):
    selfrec.play("mirror", model=model, window="own-games", turns=2, games=16, out=tmp_path / "run")
    message = cli("probe", tmp_path / "run", status=2)
    assert "4 independent groups" in message


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"kind": "svm"}, "ridge, mass-mean, logistic"),
        ({"pooling": "max"}, "first, last, mean"),
        ({"target": "mood"}, "author, guess, marker"),
        ({"layers": [9]}, "no layer"),
        ({"permutations": 5}, "`permutations`"),
        ({"target": selfrec.Target("all", TOKENS, {"planted": False})}, "two classes"),
        ({"target": selfrec.Target("odd", TOKENS, {"colour": 1})}, "no column 'colour'"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(twins, mistake, cause):
    with pytest.raises(selfrec.UsageError, match=cause):
        selfrec.probe(twins, save=False, **mistake)
