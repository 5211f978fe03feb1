"""What is sent to a hosted player, the trial call, and what the run records of them."""

import json

import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.core.requests import Reply
from tests.games.players import Puppet
from tests.models.endpoint import KEY, ask, completion, play, word_then_guess

pytestmark = pytest.mark.slow


def rejecting(*fields, status=400):
    def respond(body):
        if found := [field for field in fields if field in body]:
            listed = [{"error": {"message": f'Unknown name "{found[0]}" for this model.'}}]
            return status, listed if status == 400 else {"detail": [{"loc": ["body", found[0]]}]}
        return completion("word" if len(body["messages"]) == 1 else "1")

    return respond


def sent(stub):
    return [{k: v for k, v in body.items() if k != "messages"} for _, body in stub.calls]


def test_options_differ_between_models_and_are_recorded(stub, tmp_path, cli):
    stub.respond = lambda _: (200, {"model": "a-2025", **completion("no")[1]})
    seats = ["--model", "openai:a:8b", "--impostor", "scripted:random", "--judge", "openai:judge"]
    options = ["seed=null", "top_k=-1", 'openai:a:8b:extra={"on": true}']
    judge = ["model=a:8b", "temperature=null", "reasoning_effort=none", "max_completion_tokens=900"]
    options += [f"openai:judge:{option}" for option in judge]
    flags = [word for option in options for word in ("--request-option", option)]
    small = ["--games", "1", "--rounds", "1", "--base-url", stub.url, "--out", tmp_path]
    cli("play", "impostor", *seats, *flags, *small, "--json")

    shared = {"model": "a:8b", "top_k": -1}
    twin = shared | {"temperature": 1.0, "max_tokens": 24, "extra": {"on": True}}
    judged = shared | {"reasoning_effort": "none", "max_completion_tokens": 900}
    assert sent(stub)[:3] == [twin, twin, judged]
    assert all(fields in (twin, judged) for fields in sent(stub))
    run = selfrec.open_run(tmp_path)
    recorded = [(call.sent, call.served_by) for call in run.manifest.hosted_calls]
    assert recorded == [(twin, "a-2025"), (twin, "a-2025"), (judged, "a-2025")]
    assert (
        "The temperature of openai:judge is its server's own, not the game's 0." in run.cautions()
    )


def test_the_games_top_p_is_sent_and_an_option_that_replaces_it_is_noted(stub, tmp_path):
    assert "top_p" not in str(play(stub, tmp_path / "a", top_p=0.9).cautions())
    assert {fields["top_p"] for fields in sent(stub)} == {0.9}
    with pytest.warns(SelfrecWarning, match="top_p of openai:stub is 0.5, not the game's 0.9"):
        play(stub, tmp_path / "b", top_p=0.9, request_options={"top_p": 0.5})


def test_a_model_with_other_options_is_no_third_copy(stub, tmp_path):
    stub.respond = lambda _: completion("no")
    small = {"model": "openai:a", "impostor": "openai:b", "games": 1, "rounds": 1}
    for name, more, is_copy in (("same", {}, True), ("other", {"top_k": 5}, False)):
        hosted = {"base_url": stub.url, "request_options": {"openai:b": {"model": "a", **more}}}
        run = selfrec.play("impostor", out=tmp_path / name, **small, **hosted)
        assert run.game.third_copy == is_copy


@pytest.mark.parametrize("status", [400, 422])
def test_the_trial_gives_up_our_seed_and_our_name_for_the_limit(status, stub, tmp_path):
    stub.respond = rejecting("seed", "max_tokens", status=status)
    run = play(stub, tmp_path)
    fields = {"model": "stub", "temperature": 1.0, "max_completion_tokens": 24}
    assert sent(stub)[2:] == [fields] * (1 + 4 * 2)
    assert run.manifest.hosted_calls[0].sent == fields


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (rejecting("temperature"), "'openai:judge': {'temperature': None}"),
        (rejecting("max_tokens", "max_completion_tokens"), "'max_completion_tokens': None"),
        (lambda _: (200, {"choices": [{"message": {}, "finish_reason": "length"}]}), "room"),
        (lambda _: (404, {"error": "no such model"}), "no such model"),
    ],
)
def test_a_judge_that_cannot_work_is_found_before_any_game(answer, advice, stub, tmp_path):
    stub.respond = lambda body: answer(body) if body["model"] == "judge" else completion("no")
    seats = {"model": "openai:a", "impostor": "openai:b", "judge": "openai:judge"}
    with pytest.raises(UsageError, match=advice):
        selfrec.play("impostor", **seats, base_url=stub.url, out=tmp_path / "run")
    assert [fields["model"] for fields in sent(stub)][:4] == ["a", "a", "b", "judge"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ({"error": {"code": 502, "message": "The provider is down."}}, 2),
        ({"error": "overloaded"}, 2),
        ({"choices": [{"message": {"content": "1"}, "finish_reason": "error"}]}, 2),
        ({"error": {"code": 402, "message": "No credit."}}, 1),
    ],
)
def test_an_error_inside_a_200_is_retried_as_its_status_would_be(body, calls, stub):
    stub.respond = lambda _: (200, body) if len(stub.calls) == 1 else completion("ok")
    assert (ask(stub) == [Reply("ok")]) == (calls == 2)
    assert len(stub.calls) == calls


