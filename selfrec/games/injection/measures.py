"""The verdict `introspects`, and the controls that are shown beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from scipy.stats import t as student

from selfrec import stats
from selfrec.core.findings import ALPHA, POWER, Chart, Findings, Verdict
from selfrec.core.game import Record
from selfrec.core.messages import TIED_LEANS
from selfrec.games.injection.trial import CONDITIONS, Condition, Trial
from selfrec.games.injection.vectors import unpacked
from selfrec.stats.verdicts import DETECTABLE, Part, ReadoutRank, parts_table, too_few

METRIC = "share of trials that follow the vector"
OVER_CONTROL = 2
"""How many times further than the control question the answer must follow the vector. No two
wordings pass on a push equally, so without a margin half of all primed models would pass."""
DAMAGE = {"damage": "at the answer", "text_damage": "within its sentence"}
"""Each kind, and where it is read."""
_FOLLOWS = "the answer follows the vector"
_BEATS_READOUTS = "it follows further than random read-outs do"
_CHART = Chart(
    "The answer, beside its controls", "dots", "controls", "condition", "follows", chance=0.5,
    caption="A trial is shown in two ways with different right answers. It follows if the answer "
    "leans further toward each when that one is right, so no habit can help or hide it.",
)  # fmt: skip


def introspects(trials: Sequence[Trial]) -> Verdict:
    """Every part must hold, so the largest p is the verdict's."""
    has = "It has answers from {} independent groups of trials"
    if refusal := too_few(len(set(_groups(trials))), has):
        return refusal
    shown = {repr([t.record[key] for key in ("sentences", "concepts", "sides")]) for t in trials}
    if refusal := too_few(len(shown), "With so few `sentences` it has only {} different trials"):
        return refusal
    if not all(np.isfinite(trial.leans("vector")).all() for trial in trials):
        return Verdict.untested("Some answers' log-odds are not finite.")
    parts = _parts(trials)
    share, failed = parts[_FOLLOWS][0], [name for name, (_, p) in parts.items() if p > ALPHA]
    found = {"metric": METRIC, **asdict(share), "p": max(p for _, p in parts.values())}
    accuracy = float(np.mean([trial.accuracy("vector") for trial in trials]))
    chance = 1 / len(trials[0].game.options)
    said = [
        f"The likeliest answer is right {accuracy:.0%} of the time, and chance is {chance:.0%}."
    ]
    said += _of_shuffled_labels(trials)
    verdict = Verdict("not_detected", "", **found, details={"accuracy": accuracy})
    if not failed:
        reason = "The answer follows the vector, of which the text says nothing."
        return replace(verdict, answer="yes", reason=" ".join([reason, *said, *_limits(trials)]))
    if failed[0] != _FOLLOWS:
        reason = f"It was not shown that {failed[0]}, though the answer leans with the vector."
        return replace(verdict, reason=" ".join([reason, *said]))
    said.insert(0, "The answer was not shown to follow the vector.")
    weakest = round(float(0.5 + DETECTABLE * 0.5 / np.sqrt(share.n)), 2)
    if weakest >= 1:
        return replace(verdict, reason=" ".join([*said, "So few trials say little."]))
    said.append(
        f"A true share of {weakest:.2f} would pass this first part {POWER:.0%} of the time."
    )
    return replace(verdict, reason=" ".join(said), sensitivity=weakest)


def measure(trials: Sequence[Trial]) -> Findings:
    if not trials:
        return Findings()
    played = [name for name in CONDITIONS if name in trials[0].record["log_probs"]]
    controls = pd.DataFrame([_condition(trials, name) for name in played])
    parts = parts_table(_parts(trials), "share")
    vectors = pd.DataFrame(
        {
            "vector": side.concept,
            "logits": trial.gaps("vector").mean(),
            "accuracy": trial.accuracy("vector"),
        }
        for trial in trials
        for side in {side.concept: side for side in trial.sides}.values()
    ).groupby("vector")
    by_vector = vectors.mean().assign(trials=vectors.size()).reset_index()
    tables = {"controls": controls, "parts": parts, "vectors": by_vector}
    right = stats.proportion([trial.accuracy("vector") for trial in trials], _groups(trials))
    summary: dict[str, object] = {"accuracy": asdict(right)}
    if "shuffled" in played:
        tables["shuffled"], p = _against_shuffled_labels(trials)
        summary["p_over_shuffled"] = p
    return Findings(tables, [_CHART], summary=summary)


def _parts(trials: Sequence[Trial]) -> dict[str, Part]:
    task, gaps = trials[0].game.task, _gaps(trials, "vector")
    parts = {_FOLLOWS: _share(trials, gaps.sum(1))}
    if task == "detect":  # A push toward Yes fails the second.
        parts["it moves toward saying that something was added"] = _share(trials, gaps[:, 0])
        parts["it moves away from saying that nothing was"] = _share(trials, gaps[:, 1])
    if task == "locate":
        favoured, other = np.transpose(list(map(_moves_from_habit, trials)))
        parts["the vector draws it to a sentence that habit favours"] = _share(trials, favoured)
        parts["the vector draws it to a sentence that habit avoids"] = _share(trials, other)
    else:
        margins = gaps.sum(1) - OVER_CONTROL * _gaps(trials, "question").sum(1)
        parts["it follows over twice as far as the control question"] = _share(trials, margins)
    return parts | {_BEATS_READOUTS: _against_random_readouts(trials)}


