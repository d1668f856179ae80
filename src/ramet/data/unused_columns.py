"""Refusing a row with a column that bears on what is trained, and that the row's shape does not use."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ramet.data import column_names as names
from ramet.data.column_names import canonical_names, is_blank, is_repeated_in, is_tag, snake_case, strings_in
from ramet.data.messages import as_flag
from ramet.data.values import BadRow, Row, short_json
from ramet.rollouts import Message

_QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
_ANSWERS = ("completion", "output", "response", "answer", "reply", "target", "solution")
_LABELS = ("label", "labels", "label_text", "summary", "translation", "sentiment", "emotion", "intent", "class")
"""Beside a plain text, these are what the model should answer to it."""
_REASONING = (
    "reasoning",
    "reasoning_content",
    "thinking",
    "think",
    "thought",
    "cot",
    "complex_cot",
    "chain_of_thought",
)
_VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")
_VERDICT_IN_WORDS = re.compile(
    r"(?<![a-z])(un|in|dis|non)?(good|bad|poor|low|right|wrong|correct|desirable|chosen|reject|accept|prefer|pos|neg"
    r"|safe|harm|toxic|helpful|valid|like|pass|fail|thumbs|up|down|hallucinat)|^[^a-z]*$|^[nf]$",
    re.IGNORECASE,
)
"""A `label` that matches may judge the answer. Any other names a topic."""
_PREFERENCE = re.compile(
    r"(chosen|rejected|preferred|non_preferred)(_(response|messages|output|answer|completion)s?)?|response_[jk]"
)
_CHOSEN = ("chosen", "preferred", "response_j")
_ROW_SWITCHES = ("train", "training", "trainable", "loss")
_INVERTED_ROW_SWITCHES = ("masked", "skip", "ignore", "exclude", "train_on_input", "train_on_inputs")
_WEIGHT_OR_MASK = re.compile(
    r"((sample|example|row|loss|message|turn|token|train)_)?weights?|loss_scales?"
    r"|(?!attention_)(\w+_)?masks?|mask_\w+|train_on_\w+|\w+_to_train|train(able)?_(turns|messages|indices|details?)"
)
_LISTED = names.PROMPT_COLUMNS.union(
    _QUESTIONS, _ANSWERS, _LABELS, _REASONING, _VERDICTS, _ROW_SWITCHES, _INVERTED_ROW_SWITCHES, ["text"]
)


@dataclass(frozen=True)
class Reading:
    """What was made of a row."""

    columns: dict[str, str]
    """The column that each field was read from."""
    messages: list[Message] | None = None
    text: str = ""

    def said_by(self, *roles: str) -> str:
        """Join the text of those roles' messages. A plain text stands for every role."""
        if self.messages is None:
            return self.text
        return "\n".join(strings_in([message for message in self.messages if message["role"] in roles]))


class UnusedColumns:
    def __init__(self, columns: Collection[str], mapped: Collection[str]) -> None:
        """`columns` are those of the table that the user neither mapped nor ignored."""
        self._names = canonical_names(columns)
        mapped = [snake_case(column) for column in mapped]
        # Whoever maps one side of a preference, or one form of a label, has seen the others.
        has_chosen = any(map(_PREFERENCE.fullmatch, mapped))
        settled = _LABELS + _VERDICTS if any(name in _LABELS + _VERDICTS for name in mapped) else ()
        self._preferences = [
            column for column, name in self._names.items() if _PREFERENCE.fullmatch(name) and not has_chosen
        ]
        self._suspects = {
            column: name
            for column, name in self._names.items()
            if (name in _LISTED or _WEIGHT_OR_MASK.fullmatch(name)) and name not in settled
        }

    def refuse_preferences(self, row: Row) -> None:
        present = [column for column in self._preferences if not is_blank(row.get(column))]
        if not present:
            return
        chosen = next((column for column in present if self._names[column].startswith(_CHOSEN)), None)
        problem = (
            f"this is a row of preference data, with {' and '.join(map(short_json, present))}, and SFT has one answer."
        )
        if chosen is None:
            raise BadRow(f"{problem} To train on the rest, set ignore = {short_json(present)} under [data.columns].")
        prompt = self._first_of(row, (*_QUESTIONS, "conversations", "conversation", "messages", "input"))
        if prompt:
            mapping = f"prompt = {short_json(prompt)} and completion = {short_json(chosen)}"
        else:
            mapping = f"{'text' if isinstance(row[chosen], str) else 'messages'} = {short_json(chosen)}"
        raise BadRow(f"{problem} To train on the chosen one, set {mapping} under [data.columns].")

    def refuse_unused(self, row: Row, reading: Reading, passed: Collection[str]) -> None:
        """`passed` are the columns of the shapes that the user chose against."""
        for column, name in self._suspects.items():
            value = row.get(column)
            if column in reading.columns.values() or column in passed or is_blank(value):
                continue
            problem = _as_mark(column, name, value, reading) or _as_content(column, name, value, reading)
            if problem:
                raise BadRow(
                    f"the column {short_json(column)} {problem} "
                    f"To ignore it on purpose, set ignore = [{short_json(column)}] under [data.columns]."
                )

    def advice(self, row: Row) -> str:
        """Say what to write for a row that has no known shape."""
        if tokens := self._first_of(row, ("input_ids", "segments")):
            return f"Rows that bring their own tokens or masks, as in {short_json(tokens)}, are not supported."
        if "ground_truth" in str(row.get("reward_model")):
            return "These are tasks in verl's layout, with no answer to train. They are for the `dataset` environment."
        prompt = self._first_of(row, (*_QUESTIONS, "input", "inputs", "text", "sentence"))
        completion = self._first_of(row, (*_ANSWERS, *_LABELS, "text"), besides=prompt or "")
        if prompt and len(row) == 1:
            return "It has a prompt, and no answer to train. Such tasks are for the `dataset` environment."
        if not (prompt and completion):
            return "Under [data.columns], set prompt and completion to the names of the columns that hold them."
        mapping = f"prompt = {short_json(prompt)} and completion = {short_json(completion)}"
        return f"Map other names under [data.columns], as in {mapping}."

    def _first_of(self, row: Row, wanted: Iterable[str], besides: str = "") -> str | None:
        present = {name: column for column, name in self._names.items() if column in row and column != besides}
        return next((present[name] for name in wanted if name in present), None)


