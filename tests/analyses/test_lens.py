import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import selfrec


def test_the_lens_at_the_last_layer_is_the_models_own_guess(run, model):
    table = selfrec.lens(run, model=model).to_frame().set_index(["layer", "turn"])
    first = np.array([game["mirror_source"] == 1 for game in run.games])
    for turn in (1, 2, 3):
        said = np.array([game["readouts"][turn - 1]["logit_difference"] for game in run.games])
        row = table.loc["2", turn]
        assert row["auc"] == pytest.approx(roc_auc_score(first, said), abs=1e-3)
        assert row["bias"] == pytest.approx(said.mean(), abs=1e-4)
