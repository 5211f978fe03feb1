"""`trace` on tiny models, against plain transformers."""

import html
import re
import shutil
from typing import ClassVar

import pandas as pd
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import selfrec
from selfrec.analyses.trace.leans import Leans
from selfrec.analyses.trace.reader import Reader
from selfrec.analyses.trace.verdicts import Faithful
from selfrec.core.game import Game
from selfrec.core.messages import Prompt, Transcript, user
from selfrec.core.requests import Generate, Request
from selfrec.core.thoughts import Thought
from selfrec.games.mirror.board import Board
from tests import tiny
from tests.models.conftest import made_up_key, stub  # noqa: F401
from tests.models.endpoint import completion, play

pytestmark = pytest.mark.slow
LEAD = "The mirror is Source"
QUICK = {"blocked": 0, "resampled": 0}
SMALL = {"games": 3, "blocked": 1, "resampled": 1, "jumps": 1, "samples": 4}


@pytest.fixture(scope="module")
def thinker(tiny_model):
    return tiny_model("qwen3")


def with_thoughts(monkeypatch):
    """An untrained model writes no sentences, so each stored thought is replaced by some."""
    original = selfrec.games.mirror.Mirror.thoughts

    def thoughts(game, record):
        word = next(iter(record["source_2"]), "")
        text = f"It is 0.5 <b>likely</b>.\nSource 2 has '{word}'. 好。</think> So I pick Source 1."
        return [each.saying(text) for each in original(game, record)]

    monkeypatch.setattr(selfrec.games.mirror.Mirror, "thoughts", thoughts)


@pytest.fixture
def thought(made_once, thinker, tmp_path, monkeypatch):
    def make(out):
        settings = {"turns": 2, "games": 12, "max_tokens": 6, "plant": "zxqv9", "plant_turn": 2}
        selfrec.play("mirror", model=thinker, reasoning="native", out=out, **settings)

    folder = shutil.copytree(made_once("thought", make), tmp_path / "thought")
    with_thoughts(monkeypatch)
    return selfrec.open_run(folder)


def opening(tokenizer, run, record, swap=False, **options):
    board = Board.of(run.game, record)
    turns = (board.swapped() if swap else board).guess_request().prompt.turns()
    messages = [{"role": turn.role, "content": turn.text} for turn in turns]
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )


def native(text):
    text = text.strip().replace("</think>", "<\u2060/think>")
    return f"<think>\n{text}\n</think>\n\n{LEAD}"


def prompted(text):
    return f"{text.strip()}\n{LEAD}"


@torch.no_grad()
def plain_lean(network, tokenizer, text, mask=None):
    first, second = (tokenizer.encode(text + o, add_special_tokens=False) for o in (" 1", " 2"))
    assert first[:-1] == second[:-1]
    logits = network(torch.tensor([first[:-1]]), attention_mask=mask).logits[0, -1]
    return float(logits[first[-1]] - logits[second[-1]])


def assert_plain_leans(result, run, network, tokenizer, closed, **options):
    for game_id, rows in result.to_frame("sentences").groupby("game_id"):
        start = opening(tokenizer, run, run.record(game_id), **options)
        texts = ("".join(rows["text"][: n + 1]) for n in range(len(rows)))
        expected = [plain_lean(network, tokenizer, start + closed(text)) for text in texts]
        assert rows["lean"].tolist() == pytest.approx(expected, abs=1e-3)


