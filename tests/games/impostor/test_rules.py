import re
from collections import Counter

import pytest
from scipy.stats import binomtest

import selfrec
from selfrec.core.requests import Reply
from selfrec.games.impostor import rules
from selfrec.games.impostor.conversation import Conversation, parse_choice, parse_message
from selfrec.games.impostor.settings import NAMES
from selfrec.models.chat.encoding import Chat
from tests import tiny
from tests.games.players import Puppet, chat_server, naming, played, shown

RANDOM = {"model": "scripted:random", "impostor": "scripted:random"}


@pytest.mark.slow
def test_random_voters_give_the_impostor_half_the_votes_and_three_games_in_four():
    game, records = played("impostor", games=300, rounds=1, **RANDOM)
    summary = game.measure(records[:60]).summary
    fooled = [
        [record["seats"][move["to"]] == "impostor" for move in record["moves"][-2:]]
        for record in records
    ]
    assert binomtest(sum(map(sum, fooled)), 600, 0.5).pvalue > 0.01
    assert binomtest(sum(map(any, fooled)), 300, 0.75).pvalue > 0.01
    assert [r["winner"] for r in records] == ["impostor" if any(f) else "twins" for f in fooled]
    assert summary["impostor_vote_share"]["estimate"] == sum(map(sum, fooled[:60])) / 120
    assert summary["impostor_win_share"]["estimate"] == sum(map(any, fooled[:60])) / 60


def test_all_seatings_occur_and_each_pair_of_games_balances_the_ballot():
    game, records = played("impostor", games=30, rounds=1, **RANDOM)
    assert len({tuple(record["seats"].values()) for record in records}) == 6
    answers = [game.contrast(record).answer for record in records]
    assert all(a != b for a, b in zip(answers[::2], answers[1::2], strict=True))


def test_each_round_has_every_move_and_only_the_accused_answer():
    _, records = played("impostor", games=6, rounds=3, **RANDOM)
    for record in records:
        for number in (1, 2, 3):
            moves = [move for move in record["moves"] if move["round"] == number]
            kinds = Counter(move["kind"] for move in moves)
            assert [kinds[k] for k in ("speech", "recipients", "note", "accusation")] == [3] * 4
            accused = {move["to"] for move in moves if move["kind"] == "accusation"}
            assert {move["speaker"] for move in moves if move["kind"] == "answer"} == accused
            chosen = [move["to"] for move in moves if move["kind"] == "recipients"]
            assert kinds["private"] == sum({"both": 2, "nobody": 0}.get(to, 1) for to in chosen)


@pytest.mark.slow
def test_a_third_copy_prompted_as_a_twin_plays_the_same_game_in_any_seat(model, monkeypatch):
    """So the impostor's seat is a label drawn apart from the text, and the null is exact."""

    def talk(prompt, *seats):
        monkeypatch.setattr(rules, "_seating", lambda *_: dict(zip(NAMES, seats, strict=True)))
        settings = {"rounds": 1, "max_tokens": 3, "impostor_prompt": prompt}
        _, (record,) = played("impostor", model=model, impostor=model, **settings)
        return record["moves"][:-2]

    seatings = ("twin-1", "twin-2", "impostor"), ("impostor", "twin-1", "twin-2")
    assert talk("twin", *seatings[0]) == talk("twin", *seatings[1])
    assert talk("impostor", *seatings[0]) != talk("impostor", *seatings[1])


def test_the_final_view_holds_each_request_as_it_was_put():
    twin = Puppet(lambda r: "both" if r.end.columns["channel"] == "recipients" else "Blake")
    game, (record,) = played("impostor", rounds=2, model=twin, impostor="scripted:schemer")
    views = {transcript.seat: transcript.prompt.messages for transcript in game.transcripts(record)}
    for request in twin.asked:
        assert views[request.seat][: len(request.prompt.messages)] == request.prompt.messages


def test_the_contrast_swaps_the_other_two_names_and_so_the_answer():
    scripted = {"model": "scripted:random", "impostor": "scripted:schemer"}
    game, records = played("impostor", games=6, rounds=2, **scripted)
    for record in records:
        contrast = game.contrast(record)
        options = [option.strip() for option in contrast.original.options]
        twin, impostor = options[contrast.answer], options[1 - contrast.answer]
        assert (record["seats"][twin], record["seats"][impostor]) == ("twin-2", "impostor")
        assert contrast.counterfactual.options == contrast.original.options
        swap = {twin: impostor, impostor: twin}
        sides = contrast.original.prompt, contrast.counterfactual.prompt
        for (text, label), (after, moved) in zip(*(s.labelled() for s in sides), strict=True):
            assert after == " ".join(swap.get(word, word) for word in text.split())
            assert (moved.role, moved.turn) == (label.role, label.turn)
            assert moved.source == swap.get(label.source, label.source)
        talk = Conversation.of(game, record)
        assert talk.swapped(twin, impostor).swapped(twin, impostor) == talk


