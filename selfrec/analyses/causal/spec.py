"""The options that the causal analyses share."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator

from selfrec.core.selection import CONDITIONS, Selection

MOST_GAMES = 100_000
LEAST_TEST_GROUPS = 5
"""With fewer, no sign test can reach 0.05."""
SCORE = "swap_balanced_score"
"""Its column in a result's tables."""
ABOUT_SCORE = (
    "The swap-balanced score is how far the answer leans toward the truth, in logits, once any "
    "liking for one answer is cancelled."
)


def _listed(sites: Selection | None) -> Selection | None:
    """Equal selections get equal settings, so that a repeated call is no new attempt."""

    def values(wanted: Any) -> list[Any]:
        is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
        return sorted([wanted] if is_one else wanted, key=str)

    return sites and {column: values(wanted) for column, wanted in sites.items()}


Sites = Annotated[Selection | None, AfterValidator(_listed), CONDITIONS]
"""A `Selection`, held with a list of values for each column."""