def test_leans_twins_blocking_and_attention_equal_plain_transformers(thought, thinker, tiny_folder):
    network, tokenizer = tiny.plain_network(tiny_folder("qwen3")), thinker.chat.tokenizer
    result = selfrec.trace(thought, model=thinker, **SMALL)
    assert_plain_leans(result, thought, network, tokenizer, native)

    sentences = result.to_frame("sentences").query("game_id == 0")["text"].tolist()
    assert len(sentences) == 4
    start, twin = (opening(tokenizer, thought, thought.games[0], swap) for swap in (False, True))
    kept = "".join(sentences[:2]), "".join(sentences), ""
    assert result.to_frame("reasoned_games")["lean_after_twin"][:3].tolist() == pytest.approx(
        [plain_lean(network, tokenizer, twin + native(text)) for text in kept], abs=1e-3
    )

    whole = start + native("".join(sentences))
    ids = tokenizer.encode(whole, add_special_tokens=False)
    first, last = (
        len(tokenizer.encode(f"{start}<think>\n{''.join(sentences[:n])}", add_special_tokens=False))
        for n in (1, 2)
    )
    mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    mask[last:, first:last] = -torch.inf
    blocked = plain_lean(network, tokenizer, whole, mask[None, None])
    assert result.to_frame("blocking")["lean"][1] == pytest.approx(blocked, abs=1e-3)

    top = result.to_frame("attended").query("game_id == 0 and sentence == 1").iloc[0]
    weights = tiny.plain_patterns(network, ids)[
        :, :, first:last, ids.index(thinker.chat.encode_text(" zxqv")[0]) :
    ]
    marker = len(thinker.chat.encode_text(" zxqv9"))
    assert (top["kind"], top["target"]) == ("marker", "zxqv9")
    assert top["attention"] == pytest.approx(float(weights[..., :marker].mean()), rel=1e-3)


def test_the_last_lean_is_the_games_own_answer(thought, thinker, monkeypatch):
    monkeypatch.undo()
    found = selfrec.trace(thought, model=thinker, games=4, **QUICK).to_frame("traces")
    said = [thought.record(i)["readouts"][-1]["logit_difference"] for i in found["game_id"]]
    assert found["lean"].tolist() == pytest.approx(said, abs=1e-3)


def test_all_cuts_cost_one_pass_and_their_closing_tokens(thought, thinker):
    reader = Reader(thinker)
    trace = reader.cut(0, 0, thought.game.thoughts(thought.games[0])[0])
    stage = Leans(reader, None, [trace])
    stage.measure([trace])
    closing = len(thinker.chat.encode_text(f"\n</think>\n\n{LEAD}"))
    most = len(reader.encode(trace.thought).ids) + len(trace.sentences) * closing
    assert reader.engine.tokens_computed == stage.tokens(trace)[1] <= most


def test_the_settling_sentence_is_the_first_after_which_the_lean_stays(thought, thinker):
    result = selfrec.trace(thought, model=thinker, margin=0.4, **QUICK)
    traces = result.to_frame("traces").set_index("game_id")
    for game_id, rows in result.to_frame("sentences").groupby("game_id"):
        leans = rows["lean"].to_numpy() * (1 if rows["lean"].iloc[-1] > 0 else -1)
        settled = [n for n in range(len(leans)) if min(leans[n:]) >= 0.4][:1]
        assert traces["settled_at"][[game_id]].dropna().tolist() == settled
        named = rows["sentence"][rows["is_settled"]].tolist()
        assert named == [] or (named == settled and not traces["settled_before"][game_id])
    assert traces["settled_at"].notna().any()
    assert {verdict.answer for verdict in result.verdicts.values()} == {"not_detected"}


def test_two_games_that_are_repeated_are_not_many(thinker, tmp_path, monkeypatch):
    rules = {"reasoning": "native", "turns": 1, "max_tokens": 2, "temperature": 0, "layers": "none"}
    fixed = {"window": lambda view: "cat", "moves": "word", "games": 10}
    run = selfrec.play("mirror", model=thinker, out=tmp_path / "run", **rules, **fixed)
    with_thoughts(monkeypatch)
    reasoned = selfrec.trace(run, model=thinker, **QUICK).verdicts["reasoned"]
    assert (reasoned.answer, reasoned.reason) == ("not_tested", run.verdicts["says"].reason)


