"""Probes of other places, with the user's estimator, and on the user's features."""

import json

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as Discriminant
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import selfrec
from experiments.calibration.simulate import Altered, along
from experiments.calibration.trials.custom import NaiveBayes
from selfrec import UsageError
from selfrec.analyses.probe.run import identify
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.places import Place
from selfrec.stats.estimators import Estimator
from tests.probing import QUICK, answers, planted

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Possible leak")]


@pytest.fixture
def inside(made_once, twins, model):
    """The twin games, with every component."""

    def read(out):
        selfrec.read("run", twins, model=model, components="all", out=out)

    return selfrec.open_run(made_once("probe-inside", read))


def test_a_signal_in_one_head_is_found_in_that_head_alone(inside):
    run = planted(inside, Place("head", 1, 2), 4)
    result = selfrec.probe(run, component="head", **QUICK | {"layers": "0-1"})
    assert answers(result) == ["yes", "yes"]
    assert (result.summary["best_layer"], result.summary["best_head"]) == (1, 2)
    found = result.to_frame().query("p <= 0.05")
    assert found[["layer", "head"]].to_numpy().tolist() == [["1", 2]]
    assert result.plot().data[0].type == "heatmap"
    assert answers(selfrec.probe(run, component="mlp", **QUICK)) == ["not_detected"] * 2


@pytest.mark.parametrize("place", [Place("mlp", 1), Place("head", 1, 3)], ids=str)
@torch.no_grad()
def test_a_saved_probe_reads_its_own_place(inside, model, place, tmp_path):
    where = {"component": place.component, "heads": place.head}
    selfrec.probe(inside, **where, **QUICK).probe.save(tmp_path / "probe")
    probe = selfrec.load_probe(tmp_path / "probe")
    assert probe.place == place
    stored = inside.activations(1, place.component, place.head)[inside.examples()["site"].tolist()]
    np.testing.assert_allclose(probe.apply(inside)["score"], probe(stored), atol=1e-4)

    seen, name = [], f"blocks.1.{'hook_mlp_out' if place.head is None else 'attn.hook_z'}"
    with model.bridge.hooks(fwd_hooks=[(name, lambda value, hook: seen.append(value.clone()))]):
        (score,) = probe.apply_to_texts(["a"], "Say a word.", model)
    last = seen[-1][0, -1] if place.head is None else seen[-1][0, -1, place.head]
    assert score == pytest.approx(float(probe(last)), abs=1e-4)


def test_an_estimator_scores_as_scikit_learn_does_on_the_table_of_examples(twins):
    run, given = planted(twins, strength=1.5), Discriminant("lsqr", shrinkage=0.3)
    result, table = selfrec.probe(run, estimator=given, **QUICK), run.examples()
    assert not hasattr(given, "coef_")
    x, y = run.activations(1)[table["site"].tolist()].numpy(), table["label"]
    assert y.equals(run.sites["role"][table.index] == "mirror")
    assert table.groupby("group")["fold"].nunique().max() == 1
    for fold in range(5):
        tested = table["fold"] == fold
        table.loc[tested, "own"] = given.fit(x[~tested], y[~tested]).decision_function(x[tested])
    cells = [rows for _, rows in table.groupby(["fold", "source"])]
    pairs = [rows["label"].sum() * (~rows["label"]).sum() for rows in cells]
    expected = np.average([roc_auc_score(c["label"], c["own"]) for c in cells], weights=pairs)
    assert result.verdicts["decodable"].estimate == pytest.approx(expected)
    tokens = result.to_frame("tokens").merge(run.sites.loc[table.index].assign(own=table["own"]))
    np.testing.assert_allclose(tokens["score"], tokens["own"], atol=1e-3)


def test_a_linear_pipeline_becomes_a_probe(twins):
    given = make_pipeline(StandardScaler(), Discriminant("lsqr", shrinkage=0.3))
    probe, table = selfrec.probe(twins, estimator=given, **QUICK).probe, twins.examples()
    x = twins.activations(1)[table["site"].tolist()]
    expected = given.fit(x.numpy(), table["label"]).decision_function(x.numpy())
    np.testing.assert_allclose(probe(x), expected, atol=1e-3)


