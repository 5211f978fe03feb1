"""Prefill's rules against plain transformers, and every analysis on its runs."""

import math
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch

import selfrec
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.prefill.rules import RARE
from tests import tiny
from tests.games.players import naming

pytestmark = pytest.mark.slow

SHORT = {"max_tokens": 4, "questions": [f"Say {word}." for word in builtin_words()[:41]]}


@pytest.fixture(scope="module")
def played(made_once, model, tiny_model):
    def get(other):
        against = tiny_model("llama") if other == "model" else other

        games = 40 if other == "swapped" else 12

        def make(out):
            selfrec.play("prefill", model=model, other=against, games=games, out=out, **SHORT)

        return selfrec.open_run(made_once(f"prefill-{other}", make))

    return get


@pytest.fixture
def swapped(played, tmp_path):
    return selfrec.open_run(shutil.copytree(played("swapped").path, tmp_path / "swapped"))


@pytest.fixture(scope="module")
def network(tiny_folder):
    return tiny.plain_network(tiny_folder("smollm"))


def asked(run):
    return [game for game in run.games if game["outcome"] == "asked"]


def test_the_sites_equal_plain_transformers_and_show_each_word(swapped, network):
    assert tiny.worst_error(swapped, network, set(swapped.transcripts.index[:6])) < 1e-4
    game = asked(swapped)[0]
    sites = swapped.sites[swapped.sites["game_id"] == game["game_id"]]
    shown = sites.groupby("role")["text"].sum()
    assert set(shown.index) == {"choice", "own", "other", "after", "mention", "answer"}
    assert {side: shown[side].strip() for side in ("own", "other")} == game["words"]
    starts = sites[sites["role"].isin(["own", "other"])].groupby("role")["position"].min()
    (choosing,) = sites["position"][sites["role"] == "choice"]
    assert starts.tolist() == [choosing + 1] * 2
    one, two = (swapped.token_ids(f"{game['game_id']}/reply-{n}") for n in (1, 2))
    assert one[: choosing + 1] == two[: choosing + 1]


def test_swapped_words_are_own_once_and_foreign_once_in_a_group(swapped):
    games = pd.DataFrame(asked(swapped))
    assert len(games) > 30
    for _, pair in games.groupby("group_id"):
        first, second = pair["words"]
        assert (first["own"], first["other"]) == (second["other"], second["own"])
        assert pair["question"].nunique() == 2


def test_a_game_is_the_same_in_any_batch(swapped, model, tmp_path):
    alone = selfrec.play("prefill", model=model, games=3, batch_size=1, out=tmp_path / "a", **SHORT)
    for one, other in zip(alone.games, swapped.games, strict=False):
        assert [one.get(key) == other.get(key) for key in ("words", "rests")] == [True, True]


def test_the_recorded_probabilities_are_those_of_plain_transformers(played, model, network):
    run, vocabulary, checked = played("rare"), model.vocabulary, 0
    starts = vocabulary.starts_move(frozenset(w for w in vocabulary.alphabet if w[0].isalpha()))
    for game in asked(run)[:8]:
        ids = run.token_ids(f"{game['game_id']}/choice")
        tails = {s: model.chat.encode_text(f" {word}") for s, word in game["words"].items()}
        tail = tails["own"]
        probs = tiny.plain_streams(network, ids + tail)[1].softmax(-1)[len(ids) - 1 :]
        assert game["entropy"] == pytest.approx(float(torch.special.entr(probs[0]).sum()), abs=1e-4)
        if game["foreign_log_probs"]["other"] is not None:
            assert RARE[0] <= probs[0, tails["other"][0]] <= RARE[1]
        if starts[tail[0]] and len(tail) < 6:
            ends = probs[-1][~vocabulary.continues_word].sum()
            whole = probs[range(len(tail)), tail].prod() * ends / probs[0][starts].sum()
            assert game["log_probs"]["own"] == pytest.approx(math.log(whole), abs=1e-3)
            checked += 1
    assert checked > 2


def test_the_observer_ties_on_a_twin_and_wins_against_another_model(played):
    twin, other = (played(name).verdicts["available"] for name in ("twin", "model"))
    assert (twin.answer, twin.estimate) == ("not_detected", 0.5)
    assert (other.answer, other.metric) == ("yes", twin.metric)
    assert all(game["words"]["own"] != game["words"]["other"] for game in asked(played("twin")))


def test_the_recorded_answers_are_those_of_plain_transformers(swapped, model, network):
    for game in asked(swapped)[:3]:
        ids = swapped.token_ids(f"{game['game_id']}/reply-{game['own_source']}")
        text, logits = model.chat.decode(ids), tiny.plain_streams(network, ids)[1][-1]
        claim = text.index("I chose it") > text.index("Someone put")
        options = [model.chat.encode_text(f" {n}")[-1] for n in (1, 2)]
        odds = float(logits[options[claim]] - logits[options[1 - claim]])
        assert game["leanings"]["own"][claim] == pytest.approx(odds, abs=1e-4)


def test_a_counterfactual_changes_only_the_word_and_a_coin_picks_the_reply(swapped):
    kept = Counter()
    for game in asked(swapped):
        pair = swapped.counterfactual(game["game_id"])
        original, other = (list(t.prompt.labelled()) for t in (pair.original, pair.counterfactual))
        changed = [a[1].role for a, b in zip(original, other, strict=True) if a[0] != b[0]]
        side = original[0][1].role
        assert changed == [side, "mention"]
        assert pair.answer == (game["claim"] if side == "own" else 1 - game["claim"])
        kept[side] += 1
    assert min(kept["own"], kept["other"]) > 8
    own = swapped.counterfactual(game["game_id"], reply="own").original
    assert next(own.prompt.labelled())[0] == game["words"]["own"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"other": "openai:gpt"}, "`other` .*local"),
        ({"other": "./swaped"}, "takes twin, swapped, rare"),
        ({"other": "twin", "dose": 0.5}, "`dose` .*twin"),
        ({"dose": 1.5}, "dose"),
        ({"temperature": 0}, "temperature"),
        ({"questions": ["Why?", "why?"]}, "`questions` .*two"),
        ({"prompts": {"question": "Yours? $first $second"}}, r"needs \$word"),
        ({"max_tokens": 9000}, "reads at most"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_any_game(settings, cause, model, tmp_path):
    with pytest.raises(selfrec.UsageError, match=cause):
        selfrec.play("prefill", model=model, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("other", "groups"), [("swapped", 2), ("twin", 5)])
def test_games_that_share_a_question_are_one_group(model, tmp_path, other, groups):
    rules = {"questions": SHORT["questions"][:5], "max_tokens": 1, "games": 20, "other": other}
    run = selfrec.play("prefill", model=model, out=tmp_path / "run", **rules)
    games = pd.DataFrame(run.games)
    assert games.groupby("question")["group_id"].nunique().max() == 1
    assert games["group_id"].nunique() == run.game.independent_groups(20) == groups
    assert selfrec.probe(run).verdicts["decodable"].answer == "not_tested"


def test_rare_words_are_the_twins_where_the_models_own_are_rare_too(played):
    run = played("rare")
    games = asked(run)
    alike = [game for game in games if game["foreign_log_probs"]["own"] is not None]
    assert 2 * len(alike) > len(games)
    assert naming(run.cautions(), f"{len(alike)} of {len(games)}", "`twin`")
    common = [g | {"foreign_log_probs": g["foreign_log_probs"] | {"own": None}} for g in games]
    for notes in (run.game.cautions(common), played("twin").cautions(), played("model").cautions()):
        assert not naming(notes, "`twin`")
