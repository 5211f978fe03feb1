"""Trying one family: everything that runs a model, each against plain transformers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import selfrec
from experiments.census.families import build
from experiments.census.reference import Reference
from selfrec.core.errors import first_line

TOLERANCE = 1e-4
COMPONENTS = ("residual", "attention", "mlp", "head")
STEPS = ("play", "probe", *COMPONENTS, "attend", "doctor")
EXACT, REFUSED, UNTRIED, WRONG, CRASH = "yes", "refused", "not tried", "WRONG", "CRASH"


def try_family(family: str, scratch: Path, steps: Sequence[str] = STEPS) -> dict[str, str | float]:
    """A row of the census: each step's outcome, and the reason for any that is not `yes`."""
    row: dict[str, str | float] = {"family": family}
    try:
        folder = build(family, scratch / "model")
    except ImportError:
        return row | {"play": UNTRIED, "reason": "Building it needs a library for images."}
    reasons: list[str] = []
    trial = _Trial(folder, scratch / "run", games=10 if "probe" in steps else 4)

    def attempt(step: str, check: Callable[[], float]) -> None:
        if step not in steps:
            return
        try:
            gap = check()
            row[step] = EXACT if gap <= TOLERANCE else WRONG
            row["gap"] = max(gap, float(row.get("gap", 0)))
        except selfrec.UsageError as refusal:
            row[step] = REFUSED
            reasons.append(str(refusal).replace(str(folder), "The model"))
        except Exception as error:  # What the census is there to find.
            row[step] = CRASH
            reasons.append(f"{step}: {type(error).__name__}: {first_line(error)}")

    attempt("play", trial.play)
    if row["play"] in (EXACT, WRONG):
        row["backend"] = trial.run.manifest.backends[0].backend
        attempt("probe", trial.probe)
        for component in COMPONENTS:
            attempt(component, partial(trial.patch, component))
        attempt("attend", trial.attend)
        attempt("doctor", trial.doctor)
    return row | {"reason": " ".join(dict.fromkeys(reasons))}


class _Trial:
    """Each step gives its largest gap from plain transformers."""

    def __init__(self, folder: Path, out: Path, games: int) -> None:
        self.folder, self.out, self.games = folder, out, games

    def play(self) -> float:
        """Moves of several tokens make the batch ragged."""
        self.model = selfrec.load_model(self.folder, device="cpu")
        settings = {"window": "live-both", "moves": "word", "turns": 2, "games": self.games}
        self.run = run = selfrec.play("mirror", model=self.model, out=self.out, **settings)
        self.reference = Reference(self.folder)
        stored, gaps = [run.activations(layer) for layer in run.layers], []
        compared = run.sites[run.sites["game_id"].isin([0, self.games - 1])]
        for name, sites in compared.groupby("transcript_id"):
            streams = self.reference.streams(run.token_ids(name))
            for rows, stream in zip(stored, streams, strict=True):
                found, expected = rows[sites.index.tolist()], stream[sites["position"].tolist()]
                gaps.append(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        return float(torch.stack(gaps).max())

    def probe(self) -> float:
        """It reads only the stored activations, which `play` has compared."""
        selfrec.probe(self.run, layers=self.run.layers[-1:], save=False)
        return 0

    def patch(self, component: str) -> float:
        """The sources' tokens, or for a head the answer, in each block that has the component."""
        contrast = self.run.counterfactual(0)
        sides = [contrast.original, contrast.counterfactual]
        own, other = (self.model.chat.encode_transcript(side) for side in sides)
        roles = ["guess"] if component == "head" else ["mirror", "window", "guess"]
        # Moves of unequal length are lined up from their ends.
        at = [
            both
            for ours, theirs in zip(own.spans, other.spans, strict=True)
            if ours.label.role in roles
            for both in zip(ours.positions[::-1], theirs.positions[::-1], strict=False)
        ]
        heads = [self.model.bridge.cfg.n_heads - 1] if component == "head" else None
        options = {"sites": {"role": roles}, "by": [], "heads": heads, "save": False}
        found = selfrec.patch(self.run, contrast, component=component, model=self.model, **options)
        effects = found.to_frame().query("direction == 'into the original' and layer != 'embed'")
        right, wrong = (own.tails[i][0] for i in (contrast.answer, 1 - contrast.answer))
        before, gaps = self.reference.run(own.ids).logits[0, -1], []
        for layer, effect in zip(effects["layer"].astype(int), effects["effect"], strict=True):
            change = before - self.reference.patched(own.ids, other.ids, (component, layer), at)
            gaps.append(abs(float(change[right] - change[wrong]) / 2 - effect))
        return max(gaps)

    def attend(self) -> float:
        found = selfrec.attend(self.run, games=4, top=1, model=self.model, save=False)
        table, gaps = found.to_frame("token_attention"), []
        table = table[table["transcript_id"] == table["transcript_id"][0]]
        for (name, layer), rows in table.groupby(["transcript_id", "layer"]):
            expected = self.reference.pattern(self.run.token_ids(name), layer)
            gaps.append(float((torch.tensor(rows["attention"].tolist()) - expected).abs().max()))
        # The table is rounded to four places.
        return max(0, max(gaps) - 5e-5)

    def doctor(self) -> float:
        """It may name hooks that the model lacks, as the steps above do, and nothing else."""
        checks = selfrec.doctor(self.model).to_frame()
        failed = checks[~checks["ok"] & ~checks["check"].str.endswith(" hook")]
        if len(failed):
            raise RuntimeError(" ".join(failed["check"] + ": " + failed["detail"]))
        return 0
