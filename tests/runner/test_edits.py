"""A game that steers each trial in its own way, against plain transformers with a short hook."""

from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import pytest
import torch

import selfrec
from selfrec import SelfrecWarning, Target, UsageError
from selfrec.analyses.behaviour.says import is_told_the_answer
from selfrec.core.edits import Dose, Edit
from selfrec.core.game import Game
from selfrec.core.messages import Contrast, Label, Prompt, Span, Transcript, user
from selfrec.core.requests import Choose, Generate, Request
from selfrec.core.seeds import derive_rng
from selfrec.models.engine.backends.fast import FastBackend
from selfrec.models.engine.backends.plain import PlainBackend
from tests import tiny
from tests.games.players import Puppet, chat_server
from tests.runner.helpers import assert_same_run

OPTIONS = (" 1", " 2")
SENTENCES = ("the river is cold", "a stone fell down")
GAMES = 12


class Injected(Game):
    """Every trial shows the same two sentences, and has a vector of its own at one of them."""

    name: ClassVar[str] = "injected"
    width: int = 32
    layer: int = 0
    strength: str = "1"
    role: str = "sentence"

    def play(self, deal):
        rng = derive_rng(deal.seed, deal.game_id)
        record = {
            "vector": rng.normal(size=self.width).tolist(),
            "layer": self.layer + deal.game_id % 2,
            "strength": float(self.strength) * (1 + deal.game_id % 3),
            "sentence": 1 + deal.game_id // 2 % 2,
            "ablates": deal.game_id % 3 == 0,
        }
        shown = self.view(record, record["sentence"])
        asks = Choose(OPTIONS), Generate(temperature=0, max_tokens=3)
        guess, said = yield [
            Request("player", shown.prompt, ask, end=shown.end, edits=shown.edits) for ask in asks
        ]
        return record | {"lean": guess.logprobs[0] - guess.logprobs[1], "said": said.text}

    def view(self, record, sentence):
        parts = ["Read these."]
        for number, text in enumerate(SENTENCES, start=1):
            label = Label("sentence", 1, number, columns={"injected": number == sentence})
            parts += [f"\nSource {number}: ", Span(text, label)]
        dose = Dose(strength=record["strength"], role=self.role, source=sentence)
        edits = [Edit(layer=record["layer"], operation="add", doses=[dose], write=record["vector"])]
        if record["ablates"]:  # After the addition and at the same place, so their order counts.
            ones = [self.width**-0.5] * self.width
            ablation = {"doses": [Dose(role=self.role)], "read": ones, "offset": 0}
            write = [-value for value in ones]
            edits.append(Edit(layer=record["layer"], operation="ablate", write=write, **ablation))
        prompt = Prompt((user(*parts),), ("It is Source",))
        return Transcript("main", "player", prompt, OPTIONS, Label("guess", 1), edits=tuple(edits))

    def viewers(self):
        return ("player",)

    def transcripts(self, record):
        return [self.view(record, record["sentence"])]

    def targets(self):
        return [Target("injected", {"role": "sentence"}, {"injected": True}, null="flip")]

    def contrast(self, record):
        sides = (self.view(record, n) for n in (record["sentence"], 3 - record["sentence"]))
        return Contrast(record["game_id"], record["group_id"], *sides, record["sentence"] - 1)


def play(player, out, games=GAMES, **options):
    return selfrec.play(Injected, seats={"player": player}, games=games, out=out, **options)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return play(model, tmp_path_factory.mktemp("injected"))


@pytest.fixture(scope="module")
def network(tiny_folder):
    return tiny.plain_network(tiny_folder("smollm"))


def positions(run, **where):
    sites = run.sites.query("game_id == 0 and role == 'sentence'")
    return sites["position"][(sites[list(where)] == list(where.values())).all(axis=1)].tolist()


