"""What the report says of a result of `patch`."""

from collections.abc import Iterator

from selfrec.analyses.causal.spec import SCORE
from selfrec.core.summary import Number, Statement, place_of, rows_of
from selfrec.core.text import listed
from selfrec.results import Result

_MOST_SITES = 3


def summarise(result: Result) -> Iterator[Statement]:
    """Site by site, since the largest of all is usually the answer's own last layer."""
    scores, cells = rows_of(result, "score", SCORE), rows_of(result, "effects", "site", "effect")
    if scores.empty or cells.empty:
        return
    score = Number.of("swap-balanced score", scores.iloc[0], SCORE)
    cells = cells.sort_values("effect", key=abs, ascending=False, kind="stable")
    tops = cells.drop_duplicates("site").head(_MOST_SITES).to_dict("records")
    effects = [Number.of(f"site {top['site']}, {place_of(top)}", top, "effect") for top in tops]
    each = [
        f"{effect} at site {top['site']} ({place_of(top)})"
        for effect, top in zip(effects, tops, strict=True)
    ]
    largest = "largest effect is" if len(each) == 1 else "largest effects, site by site, are"
    sentence = f"Unpatched, the score is {score}. The {largest} {listed(each)}."
    if result.settings.get("method") == "attribution":
        sentence += " They are estimates from gradients."
    if rows_of(result, "effects", "share").empty:
        sentence += " The score is too small or too unsure to be traced to a place."
    yield Statement(f"{sentence} The intervals are not corrected for choosing.", [score, *effects])
