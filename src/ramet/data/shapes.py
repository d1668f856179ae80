"""Tells which shape a row has, and turns it into an example."""

import math
from dataclasses import dataclass, field
from typing import Any

from ramet.data.column_names import (
    HISTORY_COLUMNS,
    OTHER_IMAGE_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    adds_nothing_to_prompt,
    snake_case,
)
from ramet.data.config import ColumnsConfig
from ramet.data.conversations import IMAGE_COLUMNS, ConversationBuilder
from ramet.data.messages import as_flag, as_text
from ramet.data.rows import Rows
from ramet.data.splits import refuse_mixed_splits
from ramet.data.unused_columns import Reading, UnusedColumns
from ramet.data.values import BadRow, Row, errors_at, fold_case, parse_cell, short_json
from ramet.errors import UserError
from ramet.rollouts import Message


@dataclass(frozen=True)
class SFTExample:
    """One of `messages`, `text` and `token_ids` is set."""

    location: str
    """`file:line`."""
    messages: list[Message] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    """Of fake data."""
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    trained: bool = True
    """False where the column that `columns.train` names says to skip the row."""


_SHAPES = (("messages",), ("prompt", "completion"), ("instruction", "output"), ("text",))
"""The fields that each shape needs."""
_USUAL_COLUMNS = {name: (name,) for shape in _SHAPES for name in shape} | {
    "messages": ("messages", "conversations", "conversation"),
    "input": ("input",),
    "history": ("history",),
    "system": ("system",),
    "images": IMAGE_COLUMNS,
    "tools": ("tools", "tool_defs"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_DETECTED_COLUMNS = {"system": SYSTEM_COLUMNS, "history": HISTORY_COLUMNS, "tools": TOOL_COLUMNS}
"""With `columns.detect`, these take the place of the usual ones."""


def expected_columns(config: ColumnsConfig) -> list[str]:
    """Those of which a table that we can read has at least one."""
    named = _named_columns(config)
    shapes = _allowed_shapes(named)
    return [*named.values(), *(column for shape in shapes for name in shape for column in _USUAL_COLUMNS[name])]


def _named_columns(config: ColumnsConfig) -> dict[str, str]:
    return {name: column for name, column in config if isinstance(column, str)}


def _allowed_shapes(named: dict[str, str]) -> list[tuple[str, ...]]:
    """Naming a shape's column chooses that shape."""
    return [shape for shape in _SHAPES if named.keys() & shape] or list(_SHAPES)


class ExampleReader:
    """Reads one table's rows, which may differ in shape."""

    def __init__(self, rows: Rows, config: ColumnsConfig) -> None:
        self.rows = rows
        self._detect = config.detect
        self._ignored = {snake_case(name) for name in config.ignore}
        self._named = _named_columns(config)
        self._shapes = _allowed_shapes(self._named)
        self._columns = {name: self._find_named(column, name) for name, column in self._named.items()}
        if config.images is False:
            self._columns["images"] = []
            self._ignored.update(OTHER_IMAGE_COLUMNS)
        self._arguments = {
            name: self._find_named(column, f"renderer.{name}") for name, column in config.renderer.items()
        }
        mapped = {column for found in (*self._columns.values(), *self._arguments.values()) for column in found}
        free = [column for column in rows.columns if column not in mapped and snake_case(column) not in self._ignored]
        spelling = snake_case if config.detect else fold_case
        for name, usual in (_USUAL_COLUMNS | (_DETECTED_COLUMNS if config.detect else {})).items():
            self._columns.setdefault(name, [column for column in free if spelling(column) in usual])
        self._arguments.setdefault("reasoning_effort", [one for one in free if fold_case(one) == "reasoning_effort"])
        if config.detect:
            refuse_mixed_splits(rows, config.ignore)
            self._pass_over_a_copied_input()
        self._builder = ConversationBuilder(rows, self._columns, config.detect, self._ignored)
        self._unused = UnusedColumns(free, mapped)
        # Naming one shape's column is a choice against the others. An instruction may still belong in the prompt.
        against = {name for shape in _SHAPES if shape not in self._shapes for name in shape} - {"instruction", "text"}
        self._passed = {column for name in against for column in self._columns[name]}

    def example(self, index: int, row: Row) -> SFTExample:
        location = self.rows.location(index)
        with errors_at(location):
            fields = self._pick(row, self._columns)
            if "train" in self._named and not self._is_trained(fields):
                return SFTExample(location, text="", trained=False)
            if self._detect:
                self._unused.refuse_preferences(row)
            shape = self._shape(fields, row)
            used = self._used_fields(shape, fields)
            if shape == ("text",):
                if fields.get("images"):
                    raise BadRow(
                        "plain text cannot have an image. Make it a completion, or set columns.images = false."
                    )
                example = SFTExample(location, text=as_text(used["text"], self._label("text")))
            else:
                messages = self._builder.messages(shape, used)
                tools = self._builder.tools(used.get("tools"), messages)
                example = SFTExample(location, messages, tools=tools, template_args=self._template_args(used, row))
            if self._detect:
                self._refuse_unused(row, used, example)
            return example

    def _pass_over_a_copied_input(self) -> None:
        """One short input may be inside its prompt by chance, but not that of every row."""
        inputs = self._columns["input"]
        prompts = self._columns["prompt"]
        is_alpaca = self._columns["output"] and ("instruction", "output") in self._shapes
        if "input" in self._named or is_alpaca or not (inputs and prompts) or len(self.rows) == 1:
            return
        if all(adds_nothing_to_prompt(row.get(inputs[0]), row.get(prompts[0])) for row in self.rows):
            self._columns["input"] = []

    def _is_trained(self, fields: dict[str, Any]) -> bool:
        flag = as_flag(fields.get("train"))
        if flag is None:
            raise BadRow(
                f"{self._label('train')} must be true, false, 1 or 0, but is {short_json(fields.get('train'))}."
            )
        return flag

    def _used_fields(self, shape: tuple[str, ...], fields: dict[str, Any]) -> dict[str, Any]:
        """Keep the fields that this shape has a place for."""
        names = set(shape)
        if shape != ("text",):
            names |= {"system", "tools", "images", "reasoning", "chat_template_kwargs"}
        if shape == ("instruction", "output") or (shape == ("prompt", "completion") and self._detect):
            names |= {"input", "history"}
        if shape == ("messages",) and self._detect and "input" in self._named:
            names.add("input")
        homeless = sorted({"system", "tools", "input", "reasoning"} & fields.keys() & self._named.keys())
        if shape == ("text",) and homeless and self._detect:
            raise BadRow(f"plain text has no place for {self._label(homeless[0])}. Map the text as a completion.")
        return {name: value for name, value in fields.items() if name in names}

    def _refuse_unused(self, row: Row, used: dict[str, Any], example: SFTExample) -> None:
        columns = {name: next(one for one in self._columns[name] if row.get(one) == used[name]) for name in used}
        copies = {column for name in used for column in self._columns[name]}
        reading = Reading(columns, example.messages, example.text or "")
        self._unused.refuse_unused(row, reading, self._passed | copies)

    def _find_named(self, column: str, key: str) -> list[str]:
        if column in self.rows.columns:
            return [column]
        if found := [other for other in self.rows.columns if fold_case(other) == fold_case(column)]:
            return found
        raise UserError(
            f"{self.rows.name}: `columns.{key}` is {column!r}, but there is no such column. "
            f"The columns are: {_listed(self.rows.columns)}."
        )

    def _label(self, name: str) -> str:
        return self._builder.label(name)

    def _pick(self, row: Row, columns: dict[str, list[str]]) -> dict[str, Any]:
        """The values that this row has, by our names for them."""
        picked = {}
        for name, candidates in columns.items():
            present = [column for column in candidates if not self._is_missing(row.get(column))]
            if any(row[column] != row[present[0]] for column in present[1:]):
                is_key = name in ColumnsConfig.model_fields
                choice = f"{name} = {short_json(present[0])}" if is_key else f"ignore = {short_json(present[1:])}"
                raise BadRow(
                    f"the columns {_listed(present)} could each be the {name}. "
                    f"Choose one under [data.columns], as in {choice}."
                )
            if present:
                picked[name] = row[present[0]]
        return picked

    def _is_missing(self, value: Any) -> bool:
        """pandas writes NaN for a missing value."""
        return (
            value is None or (self.rows.all_strings and value == "") or (isinstance(value, float) and math.isnan(value))
        )

    def _shape(self, fields: dict[str, Any], row: Row) -> tuple[str, ...]:
        begun = [shape for shape in self._shapes if fields.keys() & shape]
        if len(begun) > 1 and ("text",) in begun:
            begun.remove(("text",))  # beside a conversation, it is that conversation in some model's template
        whole = [shape for shape in begun if fields.keys() >= set(shape)]
        if len(whole) == 1:
            return whole[0]
        found = f"Its columns are: {_listed(list(row))}."
        if whole:
            options = " and as ".join(" + ".join(shape) for shape in whole)
            choice = f'{whole[0][0]} = "{self._columns[whole[0][0]][0]}"'
            raise BadRow(f"this row can be read as {options}. {found} Choose under [data.columns], as in {choice}.")
        for shape in begun or [shape for shape in self._shapes if self._columns[shape[0]] & row.keys()]:
            if all(self._columns[name] for name in shape):
                empty = next(name for name in shape if name not in fields)
                raise BadRow(f"{self._label(empty)} is empty or missing in this row. Fill it in, or remove the row.")
        raise BadRow(
            f"this row has no known shape. {found} A row needs messages, prompt + completion, conversations "
            f"(ShareGPT), instruction + output (Alpaca) or text. {self._unused.advice(row)}"
        )

    def _template_args(self, fields: dict[str, Any], row: Row) -> dict[str, Any]:
        together = parse_cell(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(together, dict):
            raise BadRow(f"chat_template_kwargs must be an object, but is {short_json(together)}.")
        arguments = self._pick(row, self._arguments)
        if self.rows.all_strings:  # to a template, the string "false" is true
            arguments = {
                name: {"true": True, "false": False}.get(fold_case(cell), cell) for name, cell in arguments.items()
            }
        return together | arguments


def _listed(columns: list[str]) -> str:
    return (", ".join(map(short_json, columns[:20])) + (", ..." if len(columns) > 20 else "")) or "none"
