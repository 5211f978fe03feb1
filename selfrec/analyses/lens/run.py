"""Reading the answer from the stored stream, through the final norm and the unembedding."""

import pandas as pd
import torch

from selfrec import stats
from selfrec.analyses.causal.pairs import contrasts
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Findings
from selfrec.core.layers import Layer
from selfrec.core.progress import progress
from selfrec.models.model import HookedModel
from selfrec.run import Run

_ROWS_AT_ONCE = 256

CHART = Chart(
    "The logit lens of the answer", "heatmap", "lens", "layer", "turn", "auc", chance=0.5,
    caption="How well the options' logit difference, read at that layer, ranks games by their "
    "true answer. It ignores any bias toward one option, and is not corrected for many cells.",
)  # fmt: skip


@torch.no_grad()
def lens(run: Run, model: HookedModel, chosen: list[Layer]) -> Findings:
    model.support.require_lens()
    sites = _answer_sites(run, model)
    rows, lasts = [], []
    for layer in progress("Logit lens", chosen):
        read = sites.assign(difference=_logit_differences(run, model, sites, layer))
        for turn, games in read.groupby("turn"):
            rows.append({"layer": str(layer), "turn": turn, **_measures(games)})
        last = read.loc[read.groupby("view")["turn"].idxmax()]
        lasts.append({"layer": str(layer), **_measures(last)})
    tables = {"lens": pd.DataFrame(rows), "last_turn": pd.DataFrame(lasts)}
    return Findings(tables, [CHART], settings={"layers": chosen})


def _logit_differences(
    run: Run, model: HookedModel, sites: pd.DataFrame, layer: Layer
) -> list[float]:
    streams = run.activations(layer)[sites["row"].tolist()].split(_ROWS_AT_ONCE)
    options = torch.tensor(sites["options"].tolist()).split(_ROWS_AT_ONCE)
    logits = torch.cat(
        [
            model.logits(model.final_norm(stream)).cpu().gather(1, ids)
            for stream, ids in zip(streams, options, strict=True)
        ]
    )
    return (logits[:, 0] - logits[:, 1]).tolist()


def _measures(games: pd.DataFrame) -> dict[str, float]:
    area = stats.auc(games["difference"], games["answer"] == 0, games["group_id"])
    first, second = (games["difference"][games["answer"] == i].mean() for i in (0, 1))
    halves = {"toward_truth": (first - second) / 2, "bias": (first + second) / 2}
    return area.interval((0, 1)).columns("auc") | halves


def _answer_sites(run: Run, model: HookedModel) -> pd.DataFrame:
    """Each site at which a game's question is asked, with its options' first tokens."""
    asked = []
    for contrast in contrasts(run, run.games):
        original = contrast.original
        if len(original.options) != 2 or original.end is None:
            raise UsageError("The logit lens needs a game that ends in a choice between two.")
        options = [tail[0] for tail in model.chat.encode_transcript(original).tails]
        view = f"{contrast.game_id}/{original.name}"
        asked.append((view, original.end.role, contrast.answer, options))
    parents = run.transcripts["parent_id"]
    views = run.sites["transcript_id"].map(parents).fillna(run.sites["transcript_id"])
    sites = run.sites[["role", "turn", "group_id"]].assign(view=views, row=run.sites.index)
    return sites.merge(pd.DataFrame(asked, columns=["view", "role", "answer", "options"]))
