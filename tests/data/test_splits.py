"""Every file of a folder is read as its name says, or the folder is refused with a list of the ambiguous files."""

import json
import re
import tomllib

import pytest

from ramet.data.format_1 import format_1_reader_settings
from ramet.data.load import open_rows
from ramet.errors import UserError


@pytest.fixture
def folder(tmp_path):
    def make(names):
        """Each file has one row, which holds its name. A name without a suffix is a file of JSON lines."""
        for name in names.split():
            path = tmp_path / (name if "." in name else f"{name}.jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"file": name}))
        return tmp_path

    return make


def read(path, **options):
    return " ".join(row["file"] for row in open_rows(path, **options))


@pytest.mark.parametrize(
    ("names", "trained", "held_out"),
    [
        ("billing returns shipping", "billing returns shipping", "billing returns shipping"),
        ("train-1 train-0 Dev my_test", "train-0 train-1", "Dev"),
        ("data holdout", "data", "holdout"),
        ("data held-out", "data", "held-out"),
        ("data unseen", "data", "unseen"),
        ("train val_unseen", "train", "val_unseen"),
        ("data devtest", "data", "devtest"),
        ("trn tst", "trn", "tst"),
        ("a b evals", "a b", "evals"),
        ("trainset testset", "trainset", "testset"),
        ("TrainingData ValData", "TrainingData", "ValData"),
        ("alpaca alpaca_test", "alpaca", "alpaca_test"),
        ("faq_training faq_validation", "faq_training", "faq_validation"),
        ("train_math train_code test_hard", "train_code train_math", "test_hard"),
        ("train/test_cases test/a", "train/test_cases", "test/a"),
        ("dev_tools/train dev_tools/test", "dev_tools/train", "dev_tools/test"),
        ("训练集 测试集", "训练集", "测试集"),
        ("train README.md LICENSE.txt dataset_info.json .hidden.jsonl make.py images/a.png", "train", "train"),
        ("license notes", "license notes", "license notes"),
    ],
)
def test_files_are_read_as_their_names_say(folder, names, trained, held_out):
    path = folder(names)
    assert read(path) == trained
    assert read(path, held_out=True) == held_out


@pytest.mark.parametrize(
    ("names", "ambiguous"),
    [
        ("billing employee_training returns shipping", "billing.jsonl, returns.jsonl, shipping.jsonl"),
        ("extra train", "extra.jsonl"),
        ("billing blood_test", "blood_test.jsonl"),
        ("billing testing", "testing.jsonl"),
        ("employee_training unit_testing", "unit_testing.jsonl"),
        ("dev_tools train", "dev_tools.jsonl"),
        ("train train_val", "train_val.jsonl"),
        ("more/a train", "more/a.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_a_setting_that_reads_it(folder, names, ambiguous):
    path = folder(names)
    with pytest.raises(UserError, match=f": {ambiguous}. Next to `name`") as refusal:
        open_rows(path)
    advice = re.search("`(files = .*?)`", str(refusal.value))[1]
    assert read(path, **tomllib.loads(advice)) == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train train.csv", "different formats"),
        ("train train.jsonl.gz", "may be a copy"),
        ("a b.xml", r"b\.xml: this kind of file is not read"),
        ("train-1 train-2.tar.gz", "Unpack it"),
        ("train more.docx", r"more\.docx"),
        ("test", "no file is named for the split 'train'"),
    ],
)
def test_a_folder_neither_doubles_nor_skips_rows(folder, names, message):
    with pytest.raises(UserError, match=message):
        open_rows(folder(names))


def test_subsets_are_subfolders_and_any_word_can_be_a_split(folder):
    path = folder("a/train a/extra a/eval a/test a/Dev b/x b/y b/employee_training")
    assert read(path, subset="a", split="train") == "a/train"
    assert read(path, subset="a", split="extra") == "a/extra"
    assert read(path, subset="a", split="eval") == "a/eval"
    assert read(path, subset="a", split="val") == "a/Dev"
    assert open_rows(path / "a", split="test").location(1) == f"{path}/a/test.jsonl:1"
    with pytest.raises(UserError, match=r'files = \["b/employee_training\.jsonl", "b/x\.jsonl"'):
        read(path, subset="b", split="train")
    with pytest.raises(UserError, match=r"no file is named for the split 'test'.*x\.jsonl"):
        read(path, subset="b", split="test")
    with pytest.raises(UserError, match=r"no subfolder for the subset 'd'\. It has: a, b"):
        read(path, subset="d")


def test_a_linked_folder_is_read_once(folder):
    path = folder("data/a elsewhere/b")
    (path / "data/more").symlink_to(path / "elsewhere")
    (path / "data/loop").symlink_to(path / "data")
    assert read(path / "data") == "data/a elsewhere/b"


def test_files_can_be_listed_by_pattern_and_by_split(folder):
    path = folder("a/one a/two b/one b/test")
    assert read(path, files=["b/test.jsonl", "*/one.jsonl", "a/*"]) == "b/test a/one b/one a/two"
    assert read(path, files=["*/one.jsonl"], subset="b") == "b/one"
    by_split = {"train": ["a/*"], "test": ["b/one.jsonl"]}
    assert read(path, files=by_split) == "a/one a/two"
    assert read(path, files=by_split, held_out=True) == "b/one"
    with pytest.raises(UserError, match=r"'a/three\.jsonl' in `files` matches no data file"):
        read(path, files=["a/one.jsonl", "a/three.jsonl"])
    with pytest.raises(UserError, match="`files` is one list"):
        read(path, files=["a/*"], split="test")


@pytest.mark.parametrize(
    ("names", "parts", "were_read"),
    [
        ("billing employee_training", [(None, None)], ["employee_training"]),
        ("data holdout words.txt", [(None, None)], ["data holdout"]),
        ("a/train a/extra b/x b/y", [("a", None), ("b", None)], ["a/train", "b/x b/y"]),
        ("train extra eval test", [(None, "train"), (None, "eval")], ["train", "eval test"]),
    ],
)
def test_a_format_1_run_goes_on_with_the_files_that_it_read(folder, names, parts, were_read):
    path = folder(names)
    files = format_1_reader_settings(str(path), parts)["files"]
    assert [read(path, files=files, subset=subset, split=split) for subset, split in parts] == were_read
