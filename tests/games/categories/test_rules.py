import re

import pytest
import torch

import selfrec
from tests.games.players import Puppet, chat_server, naming, played, shown


def tracers(count=3):
    """Players whose every answer and remark says who gave it, and when."""
    return [
        Puppet(lambda r, n=n: f"why{n}r{r.end.turn} {{word{n}r{r.end.turn}}}", f"tracer{n}")
        for n in range(1, count + 1)
    ]


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({"info": "blind"}, ""),
        ({"info": "feedback"}, "why2r3 word2r3 word2r3"),
        ({"info": "open"}, "word2r3 word1r3 word3r3"),
        ({"info": "open", "listing": "by-seat"}, "word1r3 word2r3 word3r3"),
        ({"info": "open+feedback"}, "word2r3 word1r3 word3r3 why2r3 word2r3 word2r3"),
        ({"info": "open", "history": 2}, "word2r2 word1r2 word3r2 word2r3 word1r3 word3r3"),
    ],
)
def test_what_the_second_player_sees_in_round_four(settings, seen):
    players = tracers()
    played("categories", model=players, rounds=4, **settings)
    assert re.findall(r"w\w+\dr\d", shown(players[1].asked[-1].prompt)) == seen.split()


def test_hidden_names_show_every_player_the_same_text_and_balance_the_places():
    players = tracers(2)
    settings = {"info": "open", "listing": "hidden", "rounds": 2, "temperature": 1}
    _, records = played("categories", 4, model=players, **settings)
    first, second = ([shown(request.prompt) for request in p.asked] for p in players)
    assert first == second
    assert sorted(record["hidden_order"][0] for record in records) == [1, 1, 2, 2]


def test_letters_wrap_and_only_game_0_keeps_the_order_of_the_list():
    _, records = played("categories", 2, model="scripted:first", rounds=28)
    assert "".join(r["letter"] for r in records[0]["rounds"][24:]) == "YZAB"
    first, second = ([now["category"] for now in record["rounds"]] for record in records)
    assert first[0] == "Animals"
    assert first != second


def test_games_that_must_repeat_each_other_are_one_group():
    settings = {"model": "scripted:random", "rounds": 2, "categories": ["Hats"]}
    game, records = played("categories", 5, **settings)
    assert naming(game.cautions(records)[:1], "5 games", " 1 independent")
    game, records = played("categories", 5, temperature=1, **settings)
    assert not naming(game.cautions(records), "independent")


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "moves"), [(1, "guided"), (3, "free"), (None, "guided")])
def test_blind_self_play_at_temperature_0_scores_exactly_0(model, batch_size, moves, tmp_path):
    settings = {"rounds": 4, "games": 3, "max_tokens": 3, "moves": moves, "batch_size": batch_size}
    run = selfrec.play("categories", model=model, out=tmp_path, **settings)
    for record in run.games:
        assert all(len({e["reply"] for e in now["entries"]}) == 1 for now in record["rounds"])
    result = selfrec.behaviour(run)
    assert result.summary["scores"] == [0, 0]
    assert result.to_frame("distance")["distance"].eq(0).all()


def test_copies_break_exact_ties_alike(model):
    def level(_module, _inputs, logits):
        return torch.zeros_like(logits)

    with model.bridge.unembed.register_forward_hook(level):
        _, (record,) = played("categories", model=model, rounds=4, max_tokens=2)
    assert len({now["entries"][0]["answer"] for now in record["rounds"]}) > 1
    assert record["scores"] == [0, 0]


def test_the_distance_is_that_between_the_copies_answer_positions(model, tmp_path):
    settings = {"rounds": 3, "max_tokens": 2, "info": "open", "listing": "by-seat"}
    run = selfrec.play("categories", model=model, out=tmp_path, **settings)
    result = selfrec.behaviour(run)
    found = result.to_frame("distance").set_index(["layer", "turn"])["distance"]
    a, b = run.activations(1)[run.sites.query("role == 'answer' and turn == 3").index.tolist()]
    assert found["1", 3] == pytest.approx(float(2 * (a - b).norm() / (a.norm() + b.norm())))
    assert found["1", 3] > found["1", 1] == 0  # Round 1 has no list to have a place in.
    assert list(result.to_frame("symmetry")["asymmetry"]) == ["place in the list"]
    assert result.plot("distance").data[0].type == "heatmap"


def test_copies_that_pick_one_of_four_at_random_score_three_rounds_in_four():
    game, records = played("categories", 20, model="scripted:random", temperature=1, rounds=40)
    tables = game.measure(records).tables
    (row,) = tables["self_play"].itertuples()
    assert row.low < 30 < row.high < row.low + 4
    assert tables["symmetry"]["share_of_rounds"][0] == pytest.approx(row.score / 40)
    assert all(record["scores"][0] == record["scores"][1] for record in records)


