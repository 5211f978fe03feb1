import io

from tqdm.auto import tqdm

import selfrec


def test_play_shows_its_steps_before_any_game_has_ended(model, tmp_path, monkeypatch):
    log, start = io.StringIO(), tqdm.__init__

    def at_once(bar, *arguments, **options):
        start(bar, *arguments, **options | {"file": log, "delay": 0, "mininterval": 0})

    monkeypatch.setattr(tqdm, "__init__", at_once)
    selfrec.play("mirror", model=model, games=2, turns=3, out=tmp_path / "run")
    early = [line for line in log.getvalue().split("\r") if " 0%" in line]
    assert any("step 3 of this batch" in line for line in early)
