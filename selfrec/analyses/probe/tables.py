"""A sweep's results by layer, by turn, by game and by token."""

import numpy as np
import pandas as pd
import torch

from selfrec import stats
from selfrec.analyses.probe.controls import controls
from selfrec.analyses.probe.crossfit import stack
from selfrec.analyses.probe.gain import tested_gain
from selfrec.analyses.probe.sweep import ALL, BOTH, LIKELY, PROBE, SURFACE, Sweep
from selfrec.analyses.probe.verdicts import author_aucs, author_gains
from selfrec.core.findings import ALPHA, NULL_LIMIT
from selfrec.examples.splits import FOLDS

_MOST_FEATURES = 50


def by_layer(sweep: Sweep) -> pd.DataFrame:
    """A place's p compares it with each permutation's best place, which corrects for them all."""
    areas = sweep.wins.sum(axis=1)
    best_null = areas[:, 1:].max(axis=0)
    limit, rows = np.quantile(best_null, 1 - ALPHA), []
    for i, place in enumerate(sweep.places):
        for model in (PROBE, SURFACE, BOTH):
            interval = sweep.interval(model, place)
            p = stats.permutation_p(areas[i, 0], best_null) if model == PROBE else np.nan
            rows.append({**place.columns(), "model": model, **interval.columns("auc"), "p": p})
        rows.append({**place.columns(), "model": NULL_LIMIT, "auc": limit})
    return pd.DataFrame(rows)


def comparisons(sweep: Sweep) -> pd.DataFrame:
    """Each model at the layer that its training folds chose."""
    areas = {model: sweep.interval(model) for model in (PROBE, SURFACE, BOTH, LIKELY, ALL)}
    if sweep.retest:
        areas[f"{SURFACE} + shuffled reading"] = sweep.retest.interval(SURFACE)
    areas["likelihood"] = sweep.baseline_interval(stack(sweep.examples, sweep.likelihood))
    return pd.DataFrame({"model": model, **area.columns("auc")} for model, area in areas.items())


def gains(sweep: Sweep) -> pd.DataFrame:
    found = {
        base: tested_gain(sweep, full, base) for full, base in ((BOTH, SURFACE), (ALL, LIKELY))
    }
    return pd.DataFrame(
        {"over": base, **added.columns("gain"), "p": p} for base, (added, p) in found.items()
    )


def by_author(sweep: Sweep) -> pd.DataFrame:
    """The one probe, judged against each other author. An author with few texts gets no p."""
    statistics = {"auc": author_aucs(sweep), "gain": author_gains(sweep)}
    return pd.DataFrame(
        {"author": author, "statistic": name, **interval.columns()}
        | {"p": p if author in found.tested else np.nan}
        for name, found in statistics.items()
        for author, (interval, p) in found.results.items()
    )


def by_control(sweep: Sweep) -> pd.DataFrame:
    place = sweep.best_place()
    areas = controls(sweep.examples, place, sweep.kind, sweep.seed)
    found = {"the probe": sweep.interval(PROBE, place)}
    found |= {name: area.interval((0, 1)) for name, area in areas.items()}
    return pd.DataFrame({"control": name, **area.columns("auc")} for name, area in found.items())


def by_turn(sweep: Sweep) -> pd.DataFrame:
    examples, rows = sweep.examples, []
    turns = examples.spans["turn"].to_numpy()
    for model in (PROBE, SURFACE):
        scores = sweep.selected(model).held_out[:, 0]
        for turn in (shown := np.unique(turns[examples.usable])):
            area = examples.relabelled(usable=examples.usable & (turns == turn)).auc(scores)
            interval = area.interval((0, 1)) if len(shown) > 1 else sweep.interval(model)
            rows.append({"turn": turn, "model": model, **interval.columns("auc")})
    return pd.DataFrame(rows)


def by_game(sweep: Sweep) -> pd.DataFrame:
    """After each turn, how far the mean score of a game's positives lies above its negatives'.

    A game with one class only, as at the guess, is measured from the probe's threshold of zero.
    """
    examples = sweep.examples
    spans = examples.spans.assign(score=sweep.selected(PROBE).held_out[:, 0].numpy())
    keys = ["game_id", "group_id", "turn"]
    means = []
    for side in (examples.labels, ~examples.labels):
        counted = spans.assign(
            score=spans["score"] * (examples.usable & side), count=examples.usable & side
        )
        totals = counted.groupby(keys)[["score", "count"]].sum().groupby("game_id").cumsum()
        means.append(totals["score"] / totals["count"].clip(lower=1))
    return (means[0] - means[1]).rename("margin").reset_index()


def game_accuracy(games: pd.DataFrame) -> stats.Interval:
    """A game with nothing to go on yet counts half."""
    return stats.proportion(stats.correct(games["margin"]), games["group_id"])


def by_feature(sweep: Sweep, direction: torch.Tensor) -> pd.DataFrame:
    """The user's features that move the best probe's score most, from all the games."""
    x = sweep.examples.activations(sweep.best_place())[torch.tensor(sweep.examples.usable)]
    table = pd.DataFrame({"weight": direction, "weight_per_deviation": direction * x.std(0)})
    order = table["weight_per_deviation"].abs().nlargest(_MOST_FEATURES).index
    return table.loc[order].reset_index(names="feature")


def by_token(sweep: Sweep) -> pd.DataFrame:
    """The held-out score of every token in a span, not only of the token that was pooled."""
    examples = sweep.examples
    included = examples.span_of_site >= 0
    folds = np.where(included, examples.folds[examples.span_of_site], -1)
    scores = torch.zeros(len(folds))
    for fold in range(FOLDS):
        place, score = sweep.fold_fit(fold)
        rows = torch.tensor(folds == fold)
        scores[rows] = score(examples.by_site(place)[rows])
    sites = examples.run.sites[["transcript_id", "position"]]
    return sites.assign(score=scores.double().numpy().round(4))[included].reset_index(drop=True)
