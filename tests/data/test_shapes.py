"""Rows of every shape and file format become the same canonical conversation, or are refused by line and cause."""

import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from ramet.data.config import DataConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.errors import UserError

USER = {"role": "user", "content": "Add\n\n2 2"}
ASSISTANT = {"role": "assistant", "content": "4"}
SYSTEM = {"role": "system", "content": "Be brief."}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
CALL = {"name": "add", "arguments": {"a": 2}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, suffix="jsonl", **columns):
        path = tmp_path / f"data.{suffix}"
        if suffix == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif suffix == "parquet":
            parquet.write_table(pa.Table.from_pylist(list(rows)), path)
        else:
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
                writer.writeheader()
                writer.writerows(
                    {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
                )
        examples = open_sft_dataset(DataConfig(name=str(path), shuffle=False, columns=columns), seed=0)
        examples.check_shapes()
        return [examples.at(0, position) for position in range(len(examples))]

    return read


def as_json(example):
    """Serialize an example, so that a comparison also covers the order of keys, which templates print."""
    return json.dumps([example.messages, example.tools])


def in_parts(message):
    return message | {"content": [{"type": "text", "text": line} for line in message["content"].splitlines(True)]}


EQUIVALENT = [
    {"messages": [USER, ASSISTANT]},
    {"messages": json.dumps([USER, ASSISTANT])},
    {"messages": [USER, ASSISTANT], "prompt": "a copy of the question", "text": "<s>a rendering"},
    {" Messages": [{"Content": USER["content"], "ROLE": "User "}, ASSISTANT]},
    {"messages": [in_parts(USER), in_parts(ASSISTANT)]},
    {"messages": [USER, ASSISTANT | {"tool_calls": None, "reasoning_content": None}], "tools": []},
    {"conversations": [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "4"}]},
    {"prompt": USER["content"], "completion": "4", "id": 7},
    {"Prompt": USER["content"], "COMPLETION": 4},
    {"prompt": [USER], "completion": [ASSISTANT]},
    {"prompt": [USER], "completion": "4", "system": ""},
    {"instruction": "Add", "input": "2 2", "output": "4", "text": "### Instruction: ..."},
    {"instruction": USER["content"], "input": "", "output": "4"},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("row", EQUIVALENT)
def test_every_shape_gives_the_same_conversation(read, row, suffix):
    [example] = read(row, suffix=suffix)
    assert as_json(example) == json.dumps([[USER, ASSISTANT], None])
    assert (example.text, example.token_ids, example.template_args) == (None, None, {})


def test_the_rows_of_one_file_may_differ_in_shape(read):
    *conversations, plain = read(*EQUIVALENT, {"text": "Once."})
    assert [example.messages for example in conversations] == [[USER, ASSISTANT]] * len(EQUIVALENT)
    assert (plain.text, plain.messages) == ("Once.", None)
    assert plain.location.endswith(f"data.jsonl:{len(EQUIVALENT) + 1}")


def test_a_system_column_and_a_history_come_first(read):
    row = {"system": "Be brief.", "history": [[USER["content"], "4"]], "instruction": USER["content"], "output": "4"}
    assert read(row)[0].messages == [SYSTEM, USER, ASSISTANT, USER, ASSISTANT]


def test_json_in_a_typed_completion_is_text(read):
    assert read({"prompt": "Write a chat.", "completion": json.dumps([USER])})[0].messages[1] == {
        "role": "assistant",
        "content": json.dumps([USER]),
    }


@pytest.mark.parametrize(
    ("tools", "call"),
    [
        ([{"type": "function", "function": ADD}], {"role": "assistant", "content": None, "tool_calls": [CALL]}),
        (json.dumps([ADD]), {"from": "function_call", "value": json.dumps(CALL)}),
        ([json.dumps(ADD)], {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 2}'}}),
        (
            [{"input_schema": ADD["parameters"], "description": "Adds.", "name": "add"}],
            {"role": "assistant", "tool_calls": json.dumps([{"function": CALL, "type": "function"}])},
        ),
    ],
)
def test_tools_and_calls_take_openais_shape(read, tools, call):
    [example] = read({"messages": [USER, call, {"from": "observation", "value": {"sum": 4}}], "tools": tools})
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    messages = [USER, calling, {"role": "tool", "content": '{"sum": 4}'}]
    assert as_json(example) == json.dumps([messages, [{"type": "function", "function": ADD}]])


def with_tool(function, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": function["name"], "arguments": arguments}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call], "mood": "calm"}
    result = {"role": "tool", "content": "4", "tool_call_id": "c1", "name": function["name"]}
    return {"messages": [USER, calling, result], "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_with_different_tools_keep_exactly_their_own_fields(read, suffix):
    find = {"name": "find", "parameters": {"type": "object", "properties": {"q": {"enum": ["x"]}}}, "strict": True}
    rows = [with_tool(ADD, {"a": 2}), with_tool(find, {"q": "x"}), with_tool({"name": "now"}, {})]
    assert list(map(as_json, read(*rows, suffix=suffix))) == [json.dumps(list(row.values())) for row in rows]


def test_real_nulls_stay(read):
    row = with_tool({"name": "f", "parameters": {"properties": {"a": {"default": None}}}}, {"a": None})
    assert as_json(read(row)[0]) == json.dumps(list(row.values()))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_columns_are_renamed_and_passed_to_the_template(read, suffix):
    row = {"Question": USER["content"], "text": "4", "think": False, "reasoning_effort": "low"}
    [example] = read(row, suffix=suffix, prompt="question", completion="text", renderer={"enable_thinking": "think"})
    assert example.messages == [USER, ASSISTANT]
    assert example.template_args == {"enable_thinking": False, "reasoning_effort": "low"}


def test_naming_a_column_chooses_between_shapes(read):
    row = {"messages": [USER], "prompt": "a", "completion": "b", "text": "c"}
    with pytest.raises(UserError, match=r'as messages and as prompt \+ completion.*"text".*messages = "messages"'):
        read(row)
    assert read(row, messages="messages")[0].messages == [USER]
    assert read(row, text="text")[0].text == "c"


@pytest.mark.parametrize(("columns", "key"), [({"tools": "x"}, "tools"), ({"renderer": {"a": "x"}}, "renderer.a")])
def test_a_named_column_must_exist(read, columns, key):
    with pytest.raises(UserError, match=f"`columns.{key}` is 'x', but there is no such column.*\"messages\""):
        read(EQUIVALENT[0], **columns)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, r'no known shape.*"question", "answer".*\[data.columns\]'),
        ({"prompt": "a", "text": "b"}, "no known shape"),
        ({"prompt": "a", "completion": None}, "'completion' is empty or missing"),
        ({"prompt": "a", "completion": float("nan")}, "'completion' is empty or missing"),
        ({"prompt": "a", "completion": 1.5}, "'completion' must be text"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "could each be the prompt"),
        ({"messages": []}, "must be a list of messages"),
        ({"messages": "[" * 100 + "]" * 100}, "nested deeper"),
        ({"messages": [SYSTEM, USER], "system": "Be long."}, "two different system prompts"),
        ({"messages": [USER, {"role": "narrator", "content": "a"}]}, 'message 2.*"narrator" is unknown'),
        ({"messages": [{"content": "a"}]}, 'no "role"'),
        ({"messages": [{"role": "user", "body": "a"}]}, 'If "body" holds the text'),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, 'part of type "audio"'),
        (with_tool(ADD, "{a: 2"), "arguments of add must be JSON"),
        (with_tool(ADD, [2]), "arguments of add must be an object"),
        ({"messages": [USER], "tools": [{"description": "a"}]}, 'a tool needs a "name"'),
    ],
)
def test_a_bad_row_is_refused_by_line_and_cause(read, row, message):
    with pytest.raises(UserError, match=rf"data\.jsonl:2: .*{message}"):
        read(EQUIVALENT[0], row)


def test_an_empty_cell_is_missing_and_an_empty_string_is_not(read):
    row = {"prompt": "Total", "completion": ""}
    assert read(row)[0].messages[1] == {"role": "assistant", "content": ""}
    with pytest.raises(UserError, match=r"data\.csv:2: the column 'completion' is empty"):
        read(row, suffix="csv")
