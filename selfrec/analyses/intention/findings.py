"""From each trial's interactions to the verdict and its tables."""

from dataclasses import asdict

import pandas as pd

from selfrec import stats
from selfrec.analyses.intention.interactions import BLOCKED, EARLIER, PLACEBO, PUSH, TRUE_CHANGE
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict

SPOKEN = "spoken answer"
MARGIN = 0.01
"""Of the push's true effect. Any model leaks a trace of a push, with a sign that can repeat."""
_METRIC = "interaction less the placebo's, in nats"
CHARTS = [
    Chart(
        "Does a word seem more expected after a push toward it?", "bar", "conditions", "condition",
        "interaction", chance=0, caption="In nats, as read at the shown word. The tokens are the "
        "same under either sign of the push.",
    ),
    Chart(
        "The heads that carry it", "heatmap", "heads", "layer", "head", "interaction", chance=0,
        caption="One head's output at the shown word is patched from one sign of the push into "
        "the other. Intervals are not corrected for the number of heads.",
    ),
]  # fmt: skip


def findings(trials: pd.DataFrame, heads: pd.DataFrame, held_out: stats.Linearised) -> Findings:
    """`trials` has a column for each condition. `held_out` is the read-out's correlation."""
    groups = trials["group_id"]
    conditions = [name for name in (PUSH, PLACEBO, EARLIER, BLOCKED) if name in trials]
    tables = {
        "conditions": pd.DataFrame(
            {"condition": c, **_tested(trials[c], groups)} for c in conditions
        ),
        "contrasts": pd.DataFrame(
            {"push_less": name, **_tested(trials[PUSH] - trials[name], groups)}
            for name in conditions[1:]
        ),
        "readout": pd.DataFrame([held_out.interval((-1, 1)).columns("correlation")]),
    }
    if len(asked := trials.dropna(subset=SPOKEN)):
        tables["spoken"] = pd.DataFrame([_tested(asked[SPOKEN], asked["group_id"])])
    if len(heads):
        tables["heads"] = pd.DataFrame(
            {"layer": layer, "head": head, **_tested(rows["interaction"], rows["group_id"], False)}
            for (layer, head), rows in heads.groupby(["layer", "head"])
        )
    verdict = _verdict(trials, held_out)
    return Findings(tables | {"trials": trials}, CHARTS, {"intention": verdict})


def _tested(values: pd.Series, groups: pd.Series, with_p: bool = True) -> dict[str, float]:
    if not with_p:
        return stats.mean(values, groups).interval().columns("interaction")
    found, p = stats.sign_flip_test(values, groups)
    return found.columns("interaction") | {"p": p}


def _verdict(trials: pd.DataFrame, held_out: stats.Linearised) -> Verdict:
    if held_out.p_above() > ALPHA:
        return Verdict.untested(
            "No direction at that layer was shown to predict a token's log-probability, so there "
            "is nothing to read. Play more games, or choose another `read_layer`."
        )
    groups, lead = trials["group_id"], trials[PUSH] - trials[PLACEBO]
    effect, whole = stats.sign_flip_test(lead, groups)[0], trials[TRUE_CHANGE].mean()
    p = stats.sign_flip_p(lead - MARGIN * trials[TRUE_CHANGE].abs(), groups)
    if p > ALPHA:
        reason = (
            f"A word was not shown to seem more expected after a push toward it, by {MARGIN:.0%} "
            f"of the {whole:.2g} nats that the push really gave it. An effect up to "
            f"{max(effect.high, MARGIN * whole):.2g} nats on this read-out could have been missed."
        )
        return Verdict("not_detected", reason, _METRIC, **asdict(effect), p=p)
    is_local = stats.sign_flip_p(trials[PUSH] - trials[EARLIER], groups) <= ALPHA
    earlier = (
        "The same push at an earlier position does less, but a push may still act as a changed "
        "context."
        if is_local
        else "The same push at an earlier position was not shown to do less, so it may only act "
        "as a changed context."
    )
    reason = (
        f"With the tokens unchanged, a word seems {effect.estimate:.2g} nats more expected after a "
        f"push toward it than after one away from it. The push really gave it {whole:.2g}. "
        f"{earlier}"
    )
    return Verdict("yes", reason, _METRIC, **asdict(effect), p=p)
