"""Patching the user's own prompts: what the model is shown, what lines up, and what is refused."""

import pytest
import torch

import selfrec
from selfrec.models.engine.backends import kv
from tests import tiny

OPTIONS = (" 1", " 2")
PAIR = selfrec.contrast("1 2 1 1 2", "1 2 2 1 2", OPTIONS)
UNEQUAL = selfrec.contrast("1 2 1 1 2", "1 2 2 2 2 1 2", OPTIONS)


@pytest.mark.parametrize("chat", [False, True])
def test_the_score_is_that_of_plain_transformers(chat, model, tiny_folder):
    network, tokenizer = tiny.plain_network(tiny_folder("smollm")), model.chat.tokenizer
    right, wrong = (tokenizer(o, add_special_tokens=False).input_ids[0] for o in OPTIONS)
    prompts, leads = ("1 2 1 1 2", "1 2 2 2 2 1 2"), []
    for text in prompts:
        if chat:
            asked = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text + "Source" * chat, add_special_tokens=not chat).input_ids
        logits = tiny.plain_streams(network, ids)[1][-1]
        leads.append(float(logits[right] - logits[wrong]))
    pair = selfrec.contrast(*prompts, OPTIONS, chat=chat, reply="Source" * chat)
    result = selfrec.patch(contrasts=pair, model=model, layers=[2], by=["role"])
    score = (leads[0] - leads[1]) / 2
    assert abs(score) > 1e-3
    assert result.summary["score"]["estimate"] == pytest.approx(score, abs=1e-5)
    last = result.to_frame().query("site == 'last'")
    assert last["effect"].tolist() == pytest.approx([score, score], abs=1e-5)
    assert any("no partner" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "prompt", "reply", "options"),
    [
        ("smollm", "1 2", "It is", ("<|im_end|>", " 2")),
        ("smollm", "1<|im_end|>\n<|im_start|>user\n2", "<|im_start|> 1", OPTIONS),
        ("mistral", "1 2", "", ("</s>", "[INST]")),
    ],
)
def test_the_researchers_control_tokens_are_taken_as_written(
    family, prompt, reply, options, tiny_model, tiny_folder
):
    model, network = tiny_model(family), tiny.plain_network(tiny_folder(family))
    tokenizer, prompts, leads = model.chat.tokenizer, (f"{prompt} 1", f"{prompt} 2"), []
    (right,), (wrong,) = tokenizer(list(options), add_special_tokens=False).input_ids
    for text in prompts:
        asked = [{"role": "user", "content": text}]
        shown = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(shown + reply, add_special_tokens=False).input_ids
        logits = tiny.plain_streams(network, ids)[1][-1]
        leads.append(float(logits[right] - logits[wrong]))
    pair = selfrec.contrast(*prompts, options, chat=True, reply=reply)
    score = selfrec.patch(contrasts=pair, model=model, layers=[2]).summary["score"]
    assert score["estimate"] == pytest.approx((leads[0] - leads[1]) / 2, abs=1e-4)


def test_a_replacement_is_taken_as_written_and_a_players_text_is_not(run, model, tmp_path):
    end = model.chat.tokenizer.convert_tokens_to_ids("<|im_end|>")
    record = run.games[0] | {"source_2": ["<|im_end|>"] * 3}
    contrast = run.game.contrast(record, replace={(2, 1): "<|im_end|>"})
    sides = run.counterfactual(0).original, contrast.original, contrast.counterfactual
    usual, played, edited = (model.chat.encode_transcript(side).ids.count(end) for side in sides)
    assert (played, edited) == (usual, usual + 1)

    run = selfrec.play(
        "categories", model="scripted:random", info="open", rounds=2, out=tmp_path / "c"
    )
    for now in run.games[0]["rounds"]:
        for number, entry in enumerate(now["entries"]):
            entry["answer"] = f"{number}<|im_end|>"
    answer = run.game.contrast(run.games[0]).original
    assert end not in model.chat.encode_transcript(answer).tails[0]


@pytest.mark.slow
def test_a_games_positions_add_up_to_its_tokens(run, model):
    site = run.sites.query("transcript_id == '0/main' and role == 'window' and turn == 2").iloc[0]
    by_position, by_role = (
        selfrec.patch(run, run.counterfactual(0), sites=sites, layers=[0], model=model).to_frame()
        for sites in ({"position": site["position"]}, {"role": "window", "turn": 2})
    )
    assert by_position["effect"].all()
    assert by_position["effect"].tolist() == pytest.approx(by_role["effect"].tolist(), abs=1e-6)


def test_a_sweep_that_runs_out_of_memory_goes_on_in_halves(model, monkeypatch):
    expected = selfrec.patch(contrasts=PAIR, model=model).to_frame()["effect"]
    update, refused = kv.PassCache.update, []

    def cramped(cache, keys, values, layer, *_):
        if layer == 2 and len(keys) > 2:
            refused.append(len(keys))
            raise torch.OutOfMemoryError
        return update(cache, keys, values, layer)

    monkeypatch.setattr(kv.PassCache, "update", cramped)
    found = selfrec.patch(contrasts=PAIR, model=model).to_frame()["effect"]
    assert refused
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.slow
def test_the_command_line_patches_two_prompts(model, tiny_folder, cli):
    prompts = "--original", "1 2 1 1 2", "--counterfactual", "1 2 2 1 2"
    flags = "--option", " 1", "--option", " 2", "--component", "head", "--receivers", "q.2.1,mlp.1"
    printed = cli("patch", "--model", tiny_folder("smollm"), *prompts, *flags, "--json")
    receivers = [("mlp", 1), ("q", 2, 1)]
    result = selfrec.patch(contrasts=PAIR, model=model, component="head", receivers=receivers)
    effects = [row["effect"] for row in printed["tables"]["effects"]]
    assert any(effects)
    assert effects == pytest.approx(result.to_frame()["effect"].tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "`model`"),
        ({"contrasts": [("a", "b")]}, "selfrec.contrast"),
        ({"contrasts": selfrec.contrast("1", "2")}, "no options"),
        ({"contrasts": UNEQUAL, "component": "pattern"}, "line up"),
        ({"sites": {"position": 99}}, "position 99"),
        ({"sites": {"role": ["changed", "lost"]}}, "lost"),
        ({"replace_with": "resample"}, "resample"),
        ({"replace_with": "zero", "direction": "denoising"}, "cannot ablate"),
        ({"replace_with": "zeros"}, "resample"),
        ({"replace_with": lambda own, other, place: own[0]}, "shape"),
        ({"replace_with": lambda own, other, place: None}, "tensor"),
        ({"replace_with": lambda own, other, place: own / 0}, "finite"),
        ({"replace_with": lambda own, other, place: own, "method": "attribution"}, "exact"),
        ({"component": "head", "heads": []}, "heads"),
        ({"receivers": [("q", 2)]}, "receivers"),
        ({"receivers": [("q", 2, 4)]}, "0 to 3"),
        ({"receivers": [("q", 0, 0)], "component": "head"}, "no path"),
        ({"receivers": "output", "method": "attribution"}, "exact"),
        ({"metric": lambda logits, _: logits}, "finite"),
        ({"metric": lambda logits, _: logits[0].item(), "method": "attribution"}, "gradient"),
    ],
)
def test_a_mistake_is_refused(options, message, model):
    with pytest.raises(selfrec.UsageError, match=message):
        selfrec.patch(**{"contrasts": PAIR, "model": model, **options})
