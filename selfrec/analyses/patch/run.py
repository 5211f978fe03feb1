"""From a run or a pair of prompts to the effects of patching them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from selfrec.analyses.causal import pairs
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.patch.attribution import attributed
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.patch.effects import exact
from selfrec.analyses.patch.findings import findings
from selfrec.analyses.patch.plan import Plan, plan
from selfrec.analyses.patch.readouts import identify
from selfrec.analyses.patch.replacements import Replacer
from selfrec.analyses.patch.spec import PatchSpec
from selfrec.analyses.probe.trained import Probe
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.messages import Contrast
from selfrec.core.seeds import digest
from selfrec.models.hooks import hook_name
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run


def patch(
    run: Run | None, contrasts: Contrast | Iterable[Contrast] | None, spec: PatchSpec
) -> Result:
    chosen = _contrasts(run, spec, contrasts)
    model = _load(run, spec)
    planned = plan(run, model, spec, [pairs.Pair.of(model, each) for each in chosen])
    found = _carry_out(planned, model, spec.batch_size)

    settings = planned.spec.settings(
        layers=planned.layers,
        metric=identify(spec.metric),
        contrasts=None if contrasts is None else _digest(chosen),
    )
    found = replace(found, settings=settings, notes=[*planned.notes, *found.notes])
    result = Result(name=_name(spec, contrasts is not None), **vars(found))
    if run:
        return result
    settings |= {"model": model.name, "revision": model.revision, "dtype": model.dtype}
    return replace(result, settings=settings, version=version("selfrec"))


def _contrasts(
    run: Run | None, spec: PatchSpec, own: Contrast | Iterable[Contrast] | None
) -> list[Contrast]:
    if own is not None:
        chosen = list(own) if isinstance(own, Iterable) else [own]
    elif run:
        chosen = pairs.contrasts(run, run.games, spec.games)
    else:
        raise UsageError("Give a run, or a pair of prompts and a `model`.")
    if not chosen:
        raise UsageError("The list of contrasts is empty.")
    if not all(isinstance(each, Contrast) for each in chosen):
        raise UsageError("Make contrasts with `selfrec.contrast()` or `run.counterfactual()`.")
    if len({(isinstance(c, PromptContrast), len(c.original.options)) for c in chosen}) > 1:
        raise UsageError(
            "These contrasts cannot be averaged. They must all be games or all be prompts, with "
            "equally many options."
        )
    seats = {contrast.original.seat for contrast in chosen}
    if run and run.manifest.identity.interventions and seats != {run.reader.seats[0]}:
        raise UsageError(f"A steered run can be patched in the view of {run.reader.seats[0]} only.")
    return list(map(run.as_played, chosen)) if run else chosen


def _digest(contrasts: list[Contrast]) -> str:
    """A transcript's `repr` leaves out its edits, so they are added."""
    edits = [side.edits for c in contrasts for side in (c.original, c.counterfactual)]
    return digest(repr(contrasts) + (repr(edits) if any(edits) else ""))


def _load(run: Run | None, spec: PatchSpec) -> HookedModel:
    probe = spec.metric if isinstance(spec.metric, Probe) else None
    if run:
        if probe:
            probe.require_model(run.manifest.reader_name, run.reader.revision)
        return spec.load(run)
    if spec.model is None:
        raise UsageError("With no run, give the `model` to patch.")
    model = Loading.of(spec).load(spec.model)
    if probe:
        probe.require_model(model.name, model.revision)
    return model


def _carry_out(planned: Plan, model: HookedModel, batch_size: int | None) -> Findings:
    spec, paths, sweeps = planned.spec, planned.paths, planned.sweeps
    # Patterns are large, and are read only for the tokens that are patched.
    keep = [hook_name(spec.component, n) for n in planned.layers if spec.component != "pattern"]
    keep += paths.needs if paths else []
    tracer = Tracer(model, sweeps[0].pair.readings[0], keep, batch_size)
    replacer = Replacer(tracer, spec, sweeps)
    exactly = partial(exact, replacer, paths)
    if spec.method == "exact":
        return findings(spec, sweeps, planned.sites, exactly, None)
    return findings(spec, sweeps, planned.sites, partial(attributed, replacer), exactly)


def _name(spec: PatchSpec, has_own_contrasts: bool) -> str:
    """Results of one name count as attempts at one question."""
    parts = {
        "patch": True,
        spec.component: spec.component != "residual",
        "path": spec.receivers is not None,
        spec.replace_with: not spec.swaps,
        "custom": has_own_contrasts or spec.metric is not None,
    }
    return "-".join(part for part, applies in parts.items() if applies)