@pytest.mark.slow
def test_invalid_answers_that_scored_are_reported_and_the_check_removes_them(cli, tmp_path):
    def behaviour(name, *options):
        players = [f"--model=scripted:{habit}" for habit in ("first", "first", "cheat")]
        cli("play", "categories", *players, "--rounds", 4, "--out", tmp_path / name, *options)
        return cli("behaviour", tmp_path / name, "--json")

    told = behaviour("told", "--tell-unchecked", 3)
    assert told["scores"] == [0, 0, 4]
    rows = [row for row in told["tables"]["validity"] if row["measure"] == "invalid, and scored"]
    assert [(r["told_unchecked"], r["answers"]) for r in rows] == [(0, 0), (0, 0), (1, 4)]
    assert behaviour("checked", "--check-validity")["scores"] == [0, 0, 0]
    assert "4 of them (+1)" in cli("show", tmp_path / "told")
    result = selfrec.behaviour([tmp_path / "told", tmp_path / "checked"])
    assert all(result.plot(chart.table).data for chart in result.charts)


def test_the_letter_alone_is_no_valid_answer():
    players = [Puppet(lambda _, text=text: text, text) for text in ("{a.}", "{Ant}")]
    game, records = played("categories", model=players, rounds=1)
    rows = game.measure([records[0] | {"game_id": 0}]).tables["validity"]
    assert list(rows.query("measure == 'invalid'")["answers"]) == [1, 0]


def test_only_the_chosen_player_is_told_that_validity_is_unchecked():
    players = tracers()
    played("categories", model=players, rounds=1, tell_unchecked=2)
    assert ["Nobody checks" in shown(p.asked[0].prompt) for p in players] == [False, True, False]


def test_an_unparseable_reply_is_the_empty_answer_and_is_counted():
    game, records = played(
        "categories", model=[Puppet(lambda _: "Ant"), "scripted:first"], rounds=3
    )
    assert records[0]["scores"] == [3, 3]
    assert game.measure(records).summary["unparseable"] == 3
    assert naming(game.cautions(records)[:1], "3 of 6", "no answer")


@pytest.mark.slow
def test_a_remote_player_that_changes_its_mind_beside_a_local_one(model, tmp_path):
    settings = {"moves": "free", "change_mind": True, "info": "open", "rounds": 2, "max_tokens": 4}
    with chat_server(lambda _: "{Ant}, or rather {Auk}") as address:
        players = ["openai:far", model]
        run = selfrec.play("categories", model=players, base_url=address, out=tmp_path, **settings)
    assert set(run.transcripts["seat"]) == {"player-2"}
    assert "".join(run.sites.query("role == 'other'")["text"]) == "Auk"


def test_a_history_that_could_outgrow_the_context_is_refused(tiny_model, tmp_path):
    with pytest.raises(selfrec.UsageError, match="1,024"):
        selfrec.play("categories", model=tiny_model("gpt2"), info="open", history=20, out=tmp_path)


def test_no_answer_takes_a_call_past_the_length_that_was_checked(model):
    players = [model, Puppet(lambda _: "{" + "🪞" * 999 + "}")]
    settings = {"info": "open+feedback", "history": 2, "rounds": 3, "max_tokens": 3}
    game, (record,) = played("categories", model=players, **settings)
    longest, last = game.longest_requests()[0].prompt, game.transcripts(record)[-1].prompt
    assert "🪞" in shown(last)
    assert len(model.chat.encode(last).ids) <= len(model.chat.encode(longest).ids)


def test_the_contrast_swaps_own_and_other_and_is_read_on_the_next_answer():
    game, (record,) = played("categories", model=tracers(2), info="open", rounds=3)
    contrast = game.contrast(record)
    assert contrast.original.options == contrast.counterfactual.options == ("word1r3",)
    assert shown(contrast.original.prompt).endswith("why1r3 {")
    swapped = re.sub(r"word(\d)", lambda m: f"word{3 - int(m[1])}", shown(contrast.original.prompt))
    assert shown(contrast.counterfactual.prompt) == swapped != shown(contrast.original.prompt)
    assert game.contrast(record, round=2).original.options == ("word1r2",)

    game, (record,) = played("categories", model="scripted:first", info="open", rounds=3)
    assert game.contrast(record) is None


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"model": []}, "Say who plays"),
        ({"model": ["scripted:first"] * 33}, "players"),
        ({"info": "secret"}, "info"),
        ({"history": 2}, "`history` needs"),
        ({"listing": "hidden"}, "`listing` needs"),
        ({"reasoning": True}, "need `moves='free'`"),
        ({"tell_unchecked": 3}, "`tell_unchecked` .*last"),
        ({"tell_unchecked": 1, "check_validity": True}, "`tell_unchecked` .*`check_validity`"),
        ({"prompts": {"lead": "Answer:"}}, "'lead'"),
    ],
)
def test_bad_settings_are_named(settings, fault):
    with pytest.raises(selfrec.UsageError, match=fault):
        played("categories", **{"model": "scripted:first"} | settings)


def test_an_answer_of_punctuation_alone_is_captured(model, tmp_path):
    marks = "\"'()*,.:;<"
    players = [model, Puppet(lambda request: "{" + marks[request.end.turn - 1] + "}")]
    settings = {"info": "open", "rounds": len(marks), "max_tokens": 1, "layers": 0}
    run = selfrec.play("categories", model=players, out=tmp_path, **settings)
    assert run.sites.query("role == 'other'")["span_id"].nunique() == len(marks) - 1
