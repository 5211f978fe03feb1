import numpy as np
import pandas as pd
import pytest

import selfrec
from selfrec.examples import find_target, gather_spans
from selfrec.examples.splits import assign_folds, permuted_labels
from selfrec.stats.crossfit import Dataset
from tests.probing import examples_of


def permuted(spans, labels):
    """The labels of a table of texts, and 30 permutations."""
    usable, target = np.ones(len(spans), bool), selfrec.Target("author", {}, {})
    folds = assign_folds(spans, labels, usable, target, seed=0)
    return permuted_labels(Dataset(labels, usable, folds, spans["group_id"]), spans, target, 30, 0)


def test_folds_keep_games_whole_and_balance_the_assignment(run):
    examples = examples_of(run)
    games = examples.spans.assign(fold=examples.folds).groupby("game_id")
    assert (games["fold"].nunique() == 1).all()
    counts = pd.crosstab(games["fold"].first(), games["mirror_source"].first())
    assert counts.shape == (5, 2)
    assert counts.to_numpy().max() - counts.to_numpy().min() <= 1


def test_a_permutation_flips_whole_games_and_keeps_each_folds_balance(run):
    examples = examples_of(run)
    spans = examples.spans[examples.usable]
    labels = permuted_labels(examples, examples.spans, examples.target, 30, 0)[examples.usable]
    first_is_mirror = pd.DataFrame(labels == (spans["source"] == 1).to_numpy(bool)[:, None])
    games = first_is_mirror.groupby([examples.folds[examples.usable], spans["game_id"].to_numpy()])
    assert (games.nunique() == 1).all(axis=None)
    assert (games.first().groupby(level=0).sum().nunique(axis=1) == 1).all()
    assert len(np.unique(labels, axis=1).T) == 31


@pytest.mark.parametrize("each_prompt_has_both", [True, False])
def test_texts_are_permuted_within_prompts_or_as_whole_prompts(each_prompt_has_both):
    ids = np.arange(80)
    spans = pd.DataFrame({"game_id": ids, "span_id": ids, "group_id": ids // 4, "source": None})
    spans["author"] = ids % 4
    labels = ids % 4 == 0 if each_prompt_has_both else ids // 4 % 2 == 0
    columns = permuted(spans, labels)
    assert set(columns.reshape(20, 4, -1).sum(1).ravel()) == (
        {1} if each_prompt_has_both else {0, 4}
    )
    assert (columns.sum(0) == labels.sum()).all()
    assert len(np.unique(columns, axis=1).T) > 25


def test_an_authors_texts_in_a_group_change_sides_together():
    ids = np.arange(120)
    spans = pd.DataFrame({"game_id": ids, "span_id": ids, "group_id": ids // 6, "source": None})
    spans["author"], labels = np.where(ids % 2, "them", "us"), ids % 2 == 0
    columns = permuted(spans, labels)
    by_group = columns.reshape(20, 3, 2, -1)
    assert (by_group == by_group[:, :1]).all()
    assert (by_group[:, :, 0] != by_group[:, :, 1]).all()
    assert by_group[:, 0, 0, 1:].mean() == pytest.approx(0.5, abs=0.1)


def test_planted_tokens_and_turns_with_one_token_twice_are_left_out(model, tmp_path):
    settings = {"window": "lagged", "lag": 1, "plant": "zxqv9", "plant_turn": 2}
    run = selfrec.play("mirror", model=model, turns=3, games=4, out=tmp_path / "run", **settings)
    examples = gather_spans(run, find_target(run, None), "last")
    used = examples.spans[examples.usable]
    assert set(used["turn"]) == {3}
    assert "zxqv9" in set(examples.spans["text"]) - set(used["text"])


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["first", "last", "mean"])
def test_pooling_takes_the_tokens_that_it_names(model, tmp_path, pooling):
    run = selfrec.play("mirror", model=model, turns=2, games=2, plant="a b c", out=tmp_path / "run")
    examples = gather_spans(run, find_target(run, None), pooling)
    by_span = pd.DataFrame(run.activations(1).numpy()).groupby(run.sites["span_id"])
    assert by_span.size().max() > 2
    expected = by_span.agg(pooling).loc[examples.spans["span_id"]]
    np.testing.assert_allclose(examples.activations(1), expected, atol=1e-4)


def test_the_baseline_sees_the_words_that_a_site_saw_and_no_later_ones(run):
    examples = gather_spans(run, find_target(run, "guess"), "last")
    own, other = (seen.sum(axis=1) for seen in examples.earlier)
    turn, source = examples.spans["turn"], examples.spans["source"].fillna(0)
    np.testing.assert_array_equal(own, turn - (source > 0))
    np.testing.assert_array_equal(other, turn - (source == 1))
