"""The names that datasets give to columns which belong in a prompt, and tests of whether such a cell adds anything.

Silently dropping a `context` or `system_prompt` column would train the model on a question that it cannot answer. So
SFT (`unused_columns`) and the `dataset` environment either use or refuse a column that is listed here. A column with
any other name is taken for metadata.
"""

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

SYSTEM_COLUMNS = (
    *("system", "system_prompt", "system_message", "system_instruction", "system_instructions"),
    *("system_msg", "sys_prompt", "sys_message", "sys_msg"),
)
CHOICE_COLUMN = "option"
"""`canonical_names` gives this name to each column of a multiple-choice table that has one column per choice."""
TAG_OR_CONTEXT_COLUMNS = (
    *("article", "body", "document", "documents", "paragraph", "story"),
    *("background", "evidence", "knowledge", "premise", "scenario", "schema", "table"),
)
"""These hold context in some datasets, and only an id or a file's name in others. `is_tag` tells the two apart."""
CONTEXT_COLUMNS = (
    *("input", "inputs", "input_text", "user_input", "instructions"),
    *("context", "contexts", "retrieved_context", "retrieved_contexts", "sql_context"),
    *("passage", "passages", "paragraphs", "choices", "options", "starter_code"),
    *("endings", CHOICE_COLUMN),
    *TAG_OR_CONTEXT_COLUMNS,
)
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history", "dialogue_history", "dialog_history")
TOOL_COLUMNS = (
    *("tools", "tool_defs", "functions"),
    *("available_tools", "tool_definitions", "tool_schemas", "function_definitions"),
)
OTHER_IMAGE_COLUMNS = (
    *("img", "imgs", "image_file", "image_files", "image_path", "image_paths", "img_path"),
    *("image_url", "image_urls", "img_url", "image_base64"),
)
"""These columns are read as images only if `columns.images` names them. `image` and `images` need no mapping."""
MEDIA_COLUMNS = tuple(
    f"{medium}{ending}"
    for medium in ("video", "audio")
    for ending in ("", "s", "_file", "_files", "_path", "_paths", "_url", "_urls")
)
TEMPLATE_COLUMNS = ("chat_template_kwargs", "enable_thinking")
PROMPT_COLUMNS = frozenset(
    SYSTEM_COLUMNS
    + CONTEXT_COLUMNS
    + HISTORY_COLUMNS
    + TOOL_COLUMNS
    + OTHER_IMAGE_COLUMNS
    + MEDIA_COLUMNS
    + TEMPLATE_COLUMNS
)

_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])")
_NUMBERED_CHOICE = re.compile(r"(option|choice|ending)_?[a-j\d]|op[a-e]")
_QUALIFIED_CONTEXT = re.compile(
    r"((additional|extra|given|input|rag|reference|relevant|retrieved|source|supporting|task|user)_)?"
    r"(article|background|context|document|passage)s?(_(content|info|information|str|text))?|source_text"
)


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    """Spell a column or a key in snake case, so that `System Prompt` and `systemPrompt` become `system_prompt`."""
    return _WORD_BREAK.sub("_", name.strip()).casefold()


def canonical_names(columns: Collection[str]) -> dict[str, str]:
    """Map each of a table's columns to the name that the lists above use for it, or else to its own in snake case."""
    names = {column: snake_case(column) for column in columns}
    has_lettered_choices = {"A", "B", "C"} <= names.keys()
    for column, name in names.items():
        if _NUMBERED_CHOICE.fullmatch(name) or (has_lettered_choices and re.fullmatch("[A-J]", column)):
            names[column] = CHOICE_COLUMN
        elif name not in PROMPT_COLUMNS and _QUALIFIED_CONTEXT.fullmatch(name):
            names[column] = "document"
        elif name == "knowledge" and "task_category" in names:
            # In the Magpie datasets, this column describes the task and is not a part of it.
            names[column] = "required_knowledge"
    return names


def is_blank(value: Any) -> bool:
    """Tell whether a cell holds nothing. That includes the NaN that pandas writes, and `[]` as text in a CSV file."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list | dict):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_tag(value: Any) -> bool:
    """Tell whether a cell is a number, a flag or a single word, and so is not prose."""
    if isinstance(value, str):
        return value.isascii() and len(value.split()) == 1
    return not isinstance(value, list | dict)


def is_repeated_in(value: Any, text: str) -> bool:
    """Tell whether `text` already contains every string of a cell, so that the cell is only a copy."""
    strings = list(strings_in(value))
    return bool(strings) and all(string.strip() in text for string in strings)


def adds_nothing_to_prompt(value: Any, prompt: Any) -> bool:
    """Tell whether a cell is blank or is already part of `prompt`, which may be a text or messages."""
    return is_blank(value) or is_repeated_in(value, "\n".join(strings_in(prompt)))


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings at any depth of a cell, except for the roles of messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([item for key, item in value.items() if key not in ("role", "from")])
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)
