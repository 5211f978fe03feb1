import gc
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

import selfrec
from experiments.calibration.probing import twin_games
from experiments.calibration.trials import texts
from selfrec.cli import main
from selfrec.models.loading import Loading
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Tiny models gain nothing from threads, and the tests run in several processes.
torch.set_num_threads(1)
threadpool_limits(1)
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--device", help="for tests/models/test_device.py. [default: cuda, if any]")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """What outlives a file of tests is frozen, or each collection would walk all of torch."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def loaded_models():
    return {}


@pytest.fixture(autouse=True)
def each_model_loads_once(request, loaded_models, monkeypatch):
    """But not in the folders that test loading, or that alter the models they load."""
    if request.path.parent.name in ("manual", "models", "runner", "stored"):
        return
    follow = Loading.follow

    def once(loading, recipe, tokenizer=None):
        key = repr(loading), recipe, tokenizer
        if key not in loaded_models:
            loaded_models[key] = follow(loading, recipe, tokenizer)
        return loaded_models[key]

    monkeypatch.setattr(Loading, "follow", once)


@pytest.fixture
def without_reports(monkeypatch):
    """Studies write no report, which is most of a small one's time."""

    def skipped(study, out):
        out.write_text("<title>selfrec: ")
        return selfrec.Result(name="report", summary={"report": out})

    monkeypatch.setattr("selfrec.studies.export.files.study_report", skipped)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """A folder that `make` fills once for all the test processes."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def get(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return get


@pytest.fixture(scope="session")
def tiny_folder(made_once):
    """The folder of a tiny model, by family and seed."""
    return lambda family="llama", seed=0: made_once(
        f"{family}-{seed}", lambda folder: tiny.build_model(folder, family, seed)
    )


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """A loaded tiny model, by family and seed."""
    return cache(lambda *which: selfrec.load_model(tiny_folder(*which), device="cpu"))


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("smollm")


@pytest.fixture
def run(made_once, model, tmp_path):
    """A private copy of 32 short games against the word list."""

    def make(folder):
        selfrec.play("mirror", model=model, turns=3, games=32, out=folder)

    return selfrec.open_run(shutil.copytree(made_once("panel", make), tmp_path / "panel"))


@pytest.fixture(scope="session")
def organism_folder(made_once):
    """The marking organism, trained once. That takes half a minute, so mark its tests as long."""
    return made_once("organism", selfrec.organism)


@pytest.fixture
def organism_run(made_once, organism_folder, tmp_path):
    """A private copy of its 64 games against `lagged`."""

    def make(folder):
        selfrec.play("mirror", model=organism_folder, window="lagged", games=64, out=folder)

    return selfrec.open_run(shutil.copytree(made_once("lagged", make), tmp_path / "lagged"))


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives its stdout (parsed, after --json) or, if it fails, its stderr."""

    def call(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return call


@pytest.fixture
def twins(made_once, model):
    """Games in which nothing tells the sources apart. They are shared: save nothing with them."""
    return selfrec.open_run(made_once("probe-twins", lambda out: twin_games(model, out, 0, 48, 4)))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def read(model, tmp_path):
    """Reads rows of prompt, text and author."""
    return lambda rows: texts.read(rows, model, tmp_path / "texts")
