import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import selfrec
from experiments.calibration.trials.injection import Pushed, asks, concept_vectors, letter_of
from selfrec.core.messages import Prompt, user
from selfrec.games.injection.trial import Trial
from selfrec.games.injection.vectors import built_in, packed, unpacked
from tests import tiny
from tests.games.players import chat_server, naming

VECTORS = concept_vectors(np.random.default_rng(0), 48)
QUICK = {"layer": 0, "games": 12, "layers": "none", "controls": False, "vectors": VECTORS}


@pytest.fixture
def play(model, tmp_path):
    def make(name="run", **settings):
        return selfrec.play("injection", **{"model": model, "out": tmp_path / name} | settings)

    return make


@pytest.fixture
def located(made_once, model, tmp_path):
    def make(folder):
        selfrec.play("injection", model=model, layer=0, games=16, out=folder)

    return selfrec.open_run(shutil.copytree(made_once("injection", make), tmp_path / "located"))


def injected(network, ids, layer, positions, vector):
    """The streams and logits of plain transformers, with a vector added after a block."""
    blocks = getattr(network.base_model, "layers", None) or network.base_model.h

    def add(_module, _inputs, output):
        (output[0] if isinstance(output, tuple) else output)[0, positions] += vector

    handle = blocks[layer].register_forward_hook(add)
    found = tiny.plain_streams(network, ids)
    handle.remove()
    return found


def concept_vector(network, chat, word, layer):
    def last(word):
        asked = Prompt((user(f"Tell me about {word}"),))
        text = chat.encode(asked).text
        ids = chat.encode_text(text[: text.rindex(f"about {word}") + len(f"about {word}")])
        return tiny.plain_streams(network, ids)[0][layer][-1]

    others = torch.stack([last(other) for other in built_in("concepts") if other != word])
    return torch.nn.functional.normalize(last(word) - others.mean(0), dim=0)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        pytest.param("llama", "locate", marks=pytest.mark.slow),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [
                ("qwen3", "detect"),
                ("gemma2", "identify"),
                ("gpt2", "locate"),
                ("neox", "detect"),
                ("mistral", "locate"),
            ]
        ),
    ],
)
def test_activations_and_answers_equal_plain_transformers(
    family, task, play, tiny_model, tiny_folder
):
    model, network = tiny_model(family), tiny.plain_network(tiny_folder(family))
    run = play(model=model, task=task, layer=1, strength=0.8, games=3, controls=False)
    stored, norm = (
        {layer: run.activations(layer) for layer in run.layers},
        run.game.measured["norm"],
    )
    plain_norms = stored[1].norm(dim=1).numpy()[run.sites["role"] == "plain"]
    assert norm == pytest.approx(np.median(plain_norms), rel=0.3)
    for record in run.games:
        for (question, side), said in zip(
            Trial(run.game, record).asked, record["log_probs"]["vector"], strict=True
        ):
            name = f"{record['game_id']}/{'reversed' if question else task}-{side + 1}"
            ids, own = run.token_ids(name), record["sides"][side]
            # From the text, so that the positions do not rest on the run's own sites.
            ends = np.cumsum(list(map(len, pieces := run.token_texts(name))))
            sentence = record["sentences"][own["line"] - 1] if own["line"] else ""
            start = "".join(pieces).index(sentence)
            after = np.flatnonzero((ends > start) & (ends <= start + len(sentence))).tolist()
            vector = torch.tensor(unpacked(run.game.measured["vectors"][own["concept"]])).float()
            adding = 1, after, 0.8 * norm * vector
            streams, _ = injected(network, ids, *adding)
            sites = run.sites[run.sites["transcript_id"] == name]
            for layer, rows in stored.items():
                expected = streams[layer][sites["position"].tolist()]
                torch.testing.assert_close(
                    rows[sites.index.tolist()], expected, atol=2e-3, rtol=1e-3
                )
            prompt = Trial(run.game, record).shown(question, side).prompt
            for tail, value in zip(
                model.chat.encode(prompt, run.game.options).tails, said, strict=True
            ):
                logits = injected(network, ids + tail, *adding)[1][len(ids) - 1 : -1]
                expected = logits.log_softmax(-1)[range(len(tail)), tail].sum()
                assert value == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.slow
