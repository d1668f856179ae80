"""The config tables that say which data to read, and how.

`DataConfig` is SFT's `[data]` table. `ReaderConfig` and `Files` are shared with the built-in `dataset` environment.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ramet.options import Location, Marker, Options

Files = list[str] | dict[str, list[str]]
"""The `files` setting holds paths or glob patterns inside a folder: one list, or a list for each split."""

MAX_PROBABILITY_RATIO = 10**6
"""The largest of a mixture's `probabilities` may be at most this many times the smallest.

An epoch lasts until the rarest part is used up, and its order is held in memory, so a larger ratio would not fit.
"""


class ReaderConfig(Options):
    """Settings for a file that can be read in more than one way. The error for such a file names the key to set."""

    table: str | None = None
    """Read the rows from this sheet of a workbook, or from this key of a JSON object."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """Cut a `.txt` file into rows of this size. By default a row is a line, unless the file holds JSON or a table."""
    quotes: bool | None = None
    """Say whether `"` encloses cells in CSV and TSV or is text. By default it encloses them, and an ambiguous TSV file
    is refused."""
    keep_crlf: bool = False
    """Keep the carriage returns inside the cells of CSV, TSV and workbooks. By default a line break is `\\n`."""
    trust_arrow: bool = False
    """Take values as Arrow holds them, even where it may have changed a number or lost a null."""


class ColumnsConfig(Options):
    """Maps the fields of an example to columns. By default a field is read from the column of the same name."""

    messages: str | None = None
    """Read a whole conversation, in OpenAI's or ShareGPT's form, from this column. The default is `messages` or
    `conversations`."""
    prompt: str | None = None
    """Read the user's text, or the messages of a prompt, from this column."""
    completion: str | None = None
    """Read the assistant's text, or the messages that follow the prompt, from this column."""
    instruction: str | None = None
    """Read the task of an Alpaca row from this column."""
    input: str | None = None
    """Add the text of this column, such as a context, to the instruction or prompt after a blank line."""
    output: str | None = None
    """Read the answer of an Alpaca row from this column."""
    text: str | None = None
    """Read plain text, which is trained without a chat template, from this column."""
    system: str | None = None
    """Put the system prompt in this column before the conversation."""
    tools: str | None = None
    """Read the tools that the assistant may call from this column."""
    images: str | Literal[False] | None = None
    """Read an image, or a list of images, from this column. `false` ignores a column called `image` or `images`."""
    reasoning: str | None = None
    """Read the reasoning that comes before the assistant's last answer from this column."""
    train: str | None = None
    """Skip the rows in which this column, such as KTO's `label`, is false."""
    ignore: list[str] = Field(default_factory=list)
    """Ignore these columns, and these keys of messages, although their names suggest that they affect training."""
    detect: bool = True
    """Use or refuse other columns and keys that affect training. `false` reads only the columns of the row's shape,
    and follows no marks on messages."""
    renderer: dict[str, str] = Field(default_factory=dict)
    """Pass columns to the chat template, written as `argument = "column"`. A column named `reasoning_effort` is
    always passed."""


class LossMaskConfig(Options):
    """Chooses the roles whose messages are trained."""

    system: bool = False
    """Train on system messages."""
    user: bool = False
    """Train on the user's messages."""
    assistant: bool = True
    """Train on the assistant's messages."""
    tool: bool = False
    """Train on tools' results."""


class DataConfig(Options):
    """The data of an SFT run: where it is, how its parts are mixed, and how its rows become batches."""

    type: Annotated[Literal["sft", "fake"], Marker.FIXED] = "sft"
    """Set this to `fake` to train on random token ids, and so try a setup without data."""
    name: Annotated[Location | None, Marker.FIXED] = Field(default=None, min_length=1)
    """Read the rows from this file, folder or hub id."""
    revision: Annotated[str | None, Marker.FIXED] = None
    """Use this branch, tag or commit of a hub dataset."""
    files: Annotated[Files | None, Marker.FIXED] = None
    """Read these paths or patterns in the folder: one list, or a list for each split. By default file names decide."""
    reader: Annotated[ReaderConfig, Marker.FIXED] = Field(default_factory=ReaderConfig)
    """Say how to read a file that can be read in more than one way."""
    subsets: Annotated[list[str] | None, Marker.FIXED] = Field(default=None, min_length=1)
    """Mix these subsets, which are a hub dataset's configurations or a folder's subfolders."""
    splits: Annotated[list[str] | None, Marker.FIXED] = Field(default=None, min_length=1)
    """Mix these splits, paired with `subsets` in order. The default is `train`, or for validation a held-out split."""
    probabilities: Annotated[list[PositiveFloat] | None, Marker.FIXED] = None
    """Give each subset or split this share of an epoch. By default an epoch has each row once, or with
    `first_exhausted` equal shares."""
    stopping_strategy: Annotated[Literal["first_exhausted", "all_exhausted"], Marker.FIXED] = "all_exhausted"
    """End an epoch of a mixture when the first part runs out, or when the last does while the others repeat."""
    shuffle: Annotated[bool, Marker.FIXED] = True
    """Shuffle the rows, in a new order for every epoch."""
    size: Annotated[PositiveInt, Marker.FIXED] = 1024
    """Make this many rows of fake data. Each has `seq_len` tokens, or 2048 if that is unset."""
    columns: ColumnsConfig = Field(default_factory=ColumnsConfig)
    """Say which column holds each field of an example."""
    batch_size: PositiveInt = 128
    """Train on this many rows in each step."""
    seq_len: PositiveInt | None = None
    """Cut longer rows to this many tokens. By default rows are trained whole, and one that is too long for the model is
    refused."""
    drop_invalid_rows: bool = False
    """Leave out, and count, the rows that would otherwise stop the run."""
    loss_mask: LossMaskConfig = Field(default_factory=LossMaskConfig)
    """Choose the roles whose messages are trained."""

    @property
    def parts(self) -> list[tuple[str | None, str | None]]:
        """Return the (subset, split) pairs to mix. A list of one item is paired with every item of the other list."""
        subsets = self.subsets or (None,)
        splits = self.splits or (None,)
        count = max(len(subsets), len(splits))
        return [(subsets[index % len(subsets)], splits[index % len(splits)]) for index in range(count)]

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.type == "sft" and self.name is None:
            raise ValueError('Set `name` to a file, a folder or a hub id, or `type = "fake"` for random tokens.')
        subsets = len(self.subsets or ())
        splits = len(self.splits or ())
        if subsets > 1 and splits > 1 and subsets != splits:
            raise ValueError(f"`subsets` and `splits` are paired in order, but have {subsets} and {splits} items.")
        if self.probabilities is not None and len(self.probabilities) != len(self.parts):
            raise ValueError(
                f"`probabilities` needs a number for each subset or split: {len(self.parts)}, "
                f"not {len(self.probabilities)}."
            )
        if self.probabilities and max(self.probabilities) > MAX_PROBABILITY_RATIO * min(self.probabilities):
            raise ValueError(
                f"The largest of `probabilities` must be at most {MAX_PROBABILITY_RATIO:,} times the smallest. "
                "To leave a part out, remove it from `subsets` or `splits`."
            )
        return self
