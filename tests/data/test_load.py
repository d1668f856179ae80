"""Opening one file: the ways in which people save the same rows, where each row is, and what is refused."""

import csv
import io
import json
import random
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet

from ramet.data.load import open_rows
from ramet.data.readers import json_files, json_parser
from ramet.data.values import MAX_DEPTH, MAX_ROW_SIZE
from ramet.errors import UserError

ROWS = [
    {"prompt": 'Say "hi", please; twice', "completion": "007"},
    {"prompt": "Two\nlines\u2028and\ta tab", "completion": " naïve 表 😀"},
    {"prompt": "# not a comment", "completion": "NA"},
]
COLUMNS = ("prompt", "completion")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, quoting=csv.QUOTE_ALL).writerows(
        [COLUMNS, *(row.values() for row in ROWS)]
    )
    return text.getvalue()


def saved(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


SAME_ROWS = {
    "clean.jsonl": LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank lines.jsonl": "\n" + LINES.replace("\n", "\n  \n").rstrip(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "unbroken.jsonl": LINES.replace("\n", ""),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "mixed.jsonl": json.dumps(ROWS[0]) + "\n" + json.dumps(ROWS[1:], indent=2),
    "trailing comma.json": json.dumps(ROWS)[:-1] + ",]",
    "ctrl-z.json": json.dumps(ROWS) + "\x1a",
    "PRETTY.JSON": json.dumps(ROWS, indent=2),
    "clean.csv": table(),
    "crlf.csv": table(end="\r\n"),
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "tabs.csv": table("\t"),
    "clean.tsv": table("\t"),
    "title.csv": "My data\n" + table(),
    "padded title.csv": "My data;\n;\n" + table(";"),
    "empty rows.csv": table(end="\n\n") + ",\n",
    "empty columns.csv": table(end=",,\n"),
    "spaces.csv": table().replace('","', '", "'),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, encoding):
    rows = open_rows(saved(tmp_path / name, SAME_ROWS[name], encoding))
    assert list(rows) == ROWS
    assert rows.fingerprint == open_rows(saved(tmp_path / "reference.jsonl", LINES)).fingerprint


@pytest.mark.parametrize("title", ["Prompts, second try\n\n", "# made by me, today\n", "Author,me\nDate,today\n,\n"])
def test_expected_columns_tell_the_header_from_a_title_as_wide(tmp_path, title):
    assert list(open_rows(saved(tmp_path / "a.csv", title + table()), expected=COLUMNS)) == ROWS


def test_a_row_is_not_taken_for_the_header(tmp_path):
    rows = open_rows(saved(tmp_path / "a.csv", "word,kind\nsay,text\nrun,verb\n"), expected=["text"])
    assert rows.columns == ["word", "kind"]
    rows = open_rows(saved(tmp_path / "b.csv", "text\none; two\nthree; four\n"), expected=["text"])
    assert list(rows) == [{"text": "one; two"}, {"text": "three; four"}]


def test_a_pandas_index_and_a_repeated_header_are_not_data(tmp_path):
    rows = open_rows(saved(tmp_path / "a.csv", ",a,b\n0,1,2\n,a,b\n0,3,4\n"))
    assert list(rows) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]


@pytest.mark.parametrize(
    ("name", "lines"),
    [("blank lines.jsonl", [2, 4, 6]), ("cr.jsonl", [1, 2, 3]), ("PRETTY.JSON", [2, 6, 10]), ("title.csv", [3, 4, 6])],
)
def test_the_location_is_the_line_on_which_a_row_starts(tmp_path, name, lines):
    path = saved(tmp_path / name, SAME_ROWS[name])
    assert [open_rows(path).location(index) for index in range(3)] == [f"{path}:{line}" for line in lines]


@pytest.mark.parametrize("length", range(1, 12))
def test_a_long_line_may_be_split_anywhere(tmp_path, monkeypatch, length):
    monkeypatch.setattr(json_parser, "_PIECE_LENGTH", length)
    monkeypatch.setattr(json_files, "_MAX_JSON_LINE_LENGTH", 10 + length)
    values = [None, True, -1.5e-7, float("-inf"), "😀\\", [{}], "x" * 50]
    expected = [{"k" * (1 + index % 5): values[index % 7]} for index in range(70)]
    rows = open_rows(saved(tmp_path / "a.jsonl", "".join(json.dumps(row) + "\r\n" for row in expected)))
    assert list(rows) == expected
    assert rows.location(-1).endswith(":70")


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_and_json_lines_give_exactly_the_values_that_python_wrote(tmp_path, indent):
    values = [float("nan"), float("inf"), -0.0, 1.0, 0.1 + 0.2, 5e-324, 1e22, 10**30, -(2**63), "\0/😀", {}, [[]]]
    rows = [{"value": value} for value in values]
    array = open_rows(saved(tmp_path / "a.json", json.dumps(rows, indent=indent)))
    lines = open_rows(saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))
    assert repr(list(array)) == repr(list(lines)) == repr(rows)
    assert array.fingerprint == lines.fingerprint