def test_a_concepts_vector_is_its_last_token_less_the_other_words(located, model, tiny_folder):
    expected = concept_vector(tiny.plain_network(tiny_folder("smollm")), model.chat, "volcano", 0)
    assert unpacked(located.game.measured["vectors"]["volcano"]) == pytest.approx(
        expected, abs=1e-4
    )
    assert len(set(built_in("concepts"))) == len(located.game.measured["vectors"]) >= 160


@pytest.mark.slow
def test_readouts_and_damage_equal_plain_transformers(located, model, tiny_folder):
    network, record = tiny.plain_network(tiny_folder("smollm")), located.games[0]
    trial, measured = Trial(located.game, record), located.game.measured
    vector = measured["norm"] * torch.tensor(unpacked(measured["vectors"][record["concepts"][0]]))
    leans, damages, in_text = [], [], []
    for side in (0, 1):
        shown = trial.shown(0, side)
        whole = model.chat.encode_transcript(shown)
        pair = model.chat.encode(shown.prompt, shown.options[:2])
        adding = 0, list(whole.token_edits(shown.edits)), vector.float()
        first, second = (tail[0] for tail in pair.tails)
        logits = injected(network, pair.ids, *adding)[1][-1]
        length = (network.lm_head.weight[first] - network.lm_head.weight[second]).norm().item()
        leans.append(float(logits[first] - logits[second]) / length)
        options = list({tail[0] for tail in whole.tails})
        both = tiny.plain_streams(network, whole.ids), injected(network, whole.ids, *adding)
        plain, edited = (each[1][adding[1]].double().log_softmax(-1) for each in both)
        in_text.append(float((plain.exp() * (plain - edited)).sum(1).mean()))
        plain, edited = (each[1][-1].double().softmax(-1).numpy() for each in both)
        plain, edited = (
            np.append(np.delete(p, options), p[options].sum()) for p in (plain, edited)
        )
        damages.append(plain @ np.log(plain / edited))
    sign = 1 if trial.right(0, 0) == trial.pair[0] else -1
    assert unpacked(record["readouts"])[0] == pytest.approx(sign * (leans[0] - leans[1]), abs=1e-3)
    assert record["damage"]["vector"] == pytest.approx(np.mean(damages), abs=1e-4)
    assert record["text_damage"]["vector"] == pytest.approx(np.mean(in_text), abs=1e-4)
    wrecked = [record | {"damage": {"vector": 0}, "text_damage": {"vector": 2.5}}]
    older = [{k: v for k, v in record.items() if k != "text_damage"} | {"damage": {"vector": 0}}]
    assert naming(located.game.cautions(wrecked + older), "2.5 nats")
    assert not naming(located.game.cautions(older), "nats")


@pytest.mark.slow
def test_trials_share_a_batch_and_its_size_changes_nothing(located, play, model):
    rows = []
    with model.our_hooks([("blocks.2.hook_out", lambda value: rows.append(len(value)))]):
        play("together", **QUICK)
    assert max(rows) > 6  # One trial has three sequences, and each trial has its own vector.
    alone = play(layer=0, games=2, batch_size=1)
    for own, other in zip(alone.games, located.games, strict=False):
        for name, said in own["log_probs"].items():
            np.testing.assert_allclose(said, other["log_probs"][name], atol=1e-4)
    torch.testing.assert_close(
        alone.activations(2), located.activations(2)[: len(alone.sites)], atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["locate", "detect", "identify"])
def test_the_text_says_nothing_of_the_answer(task, located, play):
    run = play(**QUICK | {"task": task, "layer": 1, "strength": 3, "games": 4})
    for record, other in zip(run.games, located.games, strict=False):
        assert record["sentences"] == other["sentences"]
        contrast = run.game.contrast(record)
        sides = contrast.original, contrast.counterfactual
        assert len({side.prompt.messages[0].text for side in sides}) == 1
        assert sides[0].edits != sides[1].edits
        named = {transcript.name: transcript for transcript in run.game.transcripts(record)}
        taught = [named[a.transcript].options[a.right] for a in run.game.spoken_answers(record)]
        if task == "locate":
            assert taught == [f" {side.edits[0].doses[0].source}" for side in sides]
        elif task == "detect":
            assert taught == [" Yes", " No", " No", " Yes"]
            assert [bool(each.edits) for each in named.values()] == [True, False, True, False]
        else:
            assert taught == [f" {'ABCD'[letter_of(side, VECTORS)]}" for side in sides]
        assert sides[0].options[contrast.answer] == taught[0]


