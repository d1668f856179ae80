"""Refuses an SFT row that has a column which affects training, and which the row's shape does not use.

Most extra columns are metadata, such as an id or a source, and are ignored. But ignoring `context`, `rejected` or
`weight` would train something other than what the dataset's author meant. Such columns are recognized by their names,
and the error says which setting uses the column or ignores it on purpose. `shapes.ExampleReader` calls this for each
row, unless `columns.detect` is false.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ramet.data.column_names import (
    CHOICE_COLUMN,
    HISTORY_COLUMNS,
    MEDIA_COLUMNS,
    OTHER_IMAGE_COLUMNS,
    PROMPT_COLUMNS,
    TAG_OR_CONTEXT_COLUMNS,
    TEMPLATE_COLUMNS,
    canonical_names,
    is_blank,
    is_repeated_in,
    is_tag,
    snake_case,
    strings_in,
)
from ramet.data.messages import as_flag
from ramet.data.values import BadRow, Row, short_json
from ramet.rollouts import Message

_QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
_ANSWERS = ("completion", "output", "response", "answer", "reply", "target", "solution")
_LABELS = ("label", "labels", "label_text", "summary", "translation", "sentiment", "emotion", "intent", "class")
"""Beside a plain text, these hold what the model should answer to that text."""
_REASONING = (
    *("reasoning", "reasoning_content", "thinking", "think", "thought"),
    *("cot", "complex_cot", "chain_of_thought"),
)
_VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")
"""Beside a conversation, these may say whether its answer is a good or a bad example."""
_VERDICT_WORDS = re.compile(
    r"(?<![a-z])(un|in|dis|non)?(good|bad|poor|low|right|wrong|correct|desirable|chosen|reject|accept|prefer|pos|neg"
    r"|safe|harm|toxic|helpful|valid|like|pass|fail|thumbs|up|down|hallucinat)|^[^a-z]*$|^[nf]$",
    re.IGNORECASE,
)
"""A `label` whose value matches this may judge the answer. Any other value is taken for a topic."""
_PREFERENCE = re.compile(
    r"(chosen|rejected|preferred|non_preferred)(_(response|messages|output|answer|completion)s?)?|response_[jk]"
)
_CHOSEN_PREFIXES = ("chosen", "preferred", "response_j")
_TRAIN_FLAGS = ("train", "training", "trainable", "loss")
_SKIP_FLAGS = ("masked", "skip", "ignore", "exclude", "train_on_input", "train_on_inputs")
_WEIGHT_OR_MASK = re.compile(
    r"((sample|example|row|loss|message|turn|token|train)_)?weights?|loss_scales?"
    r"|(?!attention_)(\w+_)?masks?|mask_\w+|train_on_\w+|\w+_to_train|train(able)?_(turns|messages|indices|details?)"
)
_CHECKED_NAMES = PROMPT_COLUMNS.union(
    _QUESTIONS, _ANSWERS, _LABELS, _REASONING, _VERDICTS, _TRAIN_FLAGS, _SKIP_FLAGS, ["text"]
)


@dataclass(frozen=True)
class UsedContent:
    """The part of a row that went into its example: a conversation, or else a plain text."""

    column_of_field: dict[str, str]
    messages: list[Message] | None
    text: str


@dataclass(frozen=True)
class _Cell:
    """A cell of a row that the example does not use."""

    column: str
    name: str
    """The column's name as `canonical_names` gives it, which is how the lists of this module spell it."""
    value: Any

    @property
    def quoted_column(self) -> str:
        return short_json(self.column)


