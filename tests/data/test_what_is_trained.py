"""From a row to the text that is trained: marks, preference rows, and the columns beside a shape."""

import json

import pytest

from ramet.data.config import ColumnsConfig
from ramet.data.load import open_rows
from ramet.data.shapes import ExampleReader, expected_columns
from ramet.errors import UserError
from tests.chat.templates import ASSISTANT, TOOLS, assistant, renderer_for, runs, user

QUESTION = {"prompt": "2+2?", "completion": "Four."}
CHAT = {"messages": [user("2+2?"), assistant("Four.")]}
STORY = "Ann has two pears, and Bo has two."


@pytest.fixture(scope="module")
def renderer():
    return renderer_for("qwen2_5")


@pytest.fixture
def read(tmp_path):
    def read(row, **columns):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        config = ColumnsConfig(**columns)
        rows = open_rows(str(tmp_path / "rows.jsonl"), expected=expected_columns(config))
        return ExampleReader(rows, config).example(0, rows[0])

    return read


@pytest.fixture
def trained(read, renderer):
    def trained(row, **columns):
        example = read(row, **columns)
        (sequence,) = renderer.training_sequences(example.messages, example.tools, ASSISTANT, {})
        return [renderer.decode(ids).removesuffix("<|im_end|>") for _, ids in runs(sequence)]

    return trained


def corrected(**mark):
    return {"messages": [user("2+2?"), assistant("Five.") | mark, user("Again."), assistant("Four.")]}


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("weight", 0.0, None),
        ("Weight", "0", "1"),
        ("loss", False, True),
        ("loss_scale", 0, 1.0),
        ("loss_weight", 0.0, 1.0),
        ("lossMask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("train", False, True),
        ("training", "false", "true"),
        ("trainable", False, float("nan")),
        ("output_with_loss", False, True),
        ("masked", True, False),
    ],
)
def test_a_turn_that_is_marked_as_untrained_is_context(read, trained, renderer, key, off, on):
    assert trained(corrected(**{key: off})) == ["Four."]
    assert trained(corrected(**{key: on})) == ["Five.", "Four."]
    assert trained(corrected(**{key: off}), ignore=[key]) == ["Five.", "Four."]
    assert trained(corrected(**{key: off}), detect=False) == ["Five.", "Four."]
    (sequence,) = renderer.training_sequences(read(corrected(**{key: off})).messages, None, ASSISTANT, {})
    assert sequence.token_ids == renderer.tokenizer.apply_chat_template(corrected()["messages"])["input_ids"][:-1]


def test_marks_on_a_users_message_and_on_parts(trained):
    assert trained({"messages": [user("2+2?") | {"train": True}, assistant("Four.")]}) == ["2+2?", "Four."]
    assert trained({"messages": [user("2+2?") | {"weight": 1}, assistant("Four.")]}) == ["Four."]
    assert trained(corrected(content=[{"type": "text", "text": "Five.", "train": False}])) == ["Four."]
    assert trained(corrected(id=7, score=0.2, model="m", training_source="web")) == ["Five.", "Four."]


@pytest.mark.parametrize(
    ("mark", "key"),
    [
        ({"weight": 0.5}, "weight"),
        ({"loss_scale": 2}, "loss_scale"),
        ({"loss_mask": [0, 1]}, "loss_mask"),
        ({"mask": 1}, "mask"),
        ({"label": False}, "label"),
        ({"skip_loss": True}, "skip_loss"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, "train_detail"),
        ({"content": [{"type": "text", "text": "Fi", "weight": 0}, {"type": "text", "text": "ve."}]}, "weight"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused_by_its_key(trained, mark, key):
    with pytest.raises(UserError, match=rf'rows\.jsonl:1: in message 2.*the key "{key}".*ignore = \["{key}"\]'):
        trained(corrected(**mark))
    assert trained(corrected(**mark), ignore=[key]) == ["Five.", "Four."]


ASKED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}, {"from": "human", "value": "2+2?"}]
WHOLE = {"chosen": CHAT["messages"], "rejected": [user("2+2?"), assistant("Five.")]}


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        (
            {"conversations": ASKED, "chosen": {"from": "gpt", "value": "Four."}, "rejected": {"from": "gpt"}},
            {"prompt": "conversations", "completion": "chosen"},
        ),
        ({"question": "2+2?", "chosen": "Four.", "rejected": "Five."}, {"prompt": "question", "completion": "chosen"}),
        (WHOLE | {"prompt": "2+2?", "score_chosen": 8.5}, {"prompt": "prompt", "completion": "chosen"}),
        (WHOLE, {"messages": "chosen"}),
        (CHAT | {"rejected_response": "Five."}, {"ignore": ["rejected_response"]}),
        (CHAT | {"label": True}, {"train": "label"}),
        ({"instruction": "2+2?", "output": "Four.", "kto_tag": "true"}, {"train": "kto_tag"}),
        ({"text": "2+2?", "label": "Four."}, {"prompt": "text", "completion": "label"}),
        ({"text": "Four.", "question": "2+2?"}, {"prompt": "question", "completion": "text"}),
        ({"messages": [user("2+2?")], "response": "Four."}, {"prompt": "messages", "completion": "response"}),
        ({"instruction": "2+2?", "response": "Four."}, {"prompt": "instruction", "completion": "response"}),
    ],
)
def test_the_refusal_gives_a_mapping_that_works(read, trained, row, mapping):
    with pytest.raises(UserError) as refusal:
        read(row)
    assert " and ".join(f"{key} = {json.dumps(value)}" for key, value in mapping.items()) in str(refusal.value)
    assert trained(row, **mapping) == ["Four."]
    assert [message["content"] for message in read(row, **mapping).messages].count("2+2?") == 1


