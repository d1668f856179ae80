"""Reads the split from the name of a file or from a `split` column, and says what leaves it in doubt.

Chooses the files of a folder that make up a subset and a split, or refuses a folder that leaves it in doubt.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ramet.data.column_names import snake_case
from ramet.data.config import Files
from ramet.data.formats import FORMATS, may_be_data, uncompressed
from ramet.data.rows import Rows
from ramet.data.values import fold_case, short_json
from ramet.errors import UserError

HELD_OUT = ("validation", "test")
"""The splits that are kept out of training, in the order in which a run prefers them for measuring."""

_SPELLINGS = {
    "train": ("train", "training", "trn", "训练"),
    "validation": ("validation", "validate", "valid", "val", "dev", "development", "验证"),
    "test": ("test", "testing", "tst", "devtest", "eval", "evaluation", "holdout", "heldout", "测试"),
}
_SPLIT_OF = {word: split for split, words in _SPELLINGS.items() for word in words}
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPLIT_OF)})(?:s|set|data|split|集)?")
# These are as likely to be part of a topic: `employee_training`, `input_validation`, `dev_tools`.
_EVERYDAY_WORDS = {"training", "validation", "validate", "valid", "dev", "development", "testing", "evaluation"}
_TOPICS = {"development", "testing", "evaluation"}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of"}


@dataclass(frozen=True)
class SplitName:
    """What a path says about its split."""

    path: Path
    words: tuple[str, ...]
    """The words that name a split. There is one, except in a name such as `train_val`."""
    rest: frozenset[str]
    """The other words beside them, apart from numbers and fillers such as `data`."""

    @property
    def split(self) -> str | None:
        splits = {_SPLIT_OF[word] for word in self.words}
        return splits.pop() if len(splits) == 1 else None


def split_name(path: Path) -> SplitName:
    """Read the first part of `path` that is only a split's name, or else the first that contains one.

    So `train/test_cases.jsonl` and `dev_tools/train.jsonl` are both for training.
    """
    parts = [_read_part(path, part) for part in uncompressed(path).with_suffix("").parts]
    named = [part for part in parts if part.words]
    plain = [part for part in named if not part.rest]
    return (plain or named or parts[::-1])[0]


def _read_part(path: Path, part: str) -> SplitName:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()
    text = re.sub(r"(hold|held)[ _-]out", r"\1out", text)
    text = re.sub(r"^unseen", "holdout", text)  # Further on, as in `val_unseen`, it only describes a split.
    text = re.sub(r"-[0-9a-f]{16,}$", "", text)  # The hub ends the name of a shard with a hash.
    words = []
    rest = set()
    for word in re.findall(r"[^\W\d_]+", text):
        match = _SPLIT_WORD.fullmatch(word)
        if match:
            words.append(match[1])
        elif word not in _FILLERS:
            rest.add(word)
    return SplitName(path, tuple(words), frozenset(rest))


def named_for(split: str, names: Sequence[SplitName]) -> list[Path]:
    """Return the files that are named for `split`, which may be any word, such as `extra`."""
    spelling = split.lower()
    if spelling in _SPELLINGS:
        return [name.path for name in names if name.split == spelling]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(spelling)}(?![a-z0-9])")
    exact = [name.path for name in names if word.search(str(uncompressed(name.path).with_suffix("")).lower())]
    if exact or spelling not in _SPLIT_OF:
        return exact
    return named_for(_SPLIT_OF[spelling], names)


def is_held_out(name: SplitName, names: Sequence[SplitName]) -> bool:
    """Tell whether a file is surely held out, and does not just have such a word in its topic, as `blood_test` has."""
    if name.split not in HELD_OUT:
        return False
    training = [other for other in names if other.split == "train"]
    if not name.rest:
        return bool(training) or name.words[0] not in _TOPICS
    # Names that differ only in the split go together: `alpaca_test` with `alpaca_train`, or with `alpaca`.
    if any(other.rest == name.rest and other.split not in HELD_OUT for other in names):
        return True
    has_training_split = any(not other.rest or other.words[0] not in _EVERYDAY_WORDS for other in training)
    return has_training_split and name.words[0] not in _EVERYDAY_WORDS


def in_doubt(names: Sequence[SplitName], *, train_is_asked_for: bool) -> list[Path]:
    """Return the files of which the names do not tell whether they are to be trained."""
    training = [name for name in names if name.split == "train"]
    unnamed = [name for name in names if not name.words]
    doubtful = [name for name in names if name.words and name.split != "train" and not is_held_out(name, names)]
    if training and unnamed:
        held_out = {name.rest for name in names if name.split in HELD_OUT}
        is_plain = all(not name.rest or name.rest in held_out for name in training)
        if not (is_plain and train_is_asked_for):
            doubtful += unnamed
    return [name.path for name in doubtful]


def refuse_mixed_splits(rows: Rows, ignored: Collection[str]) -> None:
    """Refuse a table whose `split` column puts some rows in training and holds others out."""
    column = next((column for column in rows.columns if snake_case(column) == "split"), None)
    if column is None or "split" in map(snake_case, ignored):
        return
    first_rows: dict[str | None, int] = {}
    for index, row in enumerate(rows):
        first_rows.setdefault(_SPLIT_OF.get(fold_case(str(row.get(column)))), index)
    held_out = [first_rows[split] for split in HELD_OUT if split in first_rows]
    if held_out and "train" in first_rows:
        index = min(held_out)
        raise UserError(
            f"{rows.location(index)}: the column {short_json(column)} is {short_json(rows[index][column])} here, "
            "and other rows are for training. Save each split as a file of its own. "
            f"To read all the rows, set `columns.ignore = [{short_json(column)}]`."
        )


_SHOWN_FILES = 10


def subset_folder(folder: Path, subset: str | None) -> Path:
    if subset is None:
        return folder
    if not (folder / subset).is_dir():
        found = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        raise UserError(f"{folder} has no subfolder for the subset {subset!r}. It has: {', '.join(found) or 'none'}.")
    return folder / subset


def split_files(root: Path, subset: str | None, split: str | None, held_out: bool) -> list[Path]:
    """Return the files that the names put in `split`. Unset, it is `train`, or with `held_out` a held-out split."""
    folder = subset_folder(root, subset)
    names = [split_name(path) for path in sorted(_data_files(folder))]
    if not names:
        raise UserError(f"{folder}: this folder has no data file ({', '.join(FORMATS)}).")

    if split is None and held_out:
        split = _held_out_split(names)
    if split is None or split.lower() == "train":
        chosen = named_for("train", names) or [name.path for name in names if not name.words]
        doubtful = in_doubt(names, train_is_asked_for=split is not None)
        if doubtful:
            raise _doubt_error(folder, Path(subset or ""), doubtful, [path for path in chosen if path not in doubtful])
    else:
        chosen = named_for(split, names)
    if not chosen:
        raise UserError(
            f"{folder}: no file is named for the split {split or 'train'!r}. Name another split, or set `files` "
            f"to some of: {_listed([name.path for name in names])}."
        )
    return [folder / path for path in chosen]


def listed_files(root: Path, files: Files, subset: str | None, split: str | None, held_out: bool) -> list[Path]:
    """Return the files that the `files` setting lists for `split`. A subset takes those in its subfolder."""
    if isinstance(files, dict):
        preferred = [name for name in HELD_OUT if held_out and name in files]
        split = split or (preferred[0] if preferred else "train")
        if split not in files:
            raise UserError(f"{root}: `files` has no list for the split {split!r}. It has: {', '.join(files)}.")
        patterns = files[split]
    elif split not in (None, "train"):
        raise UserError(
            f"{root}: `files` is one list, so it has no split {split!r}. "
            f"Leave the split out, or write `files = {{ {split} = [...] }}`."
        )
    else:
        patterns = files

    folder = subset_folder(root, subset)
    found = [path for pattern in patterns for path in _matches(root, pattern)]
    chosen = [path for path in dict.fromkeys(found) if path.is_relative_to(folder)]
    if not chosen:
        raise UserError(f"{folder}: `files` lists no file in this folder.")
    return chosen


def _matches(root: Path, pattern: str) -> list[Path]:
    if (root / pattern).is_file():
        return [root / pattern]
    try:
        found = [path for path in root.glob(pattern) if path.is_file()]
    except (ValueError, NotImplementedError):  # The pattern is empty or absolute.
        found = []
    matches = sorted(path for path in found if may_be_data(path) and not _is_hidden(path.name))
    if not matches:
        raise UserError(f"{root}: {pattern!r} in `files` matches no data file. Its paths are relative to this folder.")
    return matches


def _held_out_split(names: Sequence[SplitName]) -> str | None:
    """Return None if there is none. In a folder of held-out files alone, such as `math_test`, no name is a topic."""
    only_held_out = all(name.split in HELD_OUT for name in names)
    found = {name.split for name in names if only_held_out or is_held_out(name, names)}
    return next((split for split in HELD_OUT if split in found), None)


def _data_files(folder: Path) -> Iterator[Path]:
    """Yield the paths, relative to `folder`, of all that may be data. Links to folders are followed, each once."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}).")

    visited = set()
    for parent, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(parent))
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        for name in files:
            if not _is_hidden(name) and may_be_data(Path(name)):
                yield Path(parent, name).relative_to(folder)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__", "~$"))


def _doubt_error(folder: Path, subset: Path, doubtful: list[Path], certain: list[Path]) -> UserError:
    def setting(paths: list[Path]) -> str:
        quoted = [json.dumps(str(subset / path), ensure_ascii=False) for path in sorted(paths)]
        return f"`files = [{_listed(quoted)}]`"

    beside = f" beside {_listed(certain)}" if certain else ""
    without = f", or {setting(certain)} to leave them out" if certain else ""
    return UserError(
        f"{folder}: the names do not tell whether these files are to be read{beside}: {_listed(doubtful)}. "
        f"Next to `name`, write {setting(certain + doubtful)} to read them{without}. "
        'A pattern such as "*.jsonl" works too.'
    )


def _listed(paths: Sequence[Path | str]) -> str:
    return ", ".join(map(str, paths[:_SHOWN_FILES])) + (", ..." if len(paths) > _SHOWN_FILES else "")
