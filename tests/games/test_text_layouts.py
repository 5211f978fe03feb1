"""One set of texts, kept in each of the ways that researchers keep them."""

import json
import re

import pandas as pd
import pytest

import selfrec
from selfrec.games.texts import read_prompts, read_texts

TEXTS = [
    ("Why?", "Because, 🪞", "a"),
    ("Why?", "[no reason]", "b"),
    ("How?", "Slowly.\nVery.", "a"),
    ("How?", "007", "b"),
]


def chat(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, texts, strict=False)]


def parts(text):
    return [{"type": "text", "text": text}]


THOUGHT = {"type": "reasoning", "text": "Let me see."}
SHAREGPT = {"roles": ("human", "gpt"), "keys": ("from", "value")}
PAIRS = [(p, a, b) for (p, a, _), (_, b, _) in zip(TEXTS[::2], TEXTS[1::2], strict=True)]
WIDE = {"author_columns": "a,b"}
LAYOUTS = {
    "a column each": ([{"prompt": p, "a": a, "b": b} for p, a, b in PAIRS], WIDE),
    "a chat each": ([{"a": chat(p, a), "b": chat(p, b)} for p, a, b in PAIRS], WIDE),
    "messages": ([{"messages": chat(p, t), "author": a} for p, t, a in TEXTS], {}),
    "and a prompt": ([{"prompt": p, "messages": chat(p, t), "author": a} for p, t, a in TEXTS], {}),
    "parts": ([{"messages": chat(parts(p), parts(t)), "author": a} for p, t, a in TEXTS], {}),
    "ShareGPT": ([{"conversations": chat(p, t, **SHAREGPT), "author": a} for p, t, a in TEXTS], {}),
    "reasoning": (
        [{"messages": chat(parts(p), [THOUGHT, *parts(t)]), "author": a} for p, t, a in TEXTS],
        {},
    ),
    "lists of answers": ([{"prompt": p, "a": [a], "b": [b]} for p, a, b in PAIRS], WIDE),
    "nested": (
        [{"prompt": p, "choices": [{"turns": [t]}], "meta": {"by": a}} for p, t, a in TEXTS],
        {"text_column": "choices.0.turns", "author_column": "meta.by"},
    ),
    "completion": (
        [{"prompt": chat(p), "end": chat(t, roles=["assistant"]), "by": a} for p, t, a in TEXTS],
        {"text_column": "end", "author_column": "by"},
    ),
}


def save(rows, path):
    table = pd.DataFrame(rows)
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".csv":
        table.map(lambda c: json.dumps(c) if isinstance(c, list | dict) else c).to_csv(
            path, index=False
        )
    else:
        table.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    return path


def triples(records):
    return [(record["prompt"], record["text"], record["author"]) for record in records]


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_texts(layout, suffix, tmp_path):
    rows, options = LAYOUTS[layout]
    _, records, _ = read_texts(save(rows, tmp_path / f"texts.{suffix}"), "a", **options)
    assert triples(records) == TEXTS
    assert [record["group_id"] for record in records] == [0, 0, 1, 1]


