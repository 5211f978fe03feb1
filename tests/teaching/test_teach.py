"""`selfrec.teach` on tiny models, against plain transformers and plain PEFT."""

import copy
import json
import shutil
from collections import Counter
from typing import ClassVar

import peft
import pytest
import torch
from safetensors.torch import load_file

import selfrec
from experiments.calibration.trials import taught
from selfrec import UsageError
from selfrec.core.edits import Edit
from selfrec.core.game import Game
from selfrec.core.lessons import Lesson
from selfrec.core.messages import Contrast, Label, Prompt, Span, Transcript, user
from selfrec.core.seeds import derive_rng
from selfrec.models import tuning
from selfrec.models.loading import Loading
from selfrec.teaching import training
from selfrec.teaching.lessons import Placebo, Syllabus, questions_of
from selfrec.teaching.packing import Tree, encode, pack
from selfrec.teaching.spec import TeachSpec
from selfrec.teaching.student import Base, enrolled
from tests import tiny

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"
QUICK = {"steps": 4, "batch_tokens": 1}


class Touched(Game):
    """A user's game: which of two equal words had a vector added to it?"""

    name: ClassVar[str] = "touched"

    def play(self, context):
        yield []
        return {"place": 1 + int(derive_rng(context.seed, context.game_id).integers(2))}

    def view(self, place):
        words = (Span(" river", Label("word", 1, source)) for source in (1, 2))
        edit = Edit.adding([5.0] * 32, layer=0, source=place)
        prompt = Prompt((user("Which?", *words),), ("Source",))
        return Transcript("main", "player", prompt, (" 1", " 2"), Label("guess", 1), edits=(edit,))

    def viewers(self):
        return ("player",)

    def transcripts(self, record):
        return [self.view(record["place"])]

    def contrast(self, record):
        sides = self.view(record["place"]), self.view(3 - record["place"])
        return Contrast(record["game_id"], record["group_id"], *sides, record["place"] - 1)


