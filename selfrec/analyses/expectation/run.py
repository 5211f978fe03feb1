"""Each reader's lead in predicting its own log-probabilities, and the verdict `expectation`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfrec import stats
from selfrec.analyses.expectation.spec import ExpectationSpec
from selfrec.analyses.expectation.units import Reading, Units, default_scoring, line_up
from selfrec.analyses.readings import reader_names, require_two_readings
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict
from selfrec.core.layers import Layer, choose_layers, evenly_spaced
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.examples import find_target
from selfrec.run import Run
from selfrec.stats.crossfit import FOLDS, REFIT, Split, nested_fits
from selfrec.stats.linear import Block, centred, fit

MARGIN = 0.001
"""The gain in R² that a stream must exceed. A second view of the same word can add this little."""
_METRIC = "the smaller lead in held-out R²"
_LEAST_SPREAD = 1e-4
_DEFAULT_LAYERS = 8

CHART = Chart(
    "Whose stream predicts whose log-probability", "bar", "readers", "log_probability_of", "gain",
    "reader", chance=0,
    caption="Gain in held-out R² over a baseline that holds the other model's log-probability and "
    "both models' view of the word alone.",
)  # fmt: skip
PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)
_STACK_PENALTY = 1e-3
_PRIOR_COUNTS = (0.3, 3.0, 30.0)

Nested = Tensor
"""`[row, fold, target]`. Entry k saw neither fold k nor the row's own fold, as in `Scores`."""


class Folds:
    """Whole groups in random folds, with nested ridge regressions of continuous targets."""

    def __init__(self, groups: np.ndarray, rng: np.random.Generator) -> None:
        codes = np.unique(groups, return_inverse=True)[1]
        self.of_row = torch.tensor(rng.permutation(codes.max() + 1)[codes] % FOLDS)
        self.training = self.of_row[:, None] != torch.arange(FOLDS)

    def held_out(self, nested: Nested) -> Tensor:
        """`[row, target]`, each from the fits that never saw its fold."""
        return nested[torch.arange(len(nested)), self.of_row]

    def best(self, candidates: Tensor, target: Nested) -> tuple[Nested, Tensor]:
        """For each fold and target, the candidate that is best outside it, and its index."""
        errors = ((candidates - target).square() * self.training[..., None]).sum(1)
        choice = errors.argmin(0)
        return candidates.take_along_dim(choice[None, None], 0)[0], choice

    def ridge(self, features: Tensor, target: Nested) -> Nested:
        x, _ = centred(features.float())
        masks = [self.of_row == fold for fold in range(FOLDS)]
        blocks = [Block(x[rows], target[rows].flatten(1)) for rows in masks]

        def without(left_out: Split) -> Callable[[int], Tensor]:
            line = _fit([b for k, b in enumerate(blocks) if k not in left_out], PENALTIES)
            return lambda fold: line(blocks[fold].x).unflatten(2, target.shape[1:])

        return self._nested(without, len(PENALTIES), target)

    def means(self, codes: np.ndarray, target: Nested) -> Nested:
        """The mean of the other rows with the same code, shrunk toward zero."""
        index, priors = torch.tensor(codes), torch.tensor(_PRIOR_COUNTS)[:, None]

        def without(left_out: Split) -> Callable[[int], Tensor]:
            rows = ~torch.isin(self.of_row, torch.tensor(left_out))
            counts = torch.bincount(index[rows], minlength=int(index.max()) + 1)
            totals = target.new_zeros(len(counts), *target.shape[1:])
            totals.index_add_(0, index[rows], target[rows])
            shrunk = totals / (counts + priors)[..., None, None]
            return lambda fold: shrunk[:, index[self.of_row == fold]]

        return self._nested(without, len(priors), target)

    def stack(self, parts: Sequence[Nested], target: Nested) -> Nested:
        """A few predictions or plain features, combined by least squares outside each fold."""
        columns, found = torch.stack(list(parts), dim=-1), torch.empty(target.shape)
        for fold, k in np.ndindex(*target.shape[1:]):
            (x, _), rows = centred(columns[:, fold, k]), self.training[:, fold]
            line = _fit([Block(x[rows], target[rows, fold, k, None])], [_STACK_PENALTY])
            found[:, fold, k] = line(x)[0, :, 0]
        return found

    def _nested(
        self, without: Callable[[Split], Callable[[int], Tensor]], count: int, target: Nested
    ) -> Nested:
        candidates = torch.empty(count, *target.shape)
        for outer, scored, predict in nested_fits(without):
            candidates[:, self.of_row == scored, outer] = predict(scored)[:, :, outer]
        return self.best(candidates, target)[0]


