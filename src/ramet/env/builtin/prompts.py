"""Builds the prompt of a row of the built-in `dataset` environment from its columns.

Each column that is used has a role: prompt, answer, system, input, choices, tools or images. The config may name the
column for a role, and otherwise it is found by its usual name. A row is refused if another of its columns looks like a
part of the task, such as `context` or `options`, because the model would silently never see it.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ramet.data.column_names import (
    CHOICE_COLUMN,
    CONTEXT_COLUMNS,
    OTHER_IMAGE_COLUMNS,
    PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
    TAG_OR_CONTEXT_COLUMNS,
    TOOL_COLUMNS,
    adds_nothing_to_prompt,
    canonical_names,
    is_blank,
    is_repeated_in,
    is_tag,
    snake_case,
)
from ramet.data.conversations import IMAGE_COLUMNS, place_images
from ramet.data.messages import as_text, canonical_messages, holds_messages, with_system_prompt
from ramet.data.tools import canonical_tools
from ramet.data.values import BadRow, parse_cell, short_json
from ramet.env.builtin.config import DatasetArgs, DatasetColumns
from ramet.rollouts import Message, Task

VERL_ANSWER = "reward_model.ground_truth"
"""Where a dataset in the layout of the verl framework keeps its answer."""

DEFAULT_COLUMNS = {
    "prompt": ("prompt", "question", "problem"),
    "answer": ("answer", VERL_ANSWER),
    "images": IMAGE_COLUMNS,
}
"""The names under which a role's column is looked for, in order of preference."""

_DETECTED_COLUMNS = {"system": SYSTEM_COLUMNS, "input": ("input",), "tools": ("tools", "functions")}
"""The usual column names of further roles, which are looked for unless `columns.detect` is false."""

_QUESTION_COLUMNS = ("question", "problem")
"""Next to a `prompt` column that does not repeat it, such a column holds a part of the task."""
_INSTRUCTION_COLUMNS = ("instruction", "text")
"""Next to any prompt, such a column holds a part of the task, unless it is only a rendering of that prompt."""