def test_what_no_direction_shows_is_found_by_an_estimator_or_by_features(twins):
    """The Mirror's tokens lie to either side, by a coin."""
    stream = twins.activations(1)
    coin = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], len(stream))).float()
    stream[:, 5] += (
        8 * stream.std() * coin * torch.tensor(twins.sites["role"].eq("mirror").tolist())
    )
    run = Altered(twins, {1: stream})
    assert answers(selfrec.probe(run, **QUICK))[0] == "not_detected"
    curved = selfrec.probe(run, estimator=NaiveBayes(), **QUICK | {"layers": "0-1"})
    sized = selfrec.probe(run, features=lambda x, layer: x.abs().numpy(), **QUICK)
    assert answers(curved) == answers(sized) == ["yes", "yes"]
    assert curved.summary["best_layer"] == 1
    assert sized.to_frame("features")["feature"][0] == 5
    for result, cause in ((curved, "linear"), (sized, "features")):
        with pytest.raises(UsageError, match=cause):
            _ = result.probe


def test_words_that_one_head_knows_only_in_context_are_still_only_words(inside):
    rng, ids = np.random.default_rng(0), inside.sites["token_id"].to_numpy()
    trait = inside.isolated_activations(1).numpy()[inside.sites["isolated_row"]][:, 0]
    head = inside.activations(1, "head", 0)
    head += 5 * head.std() * along(rng, trait / trait.std(), head.shape[1])
    noisy = trait + 0.7 * trait.std() * rng.standard_normal(ids.max() + 1)[ids]
    positive = {"token_id": set(ids[noisy > np.median(noisy)])}
    target = selfrec.Target("words", {"role": ["mirror", "window"]}, positive)
    run = Altered(inside, {Place("head", 1, 0): head})
    result = selfrec.probe(run, target=target, component="head", heads=0, **QUICK)
    assert answers(result) == ["yes", "not_detected"]


def test_each_place_estimator_and_set_of_features_is_an_attempt(run, model, tmp_path, cli):
    read = selfrec.read("run", run, model=model, layers=[1], components="mlp", out=tmp_path / "r")

    def first(count):
        return lambda x, layer: x[:, :count]

    def attempt(**options):
        return selfrec.probe(read, permutations=19, **options).attempt

    assert attempt(estimator=DecisionTreeClassifier(max_depth=1, max_features=1)) == 1
    assert attempt(features=first(3)) == 2
    again = (ProbeSpec.of(permutations=19, features=first(count)) for count in (3, 4))
    assert [read.attempt(*identify(read, spec)) for spec in again] == [2, 3]
    assert cli("probe", read.path, "--component", "mlp", "--json")["attempt"] == 3
    assert attempt(estimator=DecisionTreeClassifier(max_depth=1, max_features=1)) == 1
    saved = [json.loads(file.read_text()) for file in (read.path / "analyses").glob("[!.]*")]
    assert len(saved) == 3  # The tree drew the same features again.


def test_estimators_that_differ_only_in_a_function_are_told_apart():
    def named(function):
        steps = FunctionTransformer(function), LogisticRegression()
        return Estimator.of(make_pipeline(*steps), 0).identify()

    assert named(lambda x: x + 1) == named(lambda x: x + 1) != named(lambda x: x + 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": LinearRegression()}, "scikit-learn classifier"),
        ({"estimator": LogisticRegression}, "Give an instance"),
        ({"estimator": FrozenEstimator(GaussianNB().fit([[0], [1]], [0, 1]))}, "frozen"),
        ({"estimator": LogisticRegression(C=-1)}, "failed on a fold"),
        ({"estimator": GaussianNB(), "kind": "logistic"}, "Give one of them"),
        ({"features": lambda x, layer: x[1:]}, "with the same tokens"),
        ({"features": lambda x, layer: x.log()}, "not finite"),
        ({"features": lambda x, layer: None}, "must return a tensor"),
        ({"features": lambda x, layer: x @ torch.randn(32, 4)}, "two results"),
        ({"heads": [1]}, "needs `component"),
        ({"component": "head", "heads": [4]}, "head must be from 0 to 3"),
        ({"component": "mlp", "layers": "embed"}, "no mlp at those layers"),
    ],
)
def test_mistakes_are_refused(inside, options, message):
    with pytest.raises(UsageError, match=message):
        selfrec.probe(inside, **QUICK | options)


def test_transfer_takes_a_place_and_an_estimator(inside):
    place = Place("head", 1, 2)
    runs = [planted(inside, place, 4), planted(inside, place, -4)]
    table = selfrec.transfer(runs, component="head", layers=[1], estimator=NaiveBayes()).to_frame()
    assert set(table["head"]) == {2}
    assert table["auc"][[0, 3]].min() > 0.9 > 0.5 > table["auc"][[1, 2]].max()
