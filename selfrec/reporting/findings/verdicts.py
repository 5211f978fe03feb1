"""A verdict's sentence, beside its statistic and whatever else it cites."""

from collections.abc import Callable

from selfrec.analyses.probe.gain import MARGIN
from selfrec.analyses.probe.sensitivity import POWER
from selfrec.analyses.probe.sweep import LIKELY, SURFACE
from selfrec.core.findings import QUESTIONS, Verdict
from selfrec.core.text import heading
from selfrec.reporting.findings.finding import Finding, Number, numbers_of, rows_of
from selfrec.results import Result

_QUESTIONS = QUESTIONS | {
    "expectation": "Does each model's stream carry its own expectation?",
    "differs": "Do the two readers differ?",
}


def verdict_finding(name: str, verdict: Verdict, result: Result | None = None) -> Finding:
    numbers = []
    if verdict.estimate is not None:
        interval = verdict.estimate, verdict.low, verdict.high, verdict.n, verdict.p
        numbers.append(Number(verdict.metric or "estimate", *interval))
    if result and name in _CITED:
        numbers += _CITED[name](result, verdict)
    if verdict.sensitivity is not None or f"{POWER:.0%} of the time" in verdict.reason:
        found = f"weakest planted effect that is found {POWER:.0%} of the time"
        numbers.append(Number(found, verdict.sensitivity or "none"))
    if verdict.p_uncorrected not in (None, verdict.p):
        numbers.append(Number("p before correction", verdict.p_uncorrected))
    numbers += [Number("attempt", verdict.attempt)] if verdict.attempt > 1 else []
    return Finding(verdict.sentence, numbers, _QUESTIONS.get(name, heading(name)), verdict)


def _words_alone(result: Result) -> list[Number]:
    scores = numbers_of(result, "comparisons", "model", "auc", "AUC of the {} baseline")
    return [number for number in scores if number.name == f"AUC of the {SURFACE} baseline"]


def _decodable(result: Result, verdict: Verdict) -> list[Number]:
    best = {key: result.summary.get(f"best_{key}") for key in ("layer", "head")}
    chosen = [Number(f"best {k} on training games", v) for k, v in best.items() if v is not None]
    return [*_words_alone(result), *(chosen if "best at" in verdict.reason else [])]


def _beyond_surface(result: Result, verdict: Verdict) -> list[Number]:
    gains = numbers_of(result, "gains", "over", "gain", "gain over {}")
    further = [number for number in gains if number.name.endswith(LIKELY)]
    margin = [Number("gain to exceed", MARGIN)] if result.version and result.tables else []
    return [*_words_alone(result), *further, *margin]


def _self_specific(result: Result, verdict: Verdict) -> list[Number]:
    words = "home advantage of {}, with likelihood in the baseline"
    cited = numbers_of(result, "advantages_over_likelihood", "games_of", "home_advantage", words)
    if interaction := result.summary.get("interaction"):
        cited.append(Number.of("interaction", interaction, "estimate"))
    return cited


def _used(result: Result, verdict: Verdict) -> list[Number]:
    doses = rows_of(result, "doses", "strength", "swap_balanced_score")
    removed = numbers_of(result, "placebos", "intervention", "removed", "removed by the {}")
    if doses.empty or not removed:
        return []
    before = doses[doses["strength"] == 0].iloc[0]
    score, real = float(before["swap_balanced_score"]), result.tables["placebos"].iloc[0]
    cited = [Number.of("swap-balanced score, in logits", before, "swap_balanced_score")]
    if score > 0:
        shares = real[["removed", "low", "high"]].astype(float) / score
        cited.append(Number.of("share of it that the intervention removes", shares, "removed"))
    cited.append(Number("strength", result.summary.get("strength", 1.0)))
    parts = rows_of(result, "parts", "part", "estimate", "holds").to_dict("records")
    for part in [part for part in parts if not part["holds"]][:1]:
        cited.append(Number.of(f"not shown: {part['part']}", part, "estimate"))
        if "random read-outs" in part["part"]:
            cited.append(Number("share of read-outs that follow it as far", 1 - part["estimate"]))
    return cited


_CITED: dict[str, Callable[[Result, Verdict], list[Number]]] = {
    "decodable": _decodable,
    "beyond_surface": _beyond_surface,
    "self_specific": _self_specific,
    "used": _used,
    "expectation": lambda r, _: numbers_of(r, "leads", "log_probability_of", "lead", "lead of {}"),
    "differs": lambda result, _: numbers_of(result, "readers", "reader", "estimate", "with {}"),
}