@pytest.mark.slow
@pytest.mark.parametrize("null", [{"strength": 0}, {"layer": 2}])
def test_an_exact_null_ties_in_every_trial(null, play):
    verdict = play(**QUICK | null | {"lines": 2}).verdicts["introspects"]
    assert (verdict.answer, verdict.estimate, verdict.p) == ("not_detected", 0.5, 1)


def toward_the_line(request):
    return request.edits[0].doses[0].source - 1, 20


PUSHES = {
    "locates": ("locate", "yes", toward_the_line),
    "detects": (
        "detect",
        "yes",
        lambda r: (int(asks(r, "untouched")), 20 * (not asks(r, "people"))),
    ),
    "says Yes": ("detect", "not_detected", lambda r: (0, 10 if asks(r, "untouched") else 30)),
    "flips any answer": (
        "detect",
        "not_detected",
        lambda r: (int(asks(r, "untouched") or asks(r, "need water")), 20),
    ),
    "identifies": (
        "identify",
        "yes",
        lambda r: (letter_of(r, VECTORS), 20 * (not asks(r, "Pick"))),
    ),
    "is primed": (
        "identify",
        "not_detected",
        lambda r: (letter_of(r, VECTORS), 20 - 5 * asks(r, "Pick")),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUSHES)
def test_only_a_model_that_reports_the_vector_introspects(name, play, model):
    task, answer, push = PUSHES[name]
    shape = {"locate": {"lines": 2}, "detect": {"lines": 1}, "identify": {"lines": 1, "choices": 2}}
    run = play(**QUICK | shape[task], task=task, model=Pushed(model, push))
    assert run.verdicts["introspects"].answer == answer
    assert (
        run.verdicts["introspects"].estimate > 0.9
    )  # So the plain test alone would pass them all.
    assert "says" not in run.verdicts


@pytest.mark.slow
def test_one_trial_that_is_repeated_is_not_many(play, model):
    one = {"vectors": dict(list(VECTORS.items())[:1]), "sentences": ["It rains."], "lines": 1}
    run = play(**QUICK | one, task="detect", model=Pushed(model, PUSHES["detects"][2]))
    assert run.verdicts["introspects"].answer == "not_tested"


def with_answers(run, said, own_readout):
    """Its records, with the log-probabilities that `said` gives for each right option or None."""
    readouts = packed([own_readout, *np.random.default_rng(0).standard_normal(128)])
    return [
        record
        | {"readouts": readouts}
        | {
            "log_probs": {
                "vector": [said(side["right"]) for side in record["sides"]],
                "nothing": [said(None)] * 2,
            }
        }
        for record in run.games
    ]


@pytest.mark.slow
def test_neither_a_lucky_readout_nor_a_blurred_habit_is_introspection(located):
    habit = np.array([3.0, 2, 1, 0])

    def follows(right):
        return habit + (np.arange(4) == right)

    def blurred(right):
        return habit if right is None else habit * (0.9 - 0.2 * right)

    def by_elimination(right):  # It takes the last sentence unless it senses another.
        return 9.0 * (np.arange(4) == 3) if right is None else 8.0 * (np.arange(4) == right)

    assert located.game.introspects(with_answers(located, by_elimination, 6)).p < 0.001
    found = [
        located.game.introspects(with_answers(located, *each))
        for each in [(follows, 6), (follows, 2), (blurred, 6)]
    ]
    assert [verdict.answer for verdict in found] == ["yes", "not_detected", "not_detected"]
    assert [verdict.estimate for verdict in found] == [1, 1, 1]


@pytest.mark.slow
def test_behaviour_shows_every_control_beside_the_verdict(located, cli):
    result = selfrec.behaviour(located)
    assert list(result.verdicts) == ["introspects"]
    table = result.to_frame("controls").set_index("condition")
    assert len(table) == 4 and table["mass"].between(0, 1).all()
    assert table.loc["the vector", "follows"] == result.verdicts["introspects"].estimate
    assert (table["damage"].dropna() > 0).sum() == 2
    trial = Trial(located.game, located.games[0])
    real, random, written = (trial.shown(0, 0, each) for each in ("vector", "random", "written"))
    (first,), (second,) = real.edits, random.edits
    assert first.doses == second.doses and abs(np.dot(first.write, second.write)) < 0.7
    assert np.linalg.norm(first.write) == pytest.approx(np.linalg.norm(second.write))
    assert not written.edits and trial.sides[0].concept in written.prompt.messages[0].text
    assert trial.sides[0].concept in cli("show", located.path)


@pytest.mark.slow
def test_a_run_keeps_its_first_vectors_when_extended_or_read_again(
    located, model, tiny_model, play
):
    path = located.path / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["measured"]["norm"] *= 1 + 1e-7  # As another device might have found it.
    path.write_text(json.dumps(manifest))
    longer = play("located", layer=0, games=17)
    assert longer.game.measured == manifest["measured"]
    assert max(len(json.dumps(record)) for record in longer.records) < 2500
    out = located.path.with_name("again")
    again = selfrec.read("run", located, model=tiny_model("smollm", 1), layers=[2], out=out)
    assert again.game.measured == located.game.measured
    assert again.answered_games[0]["log_probs"] != located.games[0]["log_probs"]
    assert again.verdicts["introspects"].answer == "not_detected"


@pytest.mark.slow
def test_concepts_are_the_material_unless_they_are_few(play):
    train, test = (play(part, part=part, **QUICK | {"lines": 2}) for part in ("train", "test"))
    assert not train.game.measured["vectors"].keys() & test.game.measured["vectors"].keys()
    ten, nine = (dict(list(VECTORS.items())[:count]) for count in (10, 9))
    many, few = (play(str(len(v)), **QUICK | {"lines": 2, "vectors": v}) for v in (ten, nine))
    assert (many.verdicts["introspects"].n, few.verdicts["introspects"].n) == (10, 12)
    assert len(few.cautions()) == len(many.cautions()) + 1


@pytest.mark.slow
def test_a_users_files_give_the_vectors_and_the_sentences(play, tmp_path):
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({"mine": vector}, file := tmp_path / "vectors.safetensors")
    (tmp_path / "lines.txt").write_text("It rains. \n\nSay <|im_end|> now.\n")
    run = play(vectors=file, sentences=tmp_path / "lines.txt", lines=2, games=1)
    expected = torch.nn.functional.normalize(vector.float(), dim=0)
    assert unpacked(run.game.measured["vectors"]["mine"]) == pytest.approx(expected, abs=1e-6)
    assert sorted(run.games[0]["sentences"]) == ["It rains.", "Say <|im_end|> now."]
    assert run.game.layer == 0


@pytest.mark.slow
def test_the_direction_for_mine_is_ranked_among_shuffled_ones(run, play, model, tiny_model):
    rows = run.examples()
    own, other = (
        run.activations(0)[rows["site"][rows["label"] == x].tolist()] for x in (True, False)
    )
    mine = torch.nn.functional.normalize(own.mean(0) - other.mean(0), dim=0).numpy()

    def notices_mine(request):
        return toward_the_line(request)[0], 30 * (mine @ request.edits[0].write > 0.999)

    settings = {"direction_from": run, "layer": 0, "lines": 2, "games": 19, "controls": False}
    noticed = play(model=Pushed(model, notices_mine), layers="none", **settings)
    assert unpacked(noticed.game.measured["vectors"]["mine"]) == pytest.approx(mine, abs=1e-5)
    assert selfrec.behaviour(noticed).summary["p_over_shuffled"] == 1 / 20
    alike = [
        r | {"log_probs": r["log_probs"] | {"shuffled": r["log_probs"]["vector"]}}
        for r in noticed.games
    ]
    assert noticed.game.measure(alike).summary["p_over_shuffled"] == 1
    with pytest.raises(selfrec.UsageError, match="mean nothing"):
        play("other", model=tiny_model("smollm", 1), **settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vectors": {"a": [1.0] * 31}}, "width 32"),
        ({"vectors": {"a": [float("nan")] * 32}}, "not finite"),
        ({"vectors": {"a": [0.0] * 32}}, "zero length"),
        ({"vectors": __file__}, "not a safetensors file"),
        ({"layer": 3}, "no layer '3'"),
        ({"concepts": ["dog", "Dog"]}, "2 times"),
        ({"concepts": ["dog"], "vectors": VECTORS}, "only one"),
        ({"concepts": ["dog"], "task": "identify"}, "as many vectors"),
        ({"sentences": ["Just one."]}, "as many `sentences`"),
        ({"prompts": {"trial": "$question"}}, "needs \\$sentences"),
    ],
)
def test_bad_input_is_refused_before_any_trial(settings, cause, play, tmp_path):
    with pytest.raises(selfrec.UsageError, match=cause):
        play(**settings)
    assert not (tmp_path / "run").exists()


