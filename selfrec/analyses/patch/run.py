"""`selfrec.patch`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Literal

from selfrec.analyses.causal import pairs
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.patch.attribution import attributed
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.patch.effects import exact
from selfrec.analyses.patch.findings import findings
from selfrec.analyses.patch.plan import Plan, plan
from selfrec.analyses.patch.readouts import Metric, identify
from selfrec.analyses.patch.replacements import Replacer
from selfrec.analyses.patch.spec import Direction, Method, Patchable, PatchSpec, ReplaceWith
from selfrec.analyses.probe.trained import Probe
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.layers import LayerChoice
from selfrec.core.messages import Contrast
from selfrec.core.recipes import Backend
from selfrec.core.seeds import digest
from selfrec.core.selection import Selection
from selfrec.models.hooks import hook_name
from selfrec.models.interventions import Intervention
from selfrec.models.loading import Loading, ModelLike
from selfrec.models.model import HookedModel
from selfrec.models.torch_state import with_torch_defaults
from selfrec.reader import Subject
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run, subject_of

_DEFAULT = PatchSpec.of()


@checked
@with_torch_defaults
def patch(
    run: RunLike | None = None,
    contrasts: Contrast | Sequence[Contrast] | None = None,
    *,
    component: Patchable = _DEFAULT.component,
    sites: Selection | None = _DEFAULT.sites,
    by: Sequence[str] | None = _DEFAULT.by,
    layers: LayerChoice = _DEFAULT.layers,
    heads: Sequence[int] | None = _DEFAULT.heads,
    receivers: Sequence[tuple[str, int, int] | tuple[str, int]] | Literal["output"] | None = None,
    direction: Direction = _DEFAULT.direction,
    replace_with: ReplaceWith = _DEFAULT.replace_with,
    method: Method = _DEFAULT.method,
    steps: int | None = _DEFAULT.steps,
    metric: Metric = _DEFAULT.metric,
    games: int = _DEFAULT.games,
    seed: int = _DEFAULT.seed,
    model: ModelLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    backend: Backend = "auto",
    save: bool = True,
) -> Result:
    """Replace activations with those of a counterfactual, or ablate them, and watch the answer.

    Args:
        run: A run, or its folder. With none, give `contrasts` and `model`.
        contrasts: From `selfrec.contrast` or `run.counterfactual`. By default, each game's usual
            one.
        component: `residual`, `attention` or `mlp`; or for each head its output (`head`), its
            `q`, `k` or `v`, or its `pattern`.
        sites: Which tokens, by the original's columns, such as `{"role": "mirror"}` or
            `{"position": [3, 4]}`. By default all, but for `head`, `q` and `pattern` the answer
            position.
        by: Tokens that agree in these columns are patched together, and make one cell. By default
            `role` for games and `position` for prompts. Keys, values and paths take all tokens
            together, unless you give `sites`.
        layers: By default all. An exact sweep over a game takes 8, evenly spaced, unless it is by
            head or along paths.
        heads: Which of each layer's heads. By default, all.
        receivers: Patch only the paths to these. Each is an input of a head, such as `("q", 9, 6)`
            for the query of head 6 in block 9, or an MLP, such as `("mlp", 9)`. `"output"` takes
            the paths straight to the logits. Other heads are held as they were; MLPs and norms
            are computed again.
        direction: `noising` patches the original, `denoising` the counterfactual. Or `both`.
        replace_with: `counterfactual` takes the values of the pair's other side. `zero`, `mean`
            (over all the prompts) and `resample` (from another pair) ablate.
        method: `exact`, or `attribution`: an estimate from gradients, to shortlist cells.
        steps: Attribution averages the gradient over this many points between the two sides'
            residual streams. With 0 it takes the gradient at the patched side. By default, 4 for
            the residual stream and otherwise 0.
        metric: A probe, or a function of the answer position's logits and the contrast. By
            default, the logit difference.
        games: How many of the run's games to use, unless you give `contrasts`.
        seed: Decides what `resample` draws.
        model: The model. With a run, give it only if it is already loaded or its folder has moved.
        device: Where the model runs. By default, CUDA if there is one.
        dtype: By default the run's, or else float32.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the model.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
        save: Keep the result with the run, if there is one.
    """
    if not isinstance(run, RunLike | None):
        raise UsageError("The first argument is a run. For prompts, use `patch(contrasts=...)`.")
    run = None if run is None else open_run(run)
    spec = PatchSpec.of(
        component=component,
        sites=sites,
        by=by,
        layers=layers,
        heads=heads,
        receivers=receivers,
        direction=direction,
        replace_with=replace_with,
        method=method,
        steps=steps,
        metric=metric,
        games=games,
        seed=seed,
    )
    chosen = _contrasts(run, spec, contrasts)
    loading = Loading(device, dtype, trust_remote_code, backend=backend)
    model, caution = _subject(run, model, loading, metric)
    done = run.intervention if run else None
    planned = plan(run, model, spec, [pairs.Pair.of(model, each, done) for each in chosen])
    found = _carry_out(planned, model, done, batch_size)

    settings = planned.spec.settings(
        layers=planned.layers,
        metric=identify(metric),
        contrasts=None if contrasts is None else digest(repr(chosen)),
    )
    found = replace(found, settings=settings, notes=[*planned.notes, *found.notes])
    result = Result(name=_name(spec, contrasts is not None), **vars(found))
    if run:
        return run.conclude(result, save=save, caution=caution)
    settings |= {"model": model.name, "revision": model.revision, "dtype": model.dtype}
    return replace(result, settings=settings, version=version("selfrec"))


def _contrasts(
    run: Run | None, spec: PatchSpec, own: Contrast | Sequence[Contrast] | None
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
    return chosen


def _subject(run: Run | None, model: ModelLike | None, loading: Loading, metric: Metric) -> Subject:
    if run:
        if isinstance(metric, Probe):
            metric.require_model(run.manifest.reader_name, run.reader.revision)
        return subject_of(run, model, loading)
    if model is None:
        raise UsageError("With no run, give the `model` to patch.")
    loaded = loading.load(model)
    if isinstance(metric, Probe):
        metric.require_model(loaded.name, loaded.revision)
    return Subject(loaded, None)


def _carry_out(
    planned: Plan, model: HookedModel, done: Intervention | None, batch_size: int | None
) -> Findings:
    spec, paths, sweeps = planned.spec, planned.paths, planned.sweeps
    # Patterns are large, and are read only for the tokens that are patched.
    keep = [hook_name(spec.component, n) for n in planned.layers if spec.component != "pattern"]
    keep += paths.needs if paths else []
    tracer = Tracer(model, sweeps[0].pair.readings[0], keep, done, batch_size)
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
