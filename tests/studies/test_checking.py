"""A plan's mistakes are refused before any game, with the key named."""

import re
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pytest
from pydantic import SecretStr

import selfrec
from experiments.news_summaries import split
from selfrec.analyses.causal.random_readouts import RANDOM_READOUTS
from selfrec.analyses.steer import USED
from selfrec.core.findings import ALPHA
from selfrec.games.mirror import Mirror
from selfrec.stats.verdicts import READOUT_LEVEL
from selfrec.studies.plan import read_plan

PLAY = '[play]\nmodel = "MODEL"\nturns = 2\n'
PLANS = Path(selfrec.__file__).parents[1] / "experiments" / "plans"


@pytest.fixture
def written(tiny_folder, tmp_path):
    def write(text):
        for word, seed in (("MODEL", 0), ("SECOND", 1)):
            text = text.replace(word, tiny_folder("smollm", seed).as_posix())
        (tmp_path / "plan.toml").write_text(text)
        return tmp_path / "plan.toml"

    return write


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "nothing to run"),
        (PLAY + "[prob]", "no key 'prob' here. Did you mean 'probe'"),
        (PLAY + "[probe]\npoolling = 'mean'", r"\[probe\].*'poolling'.*'pooling'"),
        (PLAY + "[probe]\nkind = 'rigde'", "no kind 'rigde'"),
        (PLAY + "[probe]\nestimator = 'svm'", '"estimator" takes a Python object'),
        (PLAY + "[probe]\nlayers = [7]", r"\[probe\]: There is no layer '7'"),
        (PLAY + "[probe]\ntarget = 'autor'", "\"target\" 'autor'"),
        (PLAY + "[probe]\ncomponent = 'mlp'", '"components"'),
        (PLAY + "layers = 'none'\n[probe]", "needs activations"),
        (PLAY + "window = 'own-games'\ngames = 32\n[probe]", '32 "games" form 8'),
        (PLAY + "[expectation]", '"readers"'),
        (PLAY + "[transfer]", "two runs"),
        (PLAY + "windw = 'twin'", "'windw'. Did you mean 'window'"),
        (PLAY + "colour = 3", "no option 'colour'"),
        ("[play]\nmodle = 'MODEL'", "'modle'. Did you mean 'model'"),
        (PLAY + "window = ['twin', 'echo']", r'"window".*use \[grid\]'),
        (PLAY + "games = 1.5", '"games" cannot be 1.5'),
        (PLAY + "dtype = 'float33'", "no dtype 'float33'"),
        (PLAY + "prompts = 'absent.toml'", "prompts: Cannot read"),
        (PLAY + "trust_remote_code = true", 'cannot set "trust_remote_code"'),
        (PLAY + "[grid]", r"\[grid\] is empty"),
        (PLAY + "[grid]\nseed = []", r"\[grid\] seed: It is empty"),
        (PLAY + "[grid]\nseed = 1", r"\[grid\] seed: It must be a list"),
        (PLAY + "[grid]\nsede = [1, 2]", "'sede'"),
        (PLAY + "[grid]\nseed = [1, 1.0]", "same run as"),
        (PLAY + "[grid]\nwindow = ['twin', 'lagd']", "window = 'lagd': There is no window"),
        (
            PLAY + f"[grid]\nseed = {[*range(101)]}\ngames = {[*range(100)]}",
            r"\[grid\] gives 10,100",
        ),
        (PLAY + "[grid]\nmodel = ['MODEL', '/no/such/model']", "model = '/no/such/model'"),
        (PLAY + "window_model = '/no/such/model'", "window_model = '/no/such/model'"),
        ("[play]\nmodel = 'organism:a'", r"\[organisms.a\]"),
        (PLAY + "[organisms.a]\nkeyd = true", r"\[organisms.a\].*'keyd'"),
        (PLAY + "[blocks.one]\nprobes = {}", r"\[blocks.one\].*'probes'"),
        (PLAY + "[blocks.one.confirm]\ngames = 20", r"\[blocks.one\].*only.*confirm = false"),
        (PLAY + "[blocks.'../up']", "names a folder"),
        (PLAY + "[probe]\n[confirm]\ngames = 4", r"\[confirm\].*10 independent groups"),
        (PLAY + "[crossed]\nmodels = ['MODEL', 'SECOND']\nother = 'MODEL'", "third author"),
        (PLAY + "[crossed]\nmodles = ['MODEL', 'SECOND']", "'modles'"),
        ("[read]\nmodel = 'MODEL'\nsorce = 'texts.csv'", "'sorce'"),
        ('[play]\nmodel = "C:\\models\\one"', "line 2.*single quotes"),
        ("revisions = {'MODEL' = 'abc'}\n" + PLAY, r"other files than \[revisions\]"),
        (PLAY + "games = 1000000\n[grid]\nseed = " + str([*range(400)]), "needs about .* GB more"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_and_nothing_is_written(text, cause, written, tmp_path):
    with pytest.raises(selfrec.UsageError, match=cause):
        selfrec.study(written(text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_shell_is_told_of_the_key_and_not_of_a_flag(written, cli, tmp_path):
    plan = written(PLAY + "window = 'twin'\nwindow_model = 'MODEL'")
    assert '"window_model"' in cli("study", plan, "--out", tmp_path / "out", status=2)


def test_a_plan_as_windows_saves_it_is_the_same_plan(written, tmp_path):
    plain = read_plan(written("title = 'Caf\u00e9'\n" + PLAY + "[grid]\nseed = [0, 1]\n"))
    (tmp_path / "notepad.toml").write_bytes(plain.text.replace("\n", "\r\n").encode("utf-8-sig"))
    saved = read_plan(tmp_path / "notepad.toml")
    assert (saved.hash, saved.points) == (plain.hash, plain.points)


def test_blocks_take_the_shared_tables_and_change_them(written, cli, tmp_path):
    plan = written(
        PLAY
        + """
        [grid]
        seed = [0, 1]
        [probe]
        [blocks.fixed]
        play = { seed = 5, readers = ["SECOND"] }
        expectation = {}
        steer = {}
        [blocks.named]
        probe = false
        grid.copy = { told = { window = "live-both", told_copy = true } }
        """
    )
    found = cli("study", plan, "--out", tmp_path / "out", "--check", "--json")
    assert {row["run"]: row["steps"] for row in found["tables"]["runs"]} == {
        "fixed": "play, probe, expectation, steer",
        "fixed-read-by-smollm-1": "read, probe, expectation",
        "named-seed-0-told": "play",
        "named-seed-1-told": "play",
    }
    assert found["family"] == 3 + 2 * 2 + 1 + 1
    assert not (tmp_path / "out").exists()


def test_stored_runs_with_the_same_settings_and_other_games_are_two_runs(tiny_folder, tmp_path):
    blocks = {}
    for part in ("train", "test"):
        selfrec.play("mirror", model="scripted:random", games=2, part=part, out=tmp_path / part)
        blocks[part] = {"read": {"source": tmp_path / part}}
    plan = {"read": {"kind": "run", "model": tiny_folder("smollm", 0)}, "blocks": blocks}
    assert list(selfrec.study(plan, out=tmp_path / "out", check=True).to_frame()["run"]) == [
        *blocks
    ]


def test_a_family_too_large_for_a_test_is_told_beforehand(written, tmp_path):
    assert USED.least_p == ALPHA / READOUT_LEVEL / (RANDOM_READOUTS + 1)
    plan = written(PLAY + f"[grid]\nseed = {[*range(26)]}\n[steer]")
    assert (
        "[steer] gives no p below 0.001" in selfrec.study(plan, out=tmp_path, check=True).notes[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(PLANS.glob("*.toml")), ids=lambda path: path.stem)
def test_the_experiments_plans_are_sound(path, written, tmp_path):
    text = path.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "MODEL")
    text = text.replace("allenai/OLMo-2-0425-1B-Instruct", "SECOND")
    text = text.replace("HuggingFaceTB/SmolLM3-3B", "MODEL")
    text = re.sub(r"(layers?|heads) = \[[\d, ]+]", r"\1 = [1]", text)
    for name in ("first", "again"):
        stories = [split(f"Story {name}{n} is here. It has {n} words.") for n in range(12)]
        pd.DataFrame(stories).assign(author="us").to_csv(tmp_path / f"{name}.csv", index=False)
    text = text.replace("questions.txt", (PLANS / "questions.txt").as_posix())
    plan = written(text.replace("../../activations/news/", ""))
    assert len(selfrec.study(plan, out=tmp_path / "out", check=True).to_frame()) > 1


def test_the_manuals_plans_are_sound(written, tmp_path):
    page = (PLANS.parents[1] / "docs" / "studies.md").read_text()
    first, *others = re.findall(r"^```toml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    rows = (f"Say {n},word,other\n" for n in range(10))
    (tmp_path / "answers.csv").write_text("prompt,ours,theirs\n" + "".join(rows))
    counts = []
    for text in (first, *others):
        text = text if "model" in text else f"{PLAY}{text}"
        for size, word in (("135M", "MODEL"), ("360M", "SECOND")):
            text = text.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", word)
        counts.append(len(selfrec.study(written(text), out=tmp_path, check=True).to_frame()))
    assert counts == [4, 1, 2, 3, 2, 4, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "play",
    [
        {"game": "lineup", "max_tokens": 16},
        {"game": "lineup", "max_tokens": 16, "ask": "none"},
        {"game": "prefill", "max_tokens": 16, "other": "twin"},
        {"game": "mirror", "turns": 4},
    ],
    ids=lambda play: " ".join(map(str, play.values())),
)
@pytest.mark.usefixtures("without_reports")
def test_the_estimated_disk_is_near_what_a_study_stores(play, tiny_folder, tmp_path):
    if play["game"] == "lineup":
        rows = [{"prompt": f"Say {n}", "text": " ".join("a" * (12 + n))} for n in range(4)]
        pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
        play = play | {"source": tmp_path / "texts.csv"}
    plan = {"figures": [], "play": play | {"model": tiny_folder("smollm", 0), "games": 4}}
    estimate = selfrec.study(plan, out=tmp_path / "out", check=True).summary["estimate"]
    selfrec.study(plan, out=tmp_path / "out")
    stored = sum(file.stat().st_size for file in tmp_path.glob("out/**/activations.*"))
    assert 2 / 3 < estimate["disk_bytes"] / stored < 3 / 2


@pytest.mark.parametrize("ours", ["short", "a " * 100], ids=["unlike", "the same"])
def test_one_long_text_does_not_size_a_whole_lineup(ours, tiny_folder, tmp_path):
    def estimate(rows):
        pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
        play = {"game": "lineup", "model": tiny_folder("smollm", 0), "self_author": "ours"}
        play |= {"source": tmp_path / "texts.csv", "author_columns": ["ours", "theirs"]}
        checked = selfrec.study({"play": play}, out=tmp_path / "out", check=True)
        return checked.summary["estimate"]["disk_bytes"]

    rows = [{"prompt": f"Say {n}", "ours": f"sun {n}", "theirs": f"dog {n}"} for n in range(80)]
    long = {"prompt": "Say more", "ours": ours, "theirs": "a " * 100}
    assert 1 <= estimate([*rows, long]) / estimate(rows) < 3 / 2


def test_a_plan_cannot_hold_a_games_secret(tmp_path):
    class Guarded(Mirror):
        name: ClassVar[str] = "guarded"
        account: SecretStr = SecretStr("")

    play = {"game": Guarded.name, "model": "scripted:random"}
    selfrec.study({"play": play}, out=tmp_path / "out", check=True)
    with pytest.raises(selfrec.UsageError, match=r"account.*secret"):
        selfrec.study({"play": play | {"account": "hush"}}, out=tmp_path / "out")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