def _as_mark(column: str, name: str, value: Any, reading: Reading) -> str | None:
    """Say what is wrong, if the column tells which rows or tokens are trained, and it does not say all of them."""
    flag = as_flag(value)
    skipping = f"To skip the rows where it is false or 0, set train = {short_json(column)} under [data.columns]."
    if name in _VERDICTS and (reading.messages is not None or name != "label"):
        if flag is not None:
            return f"may say that this row is a bad example, as in KTO data. {skipping}"
        if name == "label" and not _VERDICT_IN_WORDS.search(str(value)):
            return None
        return f"is {short_json(value)}, so it may say which rows are bad examples. Remove those rows."
    if name in _ROW_SWITCHES and not isinstance(value, list):
        return f"says not to train this row. {skipping}" if flag is False else None
    if name in _INVERTED_ROW_SWITCHES:
        return "says to train this row differently from the others. Remove such rows." if flag else None
    if name == "labels" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return None  # These are tags.
    is_token_labels = name == "labels" and (reading.messages is not None or isinstance(value, list))
    if not (is_token_labels or name in _ROW_SWITCHES or _WEIGHT_OR_MASK.fullmatch(name)):
        return None
    if name == "mask" and value in ("User", "user"):
        return None  # NeMo names the role that is not trained.
    if name != "mask" and flag is not None:
        return None if flag else f"gives this row no weight. {skipping}"
    return (
        f"is {short_json(value)}, but weights and masks are not supported. "
        'A message is trained whole or not at all: mark it with "train": true or false.'
    )


def _as_content(column: str, name: str, value: Any, reading: Reading) -> str | None:
    """Say what is wrong, if the column holds a part of the prompt or of the answer that the example lacks."""
    if name in names.MEDIA_COLUMNS + names.OTHER_IMAGE_COLUMNS:
        if reading.messages is None and "_" in name:
            return None  # A path or a URL beside a plain text says where the text is from.
        if name in names.MEDIA_COLUMNS:
            return "holds video or audio, and only text and images are supported."
        return _left_out(f"images = {short_json(column)}")
    if reading.messages is None:
        return _beside_text(column, name, value, reading)
    return _beside_conversation(column, name, value, reading, reading.messages)


def _beside_text(column: str, name: str, value: Any, reading: Reading) -> str | None:
    text = short_json(reading.columns["text"])
    if name in _ANSWERS + _LABELS:
        # A short label is often a word of the text, too. A text that holds its answer ends with it.
        is_copy = is_repeated_in(value, reading.text) and name in _ANSWERS and not is_tag(value)
        is_copy = is_copy or (name in _ANSWERS and reading.text.rstrip().endswith(str(value)))
        return None if is_copy else _left_out(f"prompt = {text} and completion = {short_json(column)}")
    if name not in names.PROMPT_COLUMNS and name not in _QUESTIONS:
        return None
    if name in names.TEMPLATE_COLUMNS or _adds_nothing(name, value, reading.text):
        return None
    return _left_out(f"prompt = {short_json(column)} and completion = {text}")


def _beside_conversation(column: str, name: str, value: Any, reading: Reading, messages: list[Message]) -> str | None:
    is_whole = "messages" in reading.columns
    if name in _ANSWERS:
        if is_whole and messages[-1]["role"] != "assistant":
            return _left_out(
                f"prompt = {short_json(reading.columns['messages'])} and completion = {short_json(column)}"
            )
        return None
    if name in _REASONING:
        if is_tag(value) or is_repeated_in(value, reading.said_by("assistant")):
            return None
        return _left_out(f"reasoning = {short_json(column)}")
    if name in _QUESTIONS or name == "text":
        # Beside a conversation that is whole without it, such a column is its question again, or a rendering of it.
        if (is_whole and name != "instruction") or (name == "text" and "input" in reading.columns):
            return None
        if is_repeated_in(reading.said_by("user").partition("\n\n")[0], str(value)):
            return None
    elif name not in names.PROMPT_COLUMNS:
        return None
    if name == "enable_thinking" or (name == "documents" and isinstance(value, list) and isinstance(value[0], dict)):
        return _left_out(f"renderer.{name} = {short_json(column)}")
    earlier = Reading(reading.columns, messages[:-1] if messages[-1]["role"] == "assistant" else messages)
    if _adds_nothing(name, value, earlier.said_by("system", "developer", "user", "assistant", "tool")):
        return None
    if (
        name in (*names.HISTORY_COLUMNS, names.CHOICE_COLUMN)
        or not isinstance(value, str)
        or "input" in reading.columns
    ):
        return "would be left out of the prompt. Write what it holds into the prompt or the messages."
    return _left_out(f"input = {short_json(column)}")


def _adds_nothing(name: str, value: Any, prompt: str) -> bool:
    return is_repeated_in(value, prompt) or (name in names.TAG_OR_CONTEXT_COLUMNS and is_tag(value))


def _left_out(mapping: str) -> str:
    return f"would be left out of what is trained. To use it, set {mapping} under [data.columns]."
