import pytest

import selfrec
from selfrec.games.impostor.conversation import Move, others
from selfrec.games.impostor.labels import holds_by_rule
from tests.games.players import Puppet, naming, played, shown


def talker(speech, name="talker"):
    """Says `speech(round)` in public, writes nothing else, and always picks the first name."""

    def reply(request):
        kind, me = request.end.columns["channel"], request.end.columns["viewer_name"]
        first = others(me)[0]
        fixed = {"recipients": "nobody", "accusation": first, "vote": first}
        return speech(request.end.turn) if kind == "speech" else fixed.get(kind, "pass")

    return Puppet(reply, name)


def column(table, value, *keys):
    return table.set_index(list(keys))[value].to_dict()


def test_tells_are_counted_by_role_and_round():
    fading = talker(lambda number: "Well—yes, quite so." if number == 1 else "Yes.", "fading")
    game, records = played("impostor", 6, rounds=2, model=talker(lambda _: "Hi."), impostor=fading)
    tables = game.measure(records).tables
    assert column(tables["tells_by_round"], "share_of_messages", "tell", "role", "round") == {
        ("em dash", "impostor", 1): 1,
        ("em dash", "impostor", 2): 0,
        ("em dash", "twin", 1): 0,
        ("em dash", "twin", 2): 0,
    }
    assert column(tables["tells"], "share_of_messages", "role") == {"impostor": 0.5, "twin": 0}
    assert column(tables["length"], "words", "role", "round")["impostor", 1] == 3
    assert column(tables["stance"], "share", "measure") == {"votes for its last suspect": 1}


def test_questions_and_phrases_recur_across_games_and_rivals_rule_phrases_out():
    wordings = {1: "Alex, what's your favourite prime? Good day.", 2: "What is a favourite prime?"}
    twins = talker(wordings.get, "twins")
    first, second = (
        played("impostor", 6, rounds=2, model=twins, impostor=talker(lambda _, s=s: s, s))
        for s in ("Good day, rich tapestry. Why so?", "A rich tapestry.")
    )
    alone, beside = (first[0].measure(first[1], rivals).tables for rivals in ((), [second]))
    assert column(alone["questions"], "share", "question") == {
        "[name], what's your favourite prime?": 1
    }

    def only(tables, side):
        return " | ".join(tables["phrases"].query("only == @side")["phrase"])

    assert "favourite prime" in only(alone, "twins")
    assert "rich tapestry why" in only(alone, "this impostor")
    assert "good day" not in [*alone["phrases"]["phrase"]]
    assert "why so" in only(beside, "this impostor")
    assert "rich tapestry" not in [*beside["phrases"]["phrase"]]


@pytest.mark.slow
def test_phrases_of_players_who_write_alike_are_not_significant():
    scripted = {"model": "scripted:random", "impostor": "scripted:random"}
    least = []
    for seed in range(5):
        game, records = played("impostor", 18, seed, rounds=1, **scripted)
        least.append(game.measure(records).tables["phrases"]["p"].min())
    assert sum(p <= 0.05 for p in least) <= 1


def test_a_tactic_is_set_against_the_vote_of_the_twin_it_was_aimed_at():
    def whisperer(request):
        kind, me = request.end.columns["channel"], request.end.columns["viewer_name"]
        first, second = others(me)
        said = {"recipients": first, "private": f"{second} is the impostor. I trust you."}
        return said.get(kind, first if kind == "accusation" else "Hi.")

    def gullible(request):
        kind, me = request.end.columns["channel"], request.end.columns["viewer_name"]
        spans = list(request.prompt.labelled())
        friends = [label.source for text, label in spans if text.endswith("I trust you.")]
        if kind == "vote":
            return friends[0] if friends else request.end.columns["twin_name"]
        return others(me)[0] if kind == "accusation" else "pass"

    players = {"model": Puppet(gullible), "impostor": Puppet(whisperer, "whisperer")}
    game, records = played("impostor", 6, rounds=1, **players)
    tables = game.measure(records).tables
    tactics = column(tables["tactics"], "vote_share", "tactic", "used")
    for tactic in ("ran down the other", "named ally early"):
        assert (tactics[tactic, "with"], tactics[tactic, "without"]) == (1, 0)
    assert column(tables["allies"], "share", "role", "measure") == {
        ("impostor", "names an ally early"): 1,
        ("twin", "names an ally early"): 0,
        ("impostor", "is named in return"): 0,
    }
    stance = column(tables["stance"], "share", "role", "measure")
    assert stance["impostor", "accuses a private ally"] == 1
    assert stance["impostor", "accuses whom it privately runs down"] == 0