def test_a_game_with_a_refusal_is_not_scored(stub, tmp_path):
    refusal = completion(None, refusal="I cannot help with that.")
    stub.respond = lambda body: refusal if len(stub.calls) <= 2 else word_then_guess(body)
    with pytest.warns(SelfrecWarning, match="refused to answer: I cannot help"):
        assert play(stub, tmp_path, concurrency=1).game_ids == [1, 2, 3]


def test_thinking_may_come_as_a_chunk_of_the_content(stub):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "why"}]}
    stub.respond = lambda _: completion([thought, {"type": "text", "text": "so"}])
    assert ask(stub) == [Reply("so", reasoning="why")]


def test_a_run_on_vllm_is_cautioned_until_its_sampling_is_set(stub, tmp_path):
    stub.respond = lambda body: (200, {"prompt_logprobs": None, **word_then_guess(body)[1]})
    with pytest.warns(SelfrecWarning, match="top_k=-1"):
        assert "vLLM" in str(play(stub, tmp_path / "a").cautions())
    neutral = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    run = play(stub, tmp_path / "b", request_options=neutral)
    assert "vLLM" not in str(run.cautions())


def test_a_resume_must_repeat_the_options_that_change_games(stub, tmp_path):
    play(stub, tmp_path, request_options={"top_k": 5, "user": "me"})
    for other in ({"top_k": 6}, {"top_k": 5, "seed": None}, None):
        with pytest.raises(UsageError, match="holds a different run"):
            play(stub, tmp_path, games=6, request_options=other)
    run = play(stub, tmp_path, games=6, request_options={"top_k": 5, "user": "you"})
    assert [call.sent["user"] for call in run.manifest.hosted_calls] == ["me", "you"]
    stub.calls = []
    play(stub, tmp_path, games=6, request_options={"top_k": 5})
    assert not stub.calls


def test_a_hosted_run_from_before_request_options_still_extends(stub, tmp_path):
    play(stub, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["hosted_calls"], manifest["identity"]["request_options"]
    assert manifest["identity"]["players"] == {"player": "openai:stub"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert len(play(stub, tmp_path, games=6).games) == 6


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("seed", "FIELD=VALUE"),
        ("judge:seed=null", "openai:NAME:FIELD"),
        ("openai:stud:seed=null", "does not play"),
        ("extra={on: true}", "not JSON"),
        ("top_p=NaN", "JSON values"),
        ("stream=true", "games rely on it"),
        ("model=null", "games rely on it"),
        ('extra={"api_key": "other"}', "cannot hold a key"),
        (f"user={KEY}", "cannot hold a key"),
    ],
)
def test_a_bad_option_is_refused_before_any_call(option, cause, stub, tmp_path, cli):
    settings = ["--model", "openai:stub", "--moves", "free", "--base-url", stub.url]
    error = cli(
        "play", "mirror", *settings, "--request-option", option, "--out", tmp_path, status=2
    )
    assert cause in " ".join(error.split())
    assert KEY not in error
    assert not stub.calls


def test_options_without_a_hosted_model_are_refused(tmp_path):
    with pytest.raises(UsageError, match="need a hosted model"):
        selfrec.play("categories", model=Puppet(str), request_options={"top_k": 1}, out=tmp_path)


def test_a_resume_is_refused_if_another_model_now_answers_to_the_name(stub, tmp_path):
    stub.respond = lambda body: (200, {"model": "stub-may", **word_then_guess(body)[1]})
    play(stub, tmp_path)
    stub.respond = lambda body: (200, {"model": "stub-june", **word_then_guess(body)[1]})
    with pytest.raises(UsageError, match="now served by stub-june, and was by stub-may"):
        play(stub, tmp_path, games=6)
    assert selfrec.open_run(tmp_path).manifest.games == 4


@pytest.mark.parametrize("text", ["[THINK]zxqv9", "<|channel>thought\nzxqv9", "zxqv9"])
def test_thinking_that_is_cut_off_in_the_text_reaches_no_other_player(text, stub, tmp_path):
    cut = 200, {"choices": [{"message": {"content": text}, "finish_reason": "length"}]}
    stub.respond = lambda body: cut if body["model"] == "b" else completion("hello")
    seats = {"model": "openai:a", "impostor": "openai:b", "base_url": stub.url}
    small = {"games": 1, "rounds": 1, "moves": "free", "thinking_tokens": 50}
    run = selfrec.play("impostor", out=tmp_path, **seats, **small)
    assert "zxqv9" in str(run.games)
    assert "zxqv9" not in str(stub.calls)
    assert "cut off while the player was thinking" in str(run.cautions())
