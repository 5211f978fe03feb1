"""What the report says of a result of `lens`."""

from collections.abc import Iterator

from selfrec.core.summary import Number, Statement, place_of, rows_of
from selfrec.results import Result


def summarise(result: Result) -> Iterator[Statement]:
    if (rows := rows_of(result, "last_turn", "layer", "auc")).empty:
        return
    last, best = (
        Number.of(f"AUC at {place_of(row)}", row, "auc")
        for row in (
            rows.iloc[-1],
            rows[::-1].sort_values("auc", ascending=False, kind="stable").iloc[0],
        )
    )
    does = "leaves out" if last.differs_from(0.5) else "includes"
    sentence = (
        f"At the last turn, the answer as read from {place_of(rows.iloc[-1])} follows the truth "
        f"with an AUC of {last}, and its interval {does} chance."
    )
    if best != last:
        sentence += (
            f" The highest, which is not corrected for being so, is an {best.name} of {best}."
        )
    yield Statement(sentence, list(dict.fromkeys([last, best])))
