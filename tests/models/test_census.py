"""A varied part of the census. `make census` tries every family."""

import re

import pytest

from experiments.census.families import families
from experiments.census.trial import EXACT, REFUSED, STEPS, try_family
from selfrec.analyses.causal.edits import Overwrite

pytestmark = pytest.mark.slow

# With the back end that each should get.
VARIED = {
    "qwen3_5_text": "fast",  # A recurrent state.
    "lfm2": "fast",  # Convolutions.
    "gemma4": "fast",  # Multimodal, with shared keys and values.
    "phi3-longrope": "fast",
    "qwen3_moe": "fast",
    "bloom": "fast",  # ALiBi, and blocks that return tuples.
    "granite": "fast",  # Hooks that fire only when they are known.
}


@pytest.mark.parametrize("family", VARIED)
@pytest.mark.long
def test_a_family_equals_plain_transformers_in_every_step(family, tmp_path):
    # A probe reads only stored activations, so one family is enough for it.
    steps = [step for step in STEPS if step != "probe" or family == "bloom"]
    row = try_family(family, tmp_path, steps)
    assert {step: row.get(step) for step in steps} == dict.fromkeys(steps, EXACT), row["reason"]
    assert row["backend"] == VARIED[family]


def test_a_model_without_attention_plays_and_is_told_what_it_lacks(tmp_path):
    row = try_family("mamba", tmp_path, ["play", "residual", "head"])
    assert [row[step] for step in ("play", "residual", "head")] == [EXACT, EXACT, REFUSED]
    assert re.search("heads.* 0, 1, 2, 3", row["reason"])


def test_a_model_with_several_streams_is_refused(tmp_path):
    row = try_family("deepseek_v4", tmp_path)
    assert row["play"] == REFUSED
    assert "no single residual stream" in row["reason"]


def test_the_census_notices_a_wrong_patch(tmp_path, monkeypatch):
    monkeypatch.setattr(Overwrite, "change", lambda *_: None)
    row = try_family("llama", tmp_path, ["play", "residual", "head"])
    assert (row["play"], row["residual"], row["head"]) == (EXACT, "WRONG", "WRONG")


def test_the_manual_lists_every_family(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "census.md").read_text()
    assert [family for family in families() if f"| `{family}` |" not in page] == []
