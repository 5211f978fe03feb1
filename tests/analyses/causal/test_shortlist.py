from selfrec.analyses.patch.cells import Cell
from selfrec.analyses.patch.shortlist import check_largest


def checked(estimates, truths):
    asked = []

    def exactly(cells):
        asked.extend(cells)
        return {cell: truths[cell] for cell in cells}

    check_largest(estimates, exactly, is_stream=True)
    return asked


def test_a_site_whose_estimates_are_all_too_small_is_found():
    cells = [Cell(layer, None, f"site {site}") for layer in range(30) for site in range(12)]
    truths = {c: (1 - c.layer / 29) * (2 if c.site == "site 7" else 1) for c in cells}
    estimates = {c: 0.0 if c.site == "site 7" else truths[c] for c in cells}
    asked = checked(estimates, truths)
    assert len(asked) == len(set(asked)) == 48
    assert set(sorted(cells, key=truths.get)[-10:]) <= set(asked)


def test_a_few_cells_are_each_checked_once():
    effects = {Cell(layer, None, "last"): 1.0 for layer in ("embed", 0, 1)}
    assert checked(effects, effects) == list(effects)