_COLUMNS_BY_SUGGESTED_ROLE = {
    "choices": ("choices", "options", "endings"),
    "system": SYSTEM_COLUMNS,
    "tools": TOOL_COLUMNS,
    "images": OTHER_IMAGE_COLUMNS,
    "input": (*CONTEXT_COLUMNS, *_QUESTION_COLUMNS, *_INSTRUCTION_COLUMNS),
}
"""The role that an error message suggests for an unused column."""


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Return the column that has this name, or else another spelling of it, such as "System Prompt"."""
    columns = list(columns)
    if name in columns:
        return name
    return next((column for column in columns if snake_case(column) == snake_case(name)), None)


def cell_at(row: Task, path: str) -> Any:
    """Return the value of a column, or of a key inside one as in `reward_model.ground_truth`, or None if absent."""
    column = find_column(row, path)
    if column is not None:
        return row[column]
    outer_name, _, inner_path = path.partition(".")
    column = find_column(row, outer_name) if inner_path else None
    if column is None or is_blank(row[column]):
        return None
    outer = row[column]
    if isinstance(outer, str) and outer.lstrip().startswith("{"):
        outer = parse_cell(outer, f"the column {column!r}")
    return cell_at(outer, inner_path) if isinstance(outer, dict) else None


class PromptReader:
    """Knows which column of a table has which role, and builds each row's messages from them."""

    def __init__(self, args: DatasetArgs, columns: list[str], all_strings: bool = False) -> None:
        """Assign the roles. `all_strings` says that the file format has no types, as in CSV."""
        self._args = args
        self._all_strings = all_strings
        mentioned = {snake_case(column) for column in [*args.columns.named.values(), *args.columns.ignore]}
        unmentioned = [column for column in columns if snake_case(column) not in mentioned]
        self.paths = args.columns.named | _detect_roles(args.columns, unmentioned)
        """The column, or the dotted path, that holds each role."""

        unused = []
        if args.columns.detect:
            unused = [column for column in unmentioned if column not in self.paths.values()]
        prompt_related = _prompt_related_names(args.columns)
        self._suspect_columns = {
            column: name for column, name in canonical_names(unused).items() if name in prompt_related
        }
        """The unused columns that seem to belong in the prompt, each with its canonical name."""
        self._has_agent_column = "agent_name" in unused

    def ignore_redundant_input(self, rows: Iterable[Task]) -> None:
        """Stop using an `input` column that was found by its name, if every row's prompt already quotes it."""
        if "input" not in self.paths or self._args.columns.input is not None:
            return
        if all(adds_nothing_to_prompt(self.cell(row, "input"), self.cell(row, "prompt")) for row in rows):
            del self.paths["input"]

    def cell(self, row: Task, role: str) -> Any:
        """Return the row's value for a role, or None if it is missing or blank."""
        value = cell_at(row, self.paths[role]) if role in self.paths else None
        # A text such as "[]" counts as blank elsewhere, but it is a valid prompt or answer.
        if role in ("prompt", "answer") and isinstance(value, str) and value.strip():
            return value
        return None if is_blank(value) else value

    def required_cell(self, row: Task, role: str) -> Any:
        """Return the row's value for a role, or raise `BadRow` if it has none."""
        value = self.cell(row, role)
        if value is None:
            raise BadRow(f"{self.label(role)} is empty or missing in this row. Fill it in, or remove the row.")
        return value

    def label(self, role: str) -> str:
        """Return the words by which an error message refers to a role's column."""
        return f"the column {self.paths.get(role, role)!r}"

    def prompt(self, row: Task) -> str | list[Message]:
        """Return the prompt, followed by the row's input and choices. It is text or messages, as in the row."""
        value = self.required_cell(row, "prompt")
        label = self.label("prompt")
        if not holds_messages(value, self._all_strings):
            return self._with_input_and_choices(as_text(value, label), row)

        messages = canonical_messages(value, self.paths["prompt"])
        *earlier, last = messages
        if last["role"] == "assistant":
            raise BadRow(f"{label} ends with the assistant's message, which is the model's to write.")
        if any(message["role"] == "user" and is_blank(message["content"]) for message in messages):
            raise BadRow(f"{label} has a user's message with no content. Fill it in, or remove the row.")
        if isinstance(last["content"], str) and last["role"] == "user":
            last = last | {"content": self._with_input_and_choices(last["content"], row)}
        elif self._with_input_and_choices("", row):
            raise BadRow(
                "the prompt does not end with a user's text, so the row's input cannot be appended to it. "
                "Put the input into the prompt's messages."
            )
        return [*earlier, last]

    def messages(self, prompt: str | list[Message], row: Task, folder: Path | None) -> list[Message]:
        """Return the messages that the model is shown: `prompt` with the row's images and the system prompt.

        The paths of images are relative to `folder`.
        """
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = place_images(messages, self.cell(row, "images"), folder)
        row_system = self.cell(row, "system")
        config_system = self._args.system_prompt
        if row_system is not None:
            label = self.label("system")
            if config_system and config_system != row_system:
                raise BadRow(
                    f"{label} and env.args.system_prompt are two different system prompts. "
                    f'Leave out the setting, or set env.args.columns.ignore = ["{self.paths["system"]}"].'
                )
            messages = with_system_prompt(messages, as_text(row_system, label), label)
        if config_system:
            messages = with_system_prompt(messages, config_system, "`system_prompt`")
        return messages

    def tools(self, row: Task) -> list[dict[str, Any]]:
        """Return the row's tool schemas, in OpenAI's format."""
        return canonical_tools(self.cell(row, "tools"))

    def check_row(self, row: Task, folder: Path | None) -> None:
        """Raise `BadRow` if the row's prompt cannot be built, or would leave out a part of the task."""
        messages = self.messages(self.prompt(row), row, folder)
        self.tools(row)
        for column, name in self._suspect_columns.items():
            value = row.get(column)
            if is_blank(value) or (name in TAG_OR_CONTEXT_COLUMNS and is_tag(value)):
                continue
            if name in _INSTRUCTION_COLUMNS and is_repeated_in(self.cell(row, "prompt"), str(value)):
                continue
            if not adds_nothing_to_prompt(value, messages):
                raise BadRow(
                    f"the column {column!r} seems to belong in the prompt, and the model would not see it. "
                    f'{_advice_on_using(column, name)} To leave it out, set env.args.columns.ignore = ["{column}"].'
                )
        # verl's layout uses this column to ask for a tool loop.
        if self._has_agent_column and row.get("agent_name") not in (None, "", "single_turn_agent"):
            raise BadRow(
                f"the column 'agent_name' asks for the agent {short_json(row['agent_name'])}, "
                "but an episode of `dataset` is a single reply. "
                'Write an environment, or set env.args.columns.ignore = ["agent_name"].'
            )

    def _with_input_and_choices(self, text: str, row: Task) -> str:
        paragraphs = [text]
        row_input = self.cell(row, "input")
        if row_input is not None:
            items = row_input if isinstance(row_input, list) else [row_input]
            paragraphs += [as_text(item, self.label("input")) for item in items]
        choices = self.cell(row, "choices")
        if choices is not None:
            paragraphs.append(_format_choices(choices, self.cell(row, "answer"), self.label("choices")))
        return "\n\n".join(paragraphs)


