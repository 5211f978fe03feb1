"""The run folder: what is read is what was written, or the difference is named."""

import json
import shutil
from itertools import product

import pytest
import torch

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.core.seeds import digest
from selfrec.store import chunks
from tests import tiny
from tests.runner.helpers import Watched, assert_same_run


@pytest.fixture
def play(model):
    return lambda out, games=32, **more: selfrec.play(
        "mirror", model=model, turns=3, games=games, out=out, **more
    )


def read_everything(path):
    run = selfrec.open_run(path)
    vectors = [(run.activations(n), run.isolated_activations(n)) for n in run.layers]
    return run.games, run.sites, run.transcripts, vectors


@pytest.mark.slow
def test_rows_match_when_chunks_come_out_of_order_and_one_is_dropped(play, tiny_folder, tmp_path):
    for shard in ("2/3", "0/3", "1/3"):
        play(tmp_path, games=34, shard=shard)
    shutil.rmtree(tmp_path / "chunks" / "0000016")
    run = selfrec.open_run(tmp_path)
    assert run.sites["game_id"].unique().tolist() == [*range(16), 32, 33]
    network = tiny.plain_network(tiny_folder("smollm"))
    assert tiny.worst_error(run, network, {"0/main", "15/guess-1", "33/main"}) < 1e-4
    site = run.sites.query("game_id == 33 and role == 'window'").iloc[0]
    alone, _ = tiny.plain_streams(
        network, run.load_model().chat.encode_text(f"<s>Word:{site.text}")
    )
    torch.testing.assert_close(
        run.isolated_activations(1)[site.isolated_row], alone[1][-1], atol=1e-3, rtol=1e-3
    )


