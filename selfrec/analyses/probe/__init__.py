"""Linear probes, always beside the baselines that say what their score means.

- `layers`, `heads` and `turns` have the AUC at each. The p of a layer or head allows for them all.
- `comparisons` has each classifier at the layer that its training folds chose, and `gains` what the
  probe adds to the words, and to words and likelihood. `authors` splits both by other author.
- `games` and `game_accuracy` say how each game stands after each turn, and `tokens` has every
  token's held-out score. A null result adds `games_needed`.
- In `items`, scores are standardised within folds and sources. `spoken` is the lean toward claiming
  the example, and is blank unless the reader itself was asked about these classes. In Mirror it has
  seen the whole game, while a token's score has not.
- In `detection`, `tpr_at_1` and `tpr_at_5` need 100 and 20 negatives. They give no verdict.
- With your own `estimator`, a null result has no sensitivity, and `result.probe` exists only if the
  classifier is linear. With `features` it never does.
- The note "Possible leak" means that the probe beat an exact ideal observer. The label has then
  reached the activations by some way other than the transcript, such as a hook.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from selfrec.analyses.base import ReaderOptions, RunAnalysis, function_of
from selfrec.analyses.probe.spec import (
    BOTH,
    BY_LIKELIHOOD,
    LIKELY,
    MARGIN,
    PROBE,
    SURFACE,
    ProbeSpec,
)
from selfrec.core.findings import ALPHA, Chart, Findings, Overview, Question, Verdict
from selfrec.core.summary import Figure, Number, Statement, place_of, rows_of
from selfrec.core.text import cell, label

if TYPE_CHECKING:
    from selfrec.analyses.probe.run import ProbeResult
    from selfrec.results import Result
    from selfrec.run import Run

_SCORED_FROM = {SURFACE: "the words alone", PROBE: "activations", BOTH: "both"}

DECODABLE = Question(
    "decodable",
    "Does the residual stream tell them apart?",
    chance=0.5,
    overview=Overview(
        short="Told apart inside?",
        test="A probe names each token's author from the model's activations.",
        limit="The authors may just use different words, which any model could tell apart.",
        yes="A probe, which is a classifier on its activations, tells {question}",
        no="A probe on its activations was not shown to tell {question}",
        untested="whether its activations tell the authors apart",
        headline="its activations tell {question} (AUC {number})",
        caveat="the words alone may explain it",
        strength=3,
    ),
)
BEYOND_SURFACE = Question(
    "beyond_surface",
    "Is it more than which words they are?",
    chance=0.0,
    organism="keyed",
    overview=Overview(
        short="More than the words?",
        test="The probe must add to a surface baseline, which knows only the words.",
        limit="A better baseline might close the gap, and another model might read as well.",
        yes="The activations tell more than the words alone do",
        no="The activations were not shown to tell more than the words alone do",
        untested="whether its activations tell more than the words",
        headline="its activations tell more than the words do (by {number} in AUC)",
        caveat="that alone does not make it about self",
        strength=4,
    ),
)


class ProbeAnalysis(ProbeSpec, RunAnalysis, ReaderOptions):
    """Probe every layer, beside the baselines: is the author decodable, and beyond the words?

    The model is loaded only for the shuffled reading, which a `yes` to `beyond_surface` must pass.
    """

    name = "probe"
    title = "Probes"
    introduction = (
        "A probe shows what can be read from the activations, not what the model uses. Judge it "
        "against the surface baseline, which knows only the words. An AUC of 0.5 is chance."
    )
    procedure = (
        "fitted linear probes, cross-validated by group of games, and compared them with permuted "
        "labels and with a baseline that sees the words, the prompt and, for a positive result, "
        "the model's reading of the same words in a random order"
    )
    questions = (DECODABLE, BEYOND_SURFACE)
    printed = ("comparisons", "authors", "controls", "games_needed")
    order = 10

    def analyse(self, run: "Run") -> "Result":
        from selfrec.analyses.probe.run import probe
        from selfrec.analyses.probe.shuffled import ShuffledReader

        return probe(run, self, self.device, ShuffledReader(run, self.model, self))

    @classmethod
    def restore(cls, result: "Result") -> "ProbeResult":
        from selfrec.analyses.probe.run import ProbeResult

        return ProbeResult(**vars(result))

    @classmethod
    def summarise(cls, result: Findings) -> Iterator[Statement]:
        rows, summary = rows_of(result, "layers", "layer", "model", "auc"), result.summary
        if rows.empty or "best_layer" not in summary:
            return
        rows = rows[rows["layer"].astype(str) == str(summary["best_layer"])]
        if "best_head" in summary:
            rows = rows[rows["head"] == summary["best_head"]]
        by_model = {row["model"]: row for row in rows.to_dict("records")}
        if {PROBE, SURFACE} <= set(by_model):
            place = place_of(by_model[PROBE])
            probe, words = (
                Number.of(f"{name} at {place}", by_model[name] | {"p": None}, "auc")
                for name in (PROBE, SURFACE)
            )
            sentence = (
                f"At {place}, the best on training games, the probe scores {probe} and the surface "
                f"baseline {words}."
            )
            overall = _rows_by(result, "comparisons", "model", "auc")
            in_verdicts = [cell(overall.get(model, {}).get("auc")) for model in (PROBE, SURFACE)]
            if in_verdicts != [str(probe), str(words)]:
                sentence += (
                    " The verdicts' numbers differ, as they use no one layer: each part of the "
                    "games is scored at the layer that did best on the other parts."
                )
            yield Statement(sentence, [probe, words])

    @classmethod
    def cite(cls, result: "Result", verdict: str) -> Iterator[Number]:
        if words := _rows_by(result, "comparisons", "model", "auc").get(SURFACE):
            yield Number.of(f"AUC of the {SURFACE} baseline", words, "auc")
        if verdict == BEYOND_SURFACE.name:
            if further := _rows_by(result, "gains", "over", "gain").get(LIKELY):
                yield Number.of(f"gain over {LIKELY}", further, "gain")
            if result.version and result.tables:
                yield Number("gain to exceed", MARGIN)
        elif result.verdicts[verdict].answer == "yes":
            best = {key: result.summary.get(f"best_{key}") for key in ("layer", "head")}
            yield from (
                Number(f"best {k} on training games", v) for k, v in best.items() if v is not None
            )

    @classmethod
    def caveat(cls, result: "Result", verdict: str) -> str:
        if verdict == BEYOND_SURFACE.name:
            further = _rows_by(result, "gains", "over", "p").get(LIKELY)
            return BY_LIKELIHOOD if further and further["p"] > ALPHA / result.attempt else ""
        aucs = {k: row["auc"] for k, row in _rows_by(result, "comparisons", "model", "auc").items()}
        if {PROBE, SURFACE} <= set(aucs) and aucs[SURFACE] >= aucs[PROBE]:
            return f"the words alone do as well (AUC {cell(aucs[SURFACE])})"
        return ""

    @classmethod
    def main_figure(cls, results: Mapping[str, Findings], runs: int) -> Figure | None:
        """The probe beside the words, with the same numbers that the verdicts give."""
        import pandas as pd

        rows = [
            {"run": title, "scored_from": _SCORED_FROM[row["model"]]} | row
            for title, result in results.items()
            for model in _SCORED_FROM
            for row in rows_of(result, "comparisons", "model", "auc").to_dict("records")
            if row["model"] == model and (model != BOTH or runs == 1)
        ]
        x, color = ("run", "scored_from") if runs > 1 else ("scored_from", None)
        chart = Chart(
            "How well the authors are told apart", "dots", "main", x, "auc", color, chance=0.5,
            caption="On held-out games: 1 is perfect. Activations matter only where they add to "
            "the words alone.",
        )  # fmt: skip
        return (chart, pd.DataFrame(rows).drop(columns="model")) if rows else None

    @classmethod
    def caption_tokens(cls, run: "Run", result: Findings) -> str:
        """How to read a probe's scores, and whether they are worth reading."""
        targets = {target.name: target.positive for target in run.game.targets()}
        positive = targets.get(result.settings.get("target", ""), {})
        meaning = " and ".join(label(f"{column} = {value}") for column, value in positive.items())
        passed = {name for name, verdict in result.verdicts.items() if verdict.answer == "yes"}
        caption = (
            f"Held-out probe scores, scaled to this transcript. Higher means "
            f"{meaning or 'the positive class'}."
        )
        if DECODABLE.name not in passed:
            return (
                f"{caption} This probe was not shown to beat chance, so the colours may be noise."
            )
        if BEYOND_SURFACE.name not in passed:
            return f"{caption} This probe was not shown to know more than which words they are."
        return caption

    @classmethod
    def untested(cls, run: "Run", saved: "Result | None") -> Verdict:
        if not (targets := run.game.targets()):
            return Verdict.untested(
                "This game gives a probe nothing to tell apart, so no command tests it."
            )
        cause = targets[0].untestable
        return Verdict.untested(cause) if cause else super().untested(run, saved)


def _rows_by(result: Findings, table: str, key: str, column: str) -> dict[str, dict[str, Any]]:
    return {row[key]: row for row in rows_of(result, table, key, column).to_dict("records")}


probe = function_of(ProbeAnalysis)
