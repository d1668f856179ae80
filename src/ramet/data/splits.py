"""Decides which files of a folder belong to a split, such as `train` or `validation`.

A subset is a subfolder, and a file belongs to the split that its path names: `train-00.jsonl`, `test/a.csv`. But a word
such as "test" may also be a topic, as in `blood_test.csv`. Training on held-out rows, or silently leaving rows out, is
worse than an error, so a folder whose names are ambiguous is refused. The `files` setting then lists what to read.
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

HELD_OUT_SPLITS = ("validation", "test")
"""These splits are kept out of training. Validation and evaluation use the first that a dataset has."""

_WORDS_OF_SPLIT = {
    "train": ("train", "training", "trn", "训练"),
    "validation": ("validation", "validate", "valid", "val", "dev", "development", "验证"),
    "test": ("test", "testing", "tst", "devtest", "eval", "evaluation", "holdout", "heldout", "测试"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS_OF_SPLIT.items() for word in words}
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPLIT_OF_WORD)})(?:s|set|data|split|集)?")
_EVERYDAY_WORDS = {"training", "validation", "validate", "valid", "dev", "development", "testing", "evaluation"}
"""These are as likely to be part of a topic as to name a split: `employee_training`, `dev_tools`."""
_TOPIC_WORDS = {"development", "testing", "evaluation"}
"""These may be a topic even when they are a file's whole name."""
_FILLER_WORDS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of"}
_MAX_FILES_IN_MESSAGE = 10


@dataclass(frozen=True)
class SplitName:
    """What a file's path says about its split."""

    path: Path
    split_words: tuple[str, ...]
    """The words of the path that name a split. There is at most one, except in a name such as `train_val`."""
    topic_words: frozenset[str]
    """The other words of the name, without numbers and fillers such as `data`."""

    @property
    def split(self) -> str | None:
        """Return "train", "validation" or "test", or None if the path names no split or several."""
        splits = {_SPLIT_OF_WORD[word] for word in self.split_words}
        return splits.pop() if len(splits) == 1 else None


def parse_split_name(path: Path) -> SplitName:
    """Parse the first component of `path` that is only a split's name, or else the first that contains one.

    So `train/test_cases.jsonl` and `dev_tools/train.jsonl` are both for training.
    """
    components = [_parse_component(path, component) for component in uncompressed(path).with_suffix("").parts]
    with_split = [component for component in components if component.split_words]
    if not with_split:
        return components[-1]
    only_split = [component for component in with_split if not component.topic_words]
    return only_split[0] if only_split else with_split[0]


def _parse_component(path: Path, component: str) -> SplitName:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", component).lower()
    text = re.sub(r"(hold|held)[ _-]out", r"\1out", text)
    text = re.sub(r"^unseen", "holdout", text)  # Later in a name, as in `val_unseen`, it only describes a split.
    text = re.sub(r"-[0-9a-f]{16,}$", "", text)  # The hub ends the name of a shard with a hash.
    split_words = []
    topic_words = set()
    for word in re.findall(r"[^\W\d_]+", text):
        match = _SPLIT_WORD.fullmatch(word)
        if match:
            split_words.append(match[1])
        elif word not in _FILLER_WORDS:
            topic_words.add(word)
    return SplitName(path, tuple(split_words), frozenset(topic_words))


def subset_folder(folder: Path, subset: str | None) -> Path:
    """Return the subfolder that holds `subset`, or `folder` itself if there is no subset."""
    if subset is None:
        return folder
    if not (folder / subset).is_dir():
        found = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        raise UserError(f"{folder} has no subfolder for the subset {subset!r}. It has: {', '.join(found) or 'none'}.")
    return folder / subset


def split_files(root: Path, subset: str | None, split: str | None, held_out: bool) -> list[Path]:
    """Return the files whose names put them in `split`.

    The default split is `train`. With `held_out`, it is a held-out split if the folder has one.
    """
    folder = subset_folder(root, subset)
    names = [parse_split_name(path) for path in sorted(_data_files(folder))]
    if not names:
        raise UserError(f"{folder}: this folder has no data file ({', '.join(FORMATS)}).")

    if split is None and held_out:
        split = _default_held_out_split(names)
    if split is None or split.lower() == "train":
        chosen = files_named_for("train", names) or [name.path for name in names if not name.split_words]
        ambiguous = _ambiguous_files(names, train_was_requested=split is not None)
        if ambiguous:
            certain = [path for path in chosen if path not in ambiguous]
            raise _ambiguity_error(folder, Path(subset or ""), ambiguous, certain)
    else:
        chosen = files_named_for(split, names)
    if not chosen:
        raise UserError(
            f"{folder}: no file is named for the split {split or 'train'!r}. Name another split, or set `files` "
            f"to some of: {_join([name.path for name in names])}."
        )
    return [folder / path for path in chosen]


def files_named_for(split: str, names: Sequence[SplitName]) -> list[Path]:
    """Return the files that are named for `split`, which may be any word, such as `extra`."""
    word = split.lower()
    if word in _WORDS_OF_SPLIT:
        return [name.path for name in names if name.split == word]
    whole_word = re.compile(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])")
    matches = [name.path for name in names if whole_word.search(str(uncompressed(name.path).with_suffix("")).lower())]
    if not matches and word in _SPLIT_OF_WORD:
        return files_named_for(_SPLIT_OF_WORD[word], names)
    return matches


def _default_held_out_split(names: Sequence[SplitName]) -> str | None:
    """Return the held-out split to use, or None if the folder has none."""
    # In a folder that has nothing but held-out files, such as `math_test`, the split's word is not a topic.
    all_held_out = all(name.split in HELD_OUT_SPLITS for name in names)
    found = {name.split for name in names if all_held_out or _is_clearly_held_out(name, names)}
    return next((split for split in HELD_OUT_SPLITS if split in found), None)


