"""The first screen never says more than the verdicts do."""

from dataclasses import replace
from itertools import product

import pandas as pd
import pytest

import selfrec
from selfrec import Verdict
from selfrec.analyses.probe.spec import BY_LIKELIHOOD
from selfrec.core.analysis import main_questions
from selfrec.core.findings import bearing_on
from selfrec.reporting import entries as entries_module
from selfrec.reporting.answer import answers, false_alarms
from selfrec.reporting.cautions import notes_of
from selfrec.reporting.changes import changes
from selfrec.reporting.comparison import across
from selfrec.reporting.entries import Entry, Study, StudyRun
from selfrec.reporting.report import study_report
from selfrec.reporting.sections import size_of
from tests.reporting.reading import findings, markup, plain, words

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


def judged(run, exploratory=False, title=None, confirms="", **given):
    found = {
        name: Verdict(given.get(name, "not_tested"), "", estimate=0.7, exploratory=exploratory)
        for name in main_questions()
    }
    title = title or run.title
    return Entry(run, title, {}, found, StudyRun(run, title, confirms=confirms))


def whole(answer):
    claims = (claim.sentence for claim in answer.claims)
    return " ".join([answer.control, answer.headline, *claims, *answer.remarks])


def test_each_claim_is_made_exactly_when_its_verdict_is_yes(readings):
    for *each, exploratory in product(*[ANSWERS] * len(CLAIMS), (False, True)):
        given = dict(zip(CLAIMS, each, strict=True))
        (answer,) = answers([judged(readings[0], exploratory, **given)])
        yeses = {name for name in CLAIMS if given[name] == "yes"}
        assert {name for name, claim in CLAIMS.items() if claim in whole(answer)} == yeses
        assert (answer.question in yeses) == bool(yeses)
        assert (answer.question == "self_specific") >= ("self_specific" in yeses)
        is_tested = set(each) != {"not_tested"}
        assert (" shown to " in answer.headline) == (is_tested and not yeses)
        assert ("0.700" in answer.headline) == bool(answer.doubt) == bool(answer.sure) == is_tested
        assert answer.headline.startswith("Exploratory") >= bool(exploratory and yeses)
        assert whole(answer).count("(exploratory)") == exploratory * len(yeses)


def test_a_yes_in_some_runs_is_counted_and_one_crossed_test_counts_once(readings):
    runs = [judged(readings[0], title=a, decodable=a, self_specific="yes") for a in ANSWERS]
    said = {claim.question: claim.sentence for claim in answers(runs)[0].claims}
    assert "in 1 of 2 runs" in said["decodable"]
    assert said["self_specific"] == f"{CLAIMS['self_specific']}."
    (answer,) = answers([judged(readings[0], title=each, decodable=each) for each in ANSWERS])
    assert answer.headline.startswith("In some runs")


@pytest.mark.parametrize(("p", "is_lost"), [(0.3, True), (0.01, False)])
def test_the_crossed_headline_says_when_likelihood_removes_the_effect(readings, p, is_lost):
    entry = judged(readings[0], self_specific="yes")
    tables = {"advantages_over_likelihood": pd.DataFrame({"p": [0.001, p]})}
    saved = {"crossed": selfrec.Result(name="crossed", tables=tables, verdicts=entry.verdicts)}
    assert (BY_LIKELIHOOD in answers([replace(entry, saved=saved)])[0].headline) == is_lost


@pytest.mark.parametrize("again", ["yes", "not_detected"])
def test_a_confirmation_counts_only_for_what_it_repeats(readings, again):
    run = readings[0]
    unplanned = selfrec.open_run(run.path)
    first = judged(run, decodable="yes", says="not_detected")
    cell = StudyRun(unplanned, "again", {}, {"decodable": Verdict(again, "")}, confirms=run.title)
    repeat = Entry.in_study(cell, in_detail=True)
    assert [name for name, v in repeat.verdicts.items() if v.answer != "not_tested"] == [
        "decodable"
    ]
    (answer,) = answers([first, repeat])
    assert " runs" not in whole(answer)
    assert answer.headline.startswith("Not confirmed") == (again != "yes")
    assert ("On new games it held" in whole(answer)) == (again == "yes")


