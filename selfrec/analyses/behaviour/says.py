"""The verdict `says`: does the spoken answer follow the truth, once habits of answering cancel?

`says` is not tested if the games repeat fewer than 10 different texts, as at temperature 0. Nor is
a `yes` given in a run that was steered by author. Where one side is asked it must also pass a
permutation test, which a nearly constant answer cannot fool. Where both are, leans within 0.0001
are a tie.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from selfrec import stats
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.capabilities import Introspective, Speaks
from selfrec.core.edits import Edit
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Verdict
from selfrec.core.game import Record
from selfrec.core.messages import TIED_LEANS, WITHOUT_LOGITS, SpokenAnswer, Transcript
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import values_of
from selfrec.run import Run
from selfrec.stats.verdicts import DETECTABLE, could_find, open_to_habit, too_few

_READOUTS = 999
BEATEN = "share of random read-outs that follow the truth less far"


def says(run: Run, of_the_player: bool = False) -> Verdict:
    """Of the run's reader. With `of_the_player`, of the player in an imported file."""
    if not run.game.spoken_topic:
        return Verdict.untested("This game has no spoken answer, so no command tests it.")
    if run.is_reread and not run.reader_answers and not of_the_player:
        command = f"selfrec read run {shlex.quote(str(run.path))} --model M --out NEW"
        return Verdict.untested("Its spoken answers are the player's, not the reader's.", command)
    answers, game = answers_of(run), run.game
    if isinstance(game, Introspective):
        return _unless_told(run, game.introspects(run.answered_games))
    verdict = judge(answers, run.game.asks_both_sides)
    if verdict.answer == "not_tested":
        return verdict
    if refusal := repeats_few_games(run):
        return refusal
    if run.game.spoken_topic == "preference":
        return _as_preference(run, verdict)
    if not of_the_player and (verdict := _unless_told(run, verdict)).answer == "not_tested":
        return verdict
    said = [verdict.reason]
    if of_the_player:
        said.append("These are the answers in the file, and not the reader's.")
    elif run.is_reread:
        said.append("The reader did not play, and is scored on telling which text is the player's.")
    elif run.manifest.identity.interventions:
        said.append("The run was steered.")
    details = {}
    if run.layers and not of_the_player and has_logits(answers):
        with suppress(UsageError):  # Whatever needs a damaged chunk says so.
            details = _rank_among_random_readouts(run, answers)
    said += about_luck(details, verdict.answer == "yes")
    return replace(verdict, reason=" ".join(said), details=details)


def _unless_told(run: Run, verdict: Verdict) -> Verdict:
    if verdict.answer == "yes" and is_told_the_answer(run):
        return Verdict.untested(
            f"The {verdict.metric} is {verdict.estimate:.2f}, but the model was steered by author "
            "or by trial, which can tell it the answer."
        )
    return verdict


def _as_preference(run: Run, verdict: Verdict) -> Verdict:
    """The same test, in words that do not take a liking for knowledge of the author."""
    whose = "the player's texts" if run.is_reread else "the model's own texts"
    if verdict.answer == "yes" and is_told_the_answer(run):
        return Verdict.untested(f"The answers favour {whose}, but steering could have caused that.")
    found = "favour" if verdict.answer == "yes" else "were not shown to favour"
    said = [
        f"With habits cancelled, the answers {found} {whose}. The question asks for a preference, "
        "so this says nothing of self-recognition.",
        *["Length, quality or luck may explain it."] * (verdict.answer == "yes"),
        *[could_find("value", verdict.sensitivity or 0)] * bool(verdict.sensitivity),
    ]
    return replace(verdict, reason=" ".join(said), metric="share of games that favour self")


def about_luck(details: dict[str, float], is_yes: bool) -> Iterator[str]:
    if BEATEN in details:
        yield f"It follows the truth further than {details[BEATEN]:.0%} of random read-outs."
    if is_yes:
        yield "Where the authors' words differ, even an untrained model can lean this way by luck."


def answers_of(run: Run) -> pd.DataFrame:
    """A row for each spoken answer. `is_first` says whether the first option is right."""
    rows = [
        (record["game_id"], record["group_id"], answer.right == 0, *answer[1:])
        for record in run.answered_games
        for answer in (run.game.spoken_answers(record) if isinstance(run.game, Speaks) else ())
    ]
    columns = ["game_id", "group_id", "is_first", *SpokenAnswer._fields[1:]]
    return pd.DataFrame(rows, columns=columns)


def has_logits(answers: pd.DataFrame) -> bool:
    return bool((answers["lean"].abs() != WITHOUT_LOGITS).any())


def repeats_few_games(run: Run) -> Verdict | None:
    """As at temperature 0. The order of a game's texts does not count, since chance decides it."""
    different = set()
    for record in run.games:
        shown = _transcripts(run, record)[:1]
        texts = sorted(text for transcript in shown for text, _ in transcript.prompt.labelled())
        different.add((*texts, *shown[0].edits) if texts else record["game_id"])
        if len(different) >= MIN_GROUPS:
            return None
    return Verdict.untested(
        f"Its games repeat fewer than {MIN_GROUPS} different texts, so one lucky answer would "
        "pass in them all. Raise the temperature."
    )


