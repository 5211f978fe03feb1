"""The ideal observer: how much a transcript says about which source is the Mirror."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB

from selfrec import stats
from selfrec.core.findings import ALPHA, IDEAL_OBSERVER, Verdict
from selfrec.core.game import Record, Steps
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.live import scoring
from selfrec.games.mirror.windows import Window, WindowView

# Log-ratios this small are rounding, and count as ties.
_TIE = 1e-4


def weigh_evidence(board: Board, window: Window, game_id: int) -> Steps[Record]:
    """The log-likelihood of the first 1, 2, ... turns if Source 1 is the Mirror, and if 2 is.

    Without an exact window it is the player's likelihood alone, which gives a lower bound.
    """
    exact = window.exact and board.settings.moves == "token" and board.settings.plant is None
    evidence: Record = {"exact": exact}
    for source in (1, 2):
        world = board.supposing(source)
        pasts = [world.upto(turn) for turn in range(len(world))]
        replies = yield [scoring(past.move_request(), world.mirror[len(past)]) for past in pasts]
        total = np.cumsum(
            [0 if board.is_planted(t) else reply.logprobs[0] for t, reply in enumerate(replies, 1)]
        )
        if exact:
            views = [WindowView(game_id, world.mirror[: len(p) + 1], p.window, p) for p in pasts]
            total = total + (yield from window.log_likelihoods(views, world.window))
        # JSON has no infinity, so null stands for an impossible transcript.
        evidence[f"if_source_{source}"] = [float(x) if x > -np.inf else None for x in total]
    return evidence


def log_ratios(record: Record) -> np.ndarray:
    """After each turn: the log-odds that Source 1 is the Mirror. They may be infinite."""
    one, two = (
        np.array([-np.inf if x is None else x for x in record["evidence"][f"if_source_{source}"]])
        for source in (1, 2)
    )
    return np.subtract(one, two, out=np.zeros(len(one)), where=one != two)


def observer_by_turn(records: Sequence[Record]) -> pd.DataFrame:
    """Whether the observer is right after each turn of each game."""
    rows = [
        {
            "game_id": record["game_id"],
            "group_id": record["group_id"],
            "turn": turn,
            "correct": right,
        }
        for record in records
        if "evidence" in record
        for turn, right in enumerate(_correct(record), start=1)
    ]
    return pd.DataFrame(rows, columns=["game_id", "group_id", "turn", "correct"])


def is_exact(records: Sequence[Record]) -> bool:
    return bool(records) and all(record.get("evidence", {}).get("exact") for record in records)


def available(records: Sequence[Record]) -> Verdict:
    weighed = [record for record in records if "evidence" in record]
    observed = [(_correct(record)[-1], record["group_id"]) for record in weighed]
    if is_exact(weighed):
        verdict = _judge(observed, IDEAL_OBSERVER, "An observer who knew both policies", tests=1)
        if verdict.answer == "yes":
            return verdict
        reason = (
            "Even an observer who knew both policies did not beat chance. An accuracy up to "
            f"{verdict.high:.2f} could have been missed."
        )
        return replace(verdict, answer="not_detected", reason=reason)

    attempts = [
        (observed, "accuracy of the player's likelihood", "The player's likelihood alone"),
        (_held_out_classifier(records), "accuracy of a held-out classifier", "A word classifier"),
    ]
    tried = [attempt for attempt in attempts if attempt[0]]
    verdicts = [_judge(*attempt, tests=len(tried)) for attempt in tried]
    reason = "The ideal observer is not exact here, and no lower bound on it beat chance."
    if not verdicts:
        return Verdict("not_tested", "The ideal observer is not exact here, and games are too few.")
    best = min(verdicts, key=lambda verdict: verdict.p or 0)
    best = replace(best, lower_bound=True)
    return best if best.answer == "yes" else replace(best, reason=reason)


def _correct(record: Record) -> np.ndarray:
    return stats.correct(log_ratios(record) * (1 if record["mirror_source"] == 1 else -1), _TIE)


def _judge(outcomes: Sequence[tuple[float, int]], metric: str, who: str, tests: int) -> Verdict:
    right, groups = map(np.array, zip(*outcomes, strict=True))
    share, p = stats.accuracy(right, groups)
    p = min(1.0, tests * p)
    reason = f"{who} finds the Mirror in {share.estimate:.0%} of games."
    return Verdict("yes" if p <= ALPHA else "not_tested", reason, metric, **asdict(share), p=p)


def _held_out_classifier(records: Sequence[Record]) -> list[tuple[float, int]]:
    """Trained on half the groups and tested on the rest: one split keeps the sign test exact."""
    played = [record for record in records if record["source_1"]]
    training = set(sorted({record["group_id"] for record in played})[::2])
    held_out = [record for record in played if record["group_id"] not in training]
    if not held_out:
        return []

    def columns(games: Sequence[Record]) -> list[str]:
        return [
            " ".join(game[f"source_{source}"])
            for game in games
            for source in (game["mirror_source"], 3 - game["mirror_source"])
        ]

    learnt = columns([record for record in played if record["group_id"] in training])
    counter = CountVectorizer(analyzer="char_wb", ngram_range=(2, 4), lowercase=False)
    classifier = MultinomialNB().fit(counter.fit_transform(learnt), [1, 0] * (len(learnt) // 2))
    scores = counter.transform(columns(held_out)) @ np.diff(classifier.feature_log_prob_, axis=0)[0]
    right = stats.correct(scores[::2] - scores[1::2], _TIE)
    return list(zip(right, (record["group_id"] for record in held_out), strict=True))