def cut(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


TABLES = ["sites.parquet", "transcripts.parquet"]
FILES = ["activations.safetensors", "games.jsonl", "chunk.json", *TABLES]
DAMAGE = [
    *product(FILES, (cut, flip_a_bit, None)),
    ("activations.safetensors", lambda content: content.replace(b"F32", b"I32", 1)),
    ("chunk.json", lambda content: content.replace(b"17, ", b"")),
    ("chunk.json", lambda content: content.replace(b"sites/1", b"sites/2")),
]


@pytest.mark.parametrize(("name", "change"), DAMAGE)
def test_a_damaged_chunk_is_named_and_set_aside_to_be_played_again(name, change, run):
    path = run.path / "chunks" / "0000016" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(UsageError, match="chunks/0000016 is damaged.*replace that chunk"):
        read_everything(run.path)
    with pytest.warns(SelfrecWarning, match="Replacing the chunk .*0000016"):
        assert chunks.ChunkStore(run.path, 16).missing(range(32)) == [list(range(16, 32))]
    assert (run.path / "damaged" / "0000016").is_dir()


@pytest.mark.slow
def test_the_same_call_replaces_a_damaged_chunk(run, play, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "chunks" / "0000000" / "chunk.json").write_text("")
    with pytest.warns(SelfrecWarning, match="Replacing"):
        assert_same_run(play(copy), run)


def test_a_chunk_under_another_name_cannot_count_twice(run):
    shutil.copytree(run.path / "chunks" / "0000000", run.path / "chunks" / "0000032")
    with pytest.raises(UsageError, match="0000032 is damaged: it holds the games from 0"):
        selfrec.open_run(run.path)


def without_fingerprint(folder):
    """As a run of format 2 was stored."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["fingerprint"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for path in folder.glob("chunks/*/chunk.json"):
        index = json.loads(path.read_text())
        content = {name: index[name] for name in ("game_ids", "checksums")}
        path.write_text(json.dumps(content | {"checksum": digest([*content.values()])}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "old", "sign"),
    [
        ({"temperature": 0.5}, (), "its fingerprint"),
        ({"temperature": 0.5}, ("other",), "its fingerprint"),
        ({"temperature": 0.5}, ("own",), "its fingerprint"),
        ({"plant": "x"}, ("own", "other"), ".*seed or condition"),
        ({"seed": 1}, ("own", "other"), ".*seed or condition"),
        ({"model": "scripted:marker"}, ("own", "other"), "others played"),
    ],
)
def test_a_chunk_of_another_run_is_refused_then_kept_aside(change, old, sign, tmp_path):
    def play(name, **changes):
        settings = {"model": "scripted:random", "turns": 2, "games": 32} | changes
        return selfrec.play("mirror", out=tmp_path / name, **settings)

    games, other = play("own").games, play("other", **change)
    for name in old:
        without_fingerprint(tmp_path / name)
    for _ in range(2):
        shutil.copytree(
            other.path / "chunks/0000016", tmp_path / "own/chunks/0000016", dirs_exist_ok=True
        )
        with pytest.raises(UsageError, match=f"0000016.*from another run, as {sign}"):
            selfrec.open_run(tmp_path / "own")
        with pytest.warns(SelfrecWarning, match="Replacing the chunk"):
            assert play("own").games == games
    assert len(list(tmp_path.glob("own/damaged/*/games.jsonl"))) == 2


def test_shards_from_two_folders_can_be_put_together(play, run, tmp_path):
    shutil.rmtree(run.path / "chunks/0000016")
    other = play(tmp_path / "other", shard="1/2")
    shutil.copytree(other.path / "chunks/0000016", run.path / "chunks/0000016")
    assert selfrec.open_run(run.path).game_ids == list(range(32))


def test_an_old_chunk_with_other_layers_is_refused(play, run, tmp_path):
    other = play(tmp_path / "other", games=16, layers=[0])
    shutil.copytree(other.path / "chunks", run.path / "chunks", dirs_exist_ok=True)
    without_fingerprint(run.path)
    with pytest.raises(UsageError, match="0000000.*it keeps other layers"):
        selfrec.open_run(run.path)


def test_opening_reads_no_tensor_and_one_layer_reads_no_other(run, monkeypatch):
    read, tensor = [], chunks.Chunk.tensor
    monkeypatch.setattr(
        chunks.Chunk, "tensor", lambda c, name: read.append(name) or tensor(c, name)
    )
    opened = selfrec.open_run(run.path)
    assert (len(opened.games), len(opened.sites), read) == (32, 32 * 3 * 4, [])
    assert opened.activations("embed").shape == (32 * 3 * 4, 32)
    assert read == ["sites/embed"] * 2


@pytest.mark.slow
def test_a_run_holds_only_json_parquet_and_safetensors(run):
    selfrec.probe(run, layers=0, permutations=19)
    kinds = {p.suffix for p in run.path.rglob("*") if p.is_file() and p.stat().st_size}
    assert kinds == {".json", ".jsonl", ".parquet", ".safetensors"}


@pytest.mark.slow
def test_an_incomplete_run_says_so_in_every_analysis(run, play):
    run = play(run.path, games=48, shard="0/3")
    results = [selfrec.show(run), selfrec.behaviour(run), selfrec.report(run)]
    results += [
        selfrec.probe(run, layers=0, permutations=19),
        selfrec.patch(run, layers=0, games=2),
    ]
    for result in (run, *results):
        assert "Incomplete run: 32 of 48" in json.dumps(result.to_dict())


@pytest.mark.slow
def test_a_saved_analysis_is_stale_once_the_run_has_other_games(run, play):
    result = selfrec.probe(run, layers=0, permutations=19)
    saved = selfrec.open_run(run.path).analyses()["probe"]
    assert (saved.stale, saved.to_dict()) == (False, result.to_dict())

    run = play(run.path, games=33)
    assert run.analyses()["probe"].stale
    assert "covers 32 games, and the run now holds 33" in run.analyses()["probe"].notes[0]
    assert run.verdicts["decodable"].answer == "not_tested"


def test_an_analysis_is_stale_when_the_same_ids_were_played_differently(tmp_path):
    def play(player):
        return selfrec.play("mirror", model=player, moves="free", games=2, out=tmp_path)

    play(player := Watched()).conclude(selfrec.Result(name="mine"))
    shutil.rmtree(tmp_path / "chunks")
    player.script.words.reverse()  # As a remote model answers differently on another day.
    assert play(player).analyses()["mine"].stale


def test_a_damaged_analysis_is_named(run):
    (run.path / "analyses").mkdir()
    (run.path / "analyses" / "probe.json").write_text('{"name": "pro')
    with pytest.raises(UsageError, match="probe.json is damaged. Delete it"):
        run.analyses()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99, "identity": "new"}, "format version 99.*Upgrade selfrec"),
        ({"chunk_size": 0}, r"manifest.json is damaged \(chunk_size"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused_with_advice(change, cause, run, play):
    path = run.path / "manifest.json"
    path.write_text(changed := json.dumps(json.loads(path.read_text()) | change))
    for use in (selfrec.open_run, play):
        with pytest.raises(UsageError, match=cause):
            use(run.path)
    assert path.read_text() == changed


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda run: run.activations(3), "no layer '3' here. Choose from: embed, 0, 1, 2"),
        (lambda run: run.activations("0-2"), "one layer"),
        (lambda run: run.token_ids("99/main"), "no transcript"),
        (lambda run: run.record(32), "ids 0 to 31"),
    ],
)
def test_asking_for_what_a_run_lacks_says_what_it_has(ask, cause, run):
    with pytest.raises(UsageError, match=cause):
        ask(run)
