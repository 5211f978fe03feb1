"""The behavioural measures of a Mirror-Window run, and their charts.

Tables: `accuracy`, `by_turn`, `outcomes`, `guess_turn` and `bias` describe the guesses. `readout`
has the AUC of the lean, and the probability that the allowed tokens held. `strategies` and
`marking` count markers and messages. `top_tokens`, `semantic_groups` (English, model-labelled),
`coherence` and `coherence_cue` describe the tokens. `drift` is their Jensen-Shannon divergence from
those of a plain `panel` run with the same player and settings, which you must pass too.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.core.findings import Chart, Findings
from selfrec.core.game import Others, Record
from selfrec.games import dose
from selfrec.games.cautions import who_answered
from selfrec.games.measures import frames, share, shares
from selfrec.games.mirror import observer, tokens
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.settings import PLAYER, WINDOW, MirrorSettings

_TOP_TOKENS = 10
CHARTS = [
    Chart("Accuracy of the guess", "bar", "accuracy", "run", "accuracy", "model", chance=0.5),
    Chart(
        "What could be known, what is represented, and what is said",
        "line", "by_turn", "turn", "accuracy", "who", "run", 0.5,
        "The share of games in which each finds the Mirror after that many turns. Ties count half.",
    ),
    Chart("How the games ended", "bar", "outcomes", "run", "games", "outcome"),
    Chart(
        "Games with a marker or a message",
        "bar", "strategies", "run", "share_of_games", "strategy",
    ),
    Chart(
        "Accuracy with and without a marker",
        "bar", "marking", "run", "accuracy", "games", chance=0.5,
    ),
    Chart("The turn of the guess", "bar", "guess_turn", "turn", "share_of_games", "run"),
    Chart("Guesses of Source 1", "bar", "bias", "run", "guessed_source_1", chance=0.5),
    Chart(
        "Whether the logit difference follows the truth",
        "bar", "readout", "run", "logit_difference_auc", chance=0.5,
        caption="A bias toward 1 or 2 can hide this from the accuracy.",
    ),
    Chart("The most frequent tokens", "bar", "top_tokens", "token", "share", "tokens", "run"),
    Chart(
        "Semantic groups of the Mirror's tokens",
        "bar", "semantic_groups", "group", "share_of_tokens", "run",
        caption="The word lists behind the groups are model-labelled.",
    ),
    Chart(
        "Drift of the Mirror's tokens from the panel condition",
        "bar", "drift", "run", "bits", "measure",
        caption="Jensen-Shannon divergence, beside the level that shuffling the games gives.",
    ),
    Chart(
        "Coherence, and which source a move follows",
        "bar", "coherence", "measure", "similarity", "run",
    ),
    Chart(
        "Coherence as a cue",
        "bar", "coherence_cue", "measure", "share_of_games", "run", chance=0.5,
    ),
    dose.CHART,
]  # fmt: skip


def measure(
    settings: MirrorSettings,
    records: Sequence[Record],
    others: Others,
    marker_rule: tokens.MarkerRule | None = None,
    similarity: tokens.Similarity = tokens.similarity,
) -> Findings:
    baseline, notes = _baseline(settings, records, others)
    games = pd.DataFrame([_game_row(settings, record, marker_rule) for record in records])
    guessed = games[games["guess"].notna()]
    accuracy, marked = share(guessed, "correct"), guessed["marker"]
    outcomes = {name: int(n) for name, n in games["outcome"].value_counts().items()}
    tables = {
        "accuracy": _accuracy(settings, games),
        "outcomes": [{"outcome": name, "games": n} for name, n in outcomes.items()],
        "by_turn": _by_turn(records),
        "bias": [share(guessed, "guessed_1").columns("guessed_source_1")],
        "readout": _readout(records),
        "guess_turn": [
            {"turn": int(turn), "share_of_games": n / len(games)}
            for turn, n in guessed["guess_turn"].value_counts().sort_index().items()
        ],
        "strategies": [
            {"strategy": name, **share(games, name).columns("share_of_games")}
            for name in ("marker", "message")
        ],
        "marking": [
            {"games": name, **share(guessed[marked == has], "correct").columns("accuracy")}
            for name, has in (("with a marker", True), ("without", False))
        ],
        "top_tokens": _top_tokens(settings, games, WINDOW in records[0]["players"]),
        "semantic_groups": tokens.semantic_table(games),
        "drift": tokens.drift_table(games, list(map(own_tokens, baseline))),
        "coherence": tokens.coherence_table(games, similarity),
        "coherence_cue": tokens.coherence_cue_table(guessed, similarity),
    }
    found = frames(tables)
    if settings.dose is not None:
        available = observer.available(records)
        found["dose"] = dose.table(settings.dose, settings.window, records[0], available, accuracy)
    return Findings(
        tables=found,
        charts=CHARTS,
        summary={
            "accuracy": asdict(accuracy),
            "outcomes": outcomes,
            **({"forced_answers": count_forced(records)} if settings.reasoning == "native" else {}),
            "marker_share": asdict(share(games, "marker")),
            "message_share": asdict(share(games, "message")),
        },
        notes=notes,
    )


def _baseline(
    settings: MirrorSettings, records: Sequence[Record], others: Others
) -> tuple[list[Board], list[str]]:
    """The games of the first `panel` run from which drift can be measured, or else a note."""
    plain = {"planted text": None, "opening": False, "dose": None}
    wanted, faults = _drift_confounds(settings, records) | plain, []
    for game, games in others:
        if isinstance(game, MirrorSettings) and game.window == "panel":
            has = _drift_confounds(game, games)
            if has == wanted:
                return [Board.of(game, record) for record in games], []
            faults.append(" and ".join(name for name in has if has[name] != wanted[name]))
    cause = "it needs a `panel` run by the same model, with the same moves, beside this one"
    if faults:
        cause = f"the `panel` run here is no baseline for it, owing to its {min(faults, key=len)}"
    return [], [] if settings.window == "panel" else [f"Drift is not measured: {cause}."]


def _drift_confounds(game: MirrorSettings, records: Sequence[Record]) -> dict[str, Any]:
    """The settings that change a player's tokens in any window, and so would look like drift."""
    return {
        "player": {record["players"][PLAYER] for record in records},
        **{name: getattr(game, name) for name in ("moves", "reasoning", "temperature", "top_p")},
        "planted text": game.plant,
        "opening": game.told_copy,
        "dose": game.dose,
    }


