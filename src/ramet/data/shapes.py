"""Turns a row into an `SFTExample`.

A row has one of four *shapes*: a list of messages, a prompt and a completion, Alpaca's instruction and output, or plain
text. `ExampleReader` first matches a table's columns to *fields*, which are our names for what a column holds, such as
`prompt` or `tools`. For each row it then finds the shape, has `conversations` assemble the messages, and has
`unused_columns` check that nothing of importance was left out.
"""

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
from ramet.data.conversations import (
    ALPACA_SHAPE,
    COMPLETION_SHAPE,
    IMAGE_COLUMNS,
    MESSAGES_SHAPE,
    TEXT_SHAPE,
    ConversationBuilder,
    Shape,
)
from ramet.data.messages import as_flag, as_text
from ramet.data.rows import Rows
from ramet.data.splits import refuse_mixed_splits
from ramet.data.unused_columns import UnusedColumns, UsedContent
from ramet.data.values import BadRow, Row, errors_at, fold_case, parse_cell, short_json
from ramet.errors import UserError
from ramet.rollouts import Message

_SHAPES = (MESSAGES_SHAPE, COMPLETION_SHAPE, ALPACA_SHAPE, TEXT_SHAPE)
_DEFAULT_COLUMNS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "instruction": ("instruction",),
    "output": ("output",),
    "text": ("text",),
    "input": ("input",),
    "history": ("history",),
    "system": ("system",),
    "images": IMAGE_COLUMNS,
    "tools": ("tools", "tool_defs"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
"""Maps each field to the columns that it is read from, unless the user maps it to another."""
_DETECTED_COLUMNS = {"system": SYSTEM_COLUMNS, "history": HISTORY_COLUMNS, "tools": TOOL_COLUMNS}
"""With `columns.detect`, these longer lists replace the default ones."""
_MAX_COLUMNS_IN_MESSAGE = 20


@dataclass(frozen=True)
class SFTExample:
    """One row of SFT data, ready to be tokenized. Exactly one of `messages`, `text` and `token_ids` is set."""

    location: str
    """Where the row is, as `file:line`."""
    messages: list[Message] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    """The random tokens of a row of fake data."""
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    trained: bool = True
    """Whether to train on the row. The column that `columns.train` names can say to skip it."""


def expected_columns(config: ColumnsConfig) -> list[str]:
    """Return the columns that an example may be read from. A usable table has at least one of them."""
    mapping = _user_mapping(config)
    columns = list(mapping.values())
    for shape in _allowed_shapes(mapping):
        for name in shape:
            columns += _DEFAULT_COLUMNS[name]
    return columns


def _user_mapping(config: ColumnsConfig) -> dict[str, str]:
    """Return the column of each field that the user mapped under `[data.columns]`."""
    return {name: column for name, column in config if isinstance(column, str)}


def _allowed_shapes(mapping: dict[str, str]) -> list[Shape]:
    """Return the shapes that a row may have. Mapping a field of a shape chooses that shape."""
    return [shape for shape in _SHAPES if mapping.keys() & shape] or list(_SHAPES)


class ExampleReader:
    """Converts the rows of one table to examples. The rows may differ in shape."""

    def __init__(self, rows: Rows, config: ColumnsConfig) -> None:
        self.rows = rows
        self._detect = config.detect
        self._mapping = _user_mapping(config)
        self._shapes = _allowed_shapes(self._mapping)
        ignored = {snake_case(name) for name in config.ignore}

        # Each field, and each argument of the chat template, has a list of the columns that may hold it.
        self._columns = {name: self._find_column(column, name) for name, column in self._mapping.items()}
        self._argument_columns = {
            name: self._find_column(column, f"renderer.{name}") for name, column in config.renderer.items()
        }
        if config.images is False:
            self._columns["images"] = []
            ignored.update(OTHER_IMAGE_COLUMNS)
        mapped = set().union(*self._columns.values(), *self._argument_columns.values())
        unmapped = [column for column in rows.columns if column not in mapped and snake_case(column) not in ignored]
        self._add_default_columns(unmapped)

        if config.detect:
            refuse_mixed_splits(rows, config.ignore)
            if self._every_prompt_contains_its_input():
                self._columns["input"] = []
        self._builder = ConversationBuilder(rows, self._columns, config.detect, ignored)
        self._unused_columns = UnusedColumns(unmapped, mapped)
        self._declined_columns = self._columns_of_other_shapes()

    def example(self, index: int, row: Row) -> SFTExample:
        """Convert `row`, which is the table's row at `index`. Raise `UserError` if it cannot be used."""
        location = self.rows.location(index)
        with errors_at(location):
            fields = self._read_cells(row, self._columns)
            if "train" in self._mapping and not self._is_trained(fields):
                return SFTExample(location, text="", trained=False)
            if self._detect:
                self._unused_columns.refuse_preference_data(row)
            shape = self._find_shape(fields, row)
            used_fields = self._fields_used_by(shape, fields)
            if shape == TEXT_SHAPE:
                if fields.get("images"):
                    raise BadRow(
                        "plain text cannot have an image. Make it a completion, or set columns.images = false."
                    )
                example = SFTExample(location, text=as_text(used_fields["text"], self._builder.label("text")))
            else:
                messages = self._builder.messages(shape, used_fields)
                tools = self._builder.tools(used_fields.get("tools"), messages)
                template_args = self._template_args(used_fields, row)
                example = SFTExample(location, messages, tools=tools, template_args=template_args)
            if self._detect:
                self._refuse_unused_columns(row, used_fields, example)
            return example

    def _find_column(self, column: str, key: str) -> list[str]:
        """Return the column that the setting `columns.<key>` names, or else those that differ from it only in case."""
        if column in self.rows.columns:
            return [column]
        matches = [other for other in self.rows.columns if fold_case(other) == fold_case(column)]
        if not matches:
            raise UserError(
                f"{self.rows.name}: `columns.{key}` is {column!r}, but there is no such column. "
                f"The columns are: {_join_columns(self.rows.columns)}."
            )
        return matches

    def _add_default_columns(self, unmapped: list[str]) -> None:
        """Give each field that the user did not map the columns that have one of its usual names."""
        normalize = snake_case if self._detect else fold_case
        defaults = (_DEFAULT_COLUMNS | _DETECTED_COLUMNS) if self._detect else _DEFAULT_COLUMNS
        for name, usual_names in defaults.items():
            self._columns.setdefault(name, [column for column in unmapped if normalize(column) in usual_names])
        effort_columns = [column for column in unmapped if fold_case(column) == "reasoning_effort"]
        self._argument_columns.setdefault("reasoning_effort", effort_columns)

    def _every_prompt_contains_its_input(self) -> bool:
        """Tell whether the `input` column is only a copy. One short input may match by chance, but not all of them."""
        inputs = self._columns["input"]
        prompts = self._columns["prompt"]
        is_alpaca = self._columns["output"] and ALPACA_SHAPE in self._shapes
        if "input" in self._mapping or is_alpaca or not inputs or not prompts or len(self.rows) == 1:
            return False
        return all(adds_nothing_to_prompt(row.get(inputs[0]), row.get(prompts[0])) for row in self.rows)

    def _columns_of_other_shapes(self) -> set[str]:
        """Return the columns that the user declined by choosing a shape, and that are therefore not refused."""
        columns: set[str] = set()
        for shape in _SHAPES:
            if shape in self._shapes:
                continue
            for name in shape:
                if name not in ("instruction", "text"):  # These may still belong in the prompt.
                    columns.update(self._columns[name])
        return columns

    def _read_cells(self, row: Row, columns: dict[str, list[str]]) -> dict[str, Any]:
        """Return the row's cell for each name in `columns`, leaving out the names for which it has none."""
        cells = {}
        for name, candidates in columns.items():
            present = [column for column in candidates if not self._is_missing(row.get(column))]
            if not present:
                continue
            first, *others = present
            if any(row[column] != row[first] for column in others):
                is_setting = name in ColumnsConfig.model_fields
                choice = f"{name} = {short_json(first)}" if is_setting else f"ignore = {short_json(others)}"
                raise BadRow(
                    f"the columns {_join_columns(present)} could each be the {name}. "
                    f"Choose one under [data.columns], as in {choice}."
                )
            cells[name] = row[first]
        return cells

    def _is_missing(self, cell: Any) -> bool:
        """Tell whether a cell is null, empty in a CSV file, or the NaN that pandas writes for a missing value."""
        if isinstance(cell, float):
            return math.isnan(cell)
        return cell is None or (self.rows.all_strings and cell == "")

    def _is_trained(self, fields: dict[str, Any]) -> bool:
        cell = fields.get("train")
        flag = as_flag(cell)
        if flag is None:
            raise BadRow(f"{self._builder.label('train')} must be true, false, 1 or 0, but is {short_json(cell)}.")
        return flag

    def _find_shape(self, fields: dict[str, Any], row: Row) -> Shape:
        """Return the one shape whose fields the row has. Refuse a row that fits no shape, or several."""
        partial_shapes = [shape for shape in self._shapes if fields.keys() & shape]
        if len(partial_shapes) > 1 and TEXT_SHAPE in partial_shapes:
            partial_shapes.remove(TEXT_SHAPE)  # Beside a conversation, `text` is a rendering of that conversation.
        complete_shapes = [shape for shape in partial_shapes if fields.keys() >= set(shape)]
        if len(complete_shapes) == 1:
            return complete_shapes[0]

        row_columns = f"Its columns are: {_join_columns(list(row))}."
        if complete_shapes:
            readings = " and as ".join(" + ".join(shape) for shape in complete_shapes)
            name = complete_shapes[0][0]
            raise BadRow(
                f"this row can be read as {readings}. {row_columns} "
                f'Choose under [data.columns], as in {name} = "{self._columns[name][0]}".'
            )
        if not partial_shapes:  # The row may have a shape's columns, and nothing in them.
            partial_shapes = [shape for shape in self._shapes if self._columns[shape[0]] & row.keys()]
        for shape in partial_shapes:
            if all(self._columns[name] for name in shape):
                label = self._builder.label(next(name for name in shape if name not in fields))
                raise BadRow(f"{label} is empty or missing in this row. Fill it in, or remove the row.")
        raise BadRow(
            f"this row has no known shape. {row_columns} A row needs messages, prompt + completion, conversations "
            f"(ShareGPT), instruction + output (Alpaca) or text. {self._unused_columns.suggest_mapping(row)}"
        )

    def _fields_used_by(self, shape: Shape, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that `shape` has a place for."""
        names = set(shape)
        if shape != TEXT_SHAPE:
            names |= {"system", "tools", "images", "reasoning", "chat_template_kwargs"}
        if shape == ALPACA_SHAPE or (shape == COMPLETION_SHAPE and self._detect):
            names |= {"input", "history"}
        if shape == MESSAGES_SHAPE and self._detect and "input" in self._mapping:
            names.add("input")
        if shape == TEXT_SHAPE and self._detect:
            for name in ("input", "reasoning", "system", "tools"):
                if name in fields and name in self._mapping:
                    label = self._builder.label(name)
                    raise BadRow(f"plain text has no place for {label}. Map the text as a completion.")
        return {name: cell for name, cell in fields.items() if name in names}

    def _template_args(self, fields: dict[str, Any], row: Row) -> dict[str, Any]:
        """Return the row's arguments for the chat template. A mapped column overrides `chat_template_kwargs`."""
        kwargs = parse_cell(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(kwargs, dict):
            raise BadRow(f"chat_template_kwargs must be an object, but is {short_json(kwargs)}.")
        arguments = self._read_cells(row, self._argument_columns)
        if self.rows.all_strings:  # A template would take the string "false" for true.
            booleans = {"true": True, "false": False}
            arguments = {name: booleans.get(fold_case(cell), cell) for name, cell in arguments.items()}
        return kwargs | arguments

    def _refuse_unused_columns(self, row: Row, used_fields: dict[str, Any], example: SFTExample) -> None:
        column_of_field = {}
        exempt = set(self._declined_columns)
        for name, cell in used_fields.items():
            column_of_field[name] = next(column for column in self._columns[name] if row.get(column) == cell)
            exempt.update(self._columns[name])
        used = UsedContent(column_of_field, example.messages, example.text or "")
        self._unused_columns.refuse_unused(row, used, exempt)


def _join_columns(columns: list[str]) -> str:
    """List the first few columns, for a message."""
    if not columns:
        return "none"
    text = ", ".join(map(short_json, columns[:_MAX_COLUMNS_IN_MESSAGE]))
    return f"{text}, ..." if len(columns) > _MAX_COLUMNS_IN_MESSAGE else text
