import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from selfrec import Result, UsageError, Verdict
from selfrec.core.findings import Chart

RESULT = Result(
    name="probe",
    tables={
        "moves": pd.DataFrame({"move": ["<img src=x>", "b"], "auc": [0.75, np.nan], "gain": -0.5}),
        "tokens": pd.DataFrame({"score": [1.0]}),
    },
    charts=[
        Chart("AUC", "bar", "moves", "move", "auc"),
        Chart("Gain", "bar", "moves", "move", "gain"),
    ],
    verdicts={"decodable": Verdict("yes", "It <b>tells</b>.", "AUC", 0.75, 0.6, 0.9, 32, 1e-5)},
    notes=["Mind </div>."],
)


def test_a_notebook_gets_the_verdicts_as_text_and_the_main_figure(monkeypatch):
    shown = {}
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.update(bundle))
    RESULT._ipython_display_()
    page = shown["text/html"]
    assert "AUC: 0.750 (95% interval 0.600 to 0.900), n = 32, p = 1.0e-05" in page
    assert all(text in page for text in ("&lt;img src=x&gt;", "It &lt;b&gt;", "Mind &lt;/div"))
    assert shown["application/vnd.plotly.v1+json"]["data"][0]["x"][0] == 0.75


def test_every_chart_is_a_figure_of_the_users_own():
    RESULT.plot().update_layout(title_text="Mine")
    assert RESULT.plot().layout.title.text == "AUC"
    assert RESULT.plot("Gain").data[0].x == (-0.5, -0.5)
    with pytest.raises(UsageError, match="Choose from: moves, Gain"):
        RESULT.plot("other")


def test_a_result_with_no_chart_gives_its_notes_as_the_cause():
    with pytest.raises(UsageError, match="no chart. Mind"):
        replace(RESULT, charts=[]).plot()


def test_csv_disarms_formulas_and_escapes_and_leaves_numbers_alone():
    texts = ["=1+1", " +1", "\n@SUM(A1)", "\t-2", "\r=1", "\x1b[2J", "a=b"]
    counts = pd.array([-1, None, 1, 1, 1, 1, 1])
    result = Result(name="", tables={"t": pd.DataFrame({"=x": texts, "n": counts})})
    assert result.to_csv() == (
        "'=x,n\n'=1+1,-1\n' +1,\n\"'\n@SUM(A1)\",1\n'\t-2,1\n'\\r=1,1\n\\x1b[2J,1\na=b,1\n"
    )


def test_json_is_strict_and_leaves_out_the_per_token_tables():
    printed = json.loads(json.dumps(RESULT.to_dict(), allow_nan=False))
    assert list(printed["tables"]) == ["moves"]
    assert [row["auc"] for row in printed["tables"]["moves"]] == [0.75, None]
