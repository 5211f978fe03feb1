"""Every section has its finding in words, beside the numbers that it cites."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import selfrec
from selfrec import stats
from selfrec.analyses.attend.spec import RANDOM, TOP
from selfrec.analyses.causal.spec import SCORE
from selfrec.analyses.steer.verdict import used
from selfrec.reporting.statements import statements_of
from selfrec.stats.verdicts import ReadoutRank
from tests.reporting import reading
from tests.stored.test_stored import V1


def faults(found):
    return [(said, missing) for said, table in found if (missing := reading.uncited(said, table))]


def said(result):
    """As the page lays them out."""
    return [
        (each.sentence, " ".join(f"{n.name} {n} {n.low} {n.high} {n.p}" for n in each.numbers))
        for each in statements_of(result)
    ]


def test_the_check_finds_a_number_that_is_not_beside_its_sentence():
    sentence = "SmolLM2-135M is best at layer 19, with 0.74 or 81%."
    assert reading.uncited(sentence, "layer 19 0.744 0.806") == []
    assert reading.uncited(sentence, "layer 18 0.746 0.816") == [19, 0.74, 0.81]


@pytest.mark.slow
def test_every_section_has_a_finding_whose_numbers_are_beside_it(analysed_page):
    sections = re.findall('<section id="(analysis-.*?)"', analysed_page.read_text())
    assert len(sections) == 8
    for section in sections:
        shown = reading.markup(analysed_page, section).partition("<details")[0]
        first = re.search("<p(.*?)>(.*?)</p>", shown, re.DOTALL)
        assert first[1] == ' class="opening"' and len(first[2].split()) > 6, section
        assert "<table" not in shown and reading.findings(analysed_page, section)
    assert faults(reading.findings(analysed_page)) == []
    assert "swap-balanced score is how far" in reading.words(analysed_page, "analysis-attend")


def test_a_run_of_the_first_release_has_its_findings(tmp_path):
    found = reading.findings(selfrec.report(shutil.copytree(V1 / "run", tmp_path / "run")))
    # Its margin was another, and it saved that nowhere but in the sentence.
    assert [missing for _, missing in faults(found)] == [[0.01]]
    assert len(found) >= 4


@pytest.mark.slow
def test_the_probes_numbers_are_those_of_its_figures(analysed_page, analysed):
    result = analysed[0].analyses()["probe"]
    by_layer, comparisons = reading.figures(analysed_page, "analysis-probe")[:2]
    decodable, _, at_best = (s for s, _ in reading.findings(analysed_page, "analysis-probe")[:3])
    lines = {t["name"]: t for t in by_layer["data"] if t["mode"] == "lines+markers"}
    at = lines["probe"]["x"].index(str(result.summary["best_layer"]))
    probe, words = (lines[name]["y"][at] for name in ("probe", "surface"))
    assert f"the probe scores {probe:.3f} and the surface baseline {words:.3f}" in at_best
    estimate = result.verdicts["decodable"].estimate
    main = reading.figures(analysed_page, "answer")[0]["data"][1]
    assert comparisons["data"][0]["x"][0] == main["x"][0] == estimate
    assert decodable == result.verdicts["decodable"].reason


@pytest.mark.parametrize(("overall", "explained"), [((0.781, 0.74), True), ((0.816, 0.803), False)])
def test_a_verdict_that_differs_from_the_figure_says_why(overall, explained):
    models = {"model": ["probe", "surface"]}
    tables = {
        "layers": pd.DataFrame({"layer": "19", **models, "auc": [0.816, 0.803]}),
        "comparisons": pd.DataFrame({**models, "auc": overall}),
    }
    ((sentence, _),) = said(selfrec.Result(name="probe", tables=tables, summary={"best_layer": 19}))
    assert "At layer 19" in sentence and "0.816" in sentence and "0.803" in sentence
    assert ("The verdicts' numbers differ" in sentence) == explained


@pytest.mark.parametrize(
    ("score", "beaten", "share", "start"),
    [
        (0, 1, 0.9, "was not shown to follow"),
        (2, 0.8, 0.9, "random read-outs follow"),
        (2, 1, 0.1, "It may remove up to"),
        (2, 1, 0.9, "more than every placebo"),
    ],
)
def test_each_sentence_of_used_has_its_numbers(score, beaten, share, start):
    groups = np.arange(12)
    scores = score + np.tile([0.31, -0.31], 6)
    before, removed = pd.DataFrame({"group": groups, "score": scores}), share * scores
    rank, apart = ReadoutRank(beaten=beaten, p=1.001 - beaten), pd.Series(np.ones(12))
    verdict, parts = used(before, removed, {"random": [0 * scores]}, apart, rank)
    dose = stats.mean(scores, groups).interval().columns("swap_balanced_score")
    real = stats.mean(removed, groups).interval().columns("removed")
    tables = {
        "doses": pd.DataFrame([{"strength": 0.0, **dose}]),
        "placebos": pd.DataFrame([{"intervention": "fitted direction", **real}]),
        "parts": parts,
    }
    found = said(selfrec.Result(name="steer", tables=tables, verdicts={"used": verdict}))
    assert start in found[0][0] and faults(found) == []
    assert ("not shown" in found[0][0].partition(". ")[0]) == (verdict.answer == "not_detected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ps", "claim"),
    [
        ([0.01, 0.2], "exceeds the controls' in head 3 of layer 1."),
        ([0.06, 0.2], "None was shown"),
        ([np.nan, np.nan], "not a tested result"),
    ],
)
def test_top_heads_are_named_and_claimed_only_where_they_pass(analysed, ps, claim):
    heads = pd.DataFrame({"layer": "1", "head": [3, 2], "excess": 0.1, "p": ps})
    saved = analysed[0].analyses()["attend"]
    summary = {"top_heads": [[1, 3], [1, 2]]}
    result = replace(saved, tables=saved.tables | {"heads": heads}, summary=summary)
    (knock_out, _), (top, _), *_ = said(result)
    assert "head 3 of layer 1 and head 2 of layer 1" in top and claim in top
    after = saved.tables["knockout"].query("heads == 'top-ranked' and knocked_out == 1")
    assert reading.uncited(str(round(after["swap_balanced_score"].item(), 3)), knock_out) == []


@pytest.mark.parametrize(("top", "is_whole"), [([0, 1], True), ([0], False)])
def test_top_heads_that_are_a_whole_layer_are_said_to_be(top, is_whole):
    heads = pd.DataFrame({"layer": ["0", "0", "1", "1"], "head": [0, 1, 0, 1], "excess": 0.1})
    summary = {"top_heads": [[1, head] for head in top]}
    ((sentence, _),) = said(selfrec.Result(name="attend", tables={"heads": heads}, summary=summary))
    assert ("every head of layer 1" in sentence) == is_whole


@pytest.mark.slow
def test_patching_leads_with_where_the_answer_comes_from(analysed, model):
    result = selfrec.patch(analysed[0], model=model, games=2, save=False)
    assert result.summary["answer_sites"] == ["guess"]
    effects = result.to_frame("effects")
    effects = effects.assign(share=1.0, effect=effects["effect"] + 9 * (effects["site"] == "guess"))
    ((sentence, _),) = said(replace(result, tables=result.tables | {"effects": effects}))
    assert re.findall('the tokens "(.*?)"', sentence).index("guess") == 3


@pytest.mark.parametrize(
    ("sign", "low", "left", "claim"),
    [
        (1, 1.5, 0.4, "none of which"),
        (-1, 1.5, 0.4, "removes 80%"),
        (1, 1.5, 1.1, "at least one of which"),
        (1, 1.5, 2.1, "were not shown"),
        (1, -0.1, 0.4, "No head can be shown"),
    ],
)
def test_the_knock_out_is_set_against_every_random_set(sign, low, left, claim):
    def row(heads, count, *values):
        score, *ends = (sign * value for value in values)
        return heads, count, score, *sorted(ends), *sorted(ends)

    columns = ["heads", "knocked_out", SCORE, "low", "high", "lowest_set", "highest_set"]
    rows = [row(TOP, 0, 2, low, 3), row(TOP, 4, left, 0, 2), row(RANDOM, 4, 1.8, 1, 2.1)]
    tables = {"knockout": pd.DataFrame(rows, columns=columns)}
    ((sentence, _),) = said(selfrec.Result(name="attend", tables=tables))
    assert claim in sentence


@pytest.mark.slow
def test_each_excess_is_the_difference_of_two_panels_of_attention(analysed):
    tables = analysed[0].analyses()["attend"].tables
    panels = tables["attention"].pivot(index="head", columns="tokens", values="attention")
    heads = tables["heads"].set_index("head").sort_index()
    moved = panels["own marker"] - panels["marker moved to the other source"]
    assert moved.tolist() == pytest.approx(heads["over_other_source"].tolist(), abs=1e-6)


@pytest.mark.slow
def test_pairs_in_the_headline_figures_keep_their_brackets(analysed_page, analysed):
    ((layer, head),) = analysed[0].analyses()["attend"].summary["top_heads"]
    assert f"top heads ({layer}, {head})" in reading.words(analysed_page, "analysis-attend")


@pytest.mark.slow
def test_files_have_names_of_their_own_and_hold_no_local_path(analysed_page, analysed):
    saved = [*reading.tables(analysed_page), *reading.figures(analysed_page)]
    assert len({each["file"] for each in saved}) == len(saved) > 50
    assert [each["file"] for each in saved if str(analysed[0].path.parents[1]) in str(each)] == []
