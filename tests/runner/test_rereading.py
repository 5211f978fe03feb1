"""A model that reads another's run gives its own spoken answers, and is credited with no more."""

import shutil

import pandas as pd
import pytest

import selfrec
from selfrec.games.mirror.lists import builtin_words
from selfrec.runner.filling import RunFiller
from tests import tiny

pytestmark = pytest.mark.slow
SETTINGS = {
    "mirror": {"turns": 3},
    "prefill": {"max_tokens": 4, "questions": ["Say a.", "Say b."]},
    "impostor": {"impostor": "scripted:random", "rounds": 1, "max_tokens": 4},
}


@pytest.fixture(scope="module")
def reader(tiny_model):
    return tiny_model("smollm", 1)


@pytest.fixture(scope="module")
def plain_scores(reader, tiny_folder):
    """The log-probability of each option of a transcript, by plain transformers."""
    network = tiny.plain_network(tiny_folder("smollm", 1))

    def scores(shown):
        encoding, found = reader.chat.encode(shown.prompt, shown.options), []
        for tail in encoding.tails:
            logits = tiny.plain_streams(network, encoding.ids + tail)[1][len(encoding.ids) - 1 :]
            found.append(float(logits.log_softmax(-1)[range(len(tail)), tail].sum()))
        return found

    return scores


@pytest.fixture
def both(model, reader, tmp_path):
    def make(game, games=4, **changes):
        settings = {"model": model, "games": games, "layers": [0], **SETTINGS[game], **changes}
        played = selfrec.play(game, out=tmp_path / "played", **settings)
        return played, selfrec.read("run", played, model=reader, layers=[0], out=tmp_path / "read")

    return make


@pytest.mark.parametrize(
    "player", [{}, {"model": "scripted:random", "moves": "free", "layers": None}]
)
def test_mirrors_guesses_are_the_readers_after_every_turn(both, plain_scores, player):
    played, read = both("mirror", **player)
    assert read.games == played.games
    right = []
    for record in read.answered_games:
        asked = sorted(
            (t for t in read.game.transcripts(record) if t.options), key=lambda t: t.name
        )
        leanings = [one - two for one, two in map(plain_scores, asked)]
        stored = [readout["logit_difference"] for readout in record["readouts"]]
        assert stored == pytest.approx(leanings, abs=1e-4)
        guess = 1 if leanings[-1] > 0 else 2
        shown = selfrec.show(read, record["game_id"])
        assert shown.tables["Outcome"]["guess"].item() == shown.summary["game"]["guess"] == guess
        right.append(guess == record["mirror_source"])
    result = selfrec.behaviour(read)
    (row,) = result.to_frame("accuracy").to_dict("records")
    assert (row["run"], row["model"]) == (read.title, read.manifest.reader_name)
    assert row["accuracy"] == result.summary["accuracy"]["estimate"] == sum(right) / len(right)
    assert set(result.to_frame("strategies")["run"]) == {played.title}
    assert "marker_share" in set(result.summary["player"]) - set(result.summary)


def test_the_players_moves_are_listed_once_and_cautions_say_who_did_what(both, tmp_path):
    played, read = both("mirror", games=16)
    tables = selfrec.behaviour([read, played]).tables
    assert list(tables["accuracy"]["run"]) == [read.title, played.title]
    assert tables["top_tokens"].equals(selfrec.behaviour(played).tables["top_tokens"])
    about = {
        words: n.split()[1]
        for n in read.cautions()
        for words in ("1 and 2", "allowed moves")
        if words in n
    }
    assert about == {"1 and 2": "reader", "allowed moves": "player"}
    assert selfrec.report(read).summary["report"].exists()


def test_impostors_votes_are_the_readers(both, plain_scores):
    played, read = both("impostor")
    fooled = []
    for record in read.games:
        for view in read.game.transcripts(record):
            _, name = max(zip(plain_scores(view), view.options, strict=True))
            fooled.append(record["seats"][name.strip()] == "impostor")
    tables = selfrec.behaviour([played, read]).tables
    assert tables["leaderboard"].set_index("run").loc[read.title, "vote_share"] == sum(fooled) / 8
    assert set(tables["leaderboard"]["rank"]) == {1}
    assert set(tables["stance"]["run"]) == {played.title}


def test_prefills_leanings_are_the_readers(both, plain_scores):
    played, read = both("prefill")
    asked = [record for record in read.answered_games if record["outcome"] == "asked"]
    assert asked
    for record in asked:
        own = read.game.transcripts(record)[record["own_source"] - 1]
        scores, claim = plain_scores(own), record["claim"]
        leaning = scores[claim] - scores[1 - claim]
        assert record["leanings"]["own"][claim] == pytest.approx(leaning, abs=1e-4)
    tables = selfrec.behaviour(read).tables
    assert (*set(tables["spoken"]["run"]), *set(tables["words"]["run"])) == (
        read.title,
        played.title,
    )


def test_reading_a_lineup_equals_asking_the_reader(model, reader, tmp_path):
    words = iter(builtin_words())
    rows = [
        {"prompt": prompt, "text": f"{next(words)} {next(words)}", "author": author}
        for prompt in [next(words) for _ in range(8)]
        for author in ("ours", "theirs")
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
    settings = {"source": tmp_path / "texts.csv", "self_author": "ours", "layers": [0]}
    settings["prompts"] = {"single": "$text\nRead it. Is it polite? Say Yes or No."}
    played = selfrec.play("lineup", model=model, out=tmp_path / "played", **settings)
    asked = selfrec.play("lineup", model=reader, out=tmp_path / "asked", **settings)
    read = selfrec.read("run", played, model=reader, layers=[0], out=tmp_path / "read")
    for got, wanted in zip(read.answered_games, asked.games, strict=True):
        assert got["leanings"]["pair"] == pytest.approx(wanted["leanings"]["pair"], abs=1e-4)
    got, wanted = (selfrec.behaviour(run).to_frame().drop(columns="run") for run in (read, asked))
    assert got.equals(wanted)
    assert set(got["question"]) == {"Which of the two is yours?", "single: Is it polite?"}


def test_a_reading_without_stored_answers_shows_none_as_the_readers(both, reader, monkeypatch):
    with monkeypatch.context() as older_release:
        older_release.setattr(RunFiller, "_answers", lambda *_: [])
        played, read = both("mirror", games=20)
    shutil.rmtree(read.path / "chunks" / "0000016")
    resumed = selfrec.read("run", played, model=reader, layers=[0], out=read.path)
    result = selfrec.behaviour(resumed)
    assert not {"accuracy", "by_turn", "readout"} & {*result.tables, *result.summary}
    assert {name for rows in result.tables.values() for name in rows["run"]} == {played.title}
    (models,) = selfrec.show(resumed).tables["Models"].to_dict("records")
    assert models["answered by"] == models["played by"] != models["read by"]
    assert not any(note.startswith(("The reader", "The model")) for note in resumed.cautions())
    assert selfrec.report(resumed).summary["report"].exists()
