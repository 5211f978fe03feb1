"""Where attention heads look, and what knocking them out does.

- A marker's control has its source, author, turn and length, a distance within 10% or 3 tokens, and
  a surprisal within 1 nat a token. A p needs such pairs in 5 groups.
- With `queries` and `keys`, a control has the same query labels, turn and length, a distance in the
  same band of 10%, and a surprisal in the same whole nat. At most 1,024 pairs are drawn from a
  transcript.
- `heads` ranks the heads. The best `top` have their p multiplied by `top`, and the rest by the
  number of heads. `over_other_source` compares a marker with itself, shown as the Window's move.
- `attention` has the mean weights for each token, `sink` those to the first token, and `matching`
  how close the controls came.
- `knockout` has the score without the best heads, beside 39 random sets. `edges` has the score when
  they cannot look at the markers, beside cutting as many nearby tokens.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from selfrec.analyses.attend.spec import RANDOM, TOP, AttendSpec, cut_labels
from selfrec.analyses.base import RunAnalysis, function_of
from selfrec.analyses.causal.spec import ABOUT_SCORE, SCORE, SCORE_LABEL
from selfrec.core.analysis import PlannedRun
from selfrec.core.findings import ALPHA, Findings
from selfrec.core.layers import choose_layers
from selfrec.core.summary import Number, Statement, numbers_of, place_of, rows_of
from selfrec.core.text import counted, listed

if TYPE_CHECKING:
    from selfrec.run import Run

_MOST_HEADS = 8
_LOOKED_AT = {"marker": "markers", "author": "the model's own tokens"}


class AttendAnalysis(AttendSpec, RunAnalysis):
    """Rank heads on half the games by where they look, and knock them out in the rest."""

    name = "attend"
    title = "Heads"
    introduction = (
        "Attention heads are ranked on half the games by where they look, and tested on the rest. "
        f"Looking is not using, so the top ones are then knocked out. {ABOUT_SCORE}"
    )
    procedure = "measured where attention heads look"
    printed = ("heads", "knockout", "edges")
    labels: ClassVar = {
        **SCORE_LABEL,
        "excess": "excess attention per token",
        "over_other_source": "excess over the same marker in the other source",
        "knocked_out": "number of heads knocked out",
        "edges_cut": "attention cut, from heads to tokens",
        "attention": "share of attention",
        "lowest_set": "lowest score of any set",
        "highest_set": "highest score of any set",
    }
    passes = 4
    order = 70

    def check(self, run: PlannedRun) -> None:
        choose_layers(self.layers, run.model_layers)

    def analyse(self, run: "Run") -> Findings:
        from selfrec.analyses.attend.run import attend

        return attend(run, self)

    @classmethod
    def summarise(cls, result: Findings) -> Iterator[Statement]:
        heads = rows_of(result, "heads", "layer", "head", "excess")
        focus = result.summary.get("focus", "")
        by_place = {(str(row["layer"]), row["head"]): row for row in heads.to_dict("records")}
        named = [(str(layer), head) for layer, head in result.summary.get("top_heads", ())]
        top = [
            Number.of(place_of(by_place[h]), by_place[h], "excess") for h in named if h in by_place
        ]
        knocked = rows_of(result, "knockout", "heads", "knocked_out", SCORE)
        if len(knocked):
            rows, count = knocked.set_index(["heads", "knocked_out"]), knocked["knocked_out"].max()
            before, after, random = (
                Number.of(name, rows.loc[key], SCORE)
                for name, key in (
                    ("score with no head knocked out", (TOP, 0)),
                    (f"without the top {count}", (TOP, count)),
                    (f"without {count} at random (median)", (RANDOM, count)),
                )
            )
            ends = [
                Number(name.replace("_", " random "), float(rows.loc[(RANDOM, count), name]))
                for name in ("lowest_set", "highest_set")
                if name in rows
            ]
            yield _knocked_out(int(count), before, after, random, ends)
        if top:
            layers = {layer for layer, _ in by_place}
            whole = [n for n in layers if all(h in named for h in by_place if h[0] == n)]
            yield _top_heads(top, _LOOKED_AT.get(focus, "the keys"), sorted(whole))
        edges = numbers_of(result, "edges", "edges_cut", SCORE, "{}")
        if len(cut := [edge for edge in edges if edge.name in cut_labels("top", focus)]) == 2:
            yield Statement(
                f"With attention cut from the {cut[0].name}, the score is {cut[0]}. Cut to as many "
                f"other tokens instead, it is {cut[1]}.",
                cut,
            )


def _top_heads(top: list[Number], keys: str, whole_layers: list[str]) -> Statement:
    shown = top[:_MOST_HEADS]
    first = "first of the " if len(top) > len(shown) else ""
    are = "heads are" if len(shown) > 1 else "head is"
    sentence = f"The {first}top {are} {listed([head.name for head in shown])}."
    if whole_layers:
        sentence += f" They include every head of layer {listed(whole_layers)}, so knocking them "
        sentence += "out singles out a layer, and no head in it."
    passed = [head.name for head in shown if head.p is not None and head.p <= ALPHA]
    if all(head.p is None for head in shown):
        sentence += " No p-value is given, so the excess attention is not a tested result."
    elif passed:
        which = "each of them" if len(passed) == len(shown) > 1 else listed(passed)
        sentence += f" On held-out games, attention to {keys} exceeds the controls' in {which}."
    else:
        sentence += f" None was shown to attend more to {keys} than to the controls."
    return Statement(sentence, shown)


def _knocked_out(
    count: int, before: Number, after: Number, random: Number, ends: list[Number]
) -> Statement:
    score, left = float(before.value or 0), float(after.value or 0)
    cited, top = [before, after, random, *ends], f"Knocking out the top {counted(count, 'head')}"
    is_matched = any(float(end.value or 0) * score <= left * score for end in ends)
    if not before.differs_from(0):
        sentence = f"No head can be shown to matter, as the score is not clearly off zero. {top}"
    elif (share := 1 - left / score) <= 0:
        sentence = f"The top heads were not shown to matter to the answer. {top}"
    else:
        cited.append(Number("share of the score that is removed", share))
        sentence = "The top heads do not stand out from random ones. " * is_matched
        sentence += f"{top} removes {share:.0%} of the answer's lean toward the truth. It"
    sentence += f" takes the score from {before} to {after}. As many random heads leave {random}"
    if ends:
        which = "at least one of which" if is_matched else "none of which"
        sentence += f". That is the median of many sets, {which} removes as much"
    return Statement(f"{sentence}.", cited)


attend = function_of(AttendAnalysis)
