"""Each reader's lead on its own log-probability, and the verdict `expectation`."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import torch

from selfrec import stats
from selfrec.analyses.expectation.fits import Folds, Nested
from selfrec.analyses.expectation.units import Reading, Units
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.examples.splits import FOLDS

MARGIN = 0.001
"""The gain in R² that a stream must exceed. A second view of the same word can add this little."""
_METRIC = "the smaller lead in held-out R²"
_LEAST_SPREAD = 1e-4

CHARTS = [
    Chart(
        "Whose stream predicts whose log-probability", "bar", "readers", "log_probability_of",
        "gain", "reader", chance=0,
        caption="Gain in held-out R² over a baseline that holds the other model's log-probability "
        "and both models' view of the word alone.",
    ),
]  # fmt: skip


def leads(units: Units, seed: int) -> Findings:
    groups = units.table["group_id"].to_numpy()
    if (count := len(np.unique(groups))) < MIN_GROUPS:
        raise UsageError(
            f"Too few games or prompts: there are {count} independent groups, and it takes "
            f"{MIN_GROUPS}."
        )
    if flat := [r.name for r in units.readings if r.log_probs.std() < _LEAST_SPREAD]:
        cause = (
            f"{flat[0]} finds every {units.kind} equally likely, so there is nothing to predict."
        )
        return Findings(verdicts={"expectation": Verdict.untested(cause)})
    folds = Folds(groups, derive_rng("folds", seed))
    log_probs = np.column_stack([reading.log_probs for reading in units.readings])
    wanted = _for_each_fold((log_probs - log_probs.mean(0)) / log_probs.std(0))
    plain = _plain_parts(units, log_probs)
    left = wanted - folds.stack(plain, wanted)
    baseline = [*plain, *_word_parts(units, folds, left)]

    def explained(*streams: Nested) -> list[stats.Linearised]:
        """The held-out R² for each reader's log-probability."""
        errors = folds.held_out(folds.stack([*baseline, *streams], wanted) - wanted).square()
        shares = (stats.mean(1 - column, groups) for column in errors.T.numpy())
        # As for a probe: each group is trained on as well as tested on.
        return [stats.Linearised(share.value, share.influence * np.sqrt(2)) for share in shares]

    streams, layers = zip(*(_stream_part(r, folds, left) for r in units.readings), strict=True)
    return _describe(units, explained(), [explained(stream) for stream in streams], layers)


def _for_each_fold(values: np.ndarray) -> Nested:
    """From `[row, target]`, or from `[row]` for both targets."""
    return torch.tensor(values.reshape(len(values), 1, -1)).float().expand(-1, FOLDS, 2)


def _plain_parts(units: Units, log_probs: np.ndarray) -> list[Nested]:
    """The other reader's log-probability, on three scales, and the unit's length and place."""
    others = log_probs[:, ::-1].copy()
    counts = [*(r.tokens for r in units.readings), units.table["text"].str.len().to_numpy()]
    place = units.table["place"].to_numpy()
    columns = [others, np.exp(others), np.log1p(np.abs(others)), np.log1p(place), place == 0]
    return [_for_each_fold(column) for column in (*columns, *counts)]


def _word_parts(units: Units, folds: Folds, left: Nested) -> list[Nested]:
    """All that the word says out of context. Each model knows how often it expects a word."""
    views = [(reading, layer) for reading in units.readings for layer in reading.word_layers]
    fitted = [folds.ridge(r.alone(layer), left) for r, layer in progress("Reading words", views)]
    return [folds.means(pd.factorize(units.table["text"])[0], left), *fitted]


def _stream_part(reading: Reading, folds: Folds, left: Nested) -> tuple[Nested, list[str]]:
    """From the layer that each fold chose, and for each target the one that most folds chose."""
    layers = progress("Reading streams", reading.layers)
    fitted = torch.stack([folds.ridge(reading.in_context(layer), left) for layer in layers])
    best, choice = folds.best(fitted, left)
    return best, [str(reading.layers[index]) for index in choice.mode(0).values]


def _describe(
    units: Units,
    baseline: list[stats.Linearised],
    by_reader: list[list[stats.Linearised]],
    layers: tuple[list[str], ...],
) -> Findings:
    """`by_reader[i][j]` is the R² with reader i's stream, on reader j's log-probability."""
    names = [reading.name for reading in units.readings]
    readers = pd.DataFrame(
        {"log_probability_of": names[j], "reader": names[i], "layer": layers[i][j]}
        | (by_reader[i][j] - baseline[j]).interval().columns("gain")
        | {"r2": by_reader[i][j].value, "baseline_r2": baseline[j].value}
        for j in (0, 1)
        for i in (j, 1 - j)
    )
    found = [by_reader[j][j] - by_reader[1 - j][j] for j in (0, 1)]
    # A lead over a reader whose fit only adds noise would show nothing, so it must gain too.
    ps = [
        max(lead.p_above(), (by_reader[j][j] - baseline[j]).p_above(MARGIN))
        for j, lead in enumerate(found)
    ]
    each = pd.DataFrame(
        {"log_probability_of": name, **lead.interval().columns("lead"), "p": p}
        for name, lead, p in zip(names, found, ps, strict=True)
    )
    weaker = min(found, key=lambda lead: lead.value).interval()
    leading = [name for name, p in zip(names, ps, strict=True) if p <= ALPHA]
    verdict = Verdict(
        "yes" if len(leading) == 2 else "not_detected",
        _reason(leading, units.kind),
        _METRIC,
        **asdict(weaker),
        p=max(ps),
    )
    return Findings({"readers": readers, "leads": each}, CHARTS, {"expectation": verdict})


def _reason(leading: list[str], kind: str) -> str:
    if len(leading) == 2:
        return (
            f"The streams of {' and '.join(leading)} each predict that model's own log-probability "
            f"of a {kind} better than the other's stream does, beyond the word alone."
        )
    if leading:
        return (
            f"Only {leading[0]} was shown to lead on its own log-probability of a {kind}, and a "
            "reader that is simply better would do that too."
        )
    return (
        f"Neither model was shown to lead on its own log-probability of a {kind}. The interval is "
        "for a linear fit on this many texts, and a weaker trace could be there."
    )
