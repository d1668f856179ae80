"""The order of an SFT run's dataset: shuffling, mixing, fingerprints and fake data."""

import json
from collections import Counter

import pytest
from pydantic import ValidationError

from ramet.data.config import DataConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.errors import UserError

SIZES = {"a": 10, "b": 45}


@pytest.fixture
def opened(tmp_path):
    for subset, size in SIZES.items():
        (tmp_path / subset).mkdir()
        (tmp_path / subset / "train.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts(subset, size)))
    return lambda seed=0, **options: open_sft_dataset(DataConfig(name=str(tmp_path), **options), seed)


def texts(subset, size):
    return [f"{subset}{index}" for index in range(size)]


def epoch(dataset, number):
    return [dataset.at(number, position).text for position in range(len(dataset))]


def test_each_epoch_and_seed_is_another_order_of_all_rows(opened):
    orders = [epoch(opened(seed, subsets=["b"]), number) for seed in (0, 1) for number in (0, 1)]
    assert all(sorted(order) == sorted(texts("b", 45)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert epoch(opened(subsets=["b"], shuffle=False), 3) == texts("b", 45)


def test_an_example_does_not_depend_on_what_was_read_before(opened):
    options = {"subsets": ["a", "b"], "probabilities": [0.3, 0.7]}
    uninterrupted = opened(**options)
    resumed = opened(**options)
    expected = [epoch(uninterrupted, number) for number in range(4)]
    for number, position in [(3, 17), (0, 2), (2, 63), (3, 0)]:
        assert resumed.at(number, position).text == expected[number][position]


@pytest.mark.parametrize(
    ("strategy", "probabilities", "counts"),
    [
        ("all_exhausted", None, {"a": 10, "b": 45}),
        ("all_exhausted", [1, 1], {"a": 45, "b": 45}),
        ("first_exhausted", None, {"a": 10, "b": 10}),
        ("all_exhausted", [0.25, 0.75], {"a": 15, "b": 45}),
        ("first_exhausted", [0.25, 0.75], {"a": 10, "b": 30}),
    ],
)
@pytest.mark.parametrize("shuffle", [True, False])
def test_parts_get_their_shares_and_repeat_no_row_early(opened, strategy, probabilities, counts, shuffle):
    dataset = opened(subsets=["a", "b"], probabilities=probabilities, stopping_strategy=strategy, shuffle=shuffle)
    seen = Counter()
    for number in range(5):
        order = epoch(dataset, number)
        assert Counter(text[0] for text in order) == counts
        assert {text[0] for text in order[: len(order) // 2]} == {"a", "b"}
        seen.update(order)
        for subset, size in SIZES.items():
            times = [seen[text] for text in texts(subset, size)]
            assert max(times) - min(times) <= 1


def test_an_endless_epoch_is_refused(opened, tmp_path):
    with pytest.raises(ValueError, match="at most 1,000,000 times the smallest"):
        opened(subsets=["a", "b"], probabilities=[1, 1e-12])
    (tmp_path / "b/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts("b", 2000)))
    with pytest.raises(UserError, match="an epoch is over the limit"):
        opened(subsets=["a", "b"], probabilities=[1, 1e-6])


def test_the_fingerprint_follows_the_rows(opened, tmp_path):
    before = opened(subsets=["a", "b"])
    path = tmp_path / "b" / "train.jsonl"
    path.write_text(path.read_text().replace("\n", "\n\n"))
    assert opened(seed=1, subsets=["a", "b"]).fingerprint == before.fingerprint
    path.write_text(path.read_text().replace("b30", "b31"))
    assert opened(subsets=["a", "b"]).fingerprint != before.fingerprint
    assert "b30" in epoch(before, 0)


def test_fake_rows_are_seeded_token_ids():
    def rows(seed, number=0):
        dataset = open_sft_dataset(DataConfig(type="fake", size=6, seq_len=40), seed, vocabulary=7)
        return [dataset.at(number, position).token_ids for position in range(len(dataset))]

    assert [len(row) for row in rows(0)] == [40] * 6
    assert {token for row in rows(0) for token in row} == set(range(7))
    assert rows(0) == rows(0) != rows(1)
    assert sorted(rows(0, 1)) == sorted(rows(0))


def test_subsets_and_splits_are_paired():
    assert DataConfig(name="d", subsets=["a", "b"], splits=["x", "y"]).parts == [("a", "x"), ("b", "y")]
    assert DataConfig(name="d", subsets=["a", "b"], splits=["x"]).parts == [("a", "x"), ("b", "x")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set `name`"),
        ({"name": "d", "subsets": ["a", "b"], "splits": ["x", "y", "z"]}, "have 2 and 3 items"),
        ({"name": "d", "splits": ["x", "y"], "probabilities": [1]}, "2, not 1"),
    ],
)
def test_a_config_that_does_not_add_up_is_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**options)
