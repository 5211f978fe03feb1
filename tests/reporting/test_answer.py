"""The first screen never says more than the verdicts do."""

from dataclasses import replace
from itertools import product

import pytest

import selfrec
from selfrec import Verdict
from selfrec.core.analysis import main_questions
from selfrec.reporting import entries as entries_module
from selfrec.reporting.answer import answers, false_alarms
from selfrec.reporting.comparison import across
from selfrec.reporting.entries import Entry, Study, StudyRun
from selfrec.reporting.report import study_report
from tests.reporting.reading import findings, words

pytestmark = pytest.mark.slow

OVERVIEWS = {name: q.overview for name, q in main_questions().items() if q.overview.headline}
CLAIMS = {name: overview.yes.partition("{")[0] for name, overview in OVERVIEWS.items()}
ANSWERS = ("yes", "not_detected", "not_tested")


@pytest.fixture(scope="module")
def readings(made_once, model, tiny_model):
    """A run, and its games as another model read them."""

    def make(folder):
        run = selfrec.play("mirror", model=model, turns=1, games=2, out=folder / "played")
        selfrec.read("run", run, model=tiny_model("smollm", 1), out=folder / "read")

    return [selfrec.open_run(made_once("readings", make) / name) for name in ("played", "read")]


def judged(run, exploratory=False, **given):
    found = {
        name: Verdict(given.get(name, "not_tested"), "", estimate=0.7, exploratory=exploratory)
        for name in main_questions()
    }
    return Entry(run, run.title, {}, found, [], [])


def whole(answer):
    return " ".join([answer.control, answer.headline, *answer.sentences])


def test_each_claim_is_made_exactly_when_its_verdict_is_yes(readings):
    for *each, exploratory in product(*[ANSWERS] * len(CLAIMS), (False, True)):
        given = dict(zip(CLAIMS, each, strict=True))
        (answer,) = answers([judged(readings[0], exploratory, **given)])
        yeses = {name for name in CLAIMS if given[name] == "yes"}
        assert {name for name, claim in CLAIMS.items() if claim in whole(answer)} == yeses
        about_self = OVERVIEWS["self_specific"].headline.lower() in answer.headline.lower()
        assert about_self == ("self_specific" in yeses)
        assert answer.headline.startswith("Not ") == (not yeses)
        assert (answer.headline == "Not tested yet.") == (set(each) == {"not_tested"})
        assert answer.headline.startswith("Exploratory") == bool(exploratory and yeses)
        assert whole(answer).count("(exploratory)") == exploratory * len(yeses)


def test_a_yes_in_some_runs_is_counted_and_one_crossed_test_counts_once(readings):
    runs = [judged(readings[0], decodable=each, self_specific="yes") for each in ANSWERS]
    (answer,) = answers(runs)
    assert "in 1 of 2 runs" in next(s for s in answer.sentences if CLAIMS["decodable"] in s)
    assert f"{CLAIMS['self_specific']}." in answer.sentences
    (answer,) = answers([judged(readings[0], decodable=each) for each in ANSWERS])
    assert answer.headline.startswith("In some runs")


def test_a_run_that_kept_no_layers_counts_as_the_models_own(readings, model, tmp_path):
    bare = selfrec.play("mirror", model=model, turns=1, games=1, layers="none", out=tmp_path)
    (answer,) = answers([judged(readings[0], says="yes"), judged(bare, says="not_detected")])
    assert answer.headline.startswith("In some runs") and "in 1 of 2 runs" in whole(answer)


def test_a_reader_that_did_not_play_has_no_tokens_of_its_own(readings):
    played, visitor = answers([judged(run, decodable="yes") for run in readings])
    assert "own tokens" in whole(played) and "own tokens" not in whole(visitor)


@pytest.mark.parametrize(
    ("settings", "is_null"),
    [
        ({"window": "echo"}, True),
        ({"window": "twin"}, True),
        ({"window": "twin", "twin_own_assignment": True}, False),
        ({"window": "twin", "plant": "zx9"}, False),
    ],
)
def test_a_yes_in_an_exact_null_is_a_false_alarm_and_no_finding(settings, is_null, tmp_path):
    run = selfrec.play("mirror", model="scripted:random", games=2, out=tmp_path, **settings)
    entry = judged(run, decodable="yes")
    assert bool(false_alarms([entry])) == is_null
    assert (CLAIMS["decodable"] in whole(answers([entry])[0])) != is_null


