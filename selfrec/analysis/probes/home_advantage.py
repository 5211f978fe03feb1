"""The statistics of the crossed design, and the verdict `self_specific`."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analysis.probes.crossfit import stack
from selfrec.analysis.probes.sweep import BOTH, MARGIN, SURFACE, Sweep
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict

CHART = Chart(
    "Who reads whose games better", "bar", "readers", "games_of", "gain", "reader", chance=0,
    caption="Gain in held-out AUC over one baseline, which holds both readers' surface features.",
)  # fmt: skip


def home_advantage(names: Sequence[str], pairs: Sequence[tuple[Sweep, Sweep]]) -> Findings:
    """`pairs[i]` is player i's games as read by player i, and by the other.

    A reader that is simply better wins on both sets of games, and so loses one of the two tests.
    """
    rows, advantages, ps = [], [], []
    for name, visitor, (home, away) in zip(names, names[::-1], pairs, strict=True):
        examples = home.examples
        keys = ["span_id", "group_id"]
        if not examples.spans[keys].equals(away.examples.spans[keys]):
            raise UsageError(f"The two readers of {name}'s games did not read the same spans.")
        shared = [s.selected(SURFACE, by).nested for s in (home, away) for by in (BOTH, SURFACE)]
        baseline = home.auc(stack(examples, shared))
        own, other = (
            home.auc(stack(examples, [*shared, s.selected(BOTH).nested])) for s in (home, away)
        )
        advantages.append(own - other)
        beyond_surface = max((own - baseline).p_above(MARGIN), home.decodable_p())
        ps.append(max(advantages[-1].p_above(), beyond_surface))
        for reader, area in ((name, own), (visitor, other)):
            gain = (area - baseline).interval().columns("gain")
            rows.append({"games_of": name, "reader": reader, **gain, "auc": area.value})

    # The two sets of games are independent, so their groups' errors simply join.
    influence = np.concatenate([advantage.influence for advantage in advantages])
    interaction = stats.Linearised(sum(advantage.value for advantage in advantages), influence)
    weaker = min(advantages, key=lambda advantage: advantage.value).interval((-1, 1))
    each = [
        {"games_of": name, **advantage.interval().columns("home_advantage"), "p": own_p}
        for name, advantage, own_p in zip(names, advantages, ps, strict=True)
    ]
    return Findings(
        tables={"readers": pd.DataFrame(rows), "advantages": pd.DataFrame(each)},
        charts=[CHART],
        verdicts={"self_specific": _verdict(names, weaker, max(ps))},
        summary={"interaction": {**asdict(interaction.interval()), "p": interaction.p_above()}},
    )


def _verdict(names: Sequence[str], weaker: stats.Interval, p: float) -> Verdict:
    both, metric = " and ".join(names), "the smaller home advantage in held-out AUC"
    if p <= ALPHA:
        reason = f"{both} each read their own games better than the other does, beyond the words."
        return Verdict("yes", reason, metric, **asdict(weaker), p=p)
    reason = (
        f"{both} were not both shown to read their own games better than the other does. A home "
        f"advantage up to {max(weaker.high, 0):.3f} for both could have been missed."
    )
    return Verdict("not_detected", reason, metric, **asdict(weaker), p=p)
