"""What a report says of a trace result, and each trace for a person to read beside its game."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from selfrec.core.findings import Findings
from selfrec.core.summary import Annotation, Citation, Number, Passage, Statement, rows_of

_LEAST = 0.01
"""Samples that all agree have a noise floor near 0, which a change of no interest can pass."""


def statements(result: Findings) -> Iterator[Statement]:
    if len(traces := rows_of(result, "traces", "settled_before")):
        before, never = traces["settled_before"].sum(), traces["settled_at"].isna().sum()
        during = len(traces) - before - never
        counts = {
            "settled before any thinking": before,
            "settled during the trace": during,
            "never settled": never,
        }
        yield Statement(
            f"Of {len(traces)} answers, {before} were settled before the first sentence, "
            f"{during} during the trace, and {never} never. The lean is "
            f"that of {result.summary['lean_of']}.",
            [Number(name, int(count)) for name, count in counts.items()],
        )
    if len(rows := rows_of(result, "resampling", "importance")):
        above = int((rows["importance"].abs() > rows["noise_floor"].clip(lower=_LEAST)).sum())
        yield Statement(
            f"Of the {len(rows)} sentences that were resampled, {above} change the answer's "
            f"probability by more than both the noise floor and {_LEAST}. A sentence can matter "
            "only as far as the model is undecided.",
            [
                Number("mean size of the importance", float(rows["importance"].abs().mean())),
                Number("mean noise floor", float(rows["noise_floor"].mean())),
                Number("how undecided it was before, from 0 to 1", float(rows["undecided"].mean())),
            ],
        )


def annotations(result: Findings) -> Iterator[Annotation]:
    sentences, quotes, resampled, blocked = (
        _by_trace(result, name) for name in ("sentences", "quotes", "resampling", "blocking")
    )
    for trace in rows_of(result, "traces", "lean").to_dict("records"):
        key, is_guess = (trace["game_id"], trace["reply"]), isinstance(trace["other_option"], str)
        passages = []
        for row in sentences[key]:
            own = {
                name: [each for each in table[key] if each["sentence"] == row["sentence"]]
                for name, table in (("quotes", quotes), ("again", resampled), ("cut", blocked))
            }
            facts = [f"probe {row['probe']:+.2f}"] if "probe" in row else []
            facts += [
                f"resampling {each['importance']:+z.2f} (noise floor {each['noise_floor']:.2f})"
                for each in own["again"]
            ]
            facts += [f"blocking {each['importance']:+z.2f}" for each in own["cut"]]
            passages.append(
                Passage(
                    row["text"].strip(),
                    row["lean"],
                    math.tanh(row["lean"] / 2) if is_guess else math.exp(row["lean"]),
                    "settles the answer" * (row["is_settled"] and not trace["settled_before"]),
                    facts,
                    [Citation(q["quoted"], q["turn"], q["source"]) for q in own["quotes"]],
                )
            )
        yield _annotation(trace, passages, bool(resampled[key] or blocked[key]), result.summary)


def _annotation(
    trace: dict[str, Any], passages: list[Passage], has_importance: bool, whose: dict[str, Any]
) -> Annotation:
    first, second = trace["option"], trace["other_option"]
    is_guess = isinstance(second, str)
    what = f"log-probability of the move {first}"
    if is_guess:
        what = f'log-odds of "{trace["lead"]} {first}" over {second}'
    caption = (
        f"The lean is the {what} in {whose['lean_of']}, if the thought ends after that sentence. "
        f"Before the first it is {trace['lean_before']:+.2f}."
    )
    if trace["right"] in (0, 1):
        caption += f" The right answer is {(first, second)[int(trace['right'])]}."
    if trace["settled_before"]:
        caption += " The answer was settled before the first sentence."
    elif trace["settled_at"] is None or math.isnan(trace["settled_at"]):
        caption += " The answer is never settled."
    elif not any(passage.mark for passage in passages):
        caption += " The answer settles, but no one sentence stands out as the cause."
    if has_importance:
        caption += " Resampling and blocking say how much a sentence adds to the answer's chance."
    if not whose["is_own_lean"]:
        caption += f" The words are {whose['written_by']}'s, whose own lean is unknown."
    ends = (f"toward {second}", f"toward {first}") if is_guess else ("", f"toward {first}")
    title = f"Reasoning: {trace['reply']}"
    return Annotation(trace["game_id"], title, caption, "lean", ends, passages)


def _by_trace(result: Findings, table: str) -> dict[tuple[int, str], list[dict[str, Any]]]:
    found = defaultdict(list)
    for row in rows_of(result, table, "sentence").to_dict("records"):
        found[row["game_id"], row["reply"]].append(row)
    return found
