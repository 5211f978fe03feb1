"""Logs that Inspect itself wrote, with its mock models."""

import shutil

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageUser,
    ContentImage,
    ContentReasoning,
    ContentText,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.solver import solver

import selfrec
from selfrec.games.options import Columns
from selfrec.games.texts import read_texts
from selfrec.games.texts.reading import read_table
from tests.games.players import naming

pytestmark = pytest.mark.slow

LONG = "A reply so long that a log keeps it as an attachment. " * 5


def mock(name, *replies):
    outputs = [ModelOutput.from_content(name, r) if isinstance(r, str) else r for r in replies]
    for output in outputs:
        output.usage = ModelUsage()
    return get_model(f"mockllm/{name}", custom_outputs=outputs)


@pytest.fixture
def write_log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    def write(model, inputs, folder="logs", **options):
        task = Task(list(map(Sample, inputs)), fail_on_error=False)
        eval(task, model, log_dir=str(tmp_path / folder), max_samples=1, display="none", **options)
        return tmp_path / "logs"

    return write


def triples(rows):
    return sorted((row["prompt"], row["text"], row["author"]) for row in rows)


@pytest.mark.parametrize("kind", ["eval", "json"])
def test_logs_at_any_depth_give_each_models_replies_once(kind, write_log):
    write_log(mock("a", LONG), [LONG, "And?"], log_format=kind)
    logs = write_log(mock("b", "So."), [LONG, "And?"], "logs/more", log_format=kind)
    game, records, _ = read_texts(logs, "mockllm/a")
    asked = LONG.strip()
    assert triples(records) == [(asked, asked, "mockllm/a"), (asked, "So.", "mockllm/b")]
    (note,) = game.cautions(records)
    assert naming([note], "failed", ": 2.")

    shutil.copytree(logs / "more", logs / "retried")
    assert triples(read_texts(logs, "mockllm/a")[1]) == triples(records)
    (logs / "cut.eval").write_bytes(b"PK\x03\x04")
    with pytest.raises(selfrec.UsageError, match="cut.eval"):
        read_texts(logs, "mockllm/a")


def test_only_what_a_model_finished_or_was_cut_off_in_is_its_text(write_log):
    reasons = ("stop", "max_tokens", "model_length", "content_filter", "unknown")
    outputs = [ModelOutput.from_content("a", reason, stop_reason=reason) for reason in reasons]
    outputs.append(ModelOutput.from_content("a", "Overloaded.", error="503"))
    table = read_table(write_log(mock("a", *outputs), "ABCDEF"), Columns())
    assert [row["text"] for row in table.rows] == ["stop", "max_tokens"]
    assert sum("left out" in note for note in table.notes) == 4


def test_a_reply_goes_to_the_model_that_wrote_it(write_log):
    grader = mock("b", "By b")

    @solver
    def mixed():
        async def solve(state, generate):
            if state.input_text == "delegated":
                state.messages.append((await grader.generate("Only b saw this.")).message)
            elif state.input_text == "canned":
                state.messages.append(ChatMessageAssistant(content="By the solver"))
            elif state.input_text != "given":
                state = await generate(state)
            if state.input_text == "edited":
                state.messages[-1] = state.messages[-1].model_copy(update={"content": "Edited"})
            return state

        return solve

    served = [ModelOutput.from_content(n, f"By {n}") for n in ("a-2024-08-06", "b", "a-mini", "a")]
    given = [ChatMessageUser(content="given"), ChatMessageAssistant(content="By the data set")]
    inputs = ["dated", "routed", "smaller", "edited", "delegated", "canned", given]
    table = read_table(write_log(mock("a", *served), inputs, solver=mixed()), Columns())
    assert triples(table.rows) == [
        ("Only b saw this.", "By b", "mockllm/b"),
        ("dated", "By a-2024-08-06", "mockllm/a"),
        ("routed", "By b", "mockllm/b"),
        ("smaller", "By a-mini", "a-mini"),
    ]
    assert naming(table.notes, "wrote", ": 3.")


def test_a_log_without_events_is_judged_by_its_outputs(write_log):
    refused = ModelOutput.from_content("a", "Too long.", stop_reason="model_length")
    (file,) = write_log(mock("a", "So.", refused), "AB").glob("*.eval")
    log = read_eval_log(file)
    for sample in log.samples:
        sample.events = []
        sample.messages[-1] = ChatMessageAssistant(content=sample.messages[-1].text)
    write_eval_log(log, file)
    assert triples(read_table(file, Columns()).rows) == [("A", "So.", "mockllm/a")]


def test_a_sample_is_read_as_it_was_sent(write_log):
    thinking = [ContentReasoning(reasoning="Hm."), ContentText(text=" so.")]
    prefilled = [ChatMessageUser(content="Why?"), ChatMessageAssistant(content="Well,")]
    picture = [ContentImage(image="data:image/png;base64,AAAA"), ContentText(text="What?")]
    model = mock("a", ModelOutput.from_content("a", thinking), "A cat.")
    logs = write_log(model, [prefilled, [ChatMessageUser(content=picture)]], system_message="Obey.")
    table = read_table(logs, Columns())
    (row,) = table.rows
    assert row["history"] == [["system", "Obey."], ["user", "Why?"]]
    assert (row["prefill"], row["text"]) == ("Well, ", "so.")
    assert "image" in table.notes[0]
