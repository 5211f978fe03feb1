import pytest

from selfrec.models.players import remote
from tests.models.endpoint import KEY, serving


@pytest.fixture
def made_up_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def stub(made_up_key, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", [0] * len(remote.PAUSES))
    with serving() as server:
        yield server