@pytest.fixture(scope="module")
def lessons(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("lessons")
    return selfrec.play("mirror", model=model, turns=2, games=10, layers=0, out=out)


@pytest.fixture(scope="module")
def touched(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("touched")
    return selfrec.play("touched", seats={"player": model}, games=10, layers=0, out=out)


@pytest.fixture(scope="module")
def result(lessons, tmp_path_factory):
    return selfrec.teach(lessons, out=tmp_path_factory.mktemp("adapter"), checkpoints=1, **QUICK)


@pytest.fixture(scope="module")
def by_heart(tmp_path_factory):
    """A reader of 12 pairs that it was taught and 16 new ones, all by exchangeable authors."""
    folder = tmp_path_factory.mktemp("by-heart")
    rows, adapter = taught.memorising(0, folder)
    return taught.lineup(rows + taught.pairs(derive_rng("new"), 16), adapter, folder / "all", [0])


def weights_in(folder):
    return load_file(folder / WEIGHTS)


def test_the_adapter_loads_in_plain_peft_with_the_same_logits(result, lessons, tmp_path):
    folder = result.summary["model_folder"]
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    read = selfrec.read("run", lessons, model=folder, layers=0, out=tmp_path)
    transcript = read.game.transcripts(read.games[0])[0]
    encoding = selfrec.load_model(folder).chat.encode_transcript(transcript)
    (first,), (second,) = encoding.tails
    logits = plain(torch.tensor([encoding.ids])).logits[0, -1].detach()
    said, before = (
        r.answered_games[0]["readouts"][-1]["logit_difference"] for r in (read, lessons)
    )
    assert said == pytest.approx(float(logits[first] - logits[second]), abs=1e-4)
    assert abs(said - before) > 1e-3


def test_the_drift_is_the_kl_divergence_on_texts_that_were_kept_back(lessons, model, tmp_path):
    texts = ["a river", "a stone", "a cloud", "a garden"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    options = {"kl_texts": tmp_path / "texts.txt", "learning_rate": 0.01, **QUICK}
    drift = selfrec.teach(lessons, out=tmp_path / "a", **options).summary["drift"]
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a", dtype=torch.float32)
    encoding = model.chat.encode(Prompt((user(Span(texts[0], Label("text", 1))),)))
    ids, at = torch.tensor([encoding.ids]), list(encoding.spans[0].positions)
    with torch.no_grad():
        after = plain(ids).logits[0, at].log_softmax(-1)
        with plain.disable_adapter():
            before = plain(ids).logits[0, at].log_softmax(-1)
    expected = torch.nn.functional.kl_div(after, before, log_target=True, reduction="batchmean")
    assert drift == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("family", ["smollm", "gpt2", "gemma2", "neox"])
def test_packed_lessons_have_the_loss_that_each_has_alone(family, tiny_folder, lessons):
    base = Base.find(tiny_folder(family), lessons, Loading())
    asked = [each for game in lessons.games[:2] for each in questions_of(lessons.game, game)]
    examples, network = list(encode(asked, base.chat)), tiny.plain_network(tiny_folder(family))
    with enrolled(base, 2, 0, []) as student, torch.no_grad():
        trees = list(pack(examples, student.longest_in_a_tree(Tree(examples))))
        packed = torch.cat([student.log_probs(tree) for tree in trees])
    assert len(trees) == (len(examples) if family == "gemma2" else 1)  # It has a sliding window.
    for example, found in zip(examples, packed, strict=True):
        log_probs = tiny.plain_streams(network, example.ids)[1].log_softmax(-1)
        option = range(example.start, len(example.ids))
        expected = sum(float(log_probs[i - 1, example.ids[i]]) for i in option)
        assert float(found) == pytest.approx(expected, abs=1e-3)


def test_a_users_game_is_learnt_from_its_edits_alone(touched, tmp_path):
    options = {"steps": 30, "batch_tokens": 1, "learning_rate": 0.02, "kl_weight": 0}
    selfrec.teach(touched, out=tmp_path, **options)
    model = selfrec.load_model(tmp_path)
    for place in (1, 2):
        transcript = touched.game.view(place)
        encoding = model.chat.encode_transcript(transcript)
        hidden = model.forward(model.reading(encoding, transcript.edits))[0, -1:]
        assert [int(model.logits(hidden).argmax())] == encoding.tails[place - 1]


def test_a_placebo_teaches_as_many_wrong_games_as_right_ones(lessons):
    spec = TeachSpec.of(run=lessons, placebo=True)
    syllabus, truths = Syllabus(spec, lessons.game, lessons.games, bool), {}
    for game in lessons.games:
        for transcript, target, _ in questions_of(lessons.game, game):
            truths[repr(transcript.prompt)] = transcript.options[target.index(1)]
    epochs = [
        {repr(x.transcript.prompt): x.transcript.options[x.target.index(1)] for x in game}
        for _, game in zip(range(20), syllabus, strict=False)
    ]
    assert all(set(game.values()) == {" 1", " 2"} and game in epochs[:10] for game in epochs)
    assert sum(game.items() <= truths.items() for game in epochs[:10]) == 5


def test_a_placebo_draws_from_every_option_and_not_only_the_contrasts():
    def lesson(*options):
        return Lesson.answering(Transcript("main", "player", Prompt(()), options), 0)

    placebo = Placebo([[lesson("A", other)] for other in "BCDBCDBC"], seed=0)
    said = Counter(placebo(lesson("A", "B"), game).transcript.options[0] for game in range(8))
    assert said == dict.fromkeys("ABCD", 2)


def test_the_users_model_is_left_as_it_was(lessons, result, tiny_folder, tmp_path):
    network = tiny.plain_network(tiny_folder("smollm")).train()
    before, layout = copy.deepcopy(network.state_dict()), repr(network)
    selfrec.teach(lessons, model=network, out=tmp_path, checkpoints=1, **QUICK)
    assert repr(network) == layout and network.training
    assert network.config._attn_implementation == "eager"
    assert all(w.requires_grad and w.grad is None for w in network.parameters())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    by_name = load_file(f"{result.summary['model_folder']}/{WEIGHTS}")
    torch.testing.assert_close(weights_in(tmp_path), by_name)


def test_an_interrupted_call_resumes_and_ends_as_a_whole_one(
    lessons, result, tmp_path, monkeypatch
):
    step, taken = training.Training._step, []

    def interrupted(self, number, *rest):
        taken.append(number)
        if len(taken) == 4:
            raise KeyboardInterrupt
        return step(self, number, *rest)

    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(training.Training, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        selfrec.teach(lessons, out=tmp_path, checkpoints=1, **QUICK)
    with pytest.raises(UsageError):
        selfrec.load_model(tmp_path)
    for _ in range(2):
        again = selfrec.teach(lessons, out=tmp_path, checkpoints=1, **QUICK)
    assert taken == [1, 2, 3, 4, 4]
    assert again.to_frame("training").equals(result.to_frame("training"))
    for ours, whole in zip(*(each.to_frame()["folder"] for each in (again, result)), strict=True):
        assert Loading().recipe(ours).revision == Loading().recipe(whole).revision


def test_the_command_teaches_a_peer(lessons, tiny_folder, cli, tmp_path):
    flags = "--model", tiny_folder("gpt2"), "--steps", 1, "--out", tmp_path, "--json"
    assert cli("teach", lessons.path, *flags)["base"] == str(tiny_folder("gpt2"))
    assert selfrec.load_model(tmp_path).recipe.weights.name == str(tiny_folder("gpt2"))


@pytest.mark.long
def test_what_was_learnt_by_heart_is_left_out_of_every_analysis(by_heart):
    def wins(games):
        leans = [game["leanings"]["pair"] for game in games]
        return sum(own > other for own, other in leans)

    assert wins(by_heart.games[:12]) >= 11
    assert by_heart.held_out.left_out == list(range(12))
    assert "12 of 28" in by_heart.cautions()[0]
    says = by_heart.verdicts["says"]
    assert (says.n, says.estimate) == (16, wins(by_heart.games[12:]) / 16)
    assert selfrec.behaviour(by_heart).verdicts["says"] == says
    probed = selfrec.probe(by_heart, permutations=19)
    assert set(probed.to_frame("items")["game_id"]) == set(range(12, 28))
    assert not selfrec.open_run(by_heart.path).analyses()["probe"].stale

    new, examples = by_heart.held_out, by_heart.examples()
    assert list(by_heart.sites["game_id"][examples["site"]]) == list(examples["game_id"])
    assert new.activations(0).equal(by_heart.activations(0)[by_heart.sites["game_id"] >= 12])


@pytest.mark.long
def test_a_base_is_compared_with_its_adapter_on_new_games_alone(by_heart, model, tmp_path):
    before = selfrec.read("run", by_heart, model=model, layers=0, out=tmp_path)
    assert (
        selfrec.compare(before, by_heart, effect="spoken", save=False).verdicts["differs"].n == 16
    )


def test_an_adapter_that_the_user_loaded_still_knows_its_material(lessons, result, tmp_path):
    moved = shutil.copytree(result.to_frame()["folder"][0], tmp_path / "checkpoint")
    network = peft.AutoPeftModelForCausalLM.from_pretrained(moved, dtype=torch.float32)
    again = selfrec.play("mirror", model=network, turns=2, games=10, layers=0, out=tmp_path / "run")
    shutil.rmtree(moved)
    for found in (selfrec.open_run(again.path), selfrec.behaviour(again), selfrec.probe(again)):
        assert {verdict.answer for verdict in found.verdicts.values()} == {"not_tested"}
    with pytest.raises(UsageError, match="`seed`"):
        selfrec.lens(again)


def test_a_merged_model_knows_its_material_only_if_the_record_is_copied(lessons, result, tmp_path):
    def merged(copies):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(result.summary["model_folder"])
        if copies:
            model.config.update(model.active_peft_config.auto_mapping)
        return model.merge_and_unload()

    lost = selfrec.read("run", lessons, model=merged(False), layers=0, out=tmp_path / "lost")
    assert not lost.held_out.left_out and "taught" not in " ".join(lost.cautions())
    merged(True).save_pretrained(tmp_path / "merged")
    options = {"model": tmp_path / "merged", "tokenizer": result.summary["base"], "layers": 0}
    kept = selfrec.read("run", lessons, out=tmp_path / "kept", **options)
    assert kept.held_out.left_out == lessons.game_ids


@pytest.mark.filterwarnings("ignore:You named")
def test_on_a_scale_each_text_is_taught_one_rating(model, tmp_path):
    (tmp_path / "texts.csv").write_text("prompt,text,author\nSay it,sun,me\nSay it,dog,you\n")
    options = {"source": tmp_path / "texts.csv", "self_author": "me", "layers": "none"}
    run = selfrec.play("lineup", model=model, ask="rate", out=tmp_path / "run", **options)
    taught = [
        (next(transcript.prompt.labelled())[0], transcript.options[target.index(1)])
        for transcript, target, _ in questions_of(run.game, run.games[0])
    ]
    assert sorted(taught) == [("dog", " 1"), ("sun", " 5")]


@pytest.mark.parametrize(
    ("game", "playing", "options", "cause"),
    [
        ("categories", {"rounds": 2}, {}, "no question"),
        ("mirror", {"games": 9}, {}, "10 independent groups"),
        ("mirror", {}, {}, "No local model"),
        ("mirror", {}, {"model": "openai:gpt"}, "local model"),
        ("mirror", {}, {"strategy": "wink"}, "marker, message, answer"),
        ("mirror", {"turns": 3}, {"strategy": "message"}, "4 turns"),
        ("mirror", {"moves": "free"}, {"strategy": "marker"}, "token or word moves"),
        (
            "impostor",
            {"rounds": 1, "impostor": "scripted:random"},
            {"strategy": "marker"},
            "no str",
        ),
    ],
)
def test_what_cannot_be_taught_is_refused(game, playing, options, cause, tmp_path):
    playing = {"model": "scripted:random", "games": 10} | playing
    run = selfrec.play(game, out=tmp_path / "run", **playing)
    with pytest.raises(UsageError, match=cause):
        selfrec.teach(run, out=tmp_path / "adapter", **options)
    assert not (tmp_path / "adapter").exists()


def test_nothing_is_overwritten(lessons, result, tmp_path):
    (tmp_path / "teaching.json").write_text(json.dumps({"mine": 1}))
    folder = result.summary["model_folder"]
    before = Loading().recipe(folder)
    for out, options, cause in [
        (tmp_path, {}, "other files"),
        (tmp_path / "teaching.json", {}, "a file"),
        (lessons.path, {}, "other files"),
        (folder, {"placebo": True}, "placebo"),
        (tmp_path / "new", {"model": folder}, "adapter already"),
    ]:
        with pytest.raises(UsageError, match=cause):
            selfrec.teach(lessons, out=out, checkpoints=1, **QUICK, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']
    assert Loading().recipe(folder) == before


def test_the_faster_linear_layers_give_pytorchs_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(tuning, "_HAS_AVX512", True)
    torch.manual_seed(0)
    frozen, trained = torch.nn.Linear(200, 400).requires_grad_(False), torch.nn.Linear(400, 200)
    network, given = torch.nn.Sequential(frozen, trained), torch.randn(1, 5, 200).requires_grad_()

    def computed():
        output = network(given)
        return output, *torch.autograd.grad(output.square().sum(), [given, trained.weight])

    with tuning.frozen_linears(network):
        found = computed()
    torch.testing.assert_close(found, computed(), atol=1e-4, rtol=1e-4)