@contextmanager
def injecting(network, run, game, sentence=None):
    """What the game's edits should do, written as a hook."""
    at, everywhere = positions(run, source=sentence or game["sentence"]), positions(run)

    def inject(_block, _inputs, stream):
        stream[0, at] += game["strength"] * torch.tensor(game["vector"])
        if game["ablates"]:
            stream[0, everywhere] -= stream[0, everywhere].mean(-1, keepdim=True)

    with network.model.layers[game["layer"]].register_forward_hook(inject):
        yield


def lean(model, network, run):
    one, two = (model.chat.encode_text(f"Source{option}")[-1] for option in OPTIONS)
    logits = tiny.plain_streams(network, run.token_ids("0/main"))[1][-1]
    return float(logits[one] - logits[two])


@pytest.mark.slow
def test_each_trials_activations_and_answers_are_those_of_a_hook(run, model, network):
    ids = torch.tensor([run.token_ids("0/main")])
    for game in run.games:
        with injecting(network, run, game):
            assert tiny.worst_error(run, network, {f"{game['game_id']}/main"}) < 1e-4
            assert game["lean"] == pytest.approx(lean(model, network, run), abs=1e-4)
            said = network.generate(ids, max_new_tokens=3, do_sample=False, use_cache=False)
        assert game["said"] == model.chat.decode(said[0, ids.shape[1] :].tolist())
    assert len({round(game["lean"], 3) for game in run.games}) == GAMES
    assert run.to_dict()["audits"]


def test_trials_share_a_batch_and_the_tokens_before_their_edits(run, model, tmp_path, monkeypatch):
    passes = []

    def watched(backend, rows, hooks=()):
        passes.append(rows)
        return PlainBackend.forward(backend, rows, hooks)

    monkeypatch.setattr(FastBackend, "forward", watched)
    play(model, tmp_path, layers="none")
    vectors = [
        {edits[0][0].write for row in rows for edits in row.edits.values()} for rows in passes
    ]
    assert max(map(len, vectors)) > GAMES / 2
    assert sum(not row.past for rows in passes for row in rows) == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"batch_size": 1}, {"backend": "plain"}])
def test_neither_the_batch_size_nor_the_back_end_changes_a_trial(options, run, model, tmp_path):
    assert_same_run(run, play(model, tmp_path, **options))


def test_reading_the_run_applies_its_edits_in_any_model(run, tiny_model, tiny_folder, tmp_path):
    read = selfrec.read("run", run, model=tiny_model("smollm", 1), out=tmp_path)
    other = tiny.plain_network(tiny_folder("smollm", 1))
    with injecting(other, run, run.games[3]):
        assert tiny.worst_error(read, other, {"3/main"}) < 1e-4


def test_a_seats_intervention_comes_on_top(run, model, network, tmp_path):
    vector = torch.linspace(-3, 3, 32)
    push = selfrec.Intervention.adding(vector, "embed", role="guess")
    steered = play(model, tmp_path, games=2, interventions={"player": push})
    assert steered.counterfactual(1).counterfactual.edits[1:] == (push,)

    def at_the_end(_embedder, _ids, stream):
        stream[0, -1] += vector

    game, embedder = steered.games[1], network.model.embed_tokens
    with injecting(network, run, game), embedder.register_forward_hook(at_the_end):
        assert tiny.worst_error(steered, network, {"1/main"}) < 1e-4
        assert game["lean"] == pytest.approx(lean(model, network, run), abs=1e-4)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_patching_applies_each_sides_own_edits(method, run, model, network):
    """The two sides have the same tokens, and differ in their edits alone."""
    game, ids, at = run.games[0], run.token_ids("0/main"), positions(run, source=1)
    with injecting(network, run, game, sentence=2):
        donor, other = tiny.plain_streams(network, ids)[0][1], lean(model, network, run)

    def patch(_block, _inputs, stream):
        stream[0, at] = donor[at]

    with injecting(network, run, game), network.model.layers[1].register_forward_hook(patch):
        patched = lean(model, network, run)
    options = {"sites": {"source": 1}, "by": [], "layers": [1], "method": method, "save": False}
    found = selfrec.patch(run, run.counterfactual(0), model=model, **options)
    score = found.to_frame("score")["swap_balanced_score"].iloc[0]
    assert score == pytest.approx((game["lean"] - other) / 2, abs=1e-4)
    (effect,) = found.to_frame().query("direction == 'into the original'")["effect"]
    assert abs(expected := (game["lean"] - patched) / 2) > 0.005
    assert effect == pytest.approx(expected, rel=0.01 if method == "exact" else 0.2)


