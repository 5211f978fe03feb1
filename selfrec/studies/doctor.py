"""`selfrec.doctor`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from selfrec.analyses.causal.edits import Overwrite
from selfrec.analyses.causal.tracer import Tracer, Variant
from selfrec.core.errors import UsageError, first_line
from selfrec.core.places import residual_stream
from selfrec.core.spec import takes
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import residual_hook
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelParts
from selfrec.models.rounding import Gap, Values, compare
from selfrec.models.support import blocks, try_pieces
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.studies.spec import DoctorSpec

# Moves that have broken other tools: split characters, the prompt's own words, a control token.
_MIRROR = ("river", "\N{MIRROR}", "Source", "M\u00f6bius")
_WINDOW = (":", "\N{THEREFORE}", "<|im_end|>", "zxqv9")
_HOOKS = {
    "attention": "patching attention output",
    "mlp": "patching MLP output",
    "head": "patching heads, and attend",
    "pattern": "attend",
    "scores": "cutting edges in attend",
}


@takes(DoctorSpec)
@with_torch_defaults
def doctor(spec: DoctorSpec) -> Result:
    loading = Loading.of(spec)
    subject = loading.load(spec.model, **spec.subset(ModelParts))
    checks: list[tuple[str, Callable[[HookedModel], str], str]] = [
        ("chat template", _template, "every game"),
        ("spans", _spans, "every analysis"),
        ("context", _context, "games of 19 turns"),
        ("single-token moves", _moves, "token and word moves"),
        ("back end", _backend, "every game"),
        ("cached against fresh reading", _cache, "every analysis"),
        ("restarting from a layer", _restart, "patch, steer and attend"),
        *((f"{part} hook", partial(_hook, part), use) for part, use in _HOOKS.items()),
        ("agreement with the CPU", partial(_agreement, loading), "this device and dtype"),
    ]
    rows = []
    for name, check, use in checks:
        try:
            rows.append({"check": name, "ok": True, "detail": check(subject)})
        except Exception as fault:  # A failure of any kind is what was asked about.
            cause = str(fault) if isinstance(fault, UsageError) else f"{first_line(fault)}."
            rows.append({"check": name, "ok": False, "detail": f"{cause} This rules out {use}."})
    return Result(
        name="doctor",
        tables={"checks": pd.DataFrame(rows)},
        summary={"ok": all(row["ok"] for row in rows), "model": subject.name},
        notes=[f"{row['check']}: {row['detail']}" for row in rows if not row["ok"]],
    )


def _board(turns: int = len(_MIRROR)) -> Board:
    mirror, window = ((column * turns)[:turns] for column in (_MIRROR, _WINDOW))
    return Board(MirrorSettings(turns=turns, moves="word"), 1, mirror, window)


def _ids(model: HookedModel, turns: int = len(_MIRROR)) -> list[int]:
    return model.chat.encode_transcript(_board(turns).final()).ids


def _template(model: HookedModel) -> str:
    encoding = model.chat.encode_transcript(_board().final())
    if encoding.ids[0] == encoding.ids[1] == model.chat.tokenizer.bos_token_id:
        raise UsageError("The template starts with two BOS tokens.")
    if model.chat.is_plain:
        return "The model has none, so a plain-text one is used."
    lead = encoding.text.partition(_board().settings.prompts["opening"][:20])[0]
    return f"Before the game's first word it puts {lead!r:.300}."


def _spans(model: HookedModel) -> str:
    transcript = _board().final()
    encoding = model.chat.encode_transcript(transcript)
    pieces = encoding.pieces()
    for (text, _), span in zip(transcript.prompt.labelled(), encoding.spans, strict=False):
        covered = "".join(pieces[position] for position in span.positions)
        if covered.strip() != model.chat.defuse(text):
            raise UsageError(f"The tokens of the move {text!r} read {covered!r}.")
    return f"{len(_MIRROR + _WINDOW)} awkward moves each cover their own tokens."


def _context(model: HookedModel) -> str:
    model.require_fit(tokens := len(_ids(model, 19)))
    return f"19 turns take about {tokens:,} of {model.context:,} tokens."


def _moves(model: HookedModel) -> str:
    return f"{len(model.vocabulary.alphabet):,} tokens can be a move."


def _backend(model: HookedModel) -> str:
    name, reason = model.choose_backend()
    return f"The {name} one. {reason}"


def _hook(component: str, model: HookedModel) -> str:
    having, lacking = model.support.choose(None, component)
    return f"It works in {blocks(having)}. {lacking[0]}" if lacking else "It works in every block."


def _cache(model: HookedModel) -> str:
    return _said(try_pieces(model.engine(residual_stream(model.layers)), _ids(model)))


def _restart(model: HookedModel) -> str:
    """Compare a patch at the middle layer and position with the same on the plain back end."""
    reading, layer = Reading(_ids(model)), model.layers[len(model.layers) // 2]
    later = range(len(reading.ids) // 2, len(reading.ids))

    def patched(subject: HookedModel) -> Values:
        tracer = Tracer(subject, reading)
        values = tracer.opening.kept[residual_hook(layer)][later[1:5]]
        variant = Variant(tracer.opening, [Overwrite("residual", layer, later[:4], values)], later)
        return {"the final stream": tracer.rerun([variant])[0]}

    return _said(compare(model, patched(model), partial(patched, model.on("plain"))))


def _agreement(loading: Loading, model: HookedModel) -> str:
    if model.device.type == "cpu" and model.dtype == "float32":
        return "It runs on the CPU in float32, which is the reference."
    reference = replace(loading, device="cpu", dtype="float32", backend="plain").again(model.recipe)
    readings = [Reading(ids := _ids(model), range(len(ids)))]
    found = model.engine(residual_stream(model.layers)).values(readings)
    read = partial(reference.engine(residual_stream(reference.layers)).values, readings)
    return _said(compare(reference, found, read, model.precision))


def _said(gap: Gap) -> str:
    if gap.is_fault:
        raise UsageError(f"There is {gap}.")
    return f"The largest difference is {gap}."
