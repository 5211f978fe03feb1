"""Attribution against exact patching, and the choice of cells to check."""

import numpy as np
import pytest
import torch

import selfrec
from selfrec.analyses.patch.attribution import check_largest
from selfrec.analyses.patch.sweep import Cell
from selfrec.core.places import COMPONENTS, Place

pytestmark = pytest.mark.slow


def checked(estimates, truths):
    asked = []

    def exactly(cells):
        asked.extend(cells)
        return {cell: truths[cell] for cell in cells}

    check_largest(estimates, exactly, is_stream=True)
    return asked


def test_a_site_whose_estimates_are_all_too_small_is_found():
    cells = [Cell(Place.of(layer), f"site {site}") for layer in range(30) for site in range(12)]
    truths = {c: (1 - c.place.layer / 29) * (2 if c.site == "site 7" else 1) for c in cells}
    estimates = {c: 0.0 if c.site == "site 7" else truths[c] for c in cells}
    asked = checked(estimates, truths)
    assert len(asked) == len(set(asked)) == 48
    assert set(sorted(cells, key=truths.get)[-10:]) <= set(asked)


def test_a_few_cells_are_each_checked_once():
    effects = {Cell(Place.of(layer), "last"): 1.0 for layer in ("embed", 0, 1)}
    assert checked(effects, effects) == list(effects)


@pytest.mark.parametrize("component", COMPONENTS)
def test_attribution_is_exact_for_a_small_change(component, run, model):
    """With the swapped embeddings drawn close together, first order is all that there is."""
    contrast = run.counterfactual(0)
    original = model.chat.encode_transcript(contrast.original)
    moves = torch.tensor([original.ids[span.positions[0]] for span in original.spans[:-1]])
    weights = model.bridge.original_model.get_input_embeddings().weight
    before = weights[moves].clone()
    with torch.no_grad():
        weights[moves] = before[0] + (before - before[0]) / 100
    try:
        exact, estimated = (
            selfrec.patch(run, contrast, component=component, method=method, model=model)
            for method in ("exact", "attribution")
        )
    finally:
        with torch.no_grad():
            weights[moves] = before
    truth, estimate = (result.to_frame()["effect"].to_numpy() for result in (exact, estimated))
    assert np.abs(truth - estimate).max() < 0.05 * np.abs(truth).max()
    assert estimated.summary["agreement"]["correlation"] > 0.99


def test_integrated_gradients_follow_a_whole_words_change(run, model):
    """Patching every token moves the metric from one side's to the other's, at any layer."""
    errors = {}
    for steps in (0, 8):
        options = {"by": [], "layers": [1, 2], "games": 1, "steps": steps}
        result = selfrec.patch(run, method="attribution", model=model, **options)
        shares = result.to_frame()["effect"] / result.summary["score"]["estimate"]
        errors[steps] = (shares - 1).abs().max()
    assert errors[8] < min(0.1, errors[0] / 2)