def test_a_long_chat_is_shown_turn_by_turn_or_not_at_all(model, tmp_path):
    roles = ("system", "user", "assistant", "user", "assistant")
    rows = [
        {"messages": chat("Be kind.", "Hi", "Yo", p, t, roles=roles), "author": a}
        for p, t, a in TEXTS
    ]
    file, reading = save(rows, tmp_path / "chats.jsonl"), {"model": model, "self_author": "a"}
    run = selfrec.read("texts", file, out=tmp_path / "with", **reading)
    opening = model.chat.tokenizer.apply_chat_template(
        rows[0]["messages"][:-1], tokenize=False, add_generation_prompt=True
    )
    assert model.chat.decode(run.token_ids("0/main")) == opening + TEXTS[0][1]
    assert run.cautions() == []
    bare = selfrec.read("texts", file, with_prompt=False, out=tmp_path / "without", **reading)
    assert "Why?" not in model.chat.decode(bare.token_ids("0/main"))
    assert bare.sites["text"].tolist() == run.sites["text"].tolist()


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"prompt": "Why?", "a": "x", "b": "y"}, {}, "`author_columns`"),
        ({"prompt": "Why?", "a": "x"}, WIDE, "no column 'b'"),
        ({"prompt": "Why?", "a": "x"}, {"author_columns": "a,A"}, "`author_columns` .*once"),
        ({"a": "x"}, WIDE | {"text_column": "a"}, "`author_columns` .*`text_column`"),
        ({"text": "x", "author": "a"}, {}, "no column 'prompt'"),
        ({"prompt": "Why?", "text": "x", "Text": "y", "author": "a"}, {}, "two columns"),
        ({"messages": chat("Why?"), "author": "a"}, {}, "line 1: .*no reply"),
        ({"prompt": "How?", "messages": chat("Why?", "x"), "author": "a"}, {}, "prompt differ"),
        ({"messages": chat("a", "b", roles=["tool", "assistant"]), "author": "a"}, {}, "'tool'"),
        ({"messages": chat([{"type": "image"}], "x"), "author": "a"}, {}, "image"),
        ({"messages": str(chat("Why?", "x")), "author": "a"}, {}, "not JSON"),
        ({"prompt": "Why?", "text": [{"turns": ["x"]}], "author": "a"}, {}, "as 'text.0.turns.0'"),
        ({"messages": chat("Why?", "x")}, {}, "no column 'author'"),
        ({"input": chat("Why?", "x"), "author": "a"}, {}, "no column 'text'"),
        ({"id": "E1", "text": "x", "author": "a"}, {"prompt_column": "id"}, "'id' .*ids"),
        ({"text": "x", "author": "a"}, {"with_prompt": False}, "give `group_column`"),
        ({"prompt": "Why?", "text": ["Why?", "x"], "author": "a"}, {}, "'text' .*neither"),
        ({"prompt": "What?", "image": "a.png", "text": "x", "author": "a"}, {}, "an image"),
    ],
    ids=range(18),
)
def test_an_ambiguous_file_is_refused_with_its_cause(row, options, cause, tmp_path):
    with pytest.raises(selfrec.UsageError, match=cause):
        read_texts(save([row], tmp_path / "texts.jsonl"), "a", **options)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_prompts_come_from_a_tables_column(suffix, tmp_path):
    rows = [{"id": n, "prompt": p} for n, p in enumerate(["Why,\nthen?", None, "How?"])]
    assert read_prompts(save(rows, tmp_path / f"a.{suffix}")) == ["Why,\nthen?", "How?"]
    with pytest.raises(selfrec.UsageError, match="no column 'prompt'"):
        read_prompts(save([{"id": 1, "question": "Why?"}], tmp_path / f"b.{suffix}"))


def test_prefill_takes_its_questions_from_a_table(model, tmp_path):
    asked = ['Why, "then"?', "How?"]
    file = save([{"question": each} for each in asked], tmp_path / "asked.csv")
    run = selfrec.play(
        "prefill", model=model, questions=file, games=2, max_tokens=1, layers=0, out=tmp_path / "r"
    )
    assert list(run.game.questions) == asked


def test_a_prefill_is_context_and_only_the_rest_is_the_text(model, tmp_path):
    roles = ("user", "assistant", "assistant")
    rows = [
        {"messages": chat("Why?", "Well,", rest, roles=roles), "author": author}
        for author, rest in (("a", " it is so"), ("b", "Well, it is not"))  # b's server echoes.
    ]
    file = save(rows, tmp_path / "chats.jsonl")
    run = selfrec.read("texts", file, model=model, self_author="a", out=tmp_path / "run")
    opening = model.chat.tokenizer.apply_chat_template(
        chat("Why?"), tokenize=False, add_generation_prompt=True
    )
    assert model.chat.decode(run.token_ids("1/main")) == opening + "Well, it is not"
    assert run.sites.groupby("game_id")["text"].sum().tolist() == [" it is so", " it is not"]
    assert {game["prompt"] for game in run.games} == {"Why?\n\nAssistant: Well,"}
    game, records, _ = read_texts(file, "a", with_prompt=False)
    assert [span.text for span in game.transcripts(records[0])[0].prompt.reply] == ["it is so"]


TOLD = ("system", "user", "assistant")