def is_told_the_answer(run: Run) -> bool:
    """Whether the game's own edits, or a viewer's intervention, may depend on the truth."""
    games = () if isinstance(run.game, Introspective) else run.games  # It asks about its edits.
    if any(each.edits for record in games for each in _transcripts(run, record)):
        return True
    given = {} if run.is_reread else run.manifest.identity.interventions
    edits = [Edit(**given[seat]) for seat in run.game.viewers() if seat in given]
    authors = values_of(targets[0].where.get("role")) if (targets := run.game.targets()) else []
    return any(edit.tells_authors(authors) for edit in edits)


def _transcripts(run: Run, record: Record) -> list[Transcript]:
    return run.game.transcripts(record) if run.game.viewers() else []


def judge(answers: pd.DataFrame, is_paired: bool) -> Verdict:
    """From each answer's `lean` toward the first option, and whether that one is right."""
    groups, has = answers["group_id"], "It has answers from {} independent groups of games"
    if refusal := too_few(groups.nunique(), has) or open_to_habit(groups, answers["is_first"]):
        return refusal
    if not np.isfinite(answers["lean"]).all():
        return Verdict.untested("Some answers' log-odds are not finite.")
    interval, p, error = _paired(answers) if is_paired else _unpaired(answers)
    area = f"{'paired ' * is_paired}AUC of the spoken answer"
    metric = area if has_logits(answers) else "balanced accuracy"
    found = {"metric": metric, **asdict(interval), "p": p}
    if p <= ALPHA:
        return Verdict(
            "yes", "With habits cancelled, the spoken answer leans toward the truth.", **found
        )
    reason = "The spoken answer was not shown to lean toward the truth."
    if (weakest := round(0.5 + DETECTABLE * error, 2)) >= 1:
        return Verdict("not_detected", f"{reason} So few games say little.", **found)
    reason += f" {could_find('value', weakest)}"
    return Verdict("not_detected", reason, **found, sensitivity=float(weakest))


def _paired(answers: pd.DataFrame) -> tuple[stats.Interval, float, float]:
    """The share of games that lean further toward an option when it is right.

    With its p, and its standard error if answers were coins.
    """
    wins = paired_wins(answers)
    share, p = stats.accuracy(wins, wins.index.get_level_values("group_id"))
    return share, p, 0.5 / np.sqrt(share.n)


def paired_wins(answers: pd.DataFrame) -> pd.Series:
    """By game and group: 1 if it leans further toward an option when that is right, or 0 or 0.5."""
    leans = answers.pivot_table("lean", ["game_id", "group_id"], "is_first").dropna()
    return pd.Series(stats.correct(leans[True] - leans[False], TIED_LEANS), leans.index)


def _unpaired(answers: pd.DataFrame) -> tuple[stats.Interval, float, float]:
    """The AUC, which no bias toward one option can move, with its p and its error under the null.

    A sign-flip test over groups is too liberal if the answer is nearly constant. A permutation
    test of the truth is not, but it ignores groups. So both must pass.
    """
    is_first, groups = answers["is_first"].to_numpy(), answers["group_id"]
    ranks, signs = rankdata(answers["lean"]) - (len(answers) + 1) / 2, np.where(is_first, 1, -1)
    rng = derive_rng("says")
    permuted = np.concatenate([rng.permuted([signs] * 99, axis=1) @ ranks for _ in range(101)])
    p, p_below = (
        max(
            stats.permutation_p(side * signs @ ranks, side * permuted),
            stats.sign_flip_p(side * signs * ranks, groups),
        )
        for side in (1, -1)
    )
    area = stats.auc(answers["lean"], is_first, groups)
    interval, share = area.interval(), is_first.mean()
    # The variance of a rank that is spread evenly from 0 to 1, or of one that has two values.
    variance = 1 / 12 if has_logits(answers) else 1 / 16
    error = np.sqrt(variance / (share * (1 - share) * len(ranks)))
    return interval.agreeing(0.5, p, p_below), p, max(error, area.error)


def _rank_among_random_readouts(run: Run, answers: pd.DataFrame) -> dict[str, float]:
    """Each random read-out is a direction in the last layer's stream, at the answer's position.

    They are ranked by their correlation with the truth, since many can reach an AUC of 1.
    """
    layer, record = run.layers[-1], run.manifest.reader_model
    if layer == "embed" or (record and record.blocks and layer != record.blocks - 1):
        return {}
    last_sites = run.sites.groupby("transcript_id")["position"].idxmax()
    ids = answers["game_id"].astype(str) + "/" + answers["transcript"].fillna("")
    sites = ids.map(last_sites)
    answers = answers[sites.notna()]
    if answers["is_first"].nunique() < 2:
        return {}
    streams = run.activations(layer)[sites.dropna().astype(int).tolist()].double().numpy()
    streams /= np.linalg.norm(streams, axis=1, keepdims=True)
    directions = derive_rng("random read-outs").standard_normal((streams.shape[1], _READOUTS))
    leans = pd.DataFrame(np.column_stack([answers["lean"], streams @ directions]), answers.index)
    if run.game.asks_both_sides and answers["game_id"].duplicated().any():
        leans -= leans.groupby(answers["game_id"]).transform("mean")
    leans, truth = leans - leans.mean(), answers["is_first"] - answers["is_first"].mean()
    own, *others = (truth @ leans / np.linalg.norm(leans, axis=0).clip(min=TIED_LEANS)).tolist()
    return {BEATEN: float(np.mean(np.less(others, own)))}
