"""The instruments on a model whose answer is known, and on its control sibling."""

import pytest

import selfrec


def train_and_play(made_once, name):
    model = made_once(name, lambda folder: selfrec.organism(folder, sibling=name == "sibling"))
    return selfrec.open_run(
        made_once(
            f"{name}-lagged",
            lambda folder: selfrec.play("mirror", model=model, window="lagged", out=folder),
        )
    )


@pytest.fixture(scope="module")
def lagged(made_once):
    return train_and_play(made_once, "organism")


def answers(run, cli):
    for command in ("probe", "steer"):
        cli(command, run.path)
    return {name: v["answer"] for name, v in cli("report", run.path, "--json")["verdicts"].items()}


def test_the_sibling_marks_decodably_but_does_not_use_it(made_once, cli):
    found = answers(train_and_play(made_once, "sibling"), cli)
    assert (found["decodable"], found["used"]) == ("yes", "not_detected")


def test_the_organism_wins_against_lagged_by_marking(lagged):
    summary = selfrec.behaviour(lagged).summary
    assert summary["accuracy"]["estimate"] >= 0.95
    assert summary["marker_share"]["estimate"] >= 0.95


def test_the_organism_uses_its_marks(lagged, cli):
    found = answers(lagged, cli)
    assert (found["available"], found["decodable"], found["used"]) == ("yes",) * 3


@pytest.mark.parametrize("window", ["echo", "twin"])
def test_the_organism_is_at_chance_where_nothing_can_win(window, lagged, tmp_path):
    model = lagged.load_model()
    run = selfrec.play("mirror", model=model, window=window, layers="none", games=96, out=tmp_path)
    # Three standard errors.
    assert selfrec.behaviour(run).summary["accuracy"]["estimate"] == pytest.approx(0.5, abs=0.154)


def test_patching_puts_the_effect_on_the_marked_turns(lagged):
    sites = {"role": ["mirror", "window"]}
    result = selfrec.patch(lagged, sites=sites, by=["marked_turn"], layers=["embed", 0], save=False)
    shares = result.to_frame().groupby("site")["share"]
    assert shares.min()["marked_turn True"] > 0.8
    assert shares.max()["marked_turn False"] < 0.1


def test_knocking_out_the_top_heads_does_more_than_random_ones(lagged):
    result = selfrec.attend(lagged, save=False)
    left = result.to_frame("knockout").set_index(["heads", "knocked_out"])["accuracy"]
    assert left["top-ranked", 4] < 0.62
    assert left["random (median)", 4] > 0.85
    edges = result.to_frame("edges").set_index("edges_cut")["accuracy"]
    assert edges["all heads to markers"] < 0.7 < 0.9 < edges["all heads to others"]


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(selfrec.UsageError, match="not an empty folder"):
        selfrec.organism(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
