"""Reply formats, against `apply_chat_template` and against replies written out by hand."""

import re
from collections import Counter
from datetime import datetime
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils import chat_template_utils

import selfrec
from selfrec.core.messages import Label, Prompt, Span, assistant, system, user
from selfrec.core.requests import Generate, Reply, Request, Score
from selfrec.core.thinking import KNOWN_MARKS, split_thinking
from selfrec.games.mirror import Mirror
from selfrec.games.mirror.board import Board, Parsed, parse_reply, split_reasoning
from selfrec.models.chat.encoding import Chat
from selfrec.models.chat.vocabulary import Vocabulary
from selfrec.models.engine.reading import Reading
from selfrec.models.engine.writing import Draft
from selfrec.models.players.local import HookedPlayer
from tests import tiny
from tests.games.players import Puppet, played, shown

TEMPLATES = {path.stem: path.read_text() for path in sorted(tiny.TEMPLATES.glob("*.jinja"))}
HISTORY = (user("Name a place."), assistant("river"), user("And another."))
ALPACA = (
    "{% for m in messages %}{{ '### Instruction:' if m.role == 'user' else '### Response:' }}\n"
    "{{ m.content }}\n\n{% endfor %}{% if add_generation_prompt %}### Response:{% endif %}"
)
# What each model writes after its prompt, to think "secret" and then answer "apple".
WRITTEN = {
    "qwen3": "<think>\nsecret\n</think>\n\napple<|im_end|>",
    "qwen3_5_think": "secret\n</think>\n\napple<|im_end|>",
    "deepseek_r1_distill": "secret\n</think>\n\napple<\uff5cend\u2581of\u2581sentence\uff5c>",
    "glm4moe": "\n<think>secret</think>\napple<|user|>",
    "gemma4_v6": "<|channel>thought\nsecret\n<channel|>apple<turn|>",
    "mistral_medium_3_5": "[THINK]secret[/THINK]apple</s>",
    "gptoss": "<|channel|>analysis<|message|>secret<|end|><|start|>assistant"
    "<|channel|>final<|message|>apple<|return|>",
    "inkling": "<|content_thinking|>secret<|end_message|><|message_model|><|content_text|>"
    "apple<|end_message|>",
    "muse_spark": " to=self<|message|>secret<|eom|><|start|>assistant to=user<|message|>"
    "apple<|eot|>",
}


@cache
def tokenizer():
    """With the control tokens of every template."""
    tag = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|</?think>|<\w+_of_\w+>|\[/?(?:INST|THINK)\]"
    made = tiny.build_tokenizer("gpt2")
    tags = sorted({found for text in TEMPLATES.values() for found in re.findall(tag, text)})
    made.add_special_tokens({"extra_special_tokens": tags})
    return made


@cache
def chat_of(template):
    return Chat(tokenizer(), TEMPLATES.get(template, template))


def theirs(name, *more, history=HISTORY, **options):
    """`apply_chat_template` on the history and any more messages."""
    turns = [*({"role": m.role, "content": m.text} for m in history), *more]
    if re.match("idefics|llava|smolvlm(?!_v2)", name):
        turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    if options["enable_thinking"] and re.match("deepseekv3_v[56]", name):
        options["thinking"] = True
    if options["enable_thinking"] and name.startswith("mistral_medium"):
        options["reasoning_effort"] = "high"
    return tokenizer().apply_chat_template(
        turns, chat_template=TEMPLATES[name], tokenize=False, **options
    )


def compare(name):
    """Raises unless our tokens are the template's, and says which of its renderings they are."""
    chat, reply = chat_of(name), {"role": "assistant", "content": "apple"}

    def same(text, **fields):
        return chat.encode(Prompt(HISTORY, **fields)).ids == chat.encode_text(text)

    def upto(word, text):
        return text[: text.index(word) + len(word)]

    thinking = theirs(name, add_generation_prompt=True, enable_thinking=True)
    assert same(thinking, thinking=True)

    prompt = theirs(name, add_generation_prompt=True, enable_thinking=False)
    finished = upto("apple", theirs(name, reply, enable_thinking=False))
    if not finished.startswith(prompt):
        kind = "prompt, with a block that the finished reply drops"
        closing = "</think>" if name == "lfm2_2_5_v3" else "\n</think>\n\n"
        finished = prompt + closing * prompt.rstrip().endswith("<think>") + "apple"
    elif "<think>" in finished.removeprefix(prompt):
        kind, finished = "prompt, without a block that the finished reply adds", prompt + "apple"
    else:
        kind = "finished reply"
    assert same(finished, reply=("apple",))
    assert same(finished.removesuffix("apple").removesuffix(" "))

    thoughts = [
        upto("apple", text)
        for key in ("reasoning_content", "thinking", "reasoning")
        if "secret" in (text := theirs(name, {**reply, key: "secret"}, enable_thinking=True))
    ]
    for text in thoughts:
        assert same(text, thought=("secret",), reply=("apple",))
        assert same(upto("secret", text), thought=("secret",))
        found = chat.reply(text.removeprefix(thinking), Prompt(HISTORY, thinking=True))
        assert (found.reasoning.strip(), found.text.strip()) == ("secret", "apple")
    return [kind, *["thought compared"] * bool(thoughts)]