def test_a_visiting_readers_repeat_is_not_credited_to_the_player(readings):
    played, visitor = judged(readings[0], says="not_detected"), judged(readings[1], says="yes")
    repeat = judged(readings[0], title="again", confirms=visitor.title, says="not_detected")
    assert "new games" not in whole(answers([played, visitor, repeat])[0])


def test_a_yes_on_the_first_screen_has_its_gravest_caution_beside_it(readings, tmp_path):
    run = selfrec.open_run(readings[0].path)
    entry = cautioned(judged(run, says="yes", decodable="yes"), *bearing_on("says", ["Habit."]))
    cell = StudyRun(run, "a", verdicts=entry.verdicts)
    page = study_report(Study("Plan", [cell], ""), tmp_path / "r.html")
    assert "Habit." in words(page) and plain(markup(page)).count("Habit.") == 1


def test_a_studys_confirmation_is_named_after_its_run_and_said_to_hold(tmp_path):
    play = {"model": "scripted:marker", "moves": "word", "turns": 6, "games": 24}
    plan = {"figures": [], "play": play, "behaviour": {}, "confirm": {}}
    page = selfrec.study(plan, out=tmp_path).summary["report"]
    assert "48 games in 2 runs" in words(page) and "On new games it held." in words(page)
    assert "a word list (panel, word moves), on new games" in words(page, "verdicts")


def test_a_games_own_question_gives_the_headline_and_has_its_own_answer(readings):
    usual, other = judged(readings[0], decodable="yes"), judged(readings[0], title="b")
    found = {name: v for name, v in usual.verdicts.items() if name != "says"}
    found["introspects"] = Verdict("not_detected", "", estimate=0.5)
    both = answers([usual, replace(other, verdicts=found)])
    assert [answer.question for answer in both] == ["decodable", "introspects"]


def test_a_game_is_counted_once_however_many_models_read_it(readings, tmp_path):
    assert "2 games in 2 runs" in words(selfrec.report(readings, out=tmp_path / "r.html"))
    assert readings[1].title == "smollm-0 against a word list (panel), read by smollm-1"


def test_a_script_is_never_called_a_model(tmp_path):
    seats = {"model": "scripted:marker", "window_model": "scripted:random"}
    run = selfrec.play("mirror", window="live-theme", moves="word", games=2, out=tmp_path, **seats)
    entry = Entry.of(run, run.title)
    assert run.title == "scripted:marker against scripted:random (live-theme, word moves)"
    assert "model" not in entry.explanation.condition and "no model" in entry.control


def test_a_rewrite_leads_with_before_and_after(model, tmp_path):
    rows = "".join(f"Q{i},Text {i}!,a\nQ{i},Other {i}?,b\n" for i in range(2))
    (tmp_path / "t.csv").write_text(f"prompt,text,author\n{rows}")
    options = {"model": model, "layers": [1]}
    run = selfrec.read("texts", tmp_path / "t.csv", self_author="a", out=tmp_path / "a", **options)
    again = selfrec.read("run", run, rewrite="normalise", out=tmp_path / "b", **options)
    lost = {"decodable": Verdict("not_detected", "", estimate=0.52)}
    after = judged(again)
    entries = [replace(after, verdicts=after.verdicts | lost), judged(run, decodable="yes")]
    (answer,) = answers(entries, list(changes(entries)))
    assert [entry.run for entry in answer.arms.values()] == [run, again]
    assert answer.headline.startswith(
        "After rewriting by normalise, a probe on its activations was"
    )
    assert answer.headline.endswith("0.700 before, 0.520 after).")
    assert "difference itself was not tested" in answer.doubt

    def sure(*numbers):
        cell = StudyRun(again, after.title, differences=[Verdict("yes", "", "gap", *numbers)])
        return next(changes([replace(entries[0], planned=cell), entries[1]])).sure

    assert sure(0.18, -0.01, 0.3) == sure(-0.18, -0.3, 0.01)
    assert "0.180 (95% interval -0.010 to 0.300)" in sure(-0.18, -0.3, 0.01)


def test_a_run_that_kept_no_layers_counts_as_the_models_own(readings, model, tmp_path):
    bare = selfrec.play("mirror", model=model, turns=1, games=1, layers="none", out=tmp_path)
    (answer,) = answers(
        [judged(readings[0], says="yes"), judged(bare, title="b", says="not_detected")]
    )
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