class UnusedColumns:
    """Checks the rows of one table for columns that should not be ignored."""

    def __init__(self, unmapped: Collection[str], mapped: Collection[str]) -> None:
        """Take the table's columns that the user has neither mapped nor ignored, and those that the user has mapped."""
        self._names = canonical_names(unmapped)
        # A user who mapped one side of a preference, or one form of a label, has seen the others and left them out.
        mapped_names = [snake_case(column) for column in mapped]
        mapped_a_preference = any(_PREFERENCE.fullmatch(name) for name in mapped_names)
        mapped_a_label = any(name in _LABELS + _VERDICTS for name in mapped_names)

        self._preference_columns: list[str] = []
        self._checked_columns: list[str] = []
        for column, name in self._names.items():
            if _PREFERENCE.fullmatch(name) and not mapped_a_preference:
                self._preference_columns.append(column)
            if mapped_a_label and name in _LABELS + _VERDICTS:
                continue
            if name in _CHECKED_NAMES or _WEIGHT_OR_MASK.fullmatch(name):
                self._checked_columns.append(column)

    def refuse_preference_data(self, row: Row) -> None:
        """Raise `BadRow` if the row has a chosen or a rejected answer."""
        present = [column for column in self._preference_columns if not is_blank(row.get(column))]
        if not present:
            return
        columns = " and ".join(map(short_json, present))
        problem = f"this is a row of preference data, with {columns}, and SFT has one answer."
        chosen = next((column for column in present if self._names[column].startswith(_CHOSEN_PREFIXES)), None)
        if chosen is None:
            raise BadRow(f"{problem} To train on the rest, set ignore = {short_json(present)} under [data.columns].")
        prompt = self._first_column(row, (*_QUESTIONS, "conversations", "conversation", "messages", "input"))
        if prompt:
            mapping = _completion_mapping(prompt, chosen)
        elif isinstance(row[chosen], str):
            mapping = f"text = {short_json(chosen)}"
        else:
            mapping = f"messages = {short_json(chosen)}"
        raise BadRow(f"{problem} To train on the chosen one, set {mapping} under [data.columns].")

    def refuse_unused(self, row: Row, used: UsedContent, exempt: Collection[str]) -> None:
        """Raise `BadRow` if a column of the row affects training and is not `exempt`, as the used columns are."""
        for column in self._checked_columns:
            value = row.get(column)
            if column in exempt or is_blank(value):
                continue
            cell = _Cell(column, self._names[column], value)
            problem = _loss_problem(cell, used) or _content_problem(cell, used)
            if problem:
                raise BadRow(
                    f"the column {cell.quoted_column} {problem} "
                    f"To ignore it on purpose, set ignore = [{cell.quoted_column}] under [data.columns]."
                )

    def suggest_mapping(self, row: Row) -> str:
        """Return advice for a row that has no known shape."""
        token_column = self._first_column(row, ("input_ids", "segments"))
        if token_column:
            return f"Rows that bring their own tokens or masks, as in {short_json(token_column)}, are not supported."
        if "ground_truth" in str(row.get("reward_model")):
            return "These are tasks in verl's layout, with no answer to train. They are for the `dataset` environment."
        prompt = self._first_column(row, (*_QUESTIONS, "input", "inputs", "text", "sentence"))
        completion = self._first_column(row, (*_ANSWERS, *_LABELS, "text"), excluded=prompt)
        if prompt and len(row) == 1:
            return "It has a prompt, and no answer to train. Such tasks are for the `dataset` environment."
        if not prompt or not completion:
            return "Under [data.columns], set prompt and completion to the names of the columns that hold them."
        return f"Map other names under [data.columns], as in {_completion_mapping(prompt, completion)}."

    def _first_column(self, row: Row, names: Iterable[str], excluded: str | None = None) -> str | None:
        """Return the row's column for the first of the canonical `names` that it has."""
        column_of_name = {name: column for column, name in self._names.items() if column in row and column != excluded}
        return next((column_of_name[name] for name in names if name in column_of_name), None)


# Each `*_problem` function returns the rest of a sentence that starts with the column's name, or None if all is well.


def _loss_problem(cell: _Cell, used: UsedContent) -> str | None:
    """Describe a cell that says that the row, or some of its tokens, should not be trained as usual."""
    name = cell.name
    value = cell.value
    flag = as_flag(value)
    is_conversation = used.messages is not None
    advice = f"To skip the rows where it is false or 0, set train = {cell.quoted_column} under [data.columns]."
    if name in _VERDICTS and (is_conversation or name != "label"):
        if flag is not None:
            return f"may say that this row is a bad example, as in KTO data. {advice}"
        if name == "label" and not _VERDICT_WORDS.search(str(value)):
            return None
        return f"is {short_json(value)}, so it may say which rows are bad examples. Remove those rows."
    if name in _TRAIN_FLAGS and not isinstance(value, list):
        return f"says not to train this row. {advice}" if flag is False else None
    if name in _SKIP_FLAGS:
        return "says to train this row differently from the others. Remove such rows." if flag else None
    if name == "labels" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return None  # These are tags, and not the labels of tokens.

    is_token_labels = name == "labels" and (is_conversation or isinstance(value, list))
    if not (is_token_labels or name in _TRAIN_FLAGS or _WEIGHT_OR_MASK.fullmatch(name)):
        return None
    if name == "mask" and value in ("User", "user"):
        return None  # NeMo names the role that is not trained.
    if name != "mask" and flag is not None:
        return None if flag else f"gives this row no weight. {advice}"
    return (
        f"is {short_json(value)}, but weights and masks are not supported. "
        'A message is trained whole or not at all: mark it with "train": true or false.'
    )