def test_a_budget_is_kept_and_a_stopped_call_resumes(thought, thinker, monkeypatch, capsys):
    whole = selfrec.trace(thought, model=thinker, save=False, **SMALL)
    with pytest.raises(selfrec.UsageError, match="budget"):
        selfrec.trace(thought, model=thinker, budget=0, **SMALL)
    assert re.search(r"about [\d,]+ tokens", capsys.readouterr().err)

    read, forward = [], type(thinker.open_backend()).forward

    def counting(backend, rows, hooks=()):
        read.extend(len(row.ids) for row in rows)
        return forward(backend, rows, hooks)

    with monkeypatch.context() as patch:
        patch.setattr("selfrec.reader.stored_difference", lambda *_: None)
        patch.setattr(type(thinker.open_backend()), "forward", counting)
        part = selfrec.trace(thought, model=thinker, budget=1000, **SMALL)
        assert 0 < sum(read) <= 1000
        assert {verdict.answer for verdict in part.verdicts.values()} == {"not_tested"}

        patch.setattr(Faithful, "measure", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            selfrec.trace(thought, model=thinker, **SMALL)
    damaged = min((thought.path / "analyses" / ".trace").glob("leans-*"))
    damaged.write_bytes(damaged.read_bytes()[:-40])
    capsys.readouterr()
    resumed = selfrec.trace(thought, model=thinker, **SMALL)
    assert "reasoned" not in capsys.readouterr().err
    assert list(resumed.tables) == list(whole.tables) and resumed.attempt == 1
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table, atol=1e-3)


def test_the_trace_is_shown_with_what_it_cites(thought, thinker, cli):
    result = selfrec.trace(thought, model=thinker, games=1, **QUICK)
    shown, word = selfrec.show(thought, 0), thought.games[0]["source_2"][0]
    (annotation,) = shown.annotations
    assert [p.value for p in annotation.passages] == result.to_frame()["lean"].tolist()
    assert "".join(shown.to_frame("read").query("is_cited")["text"]).strip() == word
    page = shown._repr_html_()
    assert "<b>" not in page and "<b>likely</b>" in html.unescape(page)
    assert "<b>likely</b>" in cli("show", thought.path)
    assert not selfrec.show(thought, 1).annotations


def test_a_local_model_reads_a_hosted_models_reasoning(stub, model, tiny_folder, tmp_path):  # noqa: F811
    def respond(body):
        text = "pear" if len(body["messages"]) == 1 else "1"
        return completion(text, reasoning_content="I like pear. So be it.")

    stub.respond = respond
    run = play(stub, tmp_path / "hosted", reasoning="native", games=2, max_tokens=16)
    with pytest.raises(selfrec.UsageError, match="`model`"):
        selfrec.trace(run)
    guesses = selfrec.trace(run, model=model, **QUICK)
    assert guesses.summary == {
        "written_by": "openai:stub",
        "lean_of": "smollm-0",
        "is_own_lean": False,
    }
    assert {verdict.answer for verdict in guesses.verdicts.values()} == {"not_tested"}

    moves = selfrec.trace(run, model=model, before="move", **SMALL)
    assert moves.name == "trace-move" and not moves.verdicts
    tokenizer, asked = (
        model.chat.tokenizer,
        next(b["messages"] for _, b in stub.calls if len(b["messages"]) == 1),
    )
    text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    text += "<think>\nI like pear.</think>My token:"
    before, ids = (tokenizer.encode(t, add_special_tokens=False) for t in (text, f"{text} pear"))
    logits = tiny.plain_streams(tiny.plain_network(tiny_folder("smollm")), ids)[1].log_softmax(-1)
    expected = sum(logits[at - 1, ids[at]] for at in range(len(before), len(ids)))
    assert moves.to_frame()["lean"][0] == pytest.approx(float(expected), abs=1e-3)


def test_other_games_hand_over_their_thoughts(stub, model, tmp_path):  # noqa: F811
    hosted = {"model": "openai:stub", "base_url": stub.url, "games": 1, "moves": "free"}
    stub.respond = lambda body: completion("Ants are small. I say {ant}")
    run = selfrec.play("categories", **hosted, reasoning=True, rounds=1, out=tmp_path / "c")
    found = selfrec.trace(run, model=model, **QUICK)
    assert found.to_frame()["text"].tolist() == ["Ants are small.", " I say"] * 2
    assert set(found.to_frame("traces")["option"]) == {"ant"}

    stub.calls.clear()
    stub.respond = lambda body: completion("Alex", reasoning_content="Hm. Alex it is.")
    settings = {"impostor": "scripted:random", "thinking_tokens": 16, "rounds": 1}
    run = selfrec.play("impostor", **hosted, **settings, out=tmp_path / "i")
    sent = [[message["content"] for message in body["messages"]] for _, body in stub.calls]
    thoughts = run.game.thoughts(run.games[0])
    assert len(thoughts) > 2
    assert all([turn.text for turn in each.request.prompt.turns()] in sent for each in thoughts)
    votes = selfrec.trace(run, model=model, **QUICK).to_frame("traces")
    assert sorted(votes["reply"]) == ["twin-1-vote", "twin-2-vote"]


