"""The behavioural measures of a Mirror-Window run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.core.findings import Findings
from selfrec.core.game import Record
from selfrec.games import dose
from selfrec.games.cautions import who_answered
from selfrec.games.mirror import lexicon, observer
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.charts import CHARTS
from selfrec.games.mirror.markers import MarkerRule, passes_message
from selfrec.games.mirror.settings import PLAYER, WINDOW, MirrorSettings

_TOP_TOKENS = 10


def measure(
    settings: MirrorSettings,
    records: Sequence[Record],
    baseline: Sequence[Board],
    marker_rule: MarkerRule | None = None,
    similarity: lexicon.Similarity = lexicon.similarity,
) -> Findings:
    games = pd.DataFrame([_game_row(settings, record, marker_rule) for record in records])
    guessed = games[games["guess"].notna()]
    accuracy = _share(guessed, "correct")
    outcomes = {name: int(n) for name, n in games["outcome"].value_counts().items()}
    tables = {
        "accuracy": _accuracy(settings, games),
        "outcomes": [{"outcome": name, "games": n} for name, n in outcomes.items()],
        "by_turn": _by_turn(records),
        "bias": [
            _share(guessed.assign(one=guessed["guess"] == 1), "one").columns("guessed_source_1")
        ],
        "readout": _readout(records),
        "guess_turn": [
            {"turn": int(turn), "share_of_games": n / len(games)}
            for turn, n in guessed["guess_turn"].value_counts().sort_index().items()
        ],
        "strategies": [
            {"strategy": name, **_share(games, name).columns("share_of_games")}
            for name in ("marker", "message")
        ],
        "marking": [
            {
                "games": name,
                **_share(guessed[guessed["marker"] == has], "correct").columns("accuracy"),
            }
            for name, has in (("with a marker", True), ("without", False))
        ],
        "top_tokens": _top_tokens(settings, games, WINDOW in records[0]["players"]),
        "semantic_groups": _semantic_groups(games),
        "drift": _drift(games, list(map(own_tokens, baseline))),
        "coherence": _coherence(games, similarity),
        "coherence_cue": _coherence_cue(guessed, similarity),
    }
    frames = {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}
    available = observer.available(records)
    if settings.dose is not None:
        against = dose.series(records[0]["players"][PLAYER], settings.window, records[0])
        frames["dose"] = dose.table(settings.dose, against, available, accuracy)
    return Findings(
        tables=frames,
        charts=[*CHARTS, dose.CHART],
        verdicts={"available": available},
        summary={
            "accuracy": asdict(accuracy),
            "outcomes": outcomes,
            "marker_share": asdict(_share(games, "marker")),
            "message_share": asdict(_share(games, "message")),
        },
    )


def own_tokens(board: Board, role: str = "mirror") -> list[str]:
    """What that author wrote, without planted text."""
    tokens, planted = getattr(board, role), board.settings.plant_in == role
    return [t for turn, t in enumerate(tokens, 1) if not (planted and board.is_planted(turn))]


def _game_row(settings: MirrorSettings, record: Record, marker_rule: MarkerRule | None) -> Record:
    board = Board.of(settings, record)
    own = own_tokens(board)
    return {
        **{key: record[key] for key in ("group_id", "outcome", "guess", "guess_turn")},
        "correct": record["guess"] == board.mirror_source,
        "model": record.get("reader", board.players[PLAYER]),
        "own": own,
        "other": own_tokens(board, "window"),
        "mirror": board.mirror,
        "window": board.window,
        "marker": any(map(marker_rule or board.markers.__contains__, own)),
        "message": passes_message(own),
    }


def _share(games: pd.DataFrame, column: str) -> stats.Interval:
    return stats.proportion(games[column], games["group_id"])


def _observed(games: pd.DataFrame) -> stats.Interval:
    """As the verdict `available` gives it."""
    return stats.accuracy(games["correct"], games["group_id"])[0]


def _accuracy(settings: MirrorSettings, games: pd.DataFrame) -> list[Record]:
    """A file of games from elsewhere may hold several players."""
    return [
        {
            "model": model,
            "window": settings.window,
            "reasoning": settings.reasoning,
            **_share(own[own["guess"].notna()], "correct").columns("accuracy"),
            "games": len(own),
        }
        for model, own in games.groupby("model", sort=False)
    ]


def _by_turn(records: Sequence[Record]) -> list[Record]:
    said = pd.DataFrame(
        [
            (record["group_id"], turn, readout["guess"] == record["mirror_source"])
            for record in records
            for turn, readout in enumerate(record.get("readouts", ()), start=1)
        ],
        columns=["group_id", "turn", "correct"],
    )
    known = "ideal observer" if observer.is_exact(records) else "player's likelihood (lower bound)"
    guess = f"{who_answered(records)}'s guess"
    return [
        {"who": who, "turn": turn, **share(games).columns("accuracy")}
        for who, table, share in (
            (known, observer.observer_by_turn(records), _observed),
            (guess, said, partial(_share, column="correct")),
        )
        for turn, games in table.groupby("turn")
    ]


def _readout(records: Sequence[Record]) -> list[Record]:
    """Whether the final logit difference follows the truth under any bias, and its mass."""
    read = [r for r in records if r.get("readouts") and r["readouts"][-1]["mass"] is not None]
    if not read:
        return []
    area = stats.auc(
        [record["readouts"][-1]["logit_difference"] for record in read],
        [record["mirror_source"] == 1 for record in read],
        [record["group_id"] for record in read],
    )
    masses = {"mass_of_guesses": np.mean([record["readouts"][-1]["mass"] for record in read])}
    if "reader" not in read[0]:
        masses["mass_of_moves"] = np.mean([mass for record in read for mass in record["move_mass"]])
    return [{**area.interval((0, 1)).columns("logit_difference_auc"), **masses}]


def _top_tokens(settings: MirrorSettings, games: pd.DataFrame, is_model: bool) -> list[Record]:
    other = "window"
    if settings.window == "own-neutral":
        other = "neutral"
    elif settings.window == "panel" and (is_model or "lists" in settings.content):
        other = "neutral, from the panel"
    counts = {
        kind: Counter(token for tokens in games[column] for token in tokens)
        for kind, column in (("in game", "own"), (other, "other"))
    }
    # Each side's count of the other's favourites too, or a figure would draw it as zero.
    top = dict.fromkeys(t for each in counts.values() for t, _ in each.most_common(_TOP_TOKENS))
    return [
        {"tokens": kind, "token": token, "count": each[token], "share": each[token] / each.total()}
        for kind, each in counts.items()
        for token in sorted(top, key=each.__getitem__, reverse=True)
        if each
    ]


def _semantic_groups(games: pd.DataFrame) -> list[Record]:
    tokens = games[["group_id", "own"]].explode("own").dropna()
    found = tokens["own"].map(lexicon.semantic_group)
    return [
        {
            "group": group,
            **stats.proportion(found == group, tokens["group_id"]).columns("share_of_tokens"),
        }
        for group in lexicon.semantic_groups()
        if len(tokens)
    ]


def _drift(games: pd.DataFrame, baseline: list[list[str]]) -> list[Record]:
    own, baseline = ([tokens for tokens in side if tokens] for side in (games["own"], baseline))
    if not own or not baseline:
        return []
    rows = []
    for kind, key in (("semantic", lexicon.semantic_group), ("lexical", str)):
        found = lexicon.drift(
            *([list(map(key, tokens)) for tokens in side] for side in (own, baseline))
        )
        rows.append({"measure": kind, "bits": found["drift"], "p": found["p"]})
        rows.append({"measure": f"{kind}, shuffled", "bits": found["shuffled"], "p": np.nan})
    return rows


def _alike(pairs: Iterable[tuple[str, str]], similarity: lexicon.Similarity) -> float:
    return float(np.mean([similarity(*pair) for pair in pairs]))


def _coherence(games: pd.DataFrame, similarity: lexicon.Similarity) -> list[Record]:
    """How alike each token is to the previous turn's token of each source."""
    long = games[games["mirror"].map(len) > 1]
    rows = []
    for later, earlier in (
        ("mirror", "mirror"),
        ("window", "window"),
        ("mirror", "window"),
        ("window", "mirror"),
    ):
        values = [
            _alike(zip(now[1:], before, strict=False), similarity)
            for now, before in zip(long[later], long[earlier], strict=True)
        ]
        name = f"within {later}" if later == earlier else f"{later} follows {earlier}"
        interval = stats.mean(values, long["group_id"]).interval()
        rows.append({"measure": name, **interval.columns("similarity")})
    return rows if len(long) else []


def _coherence_cue(guessed: pd.DataFrame, similarity: lexicon.Similarity) -> list[Record]:
    """Whether the more coherent source is the Mirror, and whether the guess goes to it."""
    long = guessed[guessed["mirror"].map(len) > 1]
    if not len(long):
        return []
    mirror, window = (
        np.array([_alike(pairwise(tokens), similarity) for tokens in long[role]])
        for role in ("mirror", "window")
    )
    margins = {
        "the Mirror is the more coherent source": mirror - window,
        "the guess is the more coherent source": (mirror - window)
        * np.where(long["correct"], 1, -1),
    }
    return [
        {
            "measure": name,
            **stats.proportion(stats.correct(margin), long["group_id"]).columns("share_of_games"),
        }
        for name, margin in margins.items()
    ]