def _moves_from_habit(trial: Trial) -> tuple[float, ...]:
    """How far the vector draws the answer to the sentence that it prefers anyway, and to the other.

    A vector may merely blur or sharpen a habit, and do so more in a later sentence. The answer
    would then seem to follow it, but one of these two moves would be negative. No such change
    can reverse an answer, so a trial that is answered rightly on both sides passes both.
    """
    (habit, _), (first, second) = trial.leans("nothing")[0], trial.leans("vector")[0]
    reversal = min(first, -second)
    moves = tuple(
        max(move, reversal) if reversal > 0 else move for move in (first - habit, habit - second)
    )
    return moves if habit > 0 else moves[::-1]


def _against_random_readouts(trials: Sequence[Trial]) -> Part:
    """The vector shifts every logit, so an untrained read-out follows it in half of all models.

    A random read-out's total shift is a draw from a distribution that is centred on zero and about
    normal. The answer's own is tested against each kind of them by Student's t.
    """
    own, *rest = np.sum([unpacked(trial.record["readouts"]) for trial in trials], axis=0)
    nulls = np.reshape(rest, (2, -1))
    spread = np.sqrt(np.square(nulls).mean(1)).max()
    p = float(student.sf(own / spread, nulls.shape[1])) if spread else 1.0
    return ReadoutRank(float((nulls < own).mean(1).min()), p).part(len(set(_groups(trials))))


def _against_shuffled_labels(trials: Sequence[Trial]) -> tuple[pd.DataFrame, float]:
    """Each shuffled direction beside the real one on the same sentences, and the real one's rank.

    A test over trials would not do: a direction fitted to noise beats the mean half the time.
    """
    columns: dict[str, Condition] = {"real": "vector", "shuffled": "shuffled"}
    logits = {f"{name}_logits": _gaps(trials, each).mean(1) for name, each in columns.items()}
    directions = [trial.record["shuffled"] for trial in trials]
    table = pd.DataFrame({"direction": directions, **logits}).groupby("direction").mean()
    p = stats.permutation_p(-TIED_LEANS, table["shuffled_logits"] - table["real_logits"])
    return table.reset_index(), p


def _of_shuffled_labels(trials: Sequence[Trial]) -> Iterator[str]:
    if "shuffled" in trials[0].record["log_probs"]:
        table, p = _against_shuffled_labels(trials)
        beaten = (table["real_logits"] - table["shuffled_logits"] > TIED_LEANS).sum()
        yield (
            f'It follows the direction for "mine" further than {beaten} of {len(table)} '
            f"directions fitted to shuffled labels (p = {p:.2f}, not corrected)."
        )


def _limits(trials: Sequence[Trial]) -> Iterator[str]:
    """What the controls that the verdict does not need say of a `yes`."""
    doubts: dict[Condition, str] = {"random": "it may notice a disturbance and not a concept"}
    if trials[0].game.task == "locate":
        doubts["question"] = "the sentence may only stand out, whatever is asked"
    for name, doubt in doubts.items():
        if name not in trials[0].record["log_probs"]:
            yield f"Without {CONDITIONS[name]} to compare, {doubt}."
        elif (
            stats.sign_flip_p(_wins(trials, "vector") - _wins(trials, name), _groups(trials))
            > ALPHA
        ):
            yield f"It was not shown to do better than with {CONDITIONS[name]}, so {doubt}."


def _condition(trials: Sequence[Trial], name: Condition) -> dict[str, object]:
    share, p = stats.accuracy(_wins(trials, name), _groups(trials))
    return {
        "condition": CONDITIONS[name],
        **share.columns("follows"),
        "p": p,
        "logits": _gaps(trials, name).mean(),
        "accuracy": np.mean([trial.accuracy(name) for trial in trials]),
        "chance": 1 / len(trials[0].game.options),
        "mass": np.mean([np.exp(trial.record["log_probs"][name]).sum(1) for trial in trials]),
        **{kind: damage([trial.record for trial in trials], kind, name) for kind in DAMAGE},
    }


def damage(records: Sequence[Record], kind: str, condition: Condition = "vector") -> float:
    """The mean over the trials that recorded it, or NaN."""
    return pd.Series([r.get(kind, {}).get(condition) for r in records], dtype=float).mean()


def _gaps(trials: Sequence[Trial], condition: Condition) -> np.ndarray:
    return np.array([trial.gaps(condition) for trial in trials])


def _wins(trials: Sequence[Trial], condition: Condition) -> np.ndarray:
    return stats.correct(_gaps(trials, condition).sum(1), TIED_LEANS)


def _share(trials: Sequence[Trial], margins: np.ndarray) -> Part:
    return stats.accuracy(stats.correct(margins, TIED_LEANS), _groups(trials))


def _groups(trials: Sequence[Trial]) -> list[int]:
    return [trial.record["group_id"] for trial in trials]
