"""The verdicts `decodable` and `beyond_surface`."""

from dataclasses import asdict

from selfrec.analysis.probes.sweep import ALL, BOTH, LIKELY, MARGIN, PROBE, SURFACE, Sweep
from selfrec.core.findings import ALPHA, Verdict


def decodable(sweep: Sweep) -> Verdict:
    target, interval, p = sweep.examples.target, sweep.interval(PROBE), sweep.decodable_p()
    question = (sweep.examples.run.reader_played and target.own_question) or target.question
    if p <= ALPHA and interval.estimate > 0.5:
        reason = (
            f"The residual stream tells {question}, best at layer {sweep.best_layer()}. The "
            f"surface baseline scores {sweep.interval(SURFACE).estimate:.2f} without it."
        )
        return Verdict("yes", reason, "held-out AUC", **asdict(interval), p=p)
    reason = (
        f"No probe could tell {question}. An AUC up to {max(interval.high, 0.5):.2f} could have "
        "been missed."
    )
    return Verdict("not_detected", reason, "held-out AUC", **asdict(interval), p=p)


def beyond_surface(sweep: Sweep) -> Verdict:
    gain, p = sweep.gain(BOTH, SURFACE)
    interval, metric = gain.interval((-1, 1)), "gain in held-out AUC over the surface baseline"
    if p <= ALPHA:
        further, further_p = sweep.gain(ALL, LIKELY)
        likelihood = "remains" if further_p <= ALPHA else "is not significant"
        reason = (
            f"Activations in context add to what the words alone give. With likelihood in the "
            f"baseline too, the gain is {further.value:+.3f}, and {likelihood}."
        )
        return Verdict("yes", reason, metric, **asdict(interval), p=p)
    baseline = sweep.interval(SURFACE).estimate
    reason = (
        f"Activations were not shown to add more than {MARGIN} to the words alone, which score "
        f"{baseline:.2f}. A gain up to {max(interval.high, 0):.3f} could have been missed."
    )
    if baseline > 1 - 2 * MARGIN:
        reason += " The words leave almost no room for a gain: try a harder comparison."
    return Verdict("not_detected", reason, metric, **asdict(interval), p=p)
