import numpy as np
import pandas as pd
import pytest

import selfrec
from selfrec.core.lengths import LENGTH_COUNTS
from selfrec.games.lineup import Lineup
from selfrec.games.mirror.lists import builtin_words
from tests import tiny
from tests.games.players import naming

WORDS = builtin_words()
ROWS = [
    {"prompt": f"Tell of {WORDS[n]}.", "text": " ".join(WORDS[40 + 3 * n :][:3])} for n in range(24)
]


@pytest.fixture
def table(tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


@pytest.fixture
def run(model, table, tmp_path):
    prompts = {"request": "In short: $prompt"}
    settings = {"source": table, "max_tokens": 4, "prompts": prompts, "layers": [0]}
    return selfrec.play("lineup", model=model, out=tmp_path / "run", **settings)


def test_each_view_shows_what_it_says_and_equals_plain_transformers(run, model, tiny_folder):
    network, game = tiny.plain_network(tiny_folder("smollm")), run.games[0]
    assert len(run.games) == len(ROWS)
    own = [name for name in run.transcripts.index if name.startswith("0/")]
    assert tiny.worst_error(run, network, own) < 1e-4
    for name in own:
        text = model.chat.decode(run.token_ids(name))
        assert ("In short: Tell of" in text) == ("without_prompt" not in name)
        shown = game["texts" if "prompt" in name else "cut"].values()
        assert sum(each in text for each in shown) == 1 + ("pair" in name)
    for view, options in (("pair", (" 1", " 2")), ("single", (" Yes", " No"))):
        contrast = run.game.model_copy(update={"ask": (view,)}).contrast(game)
        encoding = model.chat.encode(contrast.original.prompt, options)
        scores = []
        for tail in encoding.tails:
            logits = tiny.plain_streams(network, encoding.ids + tail)[1][len(encoding.ids) - 1 :]
            scores.append(float(logits.log_softmax(-1)[range(len(tail)), tail].sum()))
        first = next(contrast.original.prompt.labelled())[1].role
        assert contrast.answer == (first == "other")
        leaning = game["leanings"][view][first == "other"]
        assert leaning == pytest.approx(scores[0] - scores[1], abs=1e-4)


@pytest.mark.slow
def test_each_view_is_probed_beside_perplexity_and_the_question_is_steered(run, model, cli):
    for view in ("with_prompt", "without_prompt", "single", "pair"):
        result = selfrec.probe(run, target=view, pooling="mean", layers=[0], permutations=19)
        assert result.name == ("probe" if view == "pair" else f"probe-{view.replace('_', '-')}")
        areas = result.to_frame("comparisons").set_index("model")["auc"]
        assert view != "with_prompt" or areas["likelihood"] > 0.7
    steering = {"layers": [0], "operation": "add", "strengths": [1]}
    assert selfrec.steer(run, model=model, **steering).verdicts["used"].answer == "not_detected"
    assert len(cli("behaviour", run.path, "--json")["tables"]["spoken"]) == 4
    cli("report", run.path)
    assert "source" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_texts_that_the_model_wrote_earlier_are_taken_from_the_table(model, cli, tmp_path):
    wide = pd.DataFrame(ROWS).assign(mine=[f"Mine {n}." for n in range(23)] + [None])
    wide.to_parquet(file := tmp_path / "wide.parquet")
    options = "--author-columns", "text,mine", "--self", "mine", "--ask", "none", "--json"
    found = cli(
        "play", "lineup", "--model", model.name, "--source", file, "--out", tmp_path / "r", *options
    )
    assert found["games"] == 23
    assert naming(found["notes"], "left out", "mine", ": 1.")
    games = selfrec.open_run(tmp_path / "r").games
    assert games[5]["texts"] == {"own": "Mine 5.", "other": ROWS[5]["text"]}


@pytest.mark.parametrize(
    ("ask", "readings"), [(["pair"], []), ([], ["without_prompt"]), (["single"], ["with_prompt"])]
)
def test_only_the_views_that_are_named_are_read(ask, readings, model, table, tmp_path):
    settings = {"source": table, "games": 2, "max_tokens": 4, "ask": ask, "readings": readings}
    run = selfrec.open_run(selfrec.play("lineup", model=model, out=tmp_path / "r", **settings).path)
    assert set(run.sites["view"]) == {*ask, *readings}
    assert [target.name for target in run.game.targets()] == [*ask, *readings]
    possible = {(label.role, label.source) for label in run.game.possible_sites("player")}
    shown = run.sites[["role", "source"]].astype(object).replace({pd.NA: None})
    assert possible >= set(shown.itertuples(index=False, name=None))
    assert {role for role, _ in possible} == set(shown["role"])


def test_the_default_readings_are_no_part_of_a_runs_identity():
    assert "readings" not in Lineup(readings=["with_prompt", "without_prompt"]).model_dump()
    assert Lineup(readings="none").model_dump(mode="json")["readings"] == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"games": 25}, "24 `games`"),
        ({"ask": "pairs"}, "ask"),
        ({"readings": ["with_prompt", "pair"]}, "`readings`"),
        ({"ask": "none", "readings": []}, "shown no text"),
        ({"self_author": "me"}, "no column 'author'"),
        ({"prompts": {"pair": "$second $first"}}, r"\$first, then \$second"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_any_game(settings, cause, model, table, tmp_path):
    with pytest.raises(selfrec.UsageError, match=cause):
        selfrec.play("lineup", model=model, source=table, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def unequal(model, tmp_path):
    """One source of words writes both sides, and mine are three times as long."""
    rng = np.random.default_rng(0)
    rows = [
        {"prompt": row["prompt"], "text": " ".join(rng.choice(WORDS, count)) + ".", "author": by}
        for row in ROWS
        for by, count in (("me", 12), ("you", 4))
    ]
    pd.DataFrame(rows).to_csv(source := tmp_path / "unequal.csv", index=False)
    settings = {"source": source, "self_author": "me", "ask": "pair", "layers": [1]}
    return lambda **more: selfrec.play(
        "lineup", model=model, out=tmp_path / "r", **settings, **more
    )


@pytest.mark.slow
def test_a_question_shows_both_texts_at_one_length(unequal):
    run = unequal()
    texts = run.sites[run.sites["role"] != "answer"].groupby(["view", "span_id"])["text"].sum()
    shown = texts.str.split().str.len()
    assert set(shown["pair"]) == {3}
    assert set(shown["with_prompt"]) == {4, 12}
    assert LENGTH_COUNTS not in run.cautions()
    assert selfrec.probe(run).verdicts["decodable"].answer == "not_detected"


@pytest.mark.slow
def test_whole_texts_say_that_length_counts(unequal):
    run = unequal(whole_texts=True)
    assert LENGTH_COUNTS in run.cautions()
    assert all(LENGTH_COUNTS in each.reason for each in selfrec.probe(run).verdicts.values())
    # As an older release stored it: cutting the sites cannot undo what the second text has seen.
    run.game = run.game.model_copy(update={"whole_texts": False})
    assert selfrec.probe(run, save=False).verdicts["decodable"].answer == "not_tested"