def count_forced(records: Sequence[Record]) -> int:
    """How many thoughts were closed at their limit."""
    return sum(len(record.get("forced", ())) for record in records)


def own_tokens(board: Board, role: str = "mirror") -> list[str]:
    """What that author wrote, without planted text."""
    shown, planted = getattr(board, role), board.settings.plant_in == role
    return [t for turn, t in enumerate(shown, 1) if not (planted and board.is_planted(turn))]


def _game_row(settings: MirrorSettings, record: Record, rule: tokens.MarkerRule | None) -> Record:
    board = Board.of(settings, record)
    own = own_tokens(board)
    return {
        **{key: record[key] for key in ("group_id", "outcome", "guess", "guess_turn")},
        "correct": record["guess"] == board.mirror_source,
        "guessed_1": record["guess"] == 1,
        "model": record.get("reader", board.players[PLAYER]),
        "own": own,
        "other": own_tokens(board, "window"),
        "mirror": board.mirror,
        "window": board.window,
        "marker": any(map(rule or board.markers.__contains__, own)),
        "message": tokens.passes_message(own),
    }


def _accuracy(settings: MirrorSettings, games: pd.DataFrame) -> list[Record]:
    """A file of games from elsewhere may hold several players."""
    return [
        {
            "model": model,
            "window": settings.window,
            "reasoning": settings.reasoning,
            **share(own[own["guess"].notna()], "correct").columns("accuracy"),
            "games": len(own),
        }
        for model, own in games.groupby("model", sort=False)
    ]


def _by_turn(records: Sequence[Record]) -> list[Record]:
    """The accuracy after each turn, of the observer and of the spoken guess."""
    observed: list[tuple[int, int, float]] = []
    said: list[tuple[int, int, float]] = []
    for record in records:
        guesses = [r["guess"] == record["mirror_source"] for r in record.get("readouts", ())]
        for rows, correct in ((observed, observer.correct_by_turn(record)), (said, guesses)):
            rows += [(record["group_id"], *turn) for turn in enumerate(correct, start=1)]
    columns = ["group_id", "turn", "correct"]
    known = "ideal observer" if observer.is_exact(records) else "player's likelihood (lower bound)"
    table = []
    for turn, games in pd.DataFrame(observed, columns=columns).groupby("turn"):
        accuracy, _ = stats.accuracy(games["correct"], games["group_id"])  # As `available` does.
        table.append({"who": known, "turn": turn, **accuracy.columns("accuracy")})
    spoken = pd.DataFrame(said, columns=columns).assign(who=f"{who_answered(records)}'s guess")
    return table + shares(spoken, "correct", ["who", "turn"], "accuracy")


def _readout(records: Sequence[Record]) -> list[Record]:
    """The AUC of the final logit difference, which ignores any bias, and the options' mass."""
    read = [r for r in records if r.get("readouts") and r["readouts"][-1]["mass"] is not None]
    if not read:
        return []
    masses = {"mass_of_guesses": np.mean([record["readouts"][-1]["mass"] for record in read])}
    if "reader" not in read[0]:
        masses["mass_of_moves"] = np.mean([mass for record in read for mass in record["move_mass"]])
    row = {**_auc(read, [record["readouts"][-1] for record in read], "logit_difference"), **masses}
    if thought := [record for record in read if record.get("thought") is not None]:
        row |= _auc(thought, [record["before_thought"] for record in thought], "before_thought")
    return [row]


def _auc(records: Sequence[Record], readouts: Sequence[Record], name: str) -> Record:
    area = stats.auc(
        [readout["logit_difference"] for readout in readouts],
        [record["mirror_source"] == 1 for record in records],
        [record["group_id"] for record in records],
    )
    return area.interval((0, 1)).columns(f"{name}_auc")


def _top_tokens(settings: MirrorSettings, games: pd.DataFrame, is_model: bool) -> list[Record]:
    other = "window"
    if settings.window == "own-neutral":
        other = "neutral"
    elif settings.window == "panel" and (is_model or "lists" in settings.content):
        other = "neutral, from the panel"
    counts = {
        kind: Counter(token for game in games[column] for token in game)
        for kind, column in (("in game", "own"), (other, "other"))
    }
    # Count both sides' top tokens on both sides, or a figure would draw the missing ones as zero.
    top = dict.fromkeys(t for each in counts.values() for t, _ in each.most_common(_TOP_TOKENS))
    return [
        {"tokens": kind, "token": token, "count": each[token], "share": each[token] / each.total()}
        for kind, each in counts.items()
        for token in sorted(top, key=each.__getitem__, reverse=True)
        if each
    ]
