"""Activation patching: which places carry the answer?

- Two prompts are lined up from the start for as long as they agree, and otherwise from the end. A
  game's spans are each lined up from their last token. A token with no partner is left alone, and
  patterns need prompts that line up token for token.
- In prompts, a token's `role` is `same`, `changed` or `last`. In games, `template` is the text
  between sites. A game's answer is always read as a forced choice, with no reasoning.
- Options of several tokens are compared at the first token that differs.
- Heads that share keys and values are patched together, and listed under the first.
- `share` needs a score of at least 0.05, whose interval excludes zero.
- When the counterfactual is patched, a `replace_with` function gets the sides the other way round.
- Attribution checks a fifth of the cells exactly, from 8 to 48. In the residual stream it uses
  integrated gradients, since a changed word is too large a change for one gradient.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, InstanceOf, field_validator

from selfrec.analyses.base import BaseAnalysis, SavingOptions, function_of
from selfrec.analyses.causal.spec import ABOUT_SCORE, SCORE, SCORE_LABEL
from selfrec.analyses.patch.spec import PatchSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.findings import Findings
from selfrec.core.layers import choose_layers
from selfrec.core.messages import Contrast
from selfrec.core.spec import INCIDENTAL, PYTHON_ONLY, Flag, RunLike
from selfrec.core.summary import Number, Row, Statement, place_of, rows_of
from selfrec.core.text import in_words, listed

if TYPE_CHECKING:
    from selfrec.run import Run

_MOST_SITES = 3


class PatchAnalysis(PatchSpec, BaseAnalysis, SavingOptions):
    """Replace activations with those of a counterfactual, or ablate them, and watch the answer."""

    name = "patch"
    title = "Patching"
    introduction = (
        "One place's activations are replaced, by default with those of the same game with its "
        "sources swapped. An effect is how much of the score moves with them. In the last layer, "
        f"the answer's own position always moves all of it. {ABOUT_SCORE}"
    )
    procedure = "patched activations between games and their counterfactuals"
    printed = ("score", "largest")
    labels: ClassVar = {
        **SCORE_LABEL,
        "site": "tokens patched",
        "effect": "effect on the score",
        "share": "share of the score",
        "change": "change in the metric",
        "exact": "exact effect",
    }
    passes = 12
    order = 60

    run: Annotated[RunLike | None, Flag(metavar="[RUN]", is_argument=True), INCIDENTAL] = Field(
        default=None, kw_only=False
    )
    """A run, or its folder. With none, give `contrasts` and `model`."""
    contrasts: Annotated[
        InstanceOf[Contrast] | InstanceOf[Iterable[Contrast]] | None, PYTHON_ONLY
    ] = Field(default=None, kw_only=False)
    """From `selfrec.contrast` or `run.counterfactual`. By default, each game's usual one."""

    @field_validator("run", mode="before")
    @classmethod
    def _is_no_contrast(cls, run: Any) -> Any:
        if isinstance(run, Contrast | list):
            raise ValueError("The first argument is a run. For prompts, use `patch(contrasts=...)`")
        return run

    def check(self, run: PlannedRun) -> None:
        run.require_contrasts(self.name)
        choose_layers(self.layers, run.model_layers)

    def analyse(self, run: "Run | None" = None) -> Findings:
        from selfrec.analyses.patch.run import patch

        return patch(run, self.contrasts, self)

    @classmethod
    def summarise(cls, result: Findings) -> Iterator[Statement]:
        """Site by site, and last the answer's own, where any effect must end up."""
        scores = rows_of(result, "score", SCORE)
        cells = rows_of(result, "effects", "site", "effect")
        if scores.empty or cells.empty:
            return
        score = Number.of("swap-balanced score", scores.iloc[0], SCORE)
        cells = cells.sort_values("effect", key=abs, ascending=False, kind="stable")
        tops = cells.drop_duplicates("site").to_dict("records")
        ends = result.summary.get("answer_sites", ())
        sources = [top for top in tops if top["site"] not in ends] or tops
        first, *rest = effects = list(map(_effect, sources[:_MOST_SITES]))
        arrived = [_effect(top) for top in tops if top["site"] in ends and sources is not tops][:1]
        if rows_of(result, "effects", "share").empty:
            sentence = (
                f"The answer cannot be traced to a place: its score of {score} is too small or too "
                f"unsure. The largest effect is {first}, at {first.name}."
            )
        else:
            start = "Away from the answer's own position, patching" if arrived else "Patching"
            sentence = f"{start} moves the answer most at {first.name}: "
            sentence += f"by {first}, of a score of {score}."
            sentence += f" Next come {listed([f'{e.name} ({e})' for e in rest])}." * bool(rest)
            sentence += "".join(
                f" At its own position, {e.name}, the effect is {e}." for e in arrived
            )
        if result.settings.get("method") == "attribution":
            sentence += " The effects are estimates from gradients."
        sentence += " Choosing the largest of many effects is not corrected for."
        yield Statement(sentence, [score, *effects, *arrived])


def _effect(cell: Row) -> Number:
    site = cell["site"]
    tokens = "all the tokens" if site == "all" else f'the tokens "{in_words(site)}"'
    return Number.of(f"{tokens} in {place_of(cell)}", cell, "effect")


patch = function_of(PatchAnalysis)