def test_an_organism_is_called_a_control_and_comes_after_the_models(readings):
    control = selfrec.open_run(readings[0].path)
    control.manifest.reader_model.organism = "keyed"
    first, last = answers([judged(control, self_specific="yes"), judged(readings[1])])
    assert (first.control, first.headline) == ("", "Not tested yet.")
    assert last.control.startswith("Positive control")


def test_a_caution_names_its_runs_unless_it_is_about_them_all(readings):
    entry = judged(readings[0])
    runs = [
        replace(entry, title=t, cautions=["Both.", *own]) for t, own in (("a", []), ("b", ["B."]))
    ]
    assert [(c.runs, c.text) for c in answers(runs)[0].cautions] == [("", "Both."), ("b", "B.")]


def test_what_qualifies_a_yes_comes_before_the_cautions_about_the_games(readings):
    entry = replace(judged(readings[0]), cautions=["Habit."], qualifications=["Leak."])
    weak = replace(entry, verdicts=entry.verdicts | {"decodable": Verdict("yes", "", low=0.49)})
    assert [answers([each])[0].cautions[0].text for each in (entry, weak)] == ["Habit.", "Leak."]
    assert "the evidence is weak" in whole(answers([weak])[0])


def test_a_study_shows_its_corrected_answer_beside_the_attempt_that_it_judged(probed, tmp_path):
    saved = probed.analyses()["probe"]
    yes = Verdict("yes", "It was found.", "AUC", 0.7, 0.6, 0.8, p=0.001)
    planned = probed.conclude(replace(saved, verdicts={"decodable": yes}, settings={"seed": 1}))
    later = {"decodable": replace(yes, estimate=0.9)}
    probed.conclude(replace(saved, verdicts=later, settings={"seed": 2}, notes=["A later look."]))
    probed.conclude(
        selfrec.Result(name="probe-guess", analysis="probe", verdicts={"decodable": yes})
    )
    lost = replace(planned.verdicts["decodable"], answer="not_detected", reason="Lost.", p=0.2)
    cell = StudyRun(probed, "cell", verdicts={"decodable": lost})
    page = study_report(
        Study("Plan", [cell], "By Holm.", notes=["It failed."]), tmp_path / "r.html"
    )

    assert page.verdicts["decodable"].answer == "not_detected"
    assert all(text in words(page) for text in ("Not detected.", "By Holm.", "It failed."))
    (corrected, table), *_, (unplanned, _) = findings(page, "analysis-probe")
    assert corrected == "Lost." and "0.200" in table and "p before correction 0.001" in table
    assert "A later look." not in words(page, "analysis-probe")
    assert "It is not in the plan" in unplanned
    assert "Yes exploratory" in words(page, "analysis-probe")


def test_a_grid_is_drawn_along_its_settings_and_every_run_has_a_verdict_and_a_command(
    scripted, tmp_path, monkeypatch
):
    monkeypatch.setattr(entries_module, "MOST_IN_DETAIL", 2)
    grid = list(product("xy", ("panel", "twin", "lagged"), (0, 1, 2)))
    cells = [
        StudyRun(
            scripted,
            f"cell {i}",
            dict(zip(("model", "window", "seed"), values, strict=True)),
            judged(scripted).verdicts
            | {"decodable": Verdict(ANSWERS[i % 2], "", "AUC", i / 100, 0, 1)},
        )
        for i, values in enumerate(grid)
    ]
    result = across(study := Study("Plan", cells, ""))
    assert result.to_frame("main").query("answer == 'yes'")["runs"].tolist() == [0, 0, 9, 0, 0, 0]
    points = {
        (trace.name, panel.text, place): value
        for figure in [result.plot("decodable")]
        for i, trace in enumerate(figure.data)
        for panel in [figure.layout.annotations[i // 2]]
        for place, value in zip(trace.y, trace.x, strict=True)
    }
    assert points == {
        (model, f"window: {window}", f"seed: {seed}"): i / 100
        for i, (model, window, seed) in enumerate(grid)
    }
    page = study_report(study, tmp_path / "report.html")
    assert words(page, "runs").count("selfrec play mirror") == len(cells)
    assert "cell 17" in words(page, "verdicts") and "first 2 runs" in words(page, "verdicts")