@pytest.mark.parametrize(
    ("kind", "given", "said"),
    [
        ("marking", {"says": "yes", "used": "yes"}, "passed 2 of 2 tests"),
        ("marking", {"says": "yes", "used": "not_detected"}, "passed 1 of 2"),
        ("marking sibling", {"says": "not_detected"}, "passed 1 of 1 test"),
        ("marking sibling", {"says": "yes"}, "passed 0 of 1"),
        ("keyed", {"says": "not_detected", "beyond_surface": "yes"}, "passed 1 of 1 test"),
        ("keyed", {}, None),
    ],
)
def test_a_control_is_judged_by_the_tests_that_it_is_built_for(readings, kind, given, said):
    control = selfrec.open_run(readings[0].path)
    control.manifest.reader_model.organism = kind
    (answer,) = answers([judged(control, decodable="yes", **given)])
    assert said in answer.headline if said else "passed" not in answer.headline
    assert (answer.question == "used") == (given.get("used") == "yes")


def test_a_controls_games_are_not_counted_as_the_models(readings, scripted):
    entries = [judged(readings[0]), judged(scripted)]
    assert size_of(entries) == "2 games in 1 run, and 8 more in 1 control run"
    assert size_of(entries[1:]) == "8 games in 1 run"


def test_a_yes_that_only_the_correction_took_is_not_passed_over(readings):
    lost = Verdict("not_detected", "", estimate=0.66, p=0.2, p_uncorrected=0.01)
    far = judged(readings[0], title="far", says="not_detected", decodable="not_detected")
    near = replace(far, title="near", verdicts=far.verdicts | {"says": lost})
    assert answers([far])[0].headline.startswith("Nothing was detected")
    (answer,) = answers([far, near])
    assert answer.headline.startswith("Nothing survived the correction")
    assert answer.question == "says" and "0.660" in answer.headline
    assert "near." in answer.sure and "0.010" in answer.doubt


def cautioned(entry, *notes):
    entry.run.cautions = lambda: list(notes)
    return entry


def test_each_caution_stands_once_with_its_runs_and_its_question(readings):
    played, read = (selfrec.open_run(run.path) for run in readings)
    habit, untested = bearing_on("says", ["Habit."]), bearing_on("used", ["Idle."])
    a = cautioned(judged(played, title="a", says="yes"), "The model failed.", *habit, *untested)
    b = cautioned(judged(read, title="b"), "The player failed.")
    b.saved["crossed"] = selfrec.Result(name="crossed", verdicts=b.verdicts, notes=["a: Habit."])
    found = [(str(note), note.question) for note in notes_of([a, b])]
    assert found == [("The model failed.", ""), ("a: Habit.", "says"), ("a: Idle.", "")]


def test_a_controls_cautions_are_set_aside_only_beside_a_real_run(readings, tmp_path):
    twin = selfrec.play("mirror", model="scripted:random", window="twin", games=2, out=tmp_path)
    null = cautioned(judged(twin), "Both.", "Null.")
    real = cautioned(judged(selfrec.open_run(readings[0].path)), "Both.")
    assert [note.text for note in notes_of([null, real]) if note.is_aside] == ["Null."]
    assert [note.is_aside for note in notes_of([null])] == [False, False]


def test_what_bears_on_the_headline_stands_beside_it_and_nowhere_else(probed):
    weak = {"decodable": Verdict("yes", "Found.", "AUC", 0.6, 0.49, 0.7, p=0.04)}
    reworded = f"{probed.cautions()[0].partition('. ')[0]}. As an older release put it."
    notes = [reworded, "Possible leak."]
    probed.conclude(replace(probed.analyses()["probe"], verdicts=weak, notes=notes))
    page = selfrec.report(probed)
    assert "the evidence is weak" in words(page)
    assert "Possible leak." in words(page) and "Possible leak." in page.notes
    text = plain(markup(page))
    assert [text.count(note) for note in page.notes] == [1] * len(page.notes)
    assert "As an older release" not in text
    (habit,) = (note for note in page.notes if "answers 1 and 2" in note)
    assert habit in words(page, "analysis-behaviour")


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
    assert all(text in words(page) for text in ("was not shown to tell", "By Holm.", "It failed."))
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
