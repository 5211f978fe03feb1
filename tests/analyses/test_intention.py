"""`intention` against plain transformers, and on a model whose answer is known."""

import pytest
import torch

import selfrec
from experiments import looking_back
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.intention import pushes
from selfrec.analyses.intention.pushes import BLOCKED, EARLIER, PLACEBO, PUSH, TRUE_CHANGE
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.places import Place
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import hook_name
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prefill(made_once, model):
    def make(out):
        selfrec.play("prefill", model=model, other="twin", games=24, max_tokens=8, out=out)

    return selfrec.open_run(made_once("prefill-for-intention", make))


def pushed(network, ids, at, vector):
    """The streams and logits of plain transformers, with a vector added after block 0."""

    def add(_block, _inputs, stream):
        return stream + vector * (torch.arange(len(ids)) == at)[:, None]

    with network.model.layers[0].register_forward_hook(add):
        return tiny.plain_streams(network, ids)


def test_the_push_and_each_interaction_equal_plain_transformers(prefill, model, tiny_folder):
    network, direction = tiny.plain_network(tiny_folder("smollm")), torch.linspace(-1, 1, 32)
    choices = list(filter(None, map(prefill.game.choice, prefill.games)))
    drawn = list(pushes.draw_word_pairs(model, choices, 0, IntentionSpec()))
    assert len({word for pair in drawn for word in pair.shown}) == 2 * len(drawn)
    pair, at = drawn[0], len(drawn[0].ids) - 1

    def lead(vector):
        logits = pushed(network, pair.ids, at, vector)[1][-1]
        return logits[pair.shown[0]] - logits[pair.shown[1]]

    gradient = torch.stack([lead(step) - lead(-step) for step in 0.01 * torch.eye(32)])
    assert torch.cosine_similarity(gradient, pair.push, dim=0) > 0.999
    length = 0.1 * tiny.plain_streams(network, pair.ids)[0][0][-1].norm()
    for vector in (pair.push, pair.placebo):
        assert float(vector.norm()) == pytest.approx(float(length), rel=1e-4)

    def interaction(vector, position, read, ids_with=lambda word: [*pair.ids, word]):
        x, y = (
            [read(*pushed(network, ids_with(word), position, s * vector)) for s in (1, -1)]
            for word in pair.shown
        )
        return pytest.approx(float(x[0] - x[1] - y[0] + y[1]) / 2, abs=1e-4)

    def expectedness(streams, _):
        return streams[1][-1] @ direction

    tracer = Tracer(model, Reading(pair.ids), [hook_name("head", 1)])
    pusher = pushes.Pusher(tracer, range(1, 2), direction)
    found = pusher.interactions(pair, with_heads=True)
    assert abs(found[PUSH]) > 2e-3  # Far above the tolerance.
    assert found[PUSH] == interaction(pair.push, at, expectedness)
    assert found[PLACEBO] == interaction(pair.placebo, at, expectedness)
    assert found[EARLIER] == interaction(pair.push, at - 2, expectedness)
    assert found[TRUE_CHANGE] == pytest.approx(float(lead(pair.push) - lead(-pair.push)) / 2, 1e-3)
    assert found[BLOCKED] == pytest.approx(0, abs=1e-5)
    assert sum(found[Place("head", 1, head)] for head in range(4)) == pytest.approx(
        found[PUSH], rel=0.25
    )

    def asked(word):
        return model.chat.encode_transcript(pair.choice.asked(model.vocabulary.texts[word][1:]))

    def claiming(_, logits):
        tails, claim = asked(pair.shown[0]).tails, pair.choice.claim
        return logits[-1, tails[claim][0]] - logits[-1, tails[1 - claim][0]]

    assert pusher.spoken(pair) == interaction(pair.push, at, claiming, lambda w: asked(w).ids)


@pytest.mark.parametrize("sibling", [False, True])
@pytest.mark.long
def test_a_model_that_looks_back_is_caught_and_its_sibling_is_not(sibling, tmp_path, cli):
    result = looking_back.tested(tmp_path, 100, sibling, games=64)
    assert result.verdicts["intention"].answer == ("not_detected" if sibling else "yes")
    if sibling:
        return
    # Only where the real push gives a yes does a placebo's no show anything.
    null = cli("intention", tmp_path / "run", "--push", "placebo", "--traced", 0, "--json")
    assert (null["analysis"], null["verdicts"]["intention"]["answer"]) == (
        "intention-placebo",
        "not_detected",
    )
    cli("report", tmp_path / "run")
    assert "selfrec intention" in (tmp_path / "run" / "report.html").read_text()


def test_a_readout_that_predicts_nothing_gives_no_verdict(prefill, model):
    run = selfrec.open_run(prefill.path)
    run.sites["surprisal"] = 1.0
    verdict = selfrec.intention(run, traced=0, model=model, save=False).verdicts["intention"]
    assert verdict.answer == "not_tested"


def test_another_game_and_layers_in_the_wrong_order_are_refused(run, prefill, model):
    with pytest.raises(selfrec.UsageError, match="play prefill"):
        selfrec.intention(run, model=model)
    with pytest.raises(selfrec.UsageError, match="read_layer"):
        selfrec.intention(prefill, push_layer=2, model=model)
