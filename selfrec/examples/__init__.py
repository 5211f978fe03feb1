"""From a run's sites to examples for a classifier: a label and a fold for each span."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.capabilities import HasPrompts
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Pooling, Target, require_known, select
from selfrec.examples import design
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import assign_folds
from selfrec.stats.crossfit import Dataset
from selfrec.store.contents import RunContents

Features = Callable[[torch.Tensor, Layer], torch.Tensor]
"""From activations `[token, width]` and their layer to `[token, feature]`."""


@dataclass(frozen=True, kw_only=True)
class Examples(Dataset):
    """A row for each span. Spans that are not `usable` only give the others context."""

    run: RunContents
    target: Target
    pooling: Pooling
    spans: pd.DataFrame
    span_of_site: np.ndarray
    """Each site's row in `spans`, or -1."""
    prompts: np.ndarray | None = None
    """A number for each span's prompt, where authors are compared within prompts."""
    notes: tuple[str, ...] = ()
    """What was done to control the design."""
    length_counts: bool = False
    """The user asked for whole texts, so their length may give the author away."""
    features: Features | None = None
    """Applied to each token before pooling."""

    def by_site(self, where: Place | Layer) -> torch.Tensor:
        """The probe's input for each token."""
        return self._inputs(self.run.activations, Place.of(where))

    def activations(self, where: Place | Layer) -> torch.Tensor:
        return self.pooled(self.by_site(where))

    def pooled(self, by_site: torch.Tensor) -> torch.Tensor:
        return mix(self._pool(self.pooling), by_site)

    def isolated(self, where: Place | Layer) -> tuple[torch.Tensor, torch.Tensor]:
        """Out-of-context activations: pooled as the probe's are, and averaged over the span."""
        words = self._inputs(self.run.isolated_activations, Place.of(where))
        pooled = mix(self._pool(self.pooling, isolated=True), words)
        if self.pooling == "mean" or self.spans["tokens"].max() == 1:
            return pooled, pooled
        return pooled, mix(self._pool("mean", isolated=True), words)

    @property
    def is_authorship(self) -> bool:
        return set(self.target.positive) <= {"author", "is_self"} or bool(
            (self.labels == select(self.spans, {"is_self": True}))[self.usable].all()
        )

    @cached_property
    def by_author(self) -> dict[str, Self]:
        """If the negative class has several authors, balanced examples against each of them."""
        authors = self.spans["author"]
        if not self.is_authorship or (others := authors[self.usable & ~self.labels]).nunique() < 2:
            return {}
        strata = pd.factorize(self.groups)[0] if self.prompts is None else self.prompts
        rng, found = derive_rng("authors"), {}
        for author in sorted(set(others), key=str):
            rows = self.usable & (self.labels | (authors.to_numpy() == author))
            if (kept := design.balanced(self.labels, rows, strata, rng)).any():
                found[author] = replace(self, usable=kept)
        return found

    @cached_property
    def earlier(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """`[span, span]` twice: the earlier spans from a span's own source, and from the others.

        For a site with no source, such as the guess, the first source stands for its own.
        """
        spans = self.spans
        source = pd.factorize(spans["source"], sort=True)[0]
        start, horizon = spans["position"].to_numpy(), spans["horizon"].to_numpy()
        pairs = []
        for rows in spans.groupby("view").indices.values():
            shown = rows[source[rows] >= 0]
            later, earlier = np.nonzero(start[shown][None] < horizon[rows][:, None])
            pairs.append((rows[later], shown[earlier]))
        later, earlier = np.concatenate(pairs, axis=1)
        same = np.maximum(source[later], 0) == source[earlier]
        own, other = (
            sparse.csr_array((np.ones(kept.sum()), (later[kept], earlier[kept])), (len(spans),) * 2)
            for kept in (same, ~same)
        )
        return own, other

    def to_frame(self) -> pd.DataFrame:
        """A row for each site that is pooled into a usable span, indexed by site."""
        span, site = self._pool(self.pooling).nonzero()
        columns = {"label": self.labels, "group": self.groups, "fold": self.folds}
        spans = pd.DataFrame(columns).join(self.spans[["game_id", "span_id", "source", "text"]])
        rows = spans.iloc[span].set_axis(site.astype(int))[self.usable[span]].sort_index()
        return rows.assign(site=rows.index)[["site", *rows.columns]]

    def _inputs(self, read: Callable[..., torch.Tensor], place: Place) -> torch.Tensor:
        stored = read(place.layer, place.component, place.head).flatten(1)
        return apply_features(self.features, stored, place.layer)

    def _pool(self, pooling: Pooling, isolated: bool = False) -> sparse.csr_array:
        sites = np.flatnonzero(self.span_of_site >= 0)
        if pooling != "mean":
            sites = sites[~pd.Series(self.span_of_site[sites]).duplicated(pooling).to_numpy()]
        columns = np.arange(len(self.span_of_site))
        if isolated:
            columns = self.run.sites["isolated_row"].to_numpy()
        entries = np.ones(len(sites)), (self.span_of_site[sites], columns[sites])
        return averaging(sparse.csr_array(entries, (len(self.spans), columns.max() + 1)))


@torch.no_grad()
def apply_features(
    features: Features | None, activations: torch.Tensor, layer: Layer
) -> torch.Tensor:
    """Float32 `[token, feature]` on the CPU."""
    if features is None:
        return activations
    given = features(activations.clone(), layer)
    try:
        found = torch.as_tensor(given).detach().to_dense().to("cpu", torch.float32)
    except (RuntimeError, TypeError, ValueError):
        raise UsageError(f"`features` must return a tensor, not {type(given).__name__}.") from None
    if found.ndim != 2 or len(found) != len(activations) or not found.shape[1]:
        raise UsageError(
            f"`features` got {list(activations.shape)} at layer {layer} and returned "
            f"{list(found.shape)}. It must return [token, feature], with the same tokens."
        )
    if not found.isfinite().all():
        raise UsageError(f"`features` returned values that are not finite at layer {layer}.")
    return found


def averaging(weights: sparse.csr_array) -> sparse.csr_array:
    """Scaled so that each row sums to one, unless it is empty."""
    return sparse.diags_array(1 / np.maximum(weights.sum(axis=1), 1)) @ weights


def mix(weights: sparse.csr_array, rows: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(weights.astype(np.float32) @ rows[: weights.shape[1]].numpy())


def find_target(run: RunContents, target: Target | str | None) -> Target:
    if isinstance(target, Target):
        require_known(run.sites, target.where)
        require_known(run.sites, target.positive)
        return target
    targets = {known.name: known for known in run.game.targets()}
    if not targets or (target is not None and target not in targets):
        raise UsageError(f"There is no target {target!r}. Choose from: {', '.join(targets)}.")
    return targets[target or next(iter(targets))]


def gather_spans(
    run: RunContents, target: Target, pooling: Pooling, unread: np.ndarray | None = None
) -> Examples:
    """Examples with no controls and no folds, which is enough to apply a trained probe."""
    sites = run.sites
    asked = select(sites, target.where)
    kept = asked | sites["source"].notna().to_numpy()
    kept = kept if unread is None else kept & ~unread
    span_of_site = np.full(len(sites), -1)
    span_of_site[kept] = pd.factorize(sites["span_id"][kept])[0]
    by_span = sites[kept].assign(usable=asked[kept]).groupby(span_of_site[kept])
    spans = by_span.head(1).reset_index(drop=True)
    spans["text"] = by_span["text"].sum().str.strip().to_numpy()
    spans["tokens"] = by_span.size().to_numpy()
    spans["surprisal"] = by_span["surprisal"].mean().to_numpy()

    # A site on a branch has seen its parent's spans, as far as the two agree.
    transcripts = run.transcripts.loc[spans["transcript_id"]]
    on_branch = transcripts["parent_id"].notna().to_numpy()
    spans["view"] = np.where(on_branch, transcripts["parent_id"], spans["transcript_id"])
    spans["horizon"] = np.where(on_branch, transcripts["shared"], spans["position"])
    labels, usable = select(spans, target.positive), spans.pop("usable").to_numpy()
    folds = np.zeros(len(spans), dtype=int)
    columns = labels, usable, folds, spans["group_id"].to_numpy()
    return Examples(
        *columns, run=run, target=target, pooling=pooling, spans=spans, span_of_site=span_of_site
    )


def gather_controlled(
    run: RunContents, target: Target, pooling: Pooling, seed: int = 0
) -> Examples:
    """Examples with shared material, prompts and lengths controlled, and no folds."""
    examples = gather_spans(run, target, pooling)
    if len(set(examples.labels[examples.usable])) < 2:
        return examples
    return _with_prompts_and_lengths_matched(_with_material_apart(examples), seed)


def gather_examples(
    run: RunContents, target: Target, pooling: Pooling = "last", seed: int = 0
) -> Examples:
    """The controlled examples, in folds."""
    if run.reader and target.untestable:
        raise NothingToProbe(target.untestable)
    examples = gather_controlled(run, target, pooling, seed)
    if not examples.usable.any():
        raise NothingToProbe("No usable sites are left.")
    spans, labels, usable = examples.spans, examples.labels, examples.usable
    examples = replace(examples, folds=assign_folds(spans, labels, usable, target, seed))
    if target.null == "flip" and target.controlled:
        return replace(examples, positions=design.positions(spans, labels, usable))
    return examples


def _with_material_apart(examples: Examples) -> Examples:
    """Note the groups that shared material has merged, and leave out copies across groups."""
    run, notes = examples.run, []
    before, after = (len({game["group_id"] for game in each}) for each in (run.records, run.games))
    cause = f"Shared or nearly repeated material joins {before} groups into {after}"
    if after < MIN_GROUPS <= before:
        raise NothingToProbe(
            f"{cause}, and a probe needs {MIN_GROUPS}. Add prompts that differ more, or drop the "
            "repeated texts. If a table's prompts only look alike, read it with a group column."
        )
    notes += [f"{cause}."] * (after < before)
    left_out = examples.usable & examples.spans["game_id"].isin(run.repeats).to_numpy()
    if count := left_out.sum():
        notes.append(f"Texts left out because they nearly repeat one of another group: {count}.")
    return replace(examples, usable=examples.usable & ~left_out, notes=tuple(notes))


def _with_prompts_and_lengths_matched(examples: Examples, seed: int) -> Examples:
    """Needed for authorship, where prompts and lengths were not assigned at random."""
    run, target, spans, labels = examples.run, examples.target, examples.spans, examples.labels
    asked = run.game.asked(run.games) if isinstance(run.game, HasPrompts) else {}
    if not asked or not examples.is_authorship:
        return examples
    if not target.controlled:
        caution = "Prompts and lengths were not controlled, and either may give the author away."
        return replace(examples, notes=(caution, *examples.notes), length_counts=True)
    rng, notes = derive_rng("design", seed), list(examples.notes)
    prompts = pd.factorize(spans["game_id"].map(asked))[0]
    usable = design.balanced(labels, examples.usable, prompts, rng)
    design.require_shared_prompts(examples.groups, examples.usable, usable)
    if left_out := examples.usable.sum() - usable.sum():
        notes.append(
            f"{left_out} of {examples.usable.sum()} texts were left out, so that every prompt has "
            "the same share of each side and says nothing of the author."
        )
    is_whole = usable & ~select(spans, {"cut": True}) if "cut" in spans else usable
    if not is_whole.any():  # The game cut them itself.
        return replace(examples, usable=usable, prompts=prompts, notes=tuple(notes))
    texts = spans[["author", "game_id"]].assign(label=labels, stratum=prompts)[is_whole]
    if (texts.groupby("game_id")["label"].nunique() == 2).all():  # A game's two texts are a pair.
        texts["stratum"] = texts["game_id"]
    cut = design.length_cut(run.sites["text"], examples.span_of_site, texts, rng)
    design.require_cut_texts_unseen(run.sites[cut], spans[usable])
    examples = gather_spans(run, target, examples.pooling, unread=cut)
    before, after = (found["tokens"][usable].mean() for found in (spans, examples.spans))
    if cut.any():
        notes.append(
            "Each text was read only as far as the texts that it is compared with: "
            f"{after:.1f} of {before:.1f} tokens on average."
        )
    return replace(examples, usable=usable, prompts=prompts, notes=tuple(notes))
