"""Fitting the read-out on half the games, and pushing the choices of the other half."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from selfrec import stats
from selfrec.analyses.causal.pairs import require_groups, split_games
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.intention import pushes
from selfrec.analyses.intention.pushes import BLOCKED, EARLIER, PLACEBO, PUSH, TRUE_CHANGE
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.capabilities import HasChoices, NamesWrittenSites
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Verdict
from selfrec.core.game import Record
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.core.selection import select
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import hook_name
from selfrec.results import Result
from selfrec.run import Run

SPOKEN = "spoken answer"
MARGIN = 0.01
"""Of the push's true effect. Any model leaks a trace of a push, with a sign that can repeat."""
_METRIC = "interaction less the placebo's, in nats"
_PENALTIES = np.logspace(0, 5, 11)
_LEAST_TOKENS = 20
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


def intention(run: Run, spec: IntentionSpec) -> Result:
    if not isinstance(game := run.game, HasChoices):
        raise UsageError(
            f"In a {game.name} run the model never chooses a word inside a reply that it is "
            "writing, so it has no choice to look back at. Use a run of `selfrec play prefill`."
        )
    if any(transcript.edits for _, transcript in run.readings(run.games)):
        raise UsageError("This run was steered in play. `intention` needs an unsteered one.")
    fitting, testing = split_games(run, spec.seed)
    choices = list(filter(None, map(game.choice, testing)))[: spec.games]
    require_groups(choice.group_id for choice in choices)
    model = spec.load(run)
    blocks = spec.blocks_between(len(model.layers) - 1, run.layers)
    layers = {"push_layer": blocks.start - 1, "read_layer": blocks[-1]}
    direction, correlation = _fit_readout(run, blocks[-1], fitting)

    finding = progress("Finding pushes", choices)
    pairs = list(pushes.draw_word_pairs(model, finding, blocks.start - 1, spec))
    require_groups(pair.choice.group_id for pair in pairs)
    keep = [hook_name("head", n) for n in model.support.layers("head") if n in blocks]
    tracer = Tracer(model, Reading(pairs[0].ids), keep, spec.batch_size)
    trials, heads = _measure(pushes.Pusher(tracer, blocks, direction), pairs, spec.traced)
    notes = []
    if len(pairs) < len(choices):
        notes.append(
            f"Only {len(pairs)} of {len(choices)} games were tested, since no word is shown twice."
        )
    if trials[SPOKEN][: spec.traced].isna().any():
        notes.append(
            "The spoken answer was not read where the chat template shows a finished reply "
            "otherwise than it was written."
        )
    return Result(
        name="intention" if spec.push == "intention" else "intention-placebo",
        tables=_tables(trials, heads, correlation),
        charts=CHARTS,
        verdicts={"intention": _verdict(trials, correlation)},
        summary=layers,
        notes=notes,
        settings=spec.settings(**layers),
    )


def _fit_readout(
    run: Run, layer: int, fitting: Sequence[Record]
) -> tuple[torch.Tensor, stats.Linearised]:
    """A ridge regression from a token's stream to its log-probability, in nats.

    Returns its direction, and its correlation with the truth on the other games.
    """
    game = run.game
    written = game.written_sites() if isinstance(game, NamesWrittenSites) else {"is_self": True}
    sites = run.sites[select(run.sites, written)]
    x, y = run.activations(layer)[sites.index.tolist()].numpy(), -sites["surprisal"].to_numpy()
    known = sites["game_id"].isin(record["game_id"] for record in fitting).to_numpy()
    if min(known.sum(), (~known).sum()) < _LEAST_TOKENS:
        raise UsageError(
            f"Too few tokens to fit and test the read-out: each half of the games needs "
            f"{_LEAST_TOKENS}. Play more `games`."
        )
    scaler = StandardScaler().fit(x[known])
    ridge = RidgeCV(_PENALTIES).fit(scaler.transform(x[known]).astype(float), y[known])
    direction = ridge.coef_ / scaler.scale_
    predicted, true = (
        (values - values.mean()) / max(values.std(), 1e-12)
        for values in (x[~known] @ direction, y[~known])
    )
    return torch.tensor(direction).float(), stats.mean(predicted * true, sites["group_id"][~known])


@torch.no_grad()
def _measure(
    pusher: pushes.Pusher, pairs: Sequence[pushes.WordPair], traced: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each game, with a column for each condition, and one for each traced head."""
    rows, heads, texts = [], [], pusher.tracer.model.vocabulary.texts
    for number, pair in enumerate(progress("Pushing", pairs)):
        group = {"group_id": pair.choice.group_id}
        words = " / ".join(texts[word].strip() for word in pair.shown)
        row = {"game_id": pair.choice.game_id, **group, "words": words}
        for key, value in pusher.interactions(pair, with_heads=number < traced).items():
            if isinstance(key, Place):
                heads.append({**group, "layer": key.layer, "head": key.head, "interaction": value})
            else:
                row[str(key)] = value
        rows.append(row | {SPOKEN: pusher.spoken(pair) if number < traced else np.nan})
    return pd.DataFrame(rows), pd.DataFrame(heads)


def _tables(
    trials: pd.DataFrame, heads: pd.DataFrame, correlation: stats.Linearised
) -> dict[str, pd.DataFrame]:
    def tested(values: pd.Series) -> dict[str, float]:
        found, p = stats.sign_flip_test(values, trials["group_id"][values.index])
        return found.columns("interaction") | {"p": p}

    names = [name for name in (PUSH, PLACEBO, EARLIER, BLOCKED) if name in trials]
    rows = {
        "conditions": [{"condition": name, **tested(trials[name])} for name in names],
        "contrasts": [{"push_less": n, **tested(trials[PUSH] - trials[n])} for n in names[1:]],
        "readout": [correlation.interval((-1, 1)).columns("correlation")],
        "spoken": [tested(spoken)] if len(spoken := trials[SPOKEN].dropna()) else [],
        "heads": [
            {"layer": layer, "head": head}
            | stats.mean(games["interaction"], games["group_id"]).interval().columns("interaction")
            for (layer, head), games in (heads.groupby(["layer", "head"]) if len(heads) else ())
        ],
    }
    return {name: pd.DataFrame(each) for name, each in rows.items() if each} | {"trials": trials}


def _verdict(trials: pd.DataFrame, correlation: stats.Linearised) -> Verdict:
    if correlation.p_above() > ALPHA:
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