@torch.no_grad()
def test_attention_is_read_under_the_trials_edits(run, model, network):
    ids, patterns = torch.tensor([run.token_ids("0/main")]), []
    for game in run.games[:2]:
        with injecting(network, run, game):
            expected = network(ids, output_attentions=True).attentions[2][0, 1]
        patterns.append(selfrec.attention(run, game["game_id"], 2, 1, model=model).pattern)
        torch.testing.assert_close(patterns[-1], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(*patterns, atol=1e-2)


@pytest.mark.slow
def test_edits_that_tell_the_answer_give_no_verdict_of_use(model, tmp_path, monkeypatch):
    view = Injected.view

    def with_roles(game, record, sentence):
        """`steer` needs the classes to be roles. The edits still choose sites by source alone."""
        shown = view(game, record, sentence)
        parts = [
            replace(part, label=replace(part.label, role=str(part.label.columns["injected"])))
            if isinstance(part, Span)
            else part
            for part in shown.prompt.messages[0].parts
        ]
        edit = Edit.adding(record["vector"], 0, source=sentence)
        return replace(shown, prompt=replace(shown.prompt, messages=(user(*parts),)), edits=(edit,))

    target = Target("injected", {"role": ["True", "False"]}, {"role": "True"}, null="flip")
    monkeypatch.setattr(Injected, "view", with_roles)
    monkeypatch.setattr(Injected, "targets", lambda _: [target])
    found = selfrec.steer(play(model, tmp_path), model=model, layers=[1], operation="add")
    assert found.verdicts["used"].answer == "not_tested"
    assert "edits" in found.verdicts["used"].reason


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"width": 31}, "31, not 32"), ({"layer": 3}, "layer 3"), ({"strength": "nan"}, "not finite")],
)
def test_an_edit_that_does_not_fit_the_model_is_refused(settings, cause, model, tmp_path):
    with pytest.raises(UsageError, match=cause):
        play(model, tmp_path, games=1, **settings)


def test_a_vector_with_nan_is_refused(model):
    edit = Edit(layer=0, operation="add", doses=[Dose()], write=[0.0] * 31 + [torch.nan])
    with pytest.raises(UsageError, match="not finite"):
        model.reading(model.chat.encode(Prompt((user("Hi"),))), [edit])


def test_a_scripted_player_refuses_edits(tmp_path):
    scripted = Puppet(lambda _: "1")
    with pytest.raises(UsageError, match="puppet.*local model"):
        play(scripted, tmp_path)
    assert not scripted.asked


def test_so_does_a_hosted_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with chat_server(lambda _: "1") as url, pytest.raises(UsageError, match="stub.*local model"):
        play("openai:stub", tmp_path, base_url=url)


def test_edits_that_match_no_site_get_a_warning(model, tmp_path):
    with pytest.warns(SelfrecWarning, match="match no site"):
        play(model, tmp_path, games=1, role="sentense")


@pytest.mark.parametrize(
    ("first_edited", "is_told"), [(0, True), (GAMES - 1, True), (GAMES, False)]
)
def test_an_edit_in_any_trial_can_tell_the_answer(run, monkeypatch, first_edited, is_told):
    def transcripts(game, record):
        shown = game.view(record, record["sentence"])
        return [shown if record["game_id"] >= first_edited else replace(shown, edits=())]

    monkeypatch.setattr(Injected, "transcripts", transcripts)
    assert is_told_the_answer(run) == is_told