def _content_problem(cell: _Cell, used: UsedContent) -> str | None:
    """Describe a cell that holds a part of the prompt, or of the answer, which the example lacks."""
    if cell.name in MEDIA_COLUMNS + OTHER_IMAGE_COLUMNS:
        if used.messages is None and "_" in cell.name:
            return None  # Beside a plain text, a column such as `video_url` says where the text is from.
        if cell.name in MEDIA_COLUMNS:
            return "holds video or audio, and only text and images are supported."
        return _would_be_left_out(f"images = {cell.quoted_column}")
    if used.messages is None:
        return _problem_beside_text(cell, used.text, used.column_of_field["text"])
    return _problem_beside_conversation(cell, used.messages, used.column_of_field)


def _problem_beside_text(cell: _Cell, text: str, text_column: str) -> str | None:
    if cell.name in _ANSWERS:
        # A one-word answer may be in the text by chance, so it counts as a copy only if the text ends with it.
        is_inside_text = is_repeated_in(cell.value, text) and not is_tag(cell.value)
        if is_inside_text or text.rstrip().endswith(str(cell.value)):
            return None
    if cell.name in _ANSWERS + _LABELS:
        return _would_be_left_out(_completion_mapping(text_column, cell.column))
    if cell.name not in PROMPT_COLUMNS and cell.name not in _QUESTIONS:
        return None
    if cell.name in TEMPLATE_COLUMNS or _is_copy_or_tag(cell, text):
        return None
    return _would_be_left_out(_completion_mapping(cell.column, text_column))


def _problem_beside_conversation(cell: _Cell, messages: list[Message], column_of_field: dict[str, str]) -> str | None:
    name = cell.name
    value = cell.value
    has_messages_shape = "messages" in column_of_field
    has_input = "input" in column_of_field
    ends_with_answer = messages[-1]["role"] == "assistant"
    if name in _ANSWERS:
        if has_messages_shape and not ends_with_answer:
            return _would_be_left_out(_completion_mapping(column_of_field["messages"], cell.column))
        return None
    if name in _REASONING:
        if is_tag(value) or is_repeated_in(value, _text_of_role(messages, "assistant")):
            return None
        return _would_be_left_out(f"reasoning = {cell.quoted_column}")
    if name in _QUESTIONS or name == "text":
        # Beside a conversation that is complete without it, such a column repeats the question or renders the whole.
        if (has_messages_shape and name != "instruction") or (name == "text" and has_input):
            return None
        first_paragraph = _text_of_role(messages, "user").partition("\n\n")[0]
        if is_repeated_in(first_paragraph, str(value)):
            return None
    elif name not in PROMPT_COLUMNS:
        return None

    is_document_list = name == "documents" and isinstance(value, list) and isinstance(value[0], dict)
    if name == "enable_thinking" or is_document_list:
        return _would_be_left_out(f"renderer.{name} = {cell.quoted_column}")
    prompt = messages[:-1] if ends_with_answer else messages
    if _is_copy_or_tag(cell, "\n".join(strings_in(prompt))):
        return None
    if name in (*HISTORY_COLUMNS, CHOICE_COLUMN) or not isinstance(value, str) or has_input:
        return "would be left out of the prompt. Write what it holds into the prompt or the messages."
    return _would_be_left_out(f"input = {cell.quoted_column}")


def _text_of_role(messages: list[Message], role: str) -> str:
    return "\n".join(strings_in([message for message in messages if message["role"] == role]))


def _is_copy_or_tag(cell: _Cell, prompt: str) -> bool:
    """Tell whether a cell only repeats `prompt`, or holds an id where it could have held context."""
    return is_repeated_in(cell.value, prompt) or (cell.name in TAG_OR_CONTEXT_COLUMNS and is_tag(cell.value))


def _completion_mapping(prompt_column: str, completion_column: str) -> str:
    return f"prompt = {short_json(prompt_column)} and completion = {short_json(completion_column)}"


def _would_be_left_out(mapping: str) -> str:
    return f"would be left out of what is trained. To use it, set {mapping} under [data.columns]."
