"""Files as pandas, Arrow, spreadsheets and compressors write them give the rows that were saved."""

import bz2
import datetime
import gzip
import json
import lzma
import re
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from ramet.data.config import ReaderConfig
from ramet.data.load import open_rows
from ramet.data.readers import json_parser
from ramet.data.values import MAX_ROW_SIZE, BadRow, parse_cell
from ramet.errors import UserError

ROWS = [{"prompt": f'Say "{index}",\n\tnaïve 😀', "completion": f"00{index}"} for index in range(12)]
FRAME = pd.DataFrame(ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
EXPECTED = ("messages", "conversations", "prompt", "completion", "text")
USER = {"role": "user", "content": 'It\'s "2"\n'}
ASSISTANT = {"role": "assistant", "content": "C:\\new"}


def read(path, **reader):
    return list(open_rows(path, expected=EXPECTED, reader=ReaderConfig(**reader)))


def saved(path, content):
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_stream(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


WRITERS = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "a.jsonl.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(LINES)),
    "a.jsonl.zst": lambda path: path.write_bytes(pa.compress(LINES, "zstd", asbytes=True)),
    "a.csv.gz": FRAME.to_csv,
    "a.csv.zip": FRAME.to_csv,
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "a.xlsx": FRAME.to_excel,
    "lower.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=3, startcol=2),
    "a.feather": FRAME.to_feather,
    "a.arrow": write_stream,
    "default.json": FRAME.to_json,
    "default.jsonl": FRAME.to_json,
    "default.json.gz": FRAME.to_json,
    "labelled.json": FRAME.rename(index="id-{}".format).to_json,
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "keyed.json": lambda path: FRAME.rename(index="id-{}".format).to_json(path, orient="index"),
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "table.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "lists.json": lambda path: saved(path, FRAME.to_dict("list")),
    "data.json": lambda path: saved(path, {"version": 1.25, "data": ROWS, "tags": ["a"], "meta": {"by": "me"}}),
    "examples.json": lambda path: saved(path, {"examples": ROWS}),
    "lines.txt": lambda path: path.write_bytes(LINES),
    "unicode text.txt": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "windows.csv": lambda path: saved(path, FRAME.to_csv(lineterminator="\n").replace("\n", "\r\n")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_rows_that_were_saved(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT], "tools": [{"name": "f"}]},
        {"messages": [{"role": "user", "text": "a"}]},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": USER, "completion": ASSISTANT},
        {"prompt": "a", "completion": "b", "sources": [{"id": 1}]},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_table(tmp_path, row):
    assert read(saved(tmp_path / "a.json", row)) == [row]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": ROWS, "test": ROWS[:1]}, 'as in `reader.table = "train"`'),
        ({"system": "Be brief.", "train": ROWS}, '"system" stands beside the rows'),
        ({"prompt": ["a", "b"], "completion": ["c"]}, "differ in length"),
        ({"prompt": {"0": "a", "1": "b"}, "completion": {"1": "c", "0": "d"}}, "label this row differently"),
        (FRAME.to_json(orient="values"), 'write `orient="records"`'),
        ('{"data": [\n{"a": 1},\n{"a": }]}', ":3: this row is not valid JSON"),
    ],
)
def test_an_ambiguous_json_table_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path / "a.json", content))
    if "train" in content:
        assert read(tmp_path / "a.json", table="train") == ROWS


@pytest.mark.parametrize("length", range(1, 8))
def test_a_number_in_a_column_may_span_two_pieces_of_a_line(tmp_path, monkeypatch, length):
    monkeypatch.setattr(json_parser, "_PIECE_LENGTH", length)
    numbers = [123456789, -1.5e-7, 0.25] * 5
    assert read(saved(tmp_path / "a.json", {"text": numbers})) == [{"text": number} for number in numbers]


