"""What the report says of a result of `steer`."""

from selfrec.analyses.causal.spec import SCORE
from selfrec.analyses.steer.verdict import BEATS_READOUTS
from selfrec.core.summary import Number, numbers_of, rows_of
from selfrec.results import Result


def cite(result: Result, name: str) -> list[Number]:
    doses = rows_of(result, "doses", "strength", SCORE)
    removed = numbers_of(result, "placebos", "intervention", "removed", "removed by the {}")
    if doses.empty or not removed:
        return []
    before = doses[doses["strength"] == 0].iloc[0]
    score, real = float(before[SCORE]), result.tables["placebos"].iloc[0]
    cited = [Number.of("swap-balanced score, in logits", before, SCORE)]
    if score > 0:
        shares = real[["removed", "low", "high"]].astype(float) / score
        cited.append(Number.of("share of it that the intervention removes", shares, "removed"))
    cited.append(Number("strength", result.summary.get("strength", 1.0)))
    parts = rows_of(result, "parts", "part", "estimate", "holds").to_dict("records")
    for part in [part for part in parts if not part["holds"]][:1]:
        cited.append(Number.of(f"not shown: {part['part']}", part, "estimate"))
        if part["part"] == BEATS_READOUTS:
            cited.append(Number("share of read-outs that follow it as far", 1 - part["estimate"]))
    return cited