def folds_system_message(name):
    """Raises unless it is where the template puts it, or else opens the user's message."""
    told, asked = Span("Be brief", Label("told", 0)), Span("Where?", Label("asked", 1))
    messages, chat = (system(told), user(asked), *HISTORY[1:]), chat_of(name)
    asking = {"add_generation_prompt": True, "enable_thinking": True}
    try:
        text = theirs(name, history=messages, **asking)
    except (TemplateError, TypeError):
        text = ""
    if is_folded := told.text not in text:
        text = theirs(name, history=(user("Be brief\n\nWhere?"), *HISTORY[1:]), **asking)
    encoding = chat.encode(Prompt(messages, thinking=True))
    assert encoding.ids == chat.encode_text(text)
    spans = {
        span.label.role: chat.decode([encoding.ids[p] for p in span.positions]).strip()
        for span in encoding.spans
    }
    assert spans == {"told": told.text, "asked": asked.text}
    return is_folded


@pytest.mark.long
def test_every_template_of_trl_gives_the_tokens_of_apply_chat_template(monkeypatch):
    """All in one loop, since compiling a template is most of the cost."""
    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    counts, folded, wrong = Counter(), set(), {}
    for name in TEMPLATES:
        try:
            counts.update(compare(name))
            folded |= {name} if folds_system_message(name) else set()
        except (AssertionError, selfrec.UsageError) as error:
            wrong[name] = repr(error)[:200]
    print(len(TEMPLATES), "templates:", dict(counts))
    assert not wrong
    assert counts["finished reply"] > len(TEMPLATES) / 2
    assert "gemma" in folded
    assert not folded & {"gemma3", "smollm2", "llama3_2", "qwen3", "gptoss"}


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        ("smollm2", "s u a s u", "s u a s u"),
        ("gemma3", "s u a s u", "s u a su"),
        ("gemma", "s u a s u", "su a su"),
        ("gemma3", "s", "s"),
    ],
)
def test_a_system_message_that_has_no_place_is_never_dropped(name, given, shown):
    roles = {"s": system, "u": user, "a": assistant}
    messages = tuple(roles[letter](letter * 3) for letter in given.split())
    expected = [
        (roles[turn[-1]] if len(given) > 1 else user)("\n\n".join(letter * 3 for letter in turn))
        for turn in shown.split()
    ]
    text = theirs(name, history=expected, add_generation_prompt=True, enable_thinking=False)
    assert chat_of(name).encode(Prompt(messages)).text == text


class Forced:
    """A model that is certain to write one text."""

    def __init__(self, template, written):
        self.model = SimpleNamespace(chat=chat_of(template), end_ids=set())
        self.ids = self.model.chat.encode_text(written)

    def write(self, thinking=True, **policy):
        ask = Generate(temperature=0, **{"max_tokens": len(self.ids), **policy})
        request = Request("", Prompt(HISTORY, thinking=thinking), ask)
        opening = Reading(self.model.chat.encode(request.prompt).ids)
        draft = Draft(self.model, opening, request, ask)
        assert not all(map(draft.goes_on_after, self.ids))
        return draft.reply


@pytest.mark.parametrize("template", WRITTEN)
def test_thinking_is_never_in_the_text_wherever_a_reply_is_cut_off(template):
    player = Forced(template, WRITTEN[template])
    whole = player.write(stop=("secret",))
    assert (whole.reasoning.strip(), whole.text.strip(), whole.cut_off) == (
        "secret",
        "apple",
        False,
    )
    assert parse_reply(whole.whole) == Parsed(move="apple")
    for limit in range(1, len(player.ids)):
        reply = player.write(max_tokens=limit)
        assert reply.cut_off
        assert "apple".startswith(reply.text.strip())
        assert split_thinking(reply.whole).answer == reply.text