@pytest.mark.parametrize("orient", ["columns", "table"])
def test_a_json_table_is_never_held_whole(tmp_path, orient):
    frame = pd.DataFrame({"text": [f"{index} " + "word " * 2000 for index in range(2000)]})
    frame.to_json(tmp_path / "a.json", orient=orient)
    assert (tmp_path / "a.json").stat().st_size > MAX_ROW_SIZE
    tracemalloc.start()
    try:
        rows = open_rows(tmp_path / "a.json")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows[1234]["text"] == frame["text"][1234]
    assert peak < MAX_ROW_SIZE / 8


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"a": "'), ("a.json", '{"a": "'), ("a.txt", "")])
def test_a_huge_compressed_row_is_refused_before_its_end(tmp_path, name, start):
    whole = gzip.compress(start.encode() + b"x" * (MAX_ROW_SIZE + 4_000_000), compresslevel=1)
    (tmp_path / f"{name}.gz").write_bytes(whole[:-100])  # Reading to the end would fail in another way.
    with pytest.raises(UserError, match=":1: the row is over the limit"):
        read(tmp_path / f"{name}.gz")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.jsonl.zst", "a.xlsx", "a.feather"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(UserError, match=f"{name}: cannot be read"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("sample_by", "texts"),
    [
        (None, ["One, two", " three", "Four, five"]),
        ("paragraph", ["One, two\n three", "Four, five"]),
        ("document", ["One, two\n three\n\nFour, five"]),
    ],
)
def test_plain_text_is_cut_into_rows(tmp_path, sample_by, texts):
    path = saved(tmp_path / "a.txt", "\r\nOne, two\r\n three\r\n\r\nFour, five\r\n")
    assert read(path, sample_by=sample_by) == [{"text": text} for text in texts]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_sheet_gives_text_only_where_the_file_tells_what_is_shown(tmp_path):
    day = datetime.datetime(2024, 1, 2)
    cells = [7, 0.1 + 0.2, True, day, None, "#N/A", "a_x000D_\nb", 7]
    book = workbook(tmp_path / "a.xlsx", Notes=[["Made by me"]], Rows=[["Text"], [], ["prompt", *"abcdefg"], cells])
    book["Rows"]["H4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    rows = open_rows(tmp_path / "a.xlsx", expected=EXPECTED)
    assert repr(list(rows[0].values())) == repr([7, "0.3", True, day, None, None, "a\nb", 7.0])
    assert rows.location(0).endswith("a.xlsx:4")


def test_a_formula_gives_its_saved_result(tmp_path):
    workbook(tmp_path / "raw.xlsx", Rows=[["prompt", "completion"], ["a", "b"], [], ["c", "=1+1"], [], ["d", "e"]])
    with zipfile.ZipFile(tmp_path / "raw.xlsx") as raw, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as calculated:
        for name in raw.namelist():
            calculated.writestr(name, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>2</v>", raw.read(name)))
    assert [row["completion"] for row in read(tmp_path / "a.xlsx")] == ["b", 2, "e"]


def test_an_ambiguous_workbook_is_refused(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, One=[["text"], ["a"]], Two=[["text"], ["b"], ["=1+1"]], Three=[["text"], ["c", "d"]])
    with pytest.raises(UserError, match=r'as in `reader\.table = "One"`'):
        read(path)
    assert read(path, table="One") == [{"text": "a"}]
    with pytest.raises(UserError, match=":3: the cell A3 is a formula whose result was never saved"):
        read(path, table="Two")
    with pytest.raises(UserError, match=':2: "d" is in a column that has no name'):
        read(path, table="Three")


@pytest.mark.parametrize("through_arrow", [False, True])
def test_lists_in_a_csv_of_pandas_are_read(tmp_path, through_arrow):
    row = {"messages": [USER, ASSISTANT], "images": ["a.png", "b.png"]}
    frame = pa.Table.from_pylist([row]).to_pandas() if through_arrow else pd.DataFrame([row])
    frame.to_csv(tmp_path / "a.csv")
    [cells] = read(tmp_path / "a.csv")
    assert {column: parse_cell(cell, column) for column, cell in cells.items()} == row


@pytest.mark.parametrize("cell", ["[{'a': print(1)}]", "[{'a': 1} ... {'a': 2}]", "[{'a': b'x'}]", '["\\/",]', "[{'a'"])
def test_what_is_neither_json_nor_a_plain_repr_is_refused(cell):
    with pytest.raises(BadRow, match="must be JSON"):
        parse_cell(cell, "the cell")


@pytest.mark.parametrize(
    "body", ['"Hi\ta\nthere\tb\nyou"\tc\n', '"Hello"\ta\n', '"Well, hello"\ta\nSay "hi"\tb\n', '"Hi," I said\ta\n']
)
def test_quotes_that_may_be_text_are_not_removed_from_tsv(tmp_path, body):
    path = saved(tmp_path / "a.tsv", "prompt\tcompletion\n" + body)
    with pytest.raises(UserError, match=r"a\.tsv:2: .*`reader\.quotes = false`"):
        read(path)
    assert [list(row.values()) for row in read(path, quotes=False)] == [line.split("\t") for line in body.splitlines()]


def test_quotes_and_carriage_returns_can_be_taken_as_they_stand(tmp_path):
    path = saved(tmp_path / "a.tsv", 'prompt\tcompletion\r\n"Hi\ta\r\nyou"\tc\r\n')
    assert read(path, quotes=True, keep_crlf=True) == [{"prompt": "Hi\ta\r\nyou", "completion": "c"}]


@pytest.mark.parametrize(
    ("text", "columns", "count"),
    [
        ("sentence,label\ns1,image\n\ns2,text\ns3,image\n", ["sentence", "label"], 3),
        ("sentence,label\n\ns2,text\ns3,image\n", ["sentence", "label"], 2),
        ("sentence,label\na|text|b,x\ns3,image\n", ["sentence", "label"], 2),
        (",kind\n0,text\n1,image\n", ["kind"], 2),
        ("kind\nimage\n\ntext\nsound\n", ["kind"], 3),
        ("Text\nprompt;completion\na;b\n", ["prompt", "completion"], 1),
        ("Text,\n,\nprompt,completion\na,b\n", ["prompt", "completion"], 1),
        ("Text\nby me\n\nprompt; completion\na; b\n", ["prompt", "completion"], 1),
        ("Text\nquestion;answer\na;b\n", ["question", "answer"], 1),
        ("Text\nExported today\nfrage;antwort\na;b\n", ["frage", "antwort"], 1),
        ("Text\nquestion; answer\na; b\n", ["question", "answer"], 1),
        ("Text,v2\n\nprompt,completion\na,b\n", ["prompt", "completion"], 1),
        ("1st sentence,label\nIt rains.,image\n\ns2,text\n", ["1st sentence", "label"], 2),
        ("text\nHello; there\nplain\nmore\n", ["text"], 3),
        ("Exported,2024-01-02\n\nid,text\n1,a\n", ["id", "text"], 1),
        ("Stories\n\ntext\nOnce\n", ["text"], 1),
    ],
)
def test_neither_a_row_nor_a_title_becomes_the_header(tmp_path, text, columns, count):
    rows = open_rows(saved(tmp_path / "a.csv", text), expected=EXPECTED)
    assert (rows.columns, len(rows)) == (columns, count)


def row_with_call(arguments, required=()):
    tool = {"name": "f", "parameters": {"required": list(required)}}
    return {"messages": [{"tool_calls": [{"name": "f", "arguments": arguments}]}], "tools": [tool], "score": 1.0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row_with_call({"a": 1.5}), row_with_call({"a": 1})], ":2: .*arguments.a is 1 or 1.0"),
        ([row_with_call({"a": None})], ":1: .*arguments.a is null or left out"),
        ([row_with_call({"a": "x"}), row_with_call({"a": None}, required=["a"])], ':2: .*"a" of f is null or left out'),
    ],
)
def test_calls_that_arrow_may_have_changed_are_refused(tmp_path, rows, message):
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.parquet")
    assert len(read(tmp_path / "a.parquet", trust_arrow=True)) == len(rows)


def test_calls_that_arrow_kept_are_read(tmp_path):
    rows = [row_with_call({"a": 1.5}, required=["a"]), row_with_call({"b": 1}, required=["b"])]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert json.dumps(read(tmp_path / "a.parquet")) == json.dumps(rows)
