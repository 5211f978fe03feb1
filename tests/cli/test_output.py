import json
import subprocess
import sys

import pandas as pd
import pytest

import selfrec
from selfrec import Result, Verdict
from selfrec.cli.command import command
from selfrec.cli.output import print_problem, print_report, printing
from selfrec.core.analysis import main_questions
from selfrec.core.spec import Spec
from selfrec.core.text import heading


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("[bold]x[/bold]", "[bold]x[/bold]"),
        (":smile:", ":smile:"),
        ("\x1b[2J\x9b2J", "\\x1b[2J\\x9b2J"),
        ("a\rb\u202e", "a\\rb\\u202e"),
    ],
)
def test_text_is_printed_as_text_wherever_it_stands(capsys, text, shown):
    verdicts = {"decodable": Verdict("yes", text, text, 0.5)}
    result = Result(name="", tables={"t": pd.DataFrame({text: [text]})}, notes=[text])
    printing("t")(result)
    runs = [{"title": text, "notes": [], "verdicts": verdicts}] * 2
    print_report(Result(name="report", summary={"runs": runs, "report": text}))
    print_problem("Error", text)
    out, err = capsys.readouterr()
    # A note, a column and a cell; each run's title, reason, metric and overview row; the path.
    assert (out.count(shown), err.count(shown)) == (3 + 2 * 4 + 1, 1)


def test_a_small_number_is_never_printed_as_zero(capsys):
    verdict = Verdict("yes", "It adds.", "gain", 0.004, 0.0002, 0.008, 40, 0.00003)
    printing()(Result(name="", verdicts={"beyond_surface": verdict}))
    expected = "gain: 0.004 (95% interval 2.0e-04 to 0.008), n = 40, p = 3.0e-05"
    assert expected in capsys.readouterr().out


def test_a_cut_table_says_so(capsys):
    printing("t")(Result(name="", tables={"t": pd.DataFrame({"a" * 90: range(100, 150)})}))
    out = capsys.readouterr().out
    assert "115" in out and "116" not in out and "The first 16 of 50 rows" in out


def test_the_overview_of_several_runs_fits_80_columns(capsys):
    verdicts = dict.fromkeys(main_questions(), Verdict("not_detected", "No."))
    runs = [{"title": "SmolLM2-135M-Instruct, own-neutral", "notes": [], "verdicts": verdicts}] * 2
    print_report(Result(name="report", summary={"runs": runs, "report": "report.html"}))
    overview = capsys.readouterr().out.partition("Side by side")[2]
    assert overview.count("not_detected") == 12
    assert max(map(len, overview.splitlines())) <= 80


def test_json_has_standard_output_to_itself(capsys):
    command(Spec, lambda: print("Working") or Result(name="probe"), printing())(as_json=True)
    out, err = capsys.readouterr()
    assert (json.loads(out)["analysis"], err) == ("probe", "Working\n")


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    script = (
        "import sys, selfrec.cli\ntry: selfrec.cli.main(['--help'])\nfinally: print(*sys.modules)"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "selfrec.cli.play" in shown.stdout.split()
    assert not {"pandas", "scipy", "torch"} & set(shown.stdout.split())


@pytest.mark.parametrize("game", ["mirror", "categories"])
def test_behaviour_prints_the_tables_that_the_game_names(game, cli, tmp_path):
    run = selfrec.play(game, model="scripted:random", games=2, out=tmp_path)
    titles = set(map(str.strip, cli("behaviour", tmp_path).splitlines()))
    tables = selfrec.behaviour(run).tables
    assert [name for name in tables if heading(name) in titles] == list(run.game.printed)
    assert len(tables) > len(run.game.printed)
