"""`selfrec.doctor`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from selfrec.analysis.causal.edits import hook_name
from selfrec.analysis.causal.tracer import Tracer
from selfrec.core.errors import UsageError
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.engine import Engine, Reading
from selfrec.models.loading import load_model
from selfrec.models.model import HookedModel, residual_hook
from selfrec.results import Result

# Moves that have broken other tools: split characters, the prompt's own words, a control token.
_MIRROR = ("river", "\N{MIRROR}", "Source", "M\u00f6bius")
_WINDOW = (":", "\N{THEREFORE}", "<|im_end|>", "zxqv9")
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.03}
_HOOKS = {
    "attention": "patching attention output",
    "mlp": "patching MLP output",
    "head": "patching heads, and attend",
    "pattern": "attend",
    "scores": "attend",
}


def doctor(
    model: HookedModel | str | Path,
    *,
    device: str | None = None,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Result:
    """Check that a model works here, on this device, and say what will not."""
    load = partial(load_model, trust_remote_code=trust_remote_code)
    subject = model if isinstance(model, HookedModel) else load(model, device=device, dtype=dtype)
    checks: list[tuple[str, Callable[[HookedModel], str], str]] = [
        ("chat template", _template, "every game"),
        ("spans", _spans, "every analysis"),
        ("context", _context, "games of 19 turns"),
        ("single-token moves", _moves, "token and word moves"),
        ("cached against fresh reading", _cache, "every analysis"),
        ("restarting from a layer", _restart, "patch, steer and attend"),
        *((f"{part} hook", partial(_hook, part), use) for part, use in _HOOKS.items()),
        ("agreement with the CPU", partial(_agreement, load), "this device and dtype"),
    ]
    rows = []
    for name, check, use in checks:
        try:
            rows.append({"check": name, "ok": True, "detail": check(subject)})
        except (UsageError, RuntimeError) as fault:
            rows.append({"check": name, "ok": False, "detail": f"{fault} This rules out {use}."})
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


def _hook(component: str, model: HookedModel) -> str:
    fired: list[torch.Tensor] = []
    blocks = model.layers[1:]
    with model.hooks((hook_name(component, layer), fired.append) for layer in blocks):
        Engine(model).read([Reading(_ids(model)[:8])])
    if len(fired) != len(blocks):
        raise UsageError(f"It fired in {len(fired)} of {len(blocks)} blocks.")
    return "It fires in every block."


def _restart(model: HookedModel) -> str:
    Tracer(model, Reading(_ids(model)))
    return "A pass restarted halfway equals the whole one."


def _cached_streams(model: HookedModel) -> torch.Tensor:
    """`[position, layer, d_model]`, read turn by turn beside a game of another length."""
    engine = Engine(model, model.layers)
    for turns in range(1, len(_MIRROR) + 1):
        ids = _ids(model)[: len(_ids(model)) * turns // len(_MIRROR)]
        beside = ids[::-1][: len(ids) // 2]
        path, _ = engine.read([Reading(ids, range(len(ids))), Reading(beside)])
    return torch.stack([node.residual for node in path]).float()


@torch.no_grad()
def _fresh_streams(model: HookedModel) -> torch.Tensor:
    streams: list[torch.Tensor] = []
    with model.hooks((residual_hook(layer), streams.append) for layer in model.layers):
        model.bridge(torch.tensor([_ids(model)], device=model.device))
    return torch.stack([stream[0].float().cpu() for stream in streams], dim=1)


def _cache(model: HookedModel) -> str:
    return _compared(_cached_streams(model), _fresh_streams(model), _TOLERANCES[model.dtype])


def _agreement(load: Callable[..., HookedModel], model: HookedModel) -> str:
    if model.device.type == "cpu" and model.dtype == "float32":
        return "It runs on the CPU in float32, which is the reference."
    reference = _fresh_streams(load(model.name, device="cpu"))
    # Other hardware adds in another order.
    return _compared(_cached_streams(model), reference, max(_TOLERANCES[model.dtype], 1e-3))


def _compared(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str:
    gaps = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    # A few low-precision vectors stray, while a fault in masks or positions moves many.
    gap = float(gaps.max() if tolerance < 0.01 else gaps.flatten().quantile(0.99))
    said = f"Activations differ by up to {gap:.1e} of their norm"
    if not gap <= tolerance:
        raise UsageError(f"{said}, over the limit of {tolerance:g}.")
    return f"{said}."