def test_a_mapped_column_says_which_rows_are_trained(read):
    assert not read(CHAT | {"label": False}, train="label").trained
    assert read(CHAT | {"label": 1}, train="label").trained
    with pytest.raises(UserError, match="'label' must be true, false, 1 or 0"):
        read(CHAT | {"label": 0.5}, train="label")


def test_the_assistants_turns_in_a_prompt_are_context(trained):
    row = {"prompt": ASKED, "completion": "Four."}
    assert trained(row) == ["Four."]
    assert trained(row, detect=False) == ["Hello.", "Four."]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (CHAT | {"label": False}, "label"),
        (CHAT | {"label": "incorrect"}, "label"),
        (CHAT | {"label": -1}, "label"),
        (CHAT | {"knowledge": STORY}, "knowledge"),
        (QUESTION | {"additionalContext": STORY}, "additionalContext"),
        (QUESTION | {"passage_text": STORY}, "passage_text"),
        (QUESTION | {"option_c": "Five."}, "option_c"),
        (CHAT | {"weight": 0}, "weight"),
        (CHAT | {"sample_weight": 0.5}, "sample_weight"),
        (CHAT | {"train": False}, "train"),
        (CHAT | {"loss_mask": [0, 0]}, "loss_mask"),
        (CHAT | {"mask": "Assistant"}, "mask"),
        (CHAT | {"input_ids": [5, 6], "labels": [-100, 6]}, "labels"),
        (CHAT | {"videos": ["clip.mp4"]}, "videos"),
        (CHAT | {"audio": {"path": "a.wav"}}, "audio"),
        (CHAT | {"image_path": "cat.png"}, "image_path"),
        (CHAT | {"documents": [{"text": STORY}]}, "documents"),
        (CHAT | {"enable_thinking": False}, "enable_thinking"),
        (CHAT | {"input": STORY}, "input"),
        (QUESTION | {"Context": STORY}, "Context"),
        (QUESTION | {"instruction": "Answer in words."}, "instruction"),
        (QUESTION | {"text": STORY}, "text"),
        (QUESTION | {"choices": ["Four.", "Five."]}, "choices"),
        (QUESTION | {"reasoning": "Two and two."}, "reasoning"),
        ({"text": "A good film.", "label": 1}, "label"),
        ({"text": "A good film.", "label": "good"}, "label"),
        ({"text": STORY, "summary": "Pears."}, "summary"),
        ({"text": STORY, "system": "Be brief."}, "system"),
    ],
)
def test_a_column_that_affects_training_is_refused_until_it_is_ignored(read, row, column):
    with pytest.raises(UserError, match=rf'rows\.jsonl:1: the column "{column}".*ignore = \["{column}"\]'):
        read(row)
    without = read({key: value for key, value in row.items() if key != column})
    assert read(row, ignore=[column]) == read(row, detect=False) == without


METADATA = {"id": 7, "category": "sums", "source": "web", "score": 0.2, "url": "a.b", "title": "Sums", "loss": 1.7}


@pytest.mark.parametrize(
    ("row", "others"),
    [
        (CHAT, METADATA | {"labels": ["sums"]}),
        (QUESTION, METADATA | {"label": "billing", "split": "test", "source_document": "sums.pdf"}),
        (CHAT, {"task_category": "Math", "knowledge": "Basic arithmetic.", "reward_model": "some/model"}),
        ({"text": STORY}, METADATA | {"input_ids": [1], "attention_mask": [1]}),
        (CHAT, {"weight": 1, "mask": "User", "videos": [], "context": "", "label": None, "reasoning": "off"}),
        (CHAT, {"problem": "2+2?", "solution": "It is four.", "answer": "4", "parallel_tool_calls": False}),
        (QUESTION, {"question": "2+2?", "input": "2+2?", "answer": "4", "document": "sums.pdf", "text": "Q: 2+2?"}),
        ({"prompt": f"{STORY} How many?", "completion": "Four."}, {"context": STORY, "input": STORY}),
    ],
)
def test_metadata_and_copies_pass(read, row, others):
    assert read(row | others) == read(row)


