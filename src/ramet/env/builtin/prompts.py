"""Builds the prompt of a `dataset` row from its columns, and refuses a row with a column that would be lost."""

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
from ramet.env.builtin.config import DatasetArgs
from ramet.rollouts import Message, Task

VERL_ANSWER = "reward_model.ground_truth"
USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem"),
    "answer": ("answer", VERL_ANSWER),
    "images": IMAGE_COLUMNS,
}
_DETECTED_COLUMNS = {"system": SYSTEM_COLUMNS, "input": ("input",), "tools": ("tools", "functions")}
_OTHER_QUESTIONS = ("question", "problem")
"""Beside a `prompt` that does not repeat it, such a column holds a part of the task."""
_OTHER_PARTS = ("instruction", "text")
"""These hold a part of the task beside any prompt, unless they are a rendering of that prompt."""
_CHOICES = re.compile(r"choices|options|endings")


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Find a column by its name, or else by another spelling of it."""
    columns = list(columns)
    if name in columns:
        return name
    return next((column for column in columns if snake_case(column) == snake_case(name)), None)


def cell_at(row: Task, path: str) -> Any:
    """Return the value of a column, or of a key inside one, as in `reward_model.ground_truth`. None if it is absent."""
    if (column := find_column(row, path)) is not None:
        return row[column]
    outer, _, rest = path.partition(".")
    if not rest or (column := find_column(row, outer)) is None or is_blank(row[column]):
        return None
    inner = row[column]
    if isinstance(inner, str) and inner.lstrip().startswith("{"):
        inner = parse_cell(inner, f"the column {column!r}")
    return cell_at(inner, rest) if isinstance(inner, dict) else None


class PromptReader:
    """Knows which of a table's columns plays which role."""

    def __init__(self, args: DatasetArgs, columns: list[str], all_strings: bool = False) -> None:
        self._args = args
        self._untyped = all_strings
        named = args.columns.named
        spoken_for = {snake_case(column) for column in [*named.values(), *args.columns.ignore]}
        free = [column for column in columns if snake_case(column) not in spoken_for]
        usual = USUAL_COLUMNS | (_DETECTED_COLUMNS if args.columns.detect else {})
        self.paths = dict(named)
        """By role, the column or the dotted path that holds it."""
        for role, names in usual.items():
            found = [name for name in names if find_column(free, name) or find_column(free, name.partition(".")[0])]
            if found and getattr(args.columns, role) is None:
                self.paths[role] = find_column(free, found[0]) or found[0]
        bearing = PROMPT_COLUMNS.union(_OTHER_PARTS, () if "prompt" in named else _OTHER_QUESTIONS)
        if args.columns.images is False:
            bearing -= set(OTHER_IMAGE_COLUMNS)
        unused = [column for column in free if column not in self.paths.values() and args.columns.detect]
        self._unused = {column: name for column, name in canonical_names(unused).items() if name in bearing}
        self._has_agents = "agent_name" in unused

    def pass_over_a_copied_input(self, rows: Iterable[Task]) -> None:
        """Stop using an `input` that was found by its name, if every row's prompt already quotes it."""
        if "input" not in self.paths or self._args.columns.input is not None:
            return
        if all(adds_nothing_to_prompt(self.cell(row, "input"), self.cell(row, "prompt")) for row in rows):
            del self.paths["input"]

    def cell(self, row: Task, role: str) -> Any:
        """Return what the row has for a role, or None if it has nothing."""
        value = cell_at(row, self.paths[role]) if role in self.paths else None
        is_text = role in ("prompt", "answer") and isinstance(value, str) and value.strip()  # it may be "[]"
        return None if is_blank(value) and not is_text else value

    def required_cell(self, row: Task, role: str) -> Any:
        value = self.cell(row, role)
        if value is None:
            raise BadRow(f"{self.label(role)} is empty or missing in this row. Fill it in, or remove the row.")
        return value

    def label(self, role: str) -> str:
        return f"the column {self.paths.get(role, role)!r}"

    def prompt(self, row: Task) -> str | list[Message]:
        """Return the prompt in the form that the row has, with its input and its choices."""
        value = self.required_cell(row, "prompt")
        if not holds_messages(value, self._untyped):
            return self._with_input(as_text(value, self.label("prompt")), row)
        *earlier, last = canonical_messages(value, self.paths["prompt"])
        if last["role"] == "assistant":
            raise BadRow(f"{self.label('prompt')} ends with the assistant's message, which is the model's to write.")
        if any(message["role"] == "user" and is_blank(message["content"]) for message in [*earlier, last]):
            raise BadRow(f"{self.label('prompt')} has a user's message with no content. Fill it in, or remove the row.")
        if isinstance(last["content"], str) and last["role"] == "user":
            last = last | {"content": self._with_input(last["content"], row)}
        elif self._with_input("", row):
            raise BadRow("the prompt does not end with a user's text, so the row's input has no place. Put it there.")
        return [*earlier, last]

    def messages(self, prompt: str | list[Message], row: Task, folder: Path | None) -> list[Message]:
        """Return all that the model is shown. `folder` is what the paths of images are relative to."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = place_images(messages, self.cell(row, "images"), folder)
        if (system := self.cell(row, "system")) is not None:
            if self._args.system_prompt and self._args.system_prompt != system:
                raise BadRow(
                    f"{self.label('system')} and env.args.system_prompt are two different system prompts. "
                    f'Leave out the setting, or set env.args.columns.ignore = ["{self.paths["system"]}"].'
                )
            messages = with_system_prompt(messages, as_text(system, self.label("system")), self.label("system"))
        if self._args.system_prompt:
            messages = with_system_prompt(messages, self._args.system_prompt, "`system_prompt`")
        return messages

    def tools(self, row: Task) -> list[dict[str, Any]]:
        return canonical_tools(self.cell(row, "tools"))

    def check_nothing_is_lost(self, row: Task, messages: list[Message]) -> None:
        """Raise `BadRow` if a column that bears on the prompt is not in it."""
        for column, name in self._unused.items():
            value = row.get(column)
            if is_blank(value) or (name in TAG_OR_CONTEXT_COLUMNS and is_tag(value)):
                continue
            if name in _OTHER_PARTS and is_repeated_in(self.cell(row, "prompt"), str(value)):
                continue
            if not adds_nothing_to_prompt(value, messages):
                raise BadRow(
                    f"the column {column!r} bears on the prompt, and the model would not see it. "
                    f'{_how_to_use(column, name)} To leave it out, set env.args.columns.ignore = ["{column}"].'
                )
        if self._has_agents and row.get("agent_name") not in (None, "", "single_turn_agent"):
            raise BadRow(
                f"the column 'agent_name' asks for the agent {short_json(row['agent_name'])}, "
                "and an episode of `dataset` is one reply. "
                'Write an environment, or set env.args.columns.ignore = ["agent_name"].'
            )

    def _with_input(self, text: str, row: Task) -> str:
        pieces = [text]
        value = self.cell(row, "input")
        if value is not None:
            items = value if isinstance(value, list) else [value]
            pieces += [as_text(item, self.label("input")) for item in items]
        if (choices := self.cell(row, "choices")) is not None:
            pieces.append(_listed_choices(choices, self.cell(row, "answer"), self.label("choices")))
        return "\n\n".join(pieces)


def _listed_choices(choices: Any, answer: Any, what: str) -> str:
    """Write one choice to a line. They get letters if they have none, and the answer is a letter."""
    if isinstance(choices, str) and not choices.lstrip().startswith(("[", "{")):
        return choices
    choices = parse_cell(choices, what)
    if isinstance(choices, dict):
        is_arc = choices.keys() == {"label", "text"}
        pairs = zip(choices["label"], choices["text"], strict=False) if is_arc else choices.items()
        return "\n".join(f"{label}. {as_text(text, what)}" for label, text in pairs)
    texts = [as_text(choice, what) for choice in choices]
    if answer is None or str(answer) in texts or re.match(r"\(?A[).:]", texts[0]):
        return "\n".join(texts)
    if answer not in list(ascii_uppercase[: len(texts)]):
        raise BadRow(f"the answer {short_json(answer)} must be one of the choices in {what}, or its letter, from A.")
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))


def _how_to_use(column: str, name: str) -> str:
    roles = {"system": SYSTEM_COLUMNS, "tools": TOOL_COLUMNS, "images": OTHER_IMAGE_COLUMNS}
    roles["input"] = (*CONTEXT_COLUMNS, *_OTHER_QUESTIONS, *_OTHER_PARTS)
    role = "choices" if _CHOICES.fullmatch(name) else next((role for role in roles if name in roles[role]), None)
    if role is None or name == CHOICE_COLUMN:
        return "To use it, put it into the prompt's text or messages."
    return f'To use it, set env.args.columns.{role} = "{column}".'