BAD_FILES = {
    "cut.jsonl": ('{"a": 1}\n{"a": "b\n{"a": 3}\n', ":2: this row is not valid JSON"),
    "python.jsonl": ("{'a': 1}\n", ":1: this row is not valid JSON"),
    "string.jsonl": ('{"a": 1}\n\n"text"\n', ":3: a row must be a JSON object"),
    "twice.jsonl": ('{"a": 1, "a": 2}\n', ':1: the key "a" appears twice'),
    "emoji.jsonl": ('{"a": "\\ud83d"}\n', ":1: .* is half of a character"),
    "cut.json": ('[\n{"a": 1},\n', ":2: this row is not valid JSON: .* is never closed"),
    "comma.json": ('[\n{"a": 1},\n{"a": 1\n"b": 2}]', ":3: this row is not valid JSON .Expecting a comma, on line 4"),
    "commas.jsonl": ('{"a": 1}\n{"a": [1,]}\n', ":2: this row is not valid JSON .Unexpected comma"),
    "twice.json": ('[{"a": 1},\n{"b": {"a": 1, "a": 2}}]', ':2: the key "a" appears twice'),
    "late emoji.jsonl": ('{"a": 1}\n{"a": "\\ud83d"}\n', ":2: .* is half of a character"),
    "digits.json": ('[{"a": ' + "9" * 5000 + "}]", ":1: a number has too many digits"),
    "latin.json": ("[" + '{"a": 1},\n' * 5000 + '{"a": "é"}]', ", line 5001: this is not valid UTF-8"),
    "empty.jsonl": ("\n", ": there are no rows"),
    "header.csv": ("a,b\n", ": there are no rows"),
    "wide.csv": ("a,b\n1,2\n1,2,3\n", ":3: this row has 3 cell"),
    "narrow.csv": ("a,b\n1,2\n1\n", ":3: this row has 1 cell"),
    "open.csv": ('a,b\n1,"2\n3,4\n', ":2: a quote is never closed"),
    "quote.tsv": ('a\tb\n"Hi," I said\t2\n', ":2: text follows a cell's closing quote"),
    "twice.csv": ("a,a\n1,2\n", ':1: the header has 2 columns named "a"'),
    "latin.csv": ("a,b\n1,2\né,3\n", ", line 3: this is not valid UTF-8"),
    "fake.parquet": ("a,b\n1,2\n", ": cannot be read as Parquet"),
    "sheet.xls": ("PK", ": this kind of file is not read"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_line_and_cause(tmp_path, name):
    text, message = BAD_FILES[name]
    with pytest.raises(UserError, match=name + message):
        open_rows(saved(tmp_path / name, text, "latin-1"))


@pytest.mark.parametrize("opening", ["", "["])
@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_nesting_is_limited(tmp_path, depth, opening):
    def nested(levels):
        return '{"a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}\n"

    with pytest.raises(UserError, match=r"a\.jsonl:2: the row is nested deeper than the limit of 64"):
        open_rows(saved(tmp_path / "a.jsonl", opening + nested(MAX_DEPTH) + nested(depth)))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"a": 1}\n{"a": "'), ("a.json", '[{"a": 1},\n{"a": "'), ("a.csv", 'a,b\n1,"')]
)
def test_a_huge_row_is_refused_before_its_end(tmp_path, name, start):
    path = tmp_path / name
    path.write_bytes(start.encode() + b"x" * (MAX_ROW_SIZE + 2_000_000) + b"\xff")  # reading the last byte would fail
    with pytest.raises(UserError, match=":2: the row is over the limit of 16,000,000"):
        open_rows(path)


def test_a_huge_parquet_row_is_refused_by_number(tmp_path):
    parquet.write_table(pa.table({"a": ["small", "x" * (MAX_ROW_SIZE + 1)]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet:2: the row is over the limit"):
        open_rows(tmp_path / "a.parquet")


def test_parquet_loses_the_nulls_that_arrow_filled_in_and_json_keeps_its_own(tmp_path):
    rows = [{"id": index, "items": [{f"key{index % 3}": {"n": index}}]} for index in range(600)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=100)
    opened = open_rows(tmp_path / "a.parquet")
    order = random.Random(0).sample(range(600), 600)
    assert [opened[index] for index in order] == [rows[index] for index in order]
    assert open_rows(saved(tmp_path / "a.jsonl", '{"a": {"default": null}}'))[0] == {"a": {"default": None}}


def test_arrow_maps_and_json_values_become_dicts(tmp_path):
    columns = {
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
        "json": pa.array(['{"default": null}'], pa.json_()),
    }
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert list(open_rows(tmp_path / "a.parquet")) == [{"map": {"a": 1}, "json": {"default": None}}]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_file_is_never_held_whole(tmp_path, name):
    rows = [{"text": f"{index} " + "word " * 1000} for index in range(2000)]
    text = json.dumps(rows) if name == "a.json" else "\n".join(["text", *(row["text"] for row in rows)])
    path = saved(tmp_path / name, text, "utf-16")
    tracemalloc.start()
    try:
        opened = open_rows(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert opened[1234] == rows[1234]
    assert peak < len(text) / 5


@pytest.mark.parametrize(
    ("options", "message"), [({"split": "test"}, "is one file"), ({"revision": "v1"}, "for datasets on the hub")]
)
def test_options_that_a_file_cannot_honour_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        open_rows(saved(tmp_path / "a.jsonl", LINES), **options)


def test_text_files_are_read_without_the_heavy_libraries(tmp_path):
    script = """
import sys
import ramet.data.sft_dataset
assert [len(ramet.data.load.open_rows(name)) for name in sys.argv[1:]] == [3, 3]
assert not {"datasets", "pyarrow", "torch"} & sys.modules.keys()
"""
    files = [saved(tmp_path / name, SAME_ROWS[name]) for name in ("clean.jsonl", "clean.csv")]
    subprocess.run([sys.executable, "-c", script, *files], check=True)
