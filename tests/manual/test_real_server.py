"""A hosted player against `transformers serve`, on loopback."""

import os
import socket
import subprocess
import sys
import time

import pytest

import selfrec
from selfrec.core.messages import Prompt, user
from selfrec.core.requests import Generate, Reply, Request
from selfrec.models.players.local import HookedPlayer
from selfrec.models.players.remote import RemotePlayer


@pytest.fixture
def served(made_up_key, tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        tiny_folder("smollm"),
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    log = tmp_path / "server.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | offline, stdout=file, stderr=file) as server,
    ):
        try:
            for _ in range(1500):
                assert server.poll() is None, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_server_plays_as_the_same_model_does_here(served, model, tmp_path, cli):
    name = f"openai:{model.name}"
    settings = {"moves": "free", "temperature": 0, "turns": 2, "games": 2}
    remote = selfrec.play("mirror", model=name, base_url=served, out=tmp_path / "a", **settings)
    local = selfrec.play("mirror", model=model, layers="none", out=tmp_path / "b", **settings)
    assert remote.games[0]["replies"][0]
    assert remote.games[0]["replies"] == [reply.lstrip() for reply in local.games[0]["replies"]]

    ask = Request("player", Prompt((user("Hello"),)), Generate(temperature=0, max_tokens=3))
    (theirs,) = RemotePlayer(model.name, served).answer([ask])
    (ours,) = HookedPlayer(model).answer([ask])
    assert theirs == Reply(ours.text.lstrip(), cut_off=True)

    window = {"window": "live-both", "window_model": name, "max_tokens": 2, "base_url": served}
    against = selfrec.play("mirror", model=model, turns=1, games=1, out=tmp_path / "c", **window)
    assert against.games[0]["outcome"] == "window_failed"  # Random weights write no usable token.
    assert cli("behaviour", remote.path, "--json")["notes"][0].startswith("The model mostly failed")