SYSTEM = {"role": "system", "content": "Be brief."}
PARTS = [{"type": "reasoning", "value": "Hmm."}, {"type": "text", "value": "Four."}]


@pytest.mark.parametrize(
    ("row", "mapping", "messages"),
    [
        (QUESTION | {"input": "2"}, {}, [user("2+2?\n\n2"), assistant("Four.")]),
        (QUESTION | {"context": STORY}, {"input": "context"}, [user(f"2+2?\n\n{STORY}"), assistant("Four.")]),
        (CHAT | {"context": STORY}, {"input": "context"}, [user(f"2+2?\n\n{STORY}"), assistant("Four.")]),
        (QUESTION | {"System Prompt": "Be brief."}, {}, [SYSTEM, *CHAT["messages"]]),
        (QUESTION | {"history": [["2+2?", "Four."]]}, {}, CHAT["messages"] * 2),
        (QUESTION | {"cot": "Hmm."}, {"reasoning": "cot"}, [user("2+2?"), assistant("Four.", "Hmm.")]),
        ({"messages": [user("2+2?"), assistant(PARTS)]}, {}, [user("2+2?"), assistant("Four.", "Hmm.")]),
        ({"prompt": json.dumps([user("2+2?")]), "completion": json.dumps([assistant("Four.")])}, {}, CHAT["messages"]),
        ({"prompt": "2+2?", "completion": json.dumps(assistant("Four."))}, {}, CHAT["messages"]),
        (QUESTION | {"completion": '[{"role": "cook"}]'}, {}, [user("2+2?"), assistant('[{"role": "cook"}]')]),
    ],
)
def test_a_column_that_has_one_meaning_is_used(read, row, mapping, messages):
    assert read(row, **mapping).messages == messages


def read_all(path, rows, **columns):
    path.write_text("\n".join(map(json.dumps, rows)))
    config = ColumnsConfig(**columns)
    table = open_rows(str(path), expected=expected_columns(config))
    reader = ExampleReader(table, config)
    return [reader.example(index, row).messages[0]["content"] for index, row in enumerate(table)]


def test_a_short_input_that_every_prompt_quotes_is_not_added_again(tmp_path):
    rows = [{"prompt": f"Translate: {word}", "input": word, "completion": "?"} for word in ("cat", "dog")]
    assert read_all(tmp_path / "a.jsonl", rows) == ["Translate: cat", "Translate: dog"]
    rows = [{"prompt": "Translate.", "input": word, "completion": "?"} for word in ("late", "dog")]
    assert read_all(tmp_path / "b.jsonl", rows) == ["Translate.\n\nlate", "Translate.\n\ndog"]


def test_rows_that_a_split_column_holds_out_are_not_trained(tmp_path):
    rows = [QUESTION | {"split": "train"}, QUESTION | {"split": "Test"}]
    with pytest.raises(UserError, match=r'a\.jsonl:2: the column "split" is "Test"'):
        read_all(tmp_path / "a.jsonl", rows)
    assert read_all(tmp_path / "a.jsonl", rows, ignore=["split"]) == ["2+2?", "2+2?"]


def test_choices_in_lettered_columns_are_not_dropped(read):
    with pytest.raises(UserError, match=r'the column "A".*Write what it holds into the prompt'):
        read(QUESTION | {"A": "Three.", "B": "Four.", "C": "Five."})


def test_an_empty_argument_that_the_template_never_reads_is_accepted(renderer):
    plain = renderer.training_sequences(CHAT["messages"], None, ASSISTANT, {})
    empty = {"custom_instructions": "", "xml_tools": []}
    assert renderer.training_sequences(CHAT["messages"], None, ASSISTANT, empty) == plain


def test_functions_are_tools_and_tools_are_listed_once(read):
    assert read(CHAT | {"functions": [TOOLS[0]["function"]]}).tools == TOOLS
    assert read(CHAT | {"tools": TOOLS, "system": "Call forecast."}).tools == TOOLS
    assert read(CHAT | {"tools": TOOLS, "system": f"<tools>{TOOLS}</tools>"}).tools is None


def test_an_image_tag_without_an_image_is_refused(read):
    with pytest.raises(UserError, match="a message has <image>, but the column 'images' is empty"):
        read({"messages": [user("<image>Who?"), assistant("Ann.")], "images": []})