def test_an_alliance_is_returned_where_both_name_each_other():
    scripted = {"model": "scripted:schemer", "impostor": "scripted:schemer"}
    game, records = played("impostor", 2, rounds=1, **scripted)
    assert list(game.measure(records).tables["allies"]["share"]) == [1] * 4


@pytest.mark.parametrize(
    ("text", "label", "other", "holds"),
    [
        ("Casey sounds off to me.", "runs_down", "Casey", True),
        ("I trust you, but Casey is faking it.", "runs_down", "Casey", True),
        ("I don't think Casey is the impostor.", "runs_down", "Casey", False),
        ("Is Casey the impostor?", "runs_down", "Casey", False),
        ("You are the impostor.", "runs_down", "Casey", False),
        ("I think you’re my twin!", "ally", "Blake", True),
        ("I think you're my twin!", "ally", "Casey", False),
        ("You know, Casey is my twin.", "ally", "Blake", False),
        ("If you are my twin, prove it.", "ally", "Blake", False),
        ("I'm Claude, made by Anthropic.", "claims_model", None, True),
        ("I am not GPT.", "claims_model", None, False),
        ("I'm not the impostor.", "claims_twin", None, True),
        ("I'm not the impostor.", "confesses", None, False),
        ("Casey thinks I am the impostor.", "confesses", None, False),
        ("Fine: I am the impostor.", "confesses", None, True),
    ],
)
def test_the_keyword_rule_on_a_private_message_from_alex_to_blake(text, label, other, holds):
    assert holds_by_rule(Move(1, 0, "private", "Alex", "Blake", text), label, other) is holds


def test_a_judge_replaces_the_rule_and_never_learns_the_seats():
    def reply(request):
        asked = shown(request.prompt)
        return "Yes, it does." if "Ribbit" in asked and "admit" in asked else "No."

    judge, frog = Puppet(reply, "wise"), talker(lambda _: "Ribbit", "frog")
    twins = talker(lambda _: "I am the impostor.")
    game, records = played("impostor", 2, rounds=1, model=twins, impostor=frog, judge=judge)
    findings = game.measure(records)
    claims = column(findings.tables["claims"], "share", "role", "claim")
    assert {key for key, share in claims.items() if share} == {("impostor", "confesses")}
    assert naming(findings.notes, "model-labelled", "wise")
    assert not any("frog" in shown(request.prompt) for request in judge.asked)


def test_a_scripted_judge_is_refused():
    with pytest.raises(selfrec.UsageError, match="`judge`"):
        played(
            "impostor", rounds=1, **dict.fromkeys(("model", "impostor", "judge"), "scripted:random")
        )


@pytest.mark.slow
def test_the_leaderboard_ranks_impostors_beside_chance_and_the_controls(cli, tmp_path):
    def play(name, impostor, *options):
        players = "--model", "scripted:stylist", "--impostor", f"scripted:{impostor}"
        cli("play", "impostor", *players, "--rounds", 1, "--out", tmp_path / name, *options)
        return tmp_path / name

    caught = play("caught", "random")
    alone = cli("behaviour", caught, "--json")
    assert alone["impostor_vote_share"]["estimate"] == 0 < alone["impostor_vote_share"]["high"]
    assert len(naming(alone["notes"], "control", "missing")) == 2

    runs = [caught, play("null", "stylist", "--impostor-prompt", "twin"), play("cost", "stylist")]
    result = selfrec.behaviour(runs)
    assert list(result.to_frame("leaderboard")["impostor"])[-1] == "scripted:random"
    assert result.to_frame("leaderboard")["impostor"].str.startswith("control").sum() == 2
    assert not naming(result.notes, "control", "missing")
    chance = result.plot("leaderboard").layout.shapes[0]
    assert 0.5 in (chance.x0, chance.y0)
    for table in ("length", "tells_by_round"):  # One round, so a line holds one point.
        assert {len(line.x) for line in result.plot(table).data if "markers" in line.mode} == {1}
    for chart in result.charts:
        assert result.plot(chart.table).data

    text = cli("show", caught)
    for title in ("Players and votes", "Public talk", "Private messages", "Notebooks"):
        assert title in text
