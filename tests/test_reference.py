"""The public API is typed and described, and the reference agrees with it."""

import inspect
import pydoc

import pytest

import selfrec
from docs import reference


@pytest.fixture(scope="module")
def public():
    return reference.public()


def test_every_public_parameter_has_a_type_and_a_description(public):
    assert list(reference.faults(public)) == []


def test_a_parameter_without_them_is_found():
    entries = [reference.Entry("device", None, "Where."), reference.Entry("dtype", "str", "")]
    item = reference.Item("analyses", "It reads.", entries, "lens(run)", strays=["type"])
    assert [fault.split()[1] for fault in reference.faults({"lens": item})] == [
        "device",
        "dtype",
        "type",
    ]


def test_the_page_is_up_to_date(public):
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.markdown(public), "Run `make reference`."


def test_help_and_the_signature_offer_a_games_settings():
    shown = pydoc.render_doc(selfrec.play)
    for name in ("model", "window", "turns"):
        assert f"    {name}: " in shown
        assert name in inspect.signature(selfrec.play).parameters
