"""The fixtures that the tours share with the tests of each part."""

from tests.games.prefill.test_prefill import played, swapped
from tests.models.conftest import made_up_key
from tests.reporting.conftest import (
    analysed,
    analysed_page,
    follow,
    hostile,
    hostile_run,
    probed,
    scripted,
)

__all__ = [
    "analysed",
    "analysed_page",
    "follow",
    "hostile",
    "hostile_run",
    "made_up_key",
    "played",
    "probed",
    "scripted",
    "swapped",
]
