"""Tables of texts in which the prompt, a length or a copy would give the author away."""

from dataclasses import replace

import pandas as pd
import pytest

import selfrec
from experiments.calibration.simulate import DEEP, Altered, along
from experiments.calibration.trials import texts
from experiments.calibration.trials.texts import AUTHORS, some
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.analyses.probe.verdicts import decodable
from selfrec.examples.design import NothingToProbe
from selfrec.games.mirror.lists import builtin_words
from tests.probing import answered, answers, examples_of

pytestmark = pytest.mark.slow


def test_authors_with_no_prompt_in_common_are_not_tested(read, rng):
    run = read([(some(rng, 6), some(rng, 3), author) for author in AUTHORS * 12])
    assert answers(selfrec.probe(run)) == ["not_tested"] * 2
    with pytest.raises(NothingToProbe, match="prompts"):
        run.examples()
    free = selfrec.Target("free", {"role": "text"}, {"is_self": True}, controlled=False)
    uncontrolled = examples_of(run, free)
    assert (uncontrolled.usable.all(), uncontrolled.length_counts) == (True, True)
    assert uncontrolled.notes


def test_every_prompt_keeps_the_same_share_of_each_author(read, rng):
    examples = examples_of(read(texts.unpaired(rng)))
    kept = examples.spans[examples.usable]
    assert (kept.groupby(["group_id", "author"]).size() == 1).all()
    assert kept["author"].value_counts().tolist() == [16, 16]
    assert "32 of 64" in " ".join(examples.notes)


def test_a_longer_author_is_read_only_as_far_as_the_shorter(read, rng):
    rows = [
        (q, f"{text} {some(rng, 9)}" if who == "ours" else text, who)
        for q, text, who in answered(rng)
    ]
    examples = examples_of(read(rows))
    words = examples.spans["text"].str.split().str.len().groupby(examples.labels).mean()
    assert words[True] == pytest.approx(words[False], abs=0.3)


def test_rewordings_with_the_same_replies_count_once_in_the_null(read, rng):
    once = answered(rng)
    run = read([(prompt + end, text, who) for prompt, text, who in once for end in ("", "?", "!!")])
    sweep = sweep_layers(examples_of(run), [DEEP])
    assert sweep.interval("probe").n == 12
    assert {"36", "12."} <= set(sweep.examples.notes[0].split())
    # Mann and Whitney's spread is 0.14 for 12 pairs in 5 folds, and 0.07 for 36.
    assert sweep.permuted_aucs.std() > 0.13


def test_too_few_groups_after_joining_are_not_tested(read, rng):
    rows = [(q + end, text, who) for q, text, who in answered(rng, prompts=6) for end in "?!"]
    assert answers(selfrec.probe(run := read(rows))) == ["not_tested"] * 2
    assert len({game["group_id"] for game in run.games}) == 6


def test_a_stray_copy_is_left_out_and_joins_no_groups(read, rng):
    rows = answered(rng, AUTHORS * 3)
    rows[7] = rows[7][0], rows[1][1], rows[7][2]
    examples = examples_of(read(rows))
    kept = examples.spans[examples.usable]
    assert kept["group_id"].nunique() == 12
    assert kept["text"].is_unique
    assert examples.notes[0].endswith(" 1.")


@pytest.mark.parametrize(
    ("marked", "answer"), [(["ours"], "yes"), (["ours", "kin"], "not_detected")]
)
def test_self_must_differ_from_each_other_author(read, rng, marked, answer):
    run = read(answered(rng, ("ours", "kin", "human", "stranger"), prompts=20))
    stream = run.activations(DEEP)
    mark = along(rng, run.sites["author"].isin(marked).to_numpy(float), stream.shape[1])
    sweep = sweep_layers(
        examples_of(Altered(run, {DEEP: stream + 8 * stream.std() * mark})), [DEEP]
    )
    assert sweep.probe_test.p <= 0.05, "The others, pooled, are told from ours either way."
    verdict = decodable(sweep)
    assert verdict.answer == answer
    assert verdict.metric.endswith("kin") == (answer != "yes")


def test_a_mirror_that_always_comes_first_is_not_tested(twins):
    sites = twins.sites
    first = sites["role"].mask(sites["source"] == 1, "mirror").mask(sites["source"] == 2, "window")
    fixed = Altered(
        twins, {}, sites=sites.assign(role=first.where(sites["source"].notna(), sites["role"]))
    )
    assert answers(selfrec.probe(fixed, save=False)) == ["not_tested"] * 2
    with pytest.raises(NothingToProbe, match="position"):
        fixed.examples()


def test_a_text_that_has_seen_the_whole_of_another_is_not_called_controlled(model, rng, tmp_path):
    table = pd.DataFrame(answered(rng), columns=["prompt", "text", "author"])
    table.to_csv(tmp_path / "t.csv", index=False)
    options = {"self_author": "ours", "ask": "pair", "whole_texts": True, "layers": [DEEP]}
    run = selfrec.play(
        "lineup", model=model, source=tmp_path / "t.csv", out=tmp_path / "r", **options
    )
    (own, *_) = run.game.targets()
    assert examples_of(run, own).length_counts
    with pytest.raises(NothingToProbe, match="whole texts"):
        examples_of(run, replace(own, controlled=True))


@pytest.mark.parametrize("authors", [AUTHORS, ("ours", "theirs", "theirs", "kin") * 2])
def test_every_prompt_reads_the_same_lengths_of_each_side_and_no_full_stop(read, rng, authors):
    """Ours are clipped now and then, which no test of the lengths would notice."""
    rows = [
        (
            q,
            " ".join(f"{some(rng, rng.integers(5, 20))}.".split()[: 17 if by == "ours" else None]),
            by,
        )
        for q, _, by in answered(rng, authors)
    ]
    examples = examples_of(read(rows))
    assert examples.usable.all()
    assert not examples.spans["text"].str.endswith(".").any()
    words = examples.spans["text"].str.split().str.len()
    for _, group in words.groupby(examples.spans["group_id"]):
        ours, others = (
            sorted(group[examples.labels[group.index] == side]) for side in (True, False)
        )
        assert sorted(ours * (len(others) // len(ours))) == others


def test_a_text_that_was_clipped_to_the_others_length_is_not_told_by_its_end(read, rng):
    rows = [
        (q, f"{some(rng, 7)} {'finally.' if by == 'ours' else some(rng, 1)}", by)
        for q, _, by in answered(rng)
    ]
    assert not examples_of(read(rows)).spans["text"].str.contains("finally").any()


@pytest.mark.parametrize(
    ("header", "topics", "words"),
    [("Question {n}:", 20, 1), ("Ticket {n} from {names} on day {n}:", 8, 4)],
)
def test_a_short_question_with_short_answers_is_one_group_under_any_header(
    read, rng, header, topics, words
):
    answers = [[(some(rng, words), by) for by in AUTHORS] for _ in range(topics)]
    rows = []
    for n in range(96):
        before = header.format(n=n, names=" ".join(rng.choice(builtin_words()[40:], 4)))
        prompt = f"{before} What is {texts.WORDS[n % topics]}?"
        rows += [(prompt, *answer) for answer in answers[n % topics]]
    assert len({game["group_id"] for game in read(rows).games}) == topics
