"""`expectation` against scikit-learn and plain transformers, on nulls and on planted signals."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import selfrec
from selfrec.analyses.expectation.run import PENALTIES, Folds, leads
from selfrec.analyses.expectation.units import Reading, Units, line_up, word_numbers
from tests import tiny

GROUPS = np.arange(400) // 10


def noise(rng, *shape):
    return torch.tensor(rng.standard_normal(shape)).float()


def test_a_held_out_prediction_is_scikit_learns_and_never_sees_its_fold():
    rng = np.random.default_rng(0)
    x, folds = noise(rng, 400, 6), Folds(GROUPS, rng)
    y = x[:, 0] + 3 + noise(rng, 400)
    tested = folds.of_row == 2

    def predicted(target):
        return folds.held_out(folds.ridge(x, target[:, None, None].expand(-1, 5, 1)))[tested, 0]

    fits = (make_pipeline(StandardScaler(), Ridge(320 * penalty)) for penalty in PENALTIES)
    expected = [each.fit(x[~tested], y[~tested]).predict(x[tested]) for each in fits]
    assert any(np.allclose(predicted(y), each, atol=1e-3) for each in expected)
    torch.testing.assert_close(predicted(y + 9 * tested), predicted(y))


def simulated(seed, knows):
    """Each log-probability is the word's own for that reader, plus a shared and a private part.

    Every stream knows its reader's view of the word. `knows` says which private parts it holds.
    """
    rng = np.random.default_rng(seed)
    words, shared, private = rng.integers(150, size=400), noise(rng, 400), noise(rng, 2, 400)

    def reading(side):
        alone = noise(rng, 150, 8)[words]
        log_probs = alone[:, 0] + shared + private[side] - 9
        known = torch.stack([shared, *(private[i] * (i in knows[side]) for i in (0, 1))], 1)
        stream = torch.cat([alone, known + noise(rng, 400, 3)], 1)
        streams = [0], lambda _: stream, [0], lambda _: alone
        return Reading("ab"[side], log_probs.numpy(), np.ones(400), *streams)

    table = pd.DataFrame({"group_id": GROUPS, "text": words.astype(str), "place": 0})
    return Units("token", table, (reading(0), reading(1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("knows", "fewest", "most"),
    [([[0], [1]], 6, 6), ([[], []], 0, 1), ([[0, 1], []], 0, 0), ([[0, 1], [0, 1]], 0, 1)],
    ids=["each its own", "neither", "one better reader", "both know both"],
)
def test_only_two_readers_who_each_know_their_own_say_yes(knows, fewest, most):
    answers = [leads(simulated(seed, knows), 0).verdicts["expectation"].answer for seed in range(6)]
    assert fewest <= answers.count("yes") <= most


def test_a_reader_that_finds_all_tokens_alike_is_not_tested():
    units = simulated(0, [[0], [1]])
    flat = replace(units.readings[0], log_probs=np.full(400, -3.0))
    found = leads(replace(units, readings=(flat, units.readings[1])), 0)
    assert found.verdicts["expectation"].answer == "not_tested"


def test_space_and_bytes_belong_to_a_word():
    pieces = ["He", "llo", " ", "w", "", "ö.\n", "\n", "A", " b"]
    assert word_numbers(pd.Series(pieces)) == [0, 0, 1, 1, 1, 1, 2, 2, 3]


def test_two_tokenizers_are_compared_word_by_word(tiny_model, tiny_folder, tmp_path):
    families, texts = ("smollm", "mistral"), ["Möbius  strips, unfolded.", "the quixotic 🪞 river"]
    rows = [
        {"prompt": f"Say {n}.", "text": f"{text} {n}", "author": author}
        for n in range(10)
        for author, text in zip("ab", texts, strict=True)
    ]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    runs = [
        selfrec.read("texts", file, model=tiny_model(name), self_author="a", out=tmp_path / name)
        for name in families
    ]
    units = line_up(runs, families, [[1], [1]], {"role": "text"}, "shown")
    assert (units.kind, units.left_out) == ("word", 0)
    assert units.table["text"].tolist() == [word for row in rows for word in row["text"].split()]
    for run, family, reading in zip(runs, families, units.readings, strict=True):
        ids, positions = run.token_ids("0/main"), run.sites.query("game_id == 0")["position"]
        streams, logits = tiny.plain_streams(tiny.plain_network(tiny_folder(family)), ids)
        whole = sum(float(logits[p - 1].log_softmax(0)[ids[p]]) for p in positions)
        assert reading.log_probs[:4].sum() == pytest.approx(whole, abs=1e-3)
        last = streams[1][positions.max()]
        torch.testing.assert_close(reading.in_context(1)[3], last, atol=1e-3, rtol=1e-3)
    assert selfrec.expectation(runs).summary == {"unit": "word", "examples": 90}
    with pytest.raises(selfrec.UsageError, match="not chosen on a side branch"):
        selfrec.expectation(runs, scored="chosen")


@pytest.mark.slow
def test_the_command_keeps_its_attempts_with_both_runs(run, tiny_model, cli, tmp_path):
    other = selfrec.read("run", run, model=tiny_model("llama"), layers=[1], out=tmp_path / "other")
    found = cli("expectation", run.path, other.path, "--json")
    assert (found["unit"], found["verdicts"]["expectation"]["n"]) == ("move", 32)
    assert selfrec.expectation([other, run]).attempt == 1
    assert selfrec.expectation([run, other], scored="shown").verdicts["expectation"].exploratory
    assert [len(each.history("expectation")) for each in (run, other)] == [2, 2]
    assert "log-probability of a" in selfrec.report(run).summary["report"].read_text()

    short = selfrec.play("mirror", model=tiny_model("llama"), games=2, out=tmp_path / "short")
    mistakes = {"Give two": [run], "Both runs": [run, run], "different games": [run, short]}
    for message, runs in mistakes.items():
        assert message in cli("expectation", *(each.path for each in runs), status=2)