def _is_clearly_held_out(name: SplitName, names: Sequence[SplitName]) -> bool:
    """Tell whether a file is held out, and does not just have such a word in its topic, as `blood_test` has."""
    if name.split not in HELD_OUT_SPLITS:
        return False
    training = [other for other in names if other.split == "train"]
    if not name.topic_words:
        return bool(training) or name.split_words[0] not in _TOPIC_WORDS
    # Names that differ only in the split go together: `alpaca_test` with `alpaca_train`, or with `alpaca`.
    if any(other.topic_words == name.topic_words and other.split not in HELD_OUT_SPLITS for other in names):
        return True
    has_clear_training_split = any(
        not other.topic_words or other.split_words[0] not in _EVERYDAY_WORDS for other in training
    )
    return has_clear_training_split and name.split_words[0] not in _EVERYDAY_WORDS


def _ambiguous_files(names: Sequence[SplitName], *, train_was_requested: bool) -> list[Path]:
    """Return the files whose names do not tell whether they are to be trained on."""
    training = [name for name in names if name.split == "train"]
    without_split = [name for name in names if not name.split_words]
    other_splits = [name for name in names if name.split_words and name.split != "train"]
    ambiguous = [name for name in other_splits if not _is_clearly_held_out(name, names)]
    if training and without_split:
        # Beside `train`, a file such as `extra` may be more training data, unless the user asked for `train` by name.
        held_out_topics = {name.topic_words for name in names if name.split in HELD_OUT_SPLITS}
        train_is_clear = all(not name.topic_words or name.topic_words in held_out_topics for name in training)
        if not (train_is_clear and train_was_requested):
            ambiguous += without_split
    return [name.path for name in ambiguous]


def _ambiguity_error(folder: Path, subset: Path, ambiguous: list[Path], certain: list[Path]) -> UserError:
    def setting(paths: list[Path]) -> str:
        quoted = [json.dumps(str(subset / path), ensure_ascii=False) for path in sorted(paths)]
        return f"`files = [{_join(quoted)}]`"

    beside = f" beside {_join(certain)}" if certain else ""
    alternative = f", or {setting(certain)} to leave them out" if certain else ""
    return UserError(
        f"{folder}: the names do not tell whether these files are to be read{beside}: {_join(ambiguous)}. "
        f"Next to `name`, write {setting(certain + ambiguous)} to read them{alternative}. "
        'A pattern such as "*.jsonl" works too.'
    )


def _join(paths: Sequence[Path | str]) -> str:
    """List the first few paths, for a message."""
    text = ", ".join(map(str, paths[:_MAX_FILES_IN_MESSAGE]))
    return f"{text}, ..." if len(paths) > _MAX_FILES_IN_MESSAGE else text


def _data_files(folder: Path) -> Iterator[Path]:
    """Yield the path, relative to `folder`, of every file that may be data. A linked folder is followed only once."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}).")

    visited = set()
    for parent, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        for name in files:
            if not _is_hidden(name) and may_be_data(Path(name)):
                yield Path(parent, name).relative_to(folder)


def _is_hidden(name: str) -> bool:
    """Tell whether a name belongs to a tool, as `.git`, `__MACOSX` and Excel's lock file `~$a.xlsx` do."""
    return name.startswith((".", "__", "~$"))


def listed_files(root: Path, files: Files, subset: str | None, split: str | None, held_out: bool) -> list[Path]:
    """Return the files that the `files` setting lists for `split`. A subset takes only those in its subfolder."""
    patterns = _patterns_for_split(root, files, split, held_out)
    folder = subset_folder(root, subset)
    matches = []
    for pattern in patterns:
        matches += _matching_files(root, pattern)
    chosen = [path for path in dict.fromkeys(matches) if path.is_relative_to(folder)]
    if not chosen:
        raise UserError(f"{folder}: `files` lists no file in this folder.")
    return chosen


def _patterns_for_split(root: Path, files: Files, split: str | None, held_out: bool) -> list[str]:
    if isinstance(files, list):
        if split not in (None, "train"):
            raise UserError(
                f"{root}: `files` is one list, so it has no split {split!r}. "
                f"Leave the split out, or write `files = {{ {split} = [...] }}`."
            )
        return files
    if not split and held_out:
        split = next((name for name in HELD_OUT_SPLITS if name in files), None)
    split = split or "train"
    if split not in files:
        raise UserError(f"{root}: `files` has no list for the split {split!r}. It has: {', '.join(files)}.")
    return files[split]


def _matching_files(root: Path, pattern: str) -> list[Path]:
    """Return the file that `pattern` names exactly, or else the data files that it matches as a glob."""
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


def refuse_mixed_splits(rows: Rows, ignored: Collection[str]) -> None:
    """Refuse a table whose `split` column has both training rows and held-out rows, unless that column is `ignored`."""
    column = next((column for column in rows.columns if snake_case(column) == "split"), None)
    if column is None or "split" in map(snake_case, ignored):
        return
    first_row_of_split: dict[str | None, int] = {}
    for index, row in enumerate(rows):
        split = _SPLIT_OF_WORD.get(fold_case(str(row.get(column))))
        first_row_of_split.setdefault(split, index)
    held_out_rows = [first_row_of_split[split] for split in HELD_OUT_SPLITS if split in first_row_of_split]
    if held_out_rows and "train" in first_row_of_split:
        index = min(held_out_rows)
        raise UserError(
            f"{rows.location(index)}: the column {short_json(column)} is {short_json(rows[index][column])} here, "
            "and other rows are for training. Save each split as a file of its own. "
            f"To read all the rows, set `columns.ignore = [{short_json(column)}]`."
        )