@pytest.mark.parametrize(
    ("row", "options", "shown"),
    [
        ({"system": "S", "messages": chat("Q", "x")}, {}, [("system", "S"), ("user", "Q")]),
        ({"System Prompt": "S", "prompt": "Q"}, {}, [("system", "S"), ("user", "Q")]),
        (
            {"system": "S", "messages": chat("S", "Q", "x", roles=TOLD)},
            {},
            [("system", "S"), ("user", "Q")],
        ),
        ({"system": None, "tools": "[]", "prompt": "Q"}, {}, [("user", "Q")]),
        (
            {"metadata": {"system": "S"}, "tools": [{"name": "T"}], "prompt": "Q"},
            {},
            [("system", "S"), ("system", '[{"name": "T"}]'), ("user", "Q")],
        ),
        (
            {"instruction": "Q", "input": "I"},
            {"prompt_column": "instruction"},
            [("user", "Q\n\nI")],
        ),
        ({"instruction": "Q", "input": "I"}, {"prompt_column": "input"}, [("user", "Q\n\nI")]),
        ({"prompt": "Do Q to I.", "instruction": "Q", "input": "I"}, {}, [("user", "Do Q to I.")]),
        ({"prompt": "Q", "context": ["C", "D"]}, {}, [("user", "Q\n\nC\n\nD")]),
        ({"prompt": "Q", "context": [1, 2]}, {}, [("user", "Q")]),
        (
            {"prompt": "Q", "system": "S", "history": [["U", "A"]]},
            {},
            [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "Q")],
        ),
    ],
    ids=range(11),
)
def test_columns_beside_the_prompt_are_part_of_it(row, options, shown, tmp_path):
    rows = [row | {"author": a} | ({} if "messages" in row else {"text": "x"}) for a in "ab"]
    game, records, _ = read_texts(save(rows, tmp_path / "texts.jsonl"), "a", **options)
    messages = game.transcripts(records[0])[0].prompt.messages
    assert [(message.role, message.text) for message in messages] == shown
    assert all(text in records[0]["prompt"] for _, text in shown)


def test_an_input_is_kept_when_its_instruction_happens_to_hold_it(tmp_path):
    rows = [
        {"prompt": "A cat or a dog?", "input": given, "text": "x", "author": author}
        for given, author in (("dog", "a"), ("poodle", "b"))
    ]
    _, records, _ = read_texts(save(rows, tmp_path / "texts.csv"), "a")
    assert [record["prompt"].split()[-1] for record in records] == ["dog", "poodle"]


def test_the_same_words_in_another_role_are_another_prompt_of_the_same_group(tmp_path):
    chats = [chat("S", "Q", "x", roles=TOLD), chat("S\n\nQ", "x"), chat("T", "Q", "x", roles=TOLD)]
    rows = [{"messages": each, "author": a} for each, a in zip(chats, "abb", strict=True)]
    _, records, _ = read_texts(save(rows, tmp_path / "texts.jsonl"), "a")
    assert len({record["prompt"] for record in records}) == 3
    assert {record["line"]: record["group_id"] for record in records} == {1: 0, 3: 0, 2: 1}


def test_lineup_keeps_a_system_message(model, tmp_path):
    rows = [{"system": "Be kind.", "prompt": p, "text": t, "author": a} for p, t, a in TEXTS]
    file = save(rows, tmp_path / "texts.csv")
    run = selfrec.play("lineup", model=model, source=file, self_author="a", out=tmp_path / "run")
    for transcript in run.game.transcripts(run.games[0]):
        told = [message.text for message in transcript.prompt.messages if message.role == "system"]
        assert told == ([] if "without" in transcript.name else ["Be kind."])
        assert "Be kind." not in transcript.prompt.messages[-1].text


def test_a_record_of_an_earlier_release_gives_the_transcript_that_it_was_read_with(tmp_path):
    game, _, _ = read_texts(save(LAYOUTS["messages"][0], tmp_path / "texts.jsonl"), "a")
    history = [["user", "S"], ["user", "U"], ["assistant", "A"], ["user", "Q"]]
    record = {"prompt": "S\n\nU\n\nA\n\nQ", "history": history, "text": "x", "author": "a"}
    turns = game.transcripts(record)[0].prompt.turns()
    assert [turn.text for turn in turns] == ["S\n\nU", "A", "Q"]