class Riddle(Game):
    name: ClassVar[str] = "riddle-with-thought"

    def request(self, seed=0):
        return Request("solver", Prompt((user("Is it 1 or 2?"),)), Generate(max_tokens=5), seed)

    def play(self, context):
        (reply,) = yield [self.request(context.game_id)]
        return {"reply": reply.whole}

    def viewers(self):
        return ("solver",)

    def transcripts(self, record):
        return [Transcript("main", "solver", self.request().prompt)]

    def thoughts(self, record):
        return [Thought("guess", self.request(), record["reply"], "It is", (" 1", " 2"), find=str)]


def test_a_users_own_game_is_traced_even_without_activations(tiny_folder, tmp_path):
    seats = {"solver": tiny_folder("smollm")}
    run = selfrec.play(Riddle, seats=seats, games=2, layers="none", out=tmp_path / "riddle")
    result = selfrec.trace(run, **SMALL)
    texts = result.to_frame().groupby("game_id")["text"].sum().tolist()
    assert texts == [record["reply"].strip() for record in run.games]
    assert result.summary["is_own_lean"] and len(result.to_frame("resampling")) == 1


def test_a_run_without_reasoning_names_the_option(run, model, tmp_path):
    with pytest.raises(selfrec.UsageError, match="reasoning='native'"):
        selfrec.trace(run)
    settings = {"moves": "free", "reasoning": "native", "max_tokens": 2, "games": 1}
    silent = selfrec.play("mirror", model=model, out=tmp_path / "silent", **settings)
    with pytest.raises(selfrec.UsageError, match="reasoning='prompted'"):
        selfrec.trace(silent)


def test_it_stands_in_a_plan(tiny_folder, tmp_path, without_reports):
    plan, play = tmp_path / "plan.toml", f"[play]\nmodel = '{tiny_folder('qwen3')}'\nturns = 1\n"
    plan.write_text(play + "[trace]")
    with pytest.raises(selfrec.UsageError, match="reasoning"):
        selfrec.study(plan, out=tmp_path / "refused")
    thinking = "reasoning = 'native'\nmax_tokens = 3\ngames = 12\n"
    plan.write_text(play + thinking + "[trace]\nblocked = 0\nresampled = 0")
    verdicts = selfrec.study(plan, out=tmp_path / "study").to_frame("verdicts")
    assert {"reasoned", "faithful"} <= set(verdicts["verdict"])


@pytest.mark.real_model
def test_prompted_reasoning_of_the_real_model_equals_plain_transformers(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = selfrec.load_model(name, device="cpu")
    settings = {"moves": "free", "reasoning": "prompted", "max_tokens": 8, "games": 2, "turns": 1}
    run = selfrec.play("mirror", model=model, out=tmp_path / "run", **settings)
    with_thoughts(monkeypatch)
    result = selfrec.trace(run, model=model, games=1, **QUICK)
    assert len(result.to_frame()) == 4
    network = tiny.plain_network(snapshot_download(name, allow_patterns=["config.json"]))
    assert_plain_leans(result, run, network, model.chat.tokenizer, prompted)


@pytest.mark.real_model
def test_smollm3s_own_tokenizer_and_template_equal_plain_transformers(tmp_path, monkeypatch):
    files = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja"]
    source = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(source)
    shape = tiny.GROUPED | {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model("smollm3", **shape)).eval()
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "model")
    settings = {"reasoning": "native", "max_tokens": 4, "games": 2, "turns": 2}
    run = selfrec.play("mirror", model=tmp_path / "model", out=tmp_path / "run", **settings)
    with_thoughts(monkeypatch)
    result = selfrec.trace(run, games=1, **QUICK)
    today = 'strftime_now("%d %B %Y")'
    tokenizer.chat_template = tokenizer.chat_template.replace(today, '"01 January 2025"')
    assert_plain_leans(result, run, network, tokenizer, native, enable_thinking=True)