def _detect_roles(config: DatasetColumns, columns: list[str]) -> dict[str, str]:
    """Find a column by its usual name for each role that the config leaves unset."""
    names_by_role = (DEFAULT_COLUMNS | _DETECTED_COLUMNS) if config.detect else DEFAULT_COLUMNS
    paths = {}
    for role, names in names_by_role.items():
        if getattr(config, role) is not None:
            continue
        for name in names:
            column = find_column(columns, name)
            if column or find_column(columns, name.partition(".")[0]):
                paths[role] = column or name
                break
    return paths


def _prompt_related_names(config: DatasetColumns) -> set[str]:
    """Return the canonical names of the columns that must not be left out of the prompt unnoticed."""
    names = {*PROMPT_COLUMNS, *_INSTRUCTION_COLUMNS}
    if config.prompt is None:
        names.update(_QUESTION_COLUMNS)
    if config.images is False:
        names.difference_update(OTHER_IMAGE_COLUMNS)
    return names


def _format_choices(choices: Any, answer: Any, label: str) -> str:
    """Write the choices one to a line. If they have no letters and the answer is a letter, they are given letters."""
    if isinstance(choices, str) and not choices.lstrip().startswith(("[", "{")):
        return choices
    choices = parse_cell(choices, label)
    if isinstance(choices, dict):
        is_arc_layout = choices.keys() == {"label", "text"}  # The ARC benchmark has two parallel lists.
        pairs = zip(choices["label"], choices["text"], strict=False) if is_arc_layout else choices.items()
        return "\n".join(f"{letter}. {as_text(text, label)}" for letter, text in pairs)

    texts = [as_text(choice, label) for choice in choices]
    if answer is None or str(answer) in texts or re.match(r"\(?A[).:]", texts[0]):
        return "\n".join(texts)
    if answer not in list(ascii_uppercase[: len(texts)]):
        raise BadRow(f"the answer {short_json(answer)} must be one of the choices in {label}, or its letter, from A.")
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))


def _advice_on_using(column: str, canonical_name: str) -> str:
    """Return a sentence that says how to get an unused column into the prompt."""
    if canonical_name != CHOICE_COLUMN:
        for role, names in _COLUMNS_BY_SUGGESTED_ROLE.items():
            if canonical_name in names:
                return f'To use it, set env.args.columns.{role} = "{column}".'
    return "To use it, put it into the prompt's text or messages."