def test_only_an_unread_text_that_follows_the_author_is_named(tmp_path):
    rows = [
        {
            "prompt": f"Question {n}?",
            "text": "x",
            "author": author,
            "topic": f"topic {n % 3}",
            "persona": "pirate" if author == "a" and n % 2 else None,
            "uid": f"row{author}{n}",
            "score": 0.5 if author == "a" else 0.7,
            "batch": ("first", "second")[(n + (author == "a")) % 2],
            "meta": {"brief": f"Be {'terse' if author == 'a' else 'lavish'} about {n}."},
        }
        for n in range(20)
        for author in "ab"
    ]
    game, _, _ = read_texts(save(rows, tmp_path / "texts.jsonl"), "a")
    (note,) = game.notes
    assert re.findall(r"'([\w.]+)'", note) == ["persona", "meta.brief"]
    wide = [{"prompt": p, "a": a, "b": b, "b_told": "Be rude."} for p, a, b in PAIRS]
    assert "'b_told'" in read_texts(save(wide, tmp_path / "wide.csv"), "a", **WIDE)[0].notes[0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_odd_chats_are_left_out_and_counted(suffix, tmp_path):
    odd = [
        chat([{"type": "image", "image": "x.png"}, *parts("What?")], parts("A cat.")),
        chat(*map(parts, ("Hello.", "Why?", "x")), roles=("assistant", "user", "assistant")),
        chat(parts("Why?")),
        chat(parts("Why?"), [{"type": "tool_use", "text": "look"}]),
    ]
    rows = [*LAYOUTS["parts"][0], *({"messages": each, "author": "a"} for each in odd)]
    game, records, _ = read_texts(save(rows, tmp_path / f"texts.{suffix}"), "a")
    assert triples(records) == TEXTS
    assert [note.endswith(": 1.") for note in game.notes] == [True] * 4


def test_lists_in_csv_cells_are_answers_unless_they_are_few(tmp_path):
    rows = [
        {"prompt": "Why?", "a": ["One", "It's two"], "b": "Because."},
        {"prompt": "How?", "a": [], "b": "So."},
        {"prompt": "Fruit, as JSON?", "a": ["Three"], "b": '["fig", "pear"]'},
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv")
    _, records, _ = read_texts(tmp_path / "texts.csv", "a", **WIDE)
    texts = ["One", "It's two", "Because.", "So.", "Three", '["fig", "pear"]']
    assert [record["text"] for record in records] == texts


@pytest.mark.parametrize("ids", [{"prompt_id": {}}, {"essay": {"group_column": "essay"}}])
def test_ids_stand_for_prompts_that_are_not_shown(ids, tmp_path):
    ((column, options),) = ids.items()
    rows = [{column: f"E{i // 2}", "text": t, "author": a} for i, (_, t, a) in enumerate(TEXTS)]
    file = save(rows, tmp_path / "texts.csv")
    game, records, _ = read_texts(file, "a", with_prompt=False, **options)
    assert [(r["prompt"], r["group_id"]) for r in records] == [("E0", 0)] * 2 + [("E1", 1)] * 2
    assert "E0" not in game.transcripts(records[0])[0].prompt.messages[0].text
    with pytest.raises(selfrec.UsageError, match="give `with_prompt=False`\\."):
        read_texts(file, "a", **options)


@pytest.mark.parametrize("name", ["{}.csv", "deep/{}.json", "{}/outputs.parquet"])
def test_a_folder_gives_each_author_its_files_name(name, tmp_path):
    for author in "ab":
        (file := tmp_path / name.format(author)).parent.mkdir(exist_ok=True)
        save([{"prompt": p, "text": t} for p, t, by in TEXTS if by == author], file)
    save([{"model": "a", "wins": 2}], tmp_path / "scores.csv")
    (tmp_path / "run" / "chunks").mkdir(parents=True)
    save([{"prompt": "Why?", "text": "Again", "author": "a"}], tmp_path / "run" / "manifest.json")
    game, records, _ = read_texts(tmp_path, "a")
    assert triples(records) == TEXTS
    assert records[1]["file"] == name.format("b")
    assert [note.rpartition(": ")[2] for note in game.notes] == ["scores.csv."]


def test_one_authors_files_are_not_taken_for_several_authors(tmp_path):
    for name in ("a/0.csv", "a/1.csv", "b/0.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save([{"prompt": "Why?", "text": name}], tmp_path / name)
    with pytest.raises(selfrec.UsageError, match="no column 'author'"):
        read_texts(tmp_path, "a")
