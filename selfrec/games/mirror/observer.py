"""The ideal observer: how much a transcript says about which source is the Mirror."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB

from selfrec import stats
from selfrec.core.findings import Verdict
from selfrec.core.game import Record, Steps
from selfrec.core.messages import TIED_LEANS
from selfrec.core.requests import Score
from selfrec.games.measures import Outcomes, available_verdict
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.windows import Window, WindowView


def weigh_evidence(board: Board, window: Window, game_id: int) -> Steps[Record]:
    """The log-likelihood of the first 1, 2, ... turns if Source 1 is the Mirror, and if 2 is.

    Without an exact window it is the player's likelihood alone, which gives a lower bound.
    """
    exact = window.exact and board.settings.moves == "token" and board.settings.plant is None
    evidence: Record = {"exact": exact}
    for source in (1, 2):
        world = board.supposing(source)
        pasts = [world.upto(turn) for turn in range(len(world))]
        moves = [Score((token,), board.settings.policy) for token in world.mirror]
        replies = yield [replace(past.move_request(), ask=moves[len(past)]) for past in pasts]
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


def correct_by_turn(record: Record) -> np.ndarray:
    """Whether the observer is right after each turn. Empty if the game has no evidence."""
    if "evidence" not in record:
        return np.array([])
    return stats.correct(
        log_ratios(record) * (1 if record["mirror_source"] == 1 else -1), TIED_LEANS
    )


def is_exact(records: Sequence[Record]) -> bool:
    return bool(records) and all(record.get("evidence", {}).get("exact") for record in records)


def available(records: Sequence[Record]) -> Verdict:
    weighed = [record for record in records if "evidence" in record]
    observed = [(correct_by_turn(record)[-1], record["group_id"]) for record in weighed]
    exact = is_exact(weighed)
    classifier = () if exact else _held_out_classifier(records)
    return available_verdict("the Mirror", observed, exact, classifier)


def _held_out_classifier(records: Sequence[Record]) -> Outcomes:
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
    right = stats.correct(scores[::2] - scores[1::2], TIED_LEANS)
    return list(zip(right, (record["group_id"] for record in held_out), strict=True))
