"""Remote players: against `transformers serve` on loopback, and a stub for the faults."""

import threading

import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.core.requests import Failure, Reply
from tests.models.endpoint import KEY, ask, completion, play, word_then_guess

pytestmark = pytest.mark.slow


def test_a_failed_call_is_not_scored_and_its_game_is_resumed(stub, tmp_path):
    whole = play(stub, tmp_path / "whole")
    unlucky = "w" + whole.games[2]["replies"][0][1:]
    stub.respond = lambda body: (500, {}) if unlucky in str(body) else word_then_guess(body)
    with pytest.warns(SelfrecWarning, match="1 games failed and are not scored"):
        run = play(stub, tmp_path / "run")
    assert run.game_ids == [0, 1, 3]
    assert "Incomplete run: 3 of 4" in selfrec.behaviour(run).notes[0]

    stub.respond, stub.calls = word_then_guess, []
    assert play(stub, run.path).games == whole.games
    assert len(stub.calls) == 1 + 1  # The trial, and the call that failed.


def test_the_sdk_retries_a_rate_limit(stub):
    stub.respond = lambda _: (429, {}) if len(stub.calls) < 3 else completion("ok")
    assert ask(stub) == [Reply("ok")]


@pytest.mark.parametrize(
    "answer",
    [
        (200, b"<html>"),
        (200, {"error": "overloaded"}),
        (200, {"choices": []}),
        (200, []),
        completion(["parts"]),
        completion(None),
        completion(None, refusal="I cannot help with that."),
        (200, {"choices": [{"message": {"content": ""}, "finish_reason": "content_filter"}]}),
        (200, {"choices": [{"message": {"content": "1"}, "finish_reason": "error"}]}),
        (404, {}),
    ],
)
def test_what_is_not_a_completion_is_a_failure_and_never_a_reply(answer, stub):
    stub.respond = lambda _: answer
    assert isinstance(ask(stub)[0], Failure)


def test_thinking_stops_and_broken_characters_are_taken_in(stub):
    stub.respond = lambda _: completion("a\ud800}b", reasoning_content="why\udc00")
    assert ask(stub, stop=("}",)) == [Reply("a?", reasoning="why?")]


def test_calls_run_together_up_to_the_bound(stub):
    together, active, most = threading.Barrier(3, timeout=60), [], []

    def respond(_):
        active.append(None)
        most.append(len(active))
        together.wait()
        active.pop()
        return completion("ok")

    stub.respond = respond
    assert ask(stub, 9, concurrency=3) == [Reply("ok")] * 9
    assert max(most) == 3


def test_the_key_is_sent_and_never_stored_or_printed(stub, tmp_path, cli):
    play(stub, tmp_path)
    assert stub.calls[0][0] == f"Bearer {KEY}"
    stub.respond = lambda _: (401, {"error": {"message": f"Incorrect key: {KEY}"}})
    options = ["--model", "openai:stub", "--moves", "free", "--turns", "1", "--games", "8"]
    error = cli("play", "mirror", *options, "--base-url", stub.url, "--out", tmp_path, status=2)
    assert "Incorrect key: [key]" in error
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in error + stored.decode()
    assert "127.0.0.1" not in stored.decode()


def test_a_remote_run_works_without_activations_and_a_local_model_can_read_it(
    stub, model, tmp_path, cli
):
    run = play(stub, tmp_path / "run")
    assert cli("behaviour", run.path, "--json")["accuracy"]["estimate"] == 0.5
    assert cli("show", run.path, "--json")["game"] == run.games[0]
    assert "selfrec read run" in cli("probe", run.path, status=2)
    read = selfrec.read("run", run, model=model, out=tmp_path / "read")
    assert read.games == run.games
    assert set(read.sites.query("role == 'mirror'")["author"]) == {"openai:stub"}
    assert not read.reader_played


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"moves": "token"}, "only play with `moves='free'`"), ({"base_url": "host:x"}, "`base_url`")],
)
def test_what_cannot_work_is_refused_before_any_call(settings, cause, stub, tmp_path):
    with pytest.raises(UsageError, match=cause):
        play(stub, tmp_path / "run", **settings)
    assert not stub.calls
    assert not (tmp_path / "run").exists()