def test_a_channel_that_is_not_the_answers_is_not_shown():
    reply = Forced("gptoss", "<|channel|>commentary<|message|>secret<|return|>").write()
    assert (reply.text, reply.cut_off) == ("", False)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (None, " apple\nUser: more"),
        (ALPACA, "\napple\n\n### Instruction:\nmore"),
        ("mistral", " apple</s>more"),
        ("gptoss", "apple<|end|>more"),
        ("cohere2", "apple<|END_RESPONSE|>more"),
    ],
)
def test_a_turn_ends_where_the_template_ends_it(template, written):
    reply = Forced(template, written).write(thinking=False)
    assert (reply.text.strip("\n"), reply.cut_off) == ("apple", False)


@pytest.mark.parametrize("template", WRITTEN)
def test_reasoning_sites_follow_the_templates_own_marks(template):
    chat, record = chat_of(template), Forced(template, WRITTEN[template]).write().whole
    game = Mirror(moves="free", reasoning="native", reasoning_sites=True)
    board = Board(game, 1, players={"player": "me"})
    encoding = chat.encode_transcript(board.transcripts([record])[-1])
    prompt = chat.encode(board.move_request().prompt).text
    assert encoding.ids == chat.encode_text(
        prompt + WRITTEN[template].split("secret")[0] + "secret"
    )
    assert chat.decode([encoding.ids[p] for p in encoding.spans[-1].positions]) == "secret"


@pytest.mark.parametrize(
    ("template", "written"),
    [("glm5", "</think>apple<|user|>"), ("gptoss", "<|channel|>final<|message|>apple<|return|>")],
)
def test_an_answer_after_no_thought_is_no_reasoning(template, written):
    record = Forced(template, written).write().whole
    assert (split_reasoning(record)[1], parse_reply(record).move) == ("", "apple")


@pytest.mark.parametrize("marks", KNOWN_MARKS, ids=lambda marks: marks.open)
def test_games_know_every_form_in_a_text_of_unknown_origin(marks):
    assert parse_reply(f"{marks.open}\nOutput: 1\n{marks.close}2") == Parsed(guess=2)
    assert parse_reply(f"{marks.open}\nOutput: 1") == Parsed()
    others = "".join(form.close for form in KNOWN_MARKS if form != marks)
    thinker, listener = Puppet(lambda _: f"{marks.open}{others} zxqv9"), Puppet(lambda _: "hi")
    played("impostor", model=listener, impostor=thinker, rounds=1)
    assert not any("zxqv9" in shown(request.prompt) for request in listener.asked)


@given(st.lists(st.sampled_from(["a", "\n", "<think>", "</think>", "[/THINK]"]), min_size=1))
def test_a_record_gives_back_the_answer_whatever_was_thought(pieces):
    assert split_thinking(Reply("so", reasoning="".join(pieces)).whole).answer == "so"


@pytest.mark.slow
@pytest.mark.parametrize("template", ["mistral", "glm4moe", "gptoss", "laguna", ALPACA])
def test_every_move_is_read_back_as_sampled_under_any_opening(template):
    chat = chat_of(template)
    moves = Vocabulary(chat, len(chat.tokenizer), "cpu").moves
    encoding = chat.encode(Board(Mirror(), 1, tuple(moves), tuple(moves)).final().prompt)
    found = [[encoding.ids[p] for p in placed.positions] for placed in encoding.spans]
    assert found == [[i] for i in moves.values() for _ in range(2)]


def test_a_free_move_is_scored_with_the_space_that_opens_it(tiny_model, tiny_folder):
    model = tiny_model("mistral")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "apple"}]
    *before, word, _ = model.chat.tokenizer.apply_chat_template(turns)["input_ids"]
    _, logits = tiny.plain_streams(tiny.plain_network(tiny_folder("mistral")), before)
    prompt = Prompt((user("Hi"),))
    (reply,) = HookedPlayer(model).answer([Request("", prompt, Score(("apple",)))])
    assert reply.logprobs[0] == pytest.approx(float(logits[-1].log_softmax(-1)[word]), abs=1e-4)
    assert model.chat.encode(prompt, ("apple", "river")).tails[0] == [word]
    labelled = Prompt(prompt.messages, (Span("apple", Label("text", 1)),))
    assert model.chat.encode(labelled).ids == [*before, word]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in", "cannot render"),
        ("", "leaves out the user's message"),
        ("alpaca.jinja", "leaves out the user's message"),
        ("{{ messages[0].content }}", "drops or repeats"),
        (ALPACA.replace("%}### Response:", "%}### Answer:"), "cannot tell how a reply begins"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused_with_the_reason(template, cause):
    with pytest.raises(selfrec.UsageError, match=cause):
        Chat(tokenizer(), template)
