"""The settings that say which files are read, and how. SFT and the `dataset` environment share them."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ramet.options import Location, Marker, Options

Files = list[str] | dict[str, list[str]]
"""Paths or glob patterns inside a folder: one list, or a list for each split."""


class ReaderConfig(Options):
    """How to read a file that can be read in more than one way. A refusal names the key to set."""

    table: str | None = None
    """The sheet of a workbook, or the key of a JSON object, that holds the rows."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """What one row of a `.txt` file is. Unset, it is a line, unless the file holds JSON or a table."""
    quotes: bool | None = None
    """Whether `"` encloses cells in CSV and TSV, or is text. Unset, it encloses them, and a doubtful TSV is refused."""
    keep_crlf: bool = False
    """Keep the carriage returns inside the cells of CSV, TSV and workbooks. By default a line break is `\\n`."""
    trust_arrow: bool = False
    """Take values as Arrow holds them, even where it may have changed a number or lost a null."""


MAX_SHARE_RATIO = 10**6
"""An epoch of a mixture lasts until its rarest part has been drawn whole, and its order is held in memory."""


class ColumnsConfig(Options):
    """Which column holds what. Unset, it is the column of the same name. A name that is set must exist."""

    messages: str | None = None
    """A whole conversation, in OpenAI's or ShareGPT's form. Unset, it is `messages` or `conversations`."""
    prompt: str | None = None
    """A user's text, or messages."""
    completion: str | None = None
    """The assistant's text, or messages, that follow `prompt`."""
    instruction: str | None = None
    """Alpaca's task."""
    input: str | None = None
    """Text that follows `instruction` or `prompt` after a blank line, such as Alpaca's input or a context."""
    output: str | None = None
    """Alpaca's answer."""
    text: str | None = None
    """Plain text, trained without a chat template."""
    system: str | None = None
    """A system prompt, put before the conversation."""
    tools: str | None = None
    """The tools that the assistant may call."""
    images: str | Literal[False] | None = None
    """An image, or a list of them. `false` ignores a column called `image` or `images`."""
    reasoning: str | None = None
    """The reasoning that comes before the assistant's last answer."""
    train: str | None = None
    """A column of true or false, such as KTO's `label`. A row is skipped where it is false."""
    ignore: list[str] = Field(default_factory=list)
    """Columns, and keys of messages, to ignore on purpose although their names say that they bear on training."""
    detect: bool = True
    """Use or refuse other columns and keys that bear on training. `false` reads only the row's shape, unmarked."""
    renderer: dict[str, str] = Field(default_factory=dict)
    """Template argument = column. A `reasoning_effort` column is passed without being named here."""


class LossMaskConfig(Options):
    """Whose messages are trained."""

    system: bool = False
    """Train on system messages."""
    user: bool = False
    """Train on the user's messages."""
    assistant: bool = True
    """Train on the assistant's messages."""
    tool: bool = False
    """Train on tools' results."""


class DataConfig(Options):
    type: Annotated[Literal["sft", "fake"], Marker.FIXED] = "sft"
    """`fake` is random token ids, to try a setup without data."""
    name: Annotated[Location | None, Marker.FIXED] = Field(default=None, min_length=1)
    """A file, a folder or a hub id."""
    revision: Annotated[str | None, Marker.FIXED] = None
    """A branch, tag or commit of a hub dataset."""
    files: Annotated[Files | None, Marker.FIXED] = None
    """The files of a folder to read, as paths or patterns: one list, or a list for each split. Unset, names decide."""
    reader: Annotated[ReaderConfig, Marker.FIXED] = Field(default_factory=ReaderConfig)
    """How to read a file that can be read in more than one way."""
    subsets: Annotated[list[str] | None, Marker.FIXED] = Field(default=None, min_length=1)
    """The subsets to mix: a hub dataset's configurations, or subfolders."""
    splits: Annotated[list[str] | None, Marker.FIXED] = Field(default=None, min_length=1)
    """The splits to mix, paired with `subsets` in order. Unset, it is `train`, or for validation the held-out one."""
    probabilities: Annotated[list[PositiveFloat] | None, Marker.FIXED] = None
    """Each part's share of the rows. Unset, an epoch has each row once, or with `first_exhausted` equal shares."""
    stopping_strategy: Annotated[Literal["first_exhausted", "all_exhausted"], Marker.FIXED] = "all_exhausted"
    """An epoch of a mixture ends when its first part runs out, or its last, while the others repeat."""
    shuffle: Annotated[bool, Marker.FIXED] = True
    """Shuffle the rows, anew at every epoch."""
    size: Annotated[PositiveInt, Marker.FIXED] = 1024
    """Rows of fake data, each of `seq_len` tokens, or of 2048 if that is unset."""
    columns: ColumnsConfig = Field(default_factory=ColumnsConfig)
    """Which column holds what."""
    batch_size: PositiveInt = 128
    """Examples per step."""
    seq_len: PositiveInt | None = None
    """Cut longer rows to this many tokens. Unset, rows are trained whole, and one past the model's limit is refused."""
    drop_invalid_rows: bool = False
    """Leave out, and count, the rows that would be refused."""
    loss_mask: LossMaskConfig = Field(default_factory=LossMaskConfig)
    """Whose messages are trained."""

    @property
    def parts(self) -> list[tuple[str | None, str | None]]:
        """The (subset, split) pairs to mix. A list of one goes with each item of the other."""
        subsets, splits = self.subsets or (None,), self.splits or (None,)
        return [(subsets[i % len(subsets)], splits[i % len(splits)]) for i in range(max(len(subsets), len(splits)))]

    @model_validator(mode="after")
    def _names_its_parts(self) -> Self:
        if self.type == "sft" and self.name is None:
            raise ValueError('Set `name` to a file, a folder or a hub id, or `type = "fake"` for random tokens.')
        subsets, splits = len(self.subsets or ()), len(self.splits or ())
        if subsets > 1 and splits > 1 and subsets != splits:
            raise ValueError(f"`subsets` and `splits` are paired in order, but have {subsets} and {splits} items.")
        if self.probabilities is not None and len(self.probabilities) != len(self.parts):
            raise ValueError(
                f"`probabilities` needs a number for each subset or split: {len(self.parts)}, "
                f"not {len(self.probabilities)}."
            )
        if self.probabilities and max(self.probabilities) > MAX_SHARE_RATIO * min(self.probabilities):
            raise ValueError(
                f"The largest of `probabilities` must be at most {MAX_SHARE_RATIO:,} times the smallest. "
                "To leave a part out, take it from `subsets` or `splits`."
            )
        return self
