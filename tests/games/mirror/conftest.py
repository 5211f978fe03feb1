import pytest

import selfrec


@pytest.fixture
def play(tmp_path):
    def call(model="scripted:random", out="run", **settings):
        return selfrec.play("mirror", model=model, out=tmp_path / out, **{"games": 8} | settings)

    return call