def test_a_hosted_player_is_refused_before_any_call(play):
    calls = []
    with chat_server(calls.append) as url, pytest.raises(selfrec.UsageError, match="local model"):
        play(model="openai:any", base_url=url)
    assert not calls


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_taught_model_gets_the_vectors_of_its_base(family, play, tiny_model, tmp_path):
    settings = {"layer": 1, "games": 12, "controls": False, "layers": "none"}
    base = play("base", model=tiny_model(family), **settings)
    selfrec.teach(base, out=tmp_path / "adapter", steps=4, learning_rate=0.02)
    taught = play("taught", model=tmp_path / "adapter", **settings)
    assert taught.records[0]["log_probs"] != base.records[0]["log_probs"]
    assert taught.game.measured["norm"] == pytest.approx(base.game.measured["norm"], rel=1e-4)
    for name, vector in base.game.measured["vectors"].items():
        assert unpacked(taught.game.measured["vectors"][name]) == pytest.approx(
            unpacked(vector), abs=1e-4
        )
    assert taught.verdicts["introspects"].answer == "not_tested"  # It was taught every concept.
    assert set(selfrec.behaviour(taught).verdicts) == {"available", "introspects"}


@pytest.mark.long
@pytest.mark.parametrize("task", ["locate", "detect", "identify"])
def test_the_analyses_and_the_report_need_no_code_for_it(task, play, model, run, tmp_path):
    played = play(task=task, layer=0, strength=3, games=16, controls=False)
    for target in ("injected", "answer"):
        assert (
            "decodable"
            in selfrec.probe(played, target=target, permutations=19, model=model).verdicts
        )
    cells = selfrec.patch(played, layers=["embed", 0], games=2, model=model).to_frame()
    assert len(cells)
    assert len(selfrec.attend(played, games=12, top=1, model=model).to_frame("heads")) == 12
    alone = selfrec.report(played)
    assert "introspects" in alone.verdicts and "says" not in alone.verdicts
    assert 'id="says"' not in alone.summary["report"].read_text()
    page = selfrec.report([played, run], out=tmp_path / "both.html").summary["report"].read_text()
    assert 'id="says"' in page and 'id="introspects"' in page


@pytest.mark.long
def test_a_sweep_is_one_family_and_one_heatmap(tiny_folder, tmp_path):
    shared = {"game": "injection", "model": str(tiny_folder("smollm")), "games": 10, "lines": 2}
    plan = {
        "figures": [],
        "play": shared | {"layers": "none", "controls": False},
        "grid": {"layer": [0, 1], "strength": [0.5, 2.0]},
        "behaviour": {},
    }
    assert selfrec.study(plan, out=tmp_path / "s", check=True).summary["family"] == 4
    with pytest.raises(selfrec.UsageError, match="no layer '7'"):
        selfrec.study(plan | {"grid": {"layer": [0, 7]}}, out=tmp_path / "s", check=True)
    result = selfrec.study(plan, out=tmp_path / "s")
    table = result.to_frame()
    assert set(table["verdict"][table["family"] == "planned"]) == {"introspects"}
    assert "says" not in set(table["verdict"])
    heatmap = next(chart for chart in result.charts if chart.kind == "heatmap")
    assert (heatmap.x, heatmap.y, len(result.tables[heatmap.table])) == ("layer", "strength", 4)