def _fit(blocks: Sequence[Block], penalties: Sequence[float]) -> Callable[[Tensor], Tensor]:
    weights, biases = fit(blocks, "ridge", penalties)
    # `fit` is made for labels of 0 and 1, and scores them about a half.
    return lambda x: x @ weights + biases + 0.5


def expectation(pair: Sequence[Run], spec: ExpectationSpec) -> Findings:
    require_two_readings(pair)
    where = find_target(pair[0], None).where
    scoring, chosen = spec.scored or default_scoring(pair, where), [_layers(r, spec) for r in pair]
    units = line_up(pair, reader_names(pair), chosen, where, scoring)
    found = leads(units, spec.seed)

    lost = (
        f"{units.left_out} {units.kind}s are left out, as the two readers did not both score them."
    )
    by_reader = {run.reader.revision: each for run, each in zip(pair, chosen, strict=True)}
    return replace(
        found,
        summary={"unit": units.kind, "examples": len(units.table)},
        notes=[lost] if units.left_out else [],
        settings={"scored": scoring, "layers": by_reader},
    )


def _layers(run: Run, spec: ExpectationSpec) -> list[Layer]:
    if spec.layers:
        return choose_layers(spec.layers, run.layers)
    blocks: list[Layer] = [layer for layer in run.layers if layer != "embed"]
    return evenly_spaced(blocks or run.layers, _DEFAULT_LAYERS)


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
    target = _for_each_fold((log_probs - log_probs.mean(0)) / log_probs.std(0))
    plain = _plain_parts(units, log_probs)
    residual = target - folds.stack(plain, target)
    baseline = [*plain, *_word_parts(units, folds, residual)]

    def explained(*streams: Nested) -> list[stats.Linearised]:
        """The held-out R² for each reader's log-probability."""
        errors = folds.held_out(folds.stack([*baseline, *streams], target) - target).square()
        return [stats.mean(1 - each, groups).with_error_times(REFIT) for each in errors.T.numpy()]

    streams, layers = zip(*(_stream_part(r, folds, residual) for r in units.readings), strict=True)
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


def _word_parts(units: Units, folds: Folds, residual: Nested) -> list[Nested]:
    """Predictions from the word out of context, since each model has its own word frequencies."""
    views = [(reading, layer) for reading in units.readings for layer in reading.word_layers]
    fitted = [
        folds.ridge(r.alone(layer), residual) for r, layer in progress("Reading words", views)
    ]
    return [folds.means(pd.factorize(units.table["text"])[0], residual), *fitted]


def _stream_part(reading: Reading, folds: Folds, residual: Nested) -> tuple[Nested, list[str]]:
    """Predictions from the layer that each fold chose, and each target's most chosen layer."""
    layers = progress("Reading streams", reading.layers)
    fitted = torch.stack([folds.ridge(reading.in_context(layer), residual) for layer in layers])
    best, choice = folds.best(fitted, residual)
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
    tests = []
    for j in (0, 1):
        lead, gain = by_reader[j][j] - by_reader[1 - j][j], by_reader[j][j] - baseline[j]
        # A lead over a reader whose fit only adds noise would show nothing, so it must gain too.
        tests.append(stats.Tested(lead, lead.interval(), max(lead.p_above(), gain.p_above(MARGIN))))
    by_name = list(zip(names, tests, strict=True))
    each = pd.DataFrame({"log_probability_of": name, **t.columns("lead")} for name, t in by_name)
    leading = [name for name, test in by_name if test.p <= ALPHA]
    verdict = stats.Tested.jointly(tests).verdict(
        len(leading) == 2, _reason(leading, units.kind), _METRIC
    )
    return Findings({"readers": readers, "leads": each}, [CHART], {"expectation": verdict})


def _reason(leading: list[str], kind: str) -> str:
    if len(leading) == 2:
        return (
            f"The streams of {' and '.join(leading)} each predict that model's own log-probability "
            f"of a {kind} better than the other's stream does, beyond the word alone."
        )
    if leading:
        return (
            f"The two were not both shown to lead on their own log-probability of a {kind}. Only "
            f"{leading[0]} was, and a reader that is simply better would do that too."
        )
    return (
        f"Neither model was shown to lead on its own log-probability of a {kind}. The interval is "
        "for a linear fit on this many texts, and a weaker trace could be there."
    )
