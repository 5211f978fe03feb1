"""`selfrec.probe`."""

from dataclasses import dataclass, field

import pandas as pd
import torch

from selfrec.analysis.probes import tables, verdicts
from selfrec.analysis.probes.crossfit import Scores, fit_all
from selfrec.analysis.probes.examples import (
    Examples,
    NothingToProbe,
    Pooling,
    find_target,
    gather_examples,
)
from selfrec.analysis.probes.linear import Kind, require_kind
from selfrec.analysis.probes.sweep import PROBE, Sweep, sweep_layers
from selfrec.analysis.probes.trained import Probe
from selfrec.core.errors import UsageError, require_range, warn
from selfrec.core.findings import IDEAL_OBSERVER, Chart, Verdict
from selfrec.core.layers import Layer, LayerChoice, choose_layers
from selfrec.core.selection import Target
from selfrec.models.loading import usable_device
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run

CHARTS = [
    Chart(
        "Probe and baseline, by layer", "line", "layers", "layer", "auc", "model", chance=0.5,
        caption="AUC on held-out games, with 95% intervals. A probe above the null's limit is "
        "significant after correcting for the number of layers.",
    ),
    Chart(
        "What activations add", "bar", "comparisons", "model", "auc", chance=0.5,
        caption="Each at the layer that its training folds chose.",
    ),
    Chart(
        "Controls", "bar", "controls", "control", "auc", chance=0.5,
        caption="At the best layer. A high score for random labels means that a probe can "
        "succeed by memorising words.",
    ),
    Chart("Probe and baseline, by turn", "line", "turns", "turn", "auc", "model", chance=0.5),
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ProbeResult(Result):
    trained: Probe | None = field(default=None, repr=False)

    @property
    def probe(self) -> Probe:
        """The probe at the best layer, trained on every game."""
        if self.trained is None:
            raise UsageError(f"No probe was trained. {self.verdicts['decodable'].reason}")
        return self.trained


def probe(
    run: RunLike,
    *,
    target: Target | str | None = None,
    kind: Kind = "ridge",
    pooling: Pooling = "last",
    layers: LayerChoice = None,
    permutations: int = 199,
    seed: int = 0,
    device: str | None = None,
    save: bool = True,
) -> ProbeResult:
    """Sweep a linear probe over the layers, beside its baselines and controls.

    `target` is one of the game's (for Mirror: `author`, `guess`, `marker`) or your own `Target`.
    The result is saved with the run. That of the game's first target gives the run its verdicts.
    """
    run = open_run(run)
    require_kind(kind)
    require_range("--permutations", permutations, 19, 9999)
    asked, chosen = find_target(run, target), choose_layers(layers, run.reader.layers)
    fitting_on = torch.device(usable_device(device))
    try:
        examples = gather_examples(run, asked, pooling, seed)
    except NothingToProbe as cause:
        untested = dict.fromkeys(("decodable", "beyond_surface"), Verdict("not_tested", str(cause)))
        return run.conclude(ProbeResult(name=_name(run, asked), verdicts=untested), save=save)
    sweep = sweep_layers(examples, chosen, kind, permutations, seed, fitting_on)
    return run.conclude(describe(sweep), save=save)


def describe(sweep: Sweep) -> ProbeResult:
    examples, best = sweep.examples, sweep.best_layer()
    run, target = examples.run, examples.target
    found = {
        "layers": tables.by_layer(sweep),
        "comparisons": tables.comparisons(sweep),
        "gains": tables.gains(sweep),
        "controls": tables.by_control(sweep),
        "turns": tables.by_turn(sweep),
        "tokens": tables.by_token(sweep),
    }
    notes = []
    if target.null == "flip":
        found["games"] = tables.by_game(sweep)
        found["game_accuracy"] = pd.DataFrame(
            {"turn": turn, **tables.game_accuracy(rows).columns("accuracy")}
            for turn, rows in found["games"].groupby("turn")
        )
        notes += _leak_warning(run, found["games"]) if target in run.game.targets() else []
    if len(sweep.layers) < len(run.layers):
        notes.append(
            f"{len(sweep.layers)} of the run's {len(run.layers)} layers were probed. The p-values "
            "hold only if these were chosen before any result was seen."
        )
    return ProbeResult(
        name=_name(run, target),
        tables=found,
        charts=CHARTS,
        verdicts={
            "decodable": verdicts.decodable(sweep),
            "beyond_surface": verdicts.beyond_surface(sweep),
        },
        summary={"best_layer": best, "examples": int(examples.usable.sum())},
        notes=notes,
        settings={
            "target": target.name,
            "kind": sweep.kind,
            "pooling": examples.pooling,
            "layers": sweep.layers,
            "permutations": sweep.wins.shape[-1] - 1,
            "seed": sweep.seed,
        },
        trained=train(examples, best, sweep.kind, sweep.scores[PROBE][sweep.layers.index(best)]),
    )


def train(examples: Examples, layer: Layer, kind: Kind, scores: Scores) -> Probe:
    run = examples.run
    direction, bias = fit_all(examples, examples.activations(layer), kind, scores)
    model = str(run.manifest.reader_name), run.reader.revision
    return Probe(direction, bias, layer, *model, kind, examples.pooling, examples.target.name)


def _leak_warning(run: Run, games: pd.DataFrame) -> list[str]:
    ideal = run.game.verdicts(run.games).get("available")
    probed = tables.game_accuracy(games.drop_duplicates("game_id", keep="last"))
    if ideal is None or ideal.metric != IDEAL_OBSERVER or probed.low <= (ideal.high or 1):
        return []
    note = (
        f"Possible leak: the probe is right in {probed.estimate:.0%} of games, and the ideal "
        f"observer in {ideal.estimate:.0%}. Nothing that only reads the transcript can beat it, so "
        "the label has reached the activations some other way, such as a hook or an intervention."
    )
    warn(note)
    return [note]


def _name(run: Run, target: Target) -> str:
    if target in run.game.targets()[:1]:
        return "probe"
    return "probe-" + "".join(char if char.isalnum() else "-" for char in target.name)[:60]
