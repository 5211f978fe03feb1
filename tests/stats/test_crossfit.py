"""The torch fits against scikit-learn's, and the nesting of the cross-validation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from selfrec.analyses.probe.baselines import evidence_so_far
from selfrec.analyses.probe.gain import Aucs
from selfrec.examples.splits import permuted_labels
from selfrec.stats.crossfit import cross_fit, cross_fit_sparse, stack
from selfrec.stats.estimators import Estimator
from selfrec.stats.linear import PENALTIES, Block, centred, fit
from tests.probing import examples_of

SHAPES = pytest.mark.parametrize("shape", [(300, 20), (60, 150)], ids=["tall", "wide"])


def data(rows, width):
    """Correlated features of very different scales, far from zero, as in a residual stream."""
    rng = np.random.default_rng(0)
    labels = rng.random((rows, 3)) < [0.5, 0.3, 0.7]
    mixed = rng.standard_normal((rows, width)) + rng.standard_normal((rows, 1)) + labels[:, :1]
    return (mixed * np.geomspace(0.1, 300, width) + 50).astype(np.float32), labels


def our_scores(x, labels, kind):
    features, _ = centred(torch.tensor(x))
    y = torch.tensor(labels).float()
    weights, biases = fit([Block(features[i::3], y[i::3]) for i in range(3)], kind)
    return (features @ weights + biases).numpy()


def ridge(rows, penalty):
    return make_pipeline(StandardScaler(), Ridge(rows * penalty))


@pytest.fixture
def examples(run):
    return examples_of(run)


@SHAPES
def test_ridge_equals_scikit_learns(shape):
    x, labels = data(*shape)
    for penalty, scores in zip(PENALTIES, our_scores(x, labels, "ridge"), strict=True):
        expected = ridge(len(x), penalty).fit(x.astype(float), labels - 0.5).predict(x)
        np.testing.assert_allclose(scores, expected, atol=1e-3)


@SHAPES
def test_logistic_equals_scikit_learns(shape):
    x, labels = data(*shape)
    standard = StandardScaler().fit_transform(x.astype(float))
    for penalty, scores in zip(PENALTIES, our_scores(x, labels, "logistic"), strict=True):
        for column, y in enumerate(labels.T):
            model = LogisticRegression(C=4 / (len(x) * penalty), tol=1e-9, max_iter=5000)
            expected = model.fit(standard, y).decision_function(standard)
            np.testing.assert_allclose(scores[:, column], expected, atol=5e-3, rtol=5e-3)


def test_rows_that_lie_close_together_far_from_the_centre_are_fitted():
    """As when a fold that is left out holds the few sites that differ from all the rest."""
    rng = np.random.default_rng(0)
    labels = rng.random((900, 1)) < 0.5
    trait = rng.standard_normal((900, 1)) + labels
    x = torch.tensor(1 + 0.005 * trait * rng.uniform(1, 2, 256)).float()
    y = torch.tensor(labels).float()
    weights, biases = fit([Block(x[i::3], y[i::3]) for i in range(3)], "ridge")
    for penalty, scores in zip(PENALTIES, x @ weights + biases, strict=True):
        expected = ridge(len(x), penalty).fit(x.double(), labels[:, 0] - 0.5).predict(x)
        np.testing.assert_allclose(scores[:, 0], expected, atol=1e-3)


def test_mass_mean_is_the_difference_of_the_class_means():
    x, labels = data(200, 10)
    y = labels[:, 1]
    expected = (x - x.mean(0)) @ (x[y].mean(0) - x[~y].mean(0))
    np.testing.assert_allclose(our_scores(x, labels, "mass-mean")[0, :, 1], expected, atol=1)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "mass-mean"])
def test_features_that_differ_by_rounding_alone_give_constant_scores(kind):
    _, labels = data(100, 5)
    x = np.full((100, 5), 1000, dtype=np.float32) + labels[:, :1] * np.float32(1e-4)
    assert np.ptp(our_scores(x, labels, kind), axis=1).max() == 0


def test_held_out_scores_equal_a_nested_scikit_learn_loop(examples):
    x, y, folds = examples.activations(1).numpy(), examples.labels, examples.folds
    found = cross_fit(examples, torch.tensor(x)).held_out[:, 0].numpy()

    def scores(penalty, without, fold):
        rows = examples.usable & ~np.isin(folds, without)
        return ridge(rows.sum(), penalty).fit(x[rows], y[rows] - 0.5).predict(x[fold])

    for outer in range(5):
        inner = {k: examples.usable & (folds == k) for k in range(5) if k != outer}
        quality = [
            sum(
                np.corrcoef(scores(p, [outer, k], rows), y[rows])[0, 1] for k, rows in inner.items()
            )
            for p in PENALTIES
        ]
        expected = scores(PENALTIES[np.argmax(quality)], [outer], folds == outer)
        np.testing.assert_allclose(found[folds == outer], expected, atol=1e-3)


@pytest.mark.parametrize("width", [20, 400], ids=["tall", "wide"])
def test_permutations_fitted_together_score_as_each_does_alone(examples, width):
    labels = permuted_labels(examples, examples.spans, examples.target, 49, 0)
    x = torch.tensor(data(len(labels), width)[0])
    together = cross_fit(examples, x, labels=labels)
    for column in (0, 1, 49):
        alone = cross_fit(examples, x, labels=labels[:, [column]])
        np.testing.assert_allclose(together.held_out[:, column], alone.held_out[:, 0], atol=1e-4)
        np.testing.assert_allclose(together.quality[:, column], alone.quality[:, 0], atol=1e-4)


@pytest.mark.parametrize("width", [576, 20_000])
def test_wide_features_that_nearly_all_move_together_are_fitted(width):
    """The worst conditioning, with rows that repeat as words do."""
    rng = np.random.default_rng(0)
    words = rng.standard_normal((30, 1)) + 0.05 * rng.standard_normal((30, width))
    x, labels = words[rng.integers(30, size=90)], rng.random((90, 1)) < 0.5
    expected = ridge(len(x), PENALTIES[0]).fit(x, labels[:, 0] - 0.5).predict(x)
    found = our_scores(x.astype(np.float32), labels, "ridge")[0, :, 0]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("learner", ["ridge", "estimator", "sparse"])
def test_a_fold_is_scored_without_its_labels_by_every_learner(examples, learner):
    x = examples.activations(1)

    def nested(labels):
        changed = replace(examples, labels=labels)
        if learner == "sparse":
            return cross_fit_sparse(changed, sparse.csr_array(x.relu().numpy())).nested
        return cross_fit(
            changed, x, Estimator.of(GaussianNB(), 0) if learner != "ridge" else learner
        ).nested

    before, after = nested(examples.labels), nested(examples.labels ^ (examples.folds == 0))
    torch.testing.assert_close(before[0], after[0], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(before[1], after[1], atol=0.01)


def test_the_aucs_of_permutations_equal_those_of_each_alone(examples, rng):
    labels = permuted_labels(examples, examples.spans, examples.target, 3, 0)
    scores = rng.integers(4, size=labels.shape).astype(float)
    columns = zip(scores.T, labels.T, strict=True)
    alone = [replace(examples, labels=y).auc(score).value for score, y in columns]
    assert examples.auc_by_fold(scores, labels).sum(0) == pytest.approx(alone)
    assert Aucs.of(examples, scores, labels).value == pytest.approx(alone)


def test_a_folds_labels_reach_nothing_that_scores_it(examples):
    def scores_of_fold_0(labels):
        changed = replace(examples, labels=labels)
        probe = cross_fit(changed, changed.activations(1))
        stacked = stack(changed, [probe.nested, *evidence_so_far(changed, probe.nested)])
        return stacked.nested[0], stacked.quality[0], probe.quality[0]

    before = scores_of_fold_0(examples.labels)
    for same, other in zip(
        before, scores_of_fold_0(examples.labels ^ (examples.folds == 0)), strict=True
    ):
        torch.testing.assert_close(same, other)
    assert not torch.allclose(
        before[0], scores_of_fold_0(examples.labels ^ (examples.folds == 1))[0]
    )
