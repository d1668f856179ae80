"""A resumed evaluation is refused if its settings have changed so that old and new episodes are not comparable."""

import pytest

import ramet
from tests import tiny
from tests.runs import contents, lines, source


@pytest.fixture
def config(tmp_path):
    return {
        "output_dir": str(tmp_path),
        "run": {"name": "run"},
        "model": {"name": str(tiny.save(tmp_path / "model"))},
        "sampling": {"max_completion_tokens": 3},
        "source": [source("letters", workers=0, count=2)],
    }


def test_each_change_is_named_and_nothing_is_touched(config, model_folder, tmp_path):
    run = ramet.run("eval", config)
    before = contents(run)
    changes = {
        r"model\.name: ": {"model": {"name": str(model_folder)}},
        r"letters\.sampling\.temperature: .* -> 0": {"sampling": config["sampling"] | {"temperature": 0}},
        r"letters\.env\.args\.turns: null -> 2": {"source": [source("letters", workers=0, count=2, turns=2)]},
        r"client\.base_url: null -> ": {"client": {"base_url": "http://127.0.0.1:1/v1"}},
        r"seq_len: 2048 -> 64": {"seq_len": 64},
        r"seed: 0 -> 1": {"seed": 1},
    }
    for named, change in changes.items():
        with pytest.raises(ramet.UserError, match=named):
            ramet.run("eval", config | change, resume=True)
    tiny.save(tmp_path / "model", seed=1)
    with pytest.raises(ramet.UserError, match=r"the files of the model .* are no longer the same"):
        ramet.run("eval", config, resume=True)
    assert contents(run) == before

    tiny.save(tmp_path / "model")
    ramet.run("eval", config | {"group_size": 2, "concurrency": {"max_inflight": 1}}, resume=True)
    assert len(lines(run, "episodes")) == 4
