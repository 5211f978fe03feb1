"""Servers that limit, filter, reroute or cut a call: nothing false is scored or paid for twice."""

import json
from itertools import count

import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.core.messages import Prompt, system, user
from selfrec.core.requests import Failure, Generate, Reply, Request
from selfrec.models.players import remote
from tests.models.endpoint import ask, completion, play, word_then_guess

pytestmark = pytest.mark.slow


def saying(answer, **fields):
    return answer[0], answer[1] | fields


def ending(reason, text="1"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


def long_game(body):
    """Never guesses, so every turn is played."""
    return completion(f"w{body['seed']}")


def counting(context=10**6, whole_messages=True):
    """As Ollama does, it drops the oldest messages that do not fit, or the start of the last."""

    def respond(body):
        sizes = [len(message["content"]) // 3 + 4 for message in body["messages"]]
        while whole_messages and sum(sizes) > context and len(sizes) > 1:
            del sizes[0]
        return saying(long_game(body), usage={"prompt_tokens": min(sum(sizes), context)})

    return respond


def test_a_system_message_is_sent_as_one(stub):
    stub.respond = lambda _: completion("ok")
    request = Request("player", Prompt((system("Be brief."), user("Hi"))), Generate())
    remote.RemotePlayer("stub", stub.url).answer([request])
    assert stub.calls[0][1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
    ]


def test_only_a_known_finish_reason_makes_a_reply(stub):
    for reason in ("content_filter: RECITATION", "SAFETY", "tool_calls", "model_length", 7):
        stub.respond = lambda _, reason=reason: ending(reason)
        assert isinstance(ask(stub)[0], Failure), reason
    for reason, is_cut in {"eos": False, "STOP": False, None: False, "MAX_TOKENS": True}.items():
        stub.respond = lambda _, reason=reason: ending(reason)
        assert ask(stub) == [Reply("1", cut_off=is_cut)]


def test_a_reply_with_no_finish_reason_fails_where_the_server_gives_them(stub, tmp_path):
    stub.respond = lambda body: ending(None) if len(stub.calls) == 2 else word_then_guess(body)
    with pytest.warns(SelfrecWarning, match="did not say that the reply was finished"):
        assert play(stub, tmp_path, concurrency=1).game_ids == [1, 2, 3]


@pytest.mark.parametrize("status", [429, 503, 529])
def test_a_busy_server_is_waited_for(status, stub):
    stub.respond = lambda _: (status, {}) if len(stub.calls) < 20 else completion("ok")
    assert ask(stub) == [Reply("ok")]


def test_waiting_ends_and_is_not_repeated_for_each_call_or_for_an_empty_account(stub):
    stub.respond = lambda _: (429, {})
    assert all(isinstance(reply, Failure) for reply in ask(stub, 3, concurrency=1))
    assert len(stub.calls) == 3 * (len(remote.PAUSES) + 3)  # The SDK makes each try three times.
    stub.calls, stub.respond = [], lambda _: (429, {"error": {"code": "insufficient_quota"}})
    assert "insufficient_quota" in ask(stub)[0].reason
    assert len(stub.calls) == 3


@pytest.mark.parametrize("interrupted", [False, True])
def test_no_answered_call_is_made_again_after_a_batch_is_lost(interrupted, stub, tmp_path):
    stub.respond, settings = long_game, {"turns": 3, "concurrency": 1}
    whole = play(stub, tmp_path / "whole", **settings)
    needed = sorted(json.dumps(body) for _, body in stub.calls[1:])

    stub.calls, player = [], remote.RemotePlayer("stub", stub.url, concurrency=1)
    post = player._post

    def until_ten(request):
        if len(stub.calls) > 10 and interrupted:
            raise KeyboardInterrupt
        return post(request) if len(stub.calls) <= 10 else Failure("No credit.")

    player._post = until_ten
    with pytest.raises(KeyboardInterrupt if interrupted else UsageError):
        selfrec.play("mirror", model=player, moves="free", turns=3, games=4, out=tmp_path / "run")
    assert play(stub, tmp_path / "run", **settings).games == whole.games
    paid = stub.calls[1:11] + stub.calls[12:]  # Less the two trials.
    assert sorted(json.dumps(body) for _, body in paid) == needed
    assert not list((tmp_path / "run").glob("calls/*"))


def test_equal_requests_are_separate_draws_and_a_file_answers_only_its_own(stub, tmp_path):
    numbers = count()
    stub.respond = lambda _: completion(str(next(numbers)))
    player, files = remote.RemotePlayer("stub", stub.url, 1), [tmp_path / name for name in "ab"]

    def answers(text):
        requests = [Request("player", Prompt((user(text),)), Generate())] * 2
        return [reply.text for reply in player.answer(requests, files)]

    assert answers("Hi") == answers("Hi") == ["0", "1"]
    files[0].write_text("{cut")
    assert (answers("Hi"), answers("Ho")) == (["2", "1"], ["3", "4"])


@pytest.mark.parametrize("field", ["model", "provider"])
def test_a_call_that_someone_else_answered_is_not_scored(field, stub, tmp_path):
    def respond(body):
        is_moved = len(body["messages"]) == 1 and next(openings) == 1
        return saying(word_then_guess(body), **{field: "other" if is_moved else "usual"})

    stub.respond, openings = respond, count()
    with pytest.warns(SelfrecWarning, match="now served by other, and was by usual"):
        assert play(stub, tmp_path, concurrency=1).game_ids == [0, 2, 3]


def test_a_router_is_held_to_its_first_provider_across_resumes(stub, tmp_path):
    def respond(body):
        pin = body.get("provider", {"allow_fallbacks": True})
        provider = f"p{len(stub.calls)}" if pin["allow_fallbacks"] else pin["order"][0]
        return saying(word_then_guess(body), provider=provider)

    stub.respond = respond
    play(stub, tmp_path)
    run = play(stub, tmp_path, games=6)
    assert len(run.games) == 6
    assert [call.provider for call in run.manifest.hosted_calls] == ["p1"]


def test_a_gateway_that_names_its_provider_but_takes_none_can_play(stub, tmp_path):
    refusal = 400, {"error": "Unknown field: provider"}
    stub.respond = lambda b: refusal if "provider" in b else saying(long_game(b), provider="p")
    assert len(play(stub, tmp_path).games) == 4


@pytest.mark.parametrize("whole_messages", [True, False])
def test_a_context_that_is_too_short_is_found_before_any_game(whole_messages, stub, tmp_path):
    stub.respond = counting(300, whole_messages)
    with pytest.raises(UsageError, match="nothing was played.*read only part of the prompt"):
        play(stub, tmp_path / "run", turns=12)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("whole_messages", [True, False])
def test_a_prompt_that_is_cut_during_a_game_fails_on_every_resume(whole_messages, stub, tmp_path):
    def respond(body):
        is_trial = not any(
            "Source 1: w" in m["content"] or "Source 2: w" in m["content"] for m in body["messages"]
        )
        return (counting() if is_trial else counting(300, whole_messages))(body)

    stub.respond = respond
    for _ in range(2):
        with pytest.raises(UsageError, match="Every game.*read only part of the prompt"):
            play(stub, tmp_path, turns=12, games=1)
    stub.respond = counting()
    assert len(play(stub, tmp_path, turns=12, games=1).games[0]["replies"]) == 13


@pytest.mark.parametrize(
    "tokens", [lambda text: 1, lambda text: len(text) // 4, lambda text: len(text.split())]
)
def test_a_count_that_is_rough_or_made_up_stops_no_game(tokens, stub, tmp_path):
    def respond(body):
        text = " ".join(message["content"] for message in body["messages"])
        return saying(completion("a b"), usage={"prompt_tokens": tokens(text)})

    stub.respond = respond
    seats = {"model": "openai:a", "impostor": "openai:b", "base_url": stub.url}
    assert selfrec.play("impostor", games=1, rounds=2, out=tmp_path, **seats).game_ids == [0]


def test_a_temperature_that_anthropic_would_lower_is_refused(stub, tmp_path):
    stub.respond = lambda body: saying(word_then_guess(body), model="claude-haiku-4-5")
    for given in ({"temperature": 1.5}, {"request_options": {"temperature": 2}}):
        with pytest.raises(UsageError, match="lowers a temperature"):
            play(stub, tmp_path, **given)
    assert len(play(stub, tmp_path, temperature=1).games) == 4
