import gzip
import json

import pytest

from selfrec import UsageError
from selfrec.core import files
from selfrec.core.layers import choose_layers
from selfrec.core.messages import Span
from selfrec.core.prompts import fill, load_prompts


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def json_values(path):
    return list(files.json_values(files.read_text(path), path))


def test_lines_keep_their_numbers_through_a_bom_crlf_and_blank_lines(saved):
    path = saved('\ufeff{"a": "x\u2028y"}\r\n\r\n{"a": 2}'.encode())
    assert (json_values(path)) == [(1, {"a": "x\u2028y"}), (3, {"a": 2})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1,}', "not valid JSON"),
        (b'{"a": "M\xf6bius"}', ".*UTF-8"),
        (b'{"a": 1, "a": 2}', ".*'a'.*twice"),
        (b"[" * 100_000, ".*recursion"),
    ],
    ids=range(4),
)
def test_a_malformed_line_is_refused_with_its_number(line, cause, saved):
    with pytest.raises(UsageError, match=f"line 3: {cause}"):
        (json_values(saved(b"{}\n\n" + line)))


@pytest.mark.parametrize(
    ("pack", "named"), [(gzip.compress, "gzip"), (lambda _: b"PK\x03\x04\x14", "zip archive")]
)
def test_a_file_that_is_no_text_has_its_format_named(pack, named, saved):
    with pytest.raises(UsageError, match=named):
        files.read_text(saved(pack(b"a,b"), "table.csv"))


def test_indented_json_gives_each_object_with_its_line(saved):
    records = [{"a": 1}, {"a": [2]}]
    apart = "\n".join(json.dumps(record, indent=1) for record in records)
    for text, lines in ((apart, [1, 4]), (json.dumps(records, indent=1), [2, 5])):
        assert (json_values(saved(text.encode()))) == [*zip(lines, records, strict=True)]
    with pytest.raises(UsageError, match="not valid JSON"):
        (json_values(saved(json.dumps(records)[:-1].encode())))


def test_a_missing_file_a_folder_and_a_file_past_the_limit_are_refused(saved, tmp_path):
    with (huge := saved(b"")).open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    for path, cause in {tmp_path / "no": "No such", tmp_path: "directory", huge: "256 MiB"}.items():
        with pytest.raises(UsageError, match=cause):
            files.read_text(path)


def test_a_users_prompts_replace_only_their_own_entries(saved):
    defaults = saved(b'a = "$x and $y"\nb = "kept"', "defaults")
    own = saved('\ufeffa = """\r\n$y\r\ncosts $$1"""\r\n\r\n'.encode())
    prompts = load_prompts(defaults, own)
    assert prompts == {"a": "$y\ncosts $$1", "b": "kept"}
    assert [part for part in fill(prompts["a"], y=Span("$x")) if part] == [
        Span("$x"), "\ncosts ", "$", "1",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'c = "x"', "'c'.*: a"),
        (b'a = "$z"', r"\$z.*\$x"),
        (b'a = "$1"', r"\$\$"),
        (b"a = 3", "'a' .*text"),
        (b"\na = unquoted", "line 2"),
    ],
)
def test_a_bad_prompt_is_refused(text, cause, saved):
    with pytest.raises(UsageError, match=cause):
        load_prompts(saved(b'a = "$x"', "defaults"), saved(text))


OFFERED = ["embed", 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("choice", "layers"),
    [(None, OFFERED), (0, [0]), ("3, embed-0,3", ["embed", 0, 3]), (range(1, 3), [1, 2])],
)
def test_layers_come_back_once_each_in_the_models_order(choice, layers):
    assert choose_layers(choice, OFFERED) == layers


@pytest.mark.parametrize("choice", ["4", "-1", "", [], "0,3-1", "1-9", "last"])
def test_a_layer_that_is_not_there_is_refused(choice):
    with pytest.raises(UsageError):
        choose_layers(choice, OFFERED)
