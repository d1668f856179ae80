"""Reading through the `datasets` library, tested on local folders and with a stand-in for the download."""

import json

import datasets
import pytest

from ramet.data.load import open_rows
from ramet.errors import UserError

ROWS = [
    {"messages": [{"role": "user", "content": "hi"}, {"role": "tool", "content": "4", "tool_call_id": "c1"}]},
    {"messages": [{"role": "user", "content": "ho", "name": "Ann"}]},
]
CARD = """---
configs:
- config_name: small
  data_files:
  - split: train
    path: one.jsonl
  - split: held_out
    path: two.jsonl
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_a_card_says_which_files_make_a_split(tmp_path):
    folder = tmp_path / "copy"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    (folder / "one.jsonl").write_text(json.dumps(ROWS[0]))
    (folder / "two.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    rows = open_rows(folder, subset="small", split="held_out")
    assert list(rows) == [rows[0], rows[1]] == ROWS
    assert rows.location(1) == f"{folder}[small/held_out]:2"
    with pytest.raises(UserError, match=r"nope.*held_out"):
        open_rows(folder, subset="small", split="nope")


def test_the_cells_of_csv_files_stay_as_written(tmp_path):
    folder = tmp_path / "copy"
    folder.mkdir()
    (folder / "README.md").write_text(CARD.replace(".jsonl", ".csv"))
    for name in ("one.csv", "two.csv"):
        (folder / name).write_text("prompt,completion\nNA,007\nb,1.50\n")
    rows = open_rows(folder, subset="small", held_out=True)
    assert list(rows) == [{"prompt": "NA", "completion": "007"}, {"prompt": "b", "completion": "1.50"}]
    assert rows.all_strings
    assert rows.name.endswith("[small/held_out]")


def test_a_saved_dataset_has_the_rows_and_fingerprint_of_its_file(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS * 200)).save_to_disk(tmp_path / "saved")
    (tmp_path / "a.json").write_text(json.dumps(ROWS * 200))
    rows = open_rows(tmp_path / "saved")
    assert list(rows) == ROWS * 200
    assert rows.fingerprint == open_rows(tmp_path / "a.json").fingerprint
    with pytest.raises(UserError, match=r"no split 'test'\. It has: train"):
        open_rows(tmp_path / "saved", split="test")


def test_a_hub_id_is_loaded_with_its_revision_subset_and_split(monkeypatch):
    def load_dataset(path, name, *, split, revision):
        if (path, name, split, revision) != ("owner/chat-v1.0", "small", "test", "abc"):
            raise FileNotFoundError("It is not there.")
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(open_rows("owner/chat-v1.0", subset="small", split="test", revision="abc")) == ROWS
    with pytest.raises(UserError, match=r"owner/other is not a file or folder here.*It is not there"):
        open_rows("owner/other")
    for mistyped in ("data/train.jsonl", "./data", "json"):
        with pytest.raises(UserError, match="no such file or folder"):
            open_rows(mistyped)


@pytest.mark.parametrize(
    ("splits", "chosen"),
    [("train test validation", "validation"), ("train_sft test_sft", "test_sft"), ("train", "train"), ("all", "all")],
)
def test_the_held_out_split_is_chosen_on_request(tmp_path, monkeypatch, splits, chosen):
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list([{"text": name}]) for name in splits.split()})
    dataset.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split, revision: dataset[split] if split else dataset)
    for name in (tmp_path / "saved", "owner/data"):
        assert list(open_rows(name, held_out=True)) == [{"text": chosen}]


def test_two_held_out_splits_are_not_chosen_between(monkeypatch):
    dataset = {name: datasets.Dataset.from_list(ROWS) for name in ("train_sft", "test_sft", "test_gen")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    with pytest.raises(UserError, match="Name one of: test_sft, test_gen"):
        open_rows("owner/data", held_out=True)
