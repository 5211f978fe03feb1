import numpy as np
import pytest

import selfrec
from experiments.calibration.probing import twin_games
from experiments.calibration.trials import texts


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