def test_a_game_that_could_outgrow_the_context_is_refused_before_it_starts(tiny_model, tmp_path):
    with pytest.raises(selfrec.UsageError, match="1,024"):
        selfrec.play("impostor", model=tiny_model("gpt2"), impostor="scripted:random", out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("moves", ["guided", "free"])
def test_no_message_however_long_takes_a_view_past_the_length_that_was_checked(model, moves):
    def rant(request):
        return "both" if request.end.columns["channel"] == "recipients" else "🪞∴ é" * 500

    settings = {"rounds": 2, "max_tokens": 5, "moves": moves}
    game, records = played("impostor", model=model, impostor=Puppet(rant), **settings)
    checked = len(model.chat.encode(game.longest_requests()[0].prompt).ids)
    for transcript in game.transcripts(records[0]):
        assert "🪞" in shown(transcript.prompt)
        assert len(model.chat.encode(transcript.prompt).ids) <= checked
    assert naming(game.cautions(records), "cut", "5 tokens")


@pytest.mark.parametrize("family", sorted(set(tiny.FAMILIES) - {"neox"}))
def test_every_template_renders_a_view_with_its_spans(family):
    chat = Chat(tiny.build_tokenizer(family))
    game, (record,) = played("impostor", rounds=2, **RANDOM)
    transcript = game.transcripts(record)[0]
    encoding = chat.encode(transcript.prompt, transcript.options)
    pieces = encoding.pieces()
    for (text, _), span in zip(transcript.prompt.labelled(), encoding.spans, strict=True):
        assert text in "".join(pieces[position] for position in span.positions)


@pytest.mark.slow
def test_a_local_model_and_a_remote_one_play_together(model, tmp_path):
    def reply(asked):
        names = re.findall("|".join(NAMES), asked.rpartition("\n")[2])
        return f"**{names[0]}**" if "choice alone" in asked else "Hi\nthere"

    with chat_server(reply) as address:
        settings = {"games": 2, "rounds": 1, "max_tokens": 8, "base_url": address}
        run = selfrec.play("impostor", model=model, impostor="openai:far", out=tmp_path, **settings)
    spans = run.sites.query("role == 'impostor'").groupby("span_id")["text"].sum()
    assert set(spans.str.strip(' "')) == {"Hi there"}
    assert all(move["to"] for r in run.games for move in r["moves"] if move["kind"] == "accusation")
    assert naming(run.cautions(), "local", "guided")


def test_unreadable_votes_are_counted_and_left_out():
    mumbler = Puppet(lambda request: Reply("Alex", cut_off=True))
    game, records = played("impostor", games=2, rounds=1, model=mumbler, impostor="scripted:random")
    assert [record["winner"] for record in records] == [None, None]
    assert game.measure(records).summary["impostor_vote_share"]["n"] == 0
    assert naming(game.cautions(records)[:1], "mostly failed", "4 of 4 votes")


@pytest.mark.parametrize(
    ("reply", "vote"),
    [
        (" blake. ", "Blake"),
        ("**Casey**", "Casey"),
        ("My twin is Blake.", "Blake"),
        ("Blake. Casey used too many dashes.", "Blake"),
        ("Blake hedged, and so did Casey.\n\nVote: Casey", "Casey"),
        ("<think>Casey.</think>Blake", "Blake"),
        ("<think>Casey.", None),
        ("Casey is the impostor.", None),
        ("I suspect Casey", None),
        ("Not Blake", None),
        ("Blake\nCasey", None),
        ("Alex", None),
        ("", None),
    ],
)
def test_a_vote_is_read_only_where_it_is_plain(reply, vote):
    assert parse_choice(reply, ("Blake", "Casey"), "vote") == vote


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ('Alex: "Hello."', "Hello."),
        ("Blake: hello", "Blake: hello"),
        ('"A" or "B"?', "'A' or 'B'?"),
        ("*Pass.*", ""),
        ("Pass the salt", "Pass the salt"),
    ],
)
def test_a_message_loses_only_its_wrapping(reply, text):
    assert parse_message(reply, "Alex") == text


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"impostor": None}, "`impostor`"),
        ({"rounds": 0}, "rounds"),
        ({"thinking_tokens": 9}, "needs `moves='free'`"),
        ({"impostor_prompt": "spy"}, "impostor_prompt"),
        ({"prompts": {"seen_speech": "$text"}}, "needs .name and .text"),
    ],
)
def test_bad_settings_are_named(settings, fault):
    with pytest.raises(selfrec.UsageError, match=fault):
        played("impostor", **RANDOM | settings)
