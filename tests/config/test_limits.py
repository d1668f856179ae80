"""Absurd settings are refused by key while the config loads, and those of a large cluster are not."""

import json
from pathlib import Path

import pytest

import ramet
from ramet.cli.serve import ServeConfig
from ramet.config.loader import load_arguments, load_dict
from ramet.config.schemas import EvalConfig, RLConfig, SFTConfig
from ramet.runtime import preflight
from tests.runs import rl_config, source

SOURCES = json.dumps([{"name": "s", "env": {"id": "module:env"}}])
BASES = {
    RLConfig: ["--orchestrator.train.source", SOURCES],
    SFTConfig: ["--data.type", "fake"],
    EvalConfig: ["--source", SOURCES],
    ServeConfig: [],
}


def load(schema, *flags):
    return load_arguments(schema, ["--model.name", "some/model", *BASES[schema], *flags])


@pytest.mark.parametrize(
    ("schema", "key", "value"),
    [
        (RLConfig, "orchestrator.group_size", "1000000000"),
        (RLConfig, "orchestrator.batch_size", "1e9"),
        (RLConfig, "orchestrator.train.source.s.env.workers", "100000"),
        (RLConfig, "orchestrator.train.source.s.env.timeout.idle", "1e18"),
        (RLConfig, "orchestrator.train.sampling.max_completion_tokens", "1e9"),
        (RLConfig, "orchestrator.tasks_per_minute", "1e-300"),
        (RLConfig, "trainer.model.lora.rank", "1e6"),
        (RLConfig, "trainer.optim.lr", "1e300"),
        (RLConfig, "deployment.num_train_gpus", "1e6"),
        (RLConfig, "deployment.num_infer_nodes", "1e9"),
        (RLConfig, "monitors.gauge_interval", "1e300"),
        (RLConfig, "max_steps", "1" + "0" * 400),
        (RLConfig, "run.name", "x" * 300),
        (RLConfig, "run.name", "é" * 150),
        (RLConfig, "run.name", "../elsewhere"),
        (RLConfig, "orchestrator.train.source.0.name", "x" * 300),
        (RLConfig, "output_dir", "outputs/" + "x" * 300),
        (SFTConfig, "data.batch_size", "1e9"),
        (SFTConfig, "data.size", "1e9"),
        (SFTConfig, "data.seq_len", "1e9"),
        (EvalConfig, "group_size", "1e9"),
        (EvalConfig, "client.timeout", "1e300"),
        (ServeConfig, "inference.kv_cache_tokens", "1e12"),
        (ServeConfig, "seq_len", "1e12"),
        (ServeConfig, "model.name", "x" * 300),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_absurd_value_is_refused_by_its_key(schema, key, value):
    with pytest.raises(ramet.UserError, match=rf"{key}\b.* (at most|at least|must start)"):
        load(schema, f"--{key}", value)


def test_a_number_in_quotes_has_the_same_limit():
    with pytest.raises(ramet.UserError, match=r"data\.batch_size: must be at most 1,048,576"):
        load_dict(SFTConfig, {"model": {"name": "some/model"}, "data": {"type": "fake", "batch_size": "1000000000"}})


def test_a_large_cluster_and_bounds_that_are_meant_as_none_pass():
    settings = {
        "orchestrator.batch_size": 65536,
        "orchestrator.group_size": 1024,
        "orchestrator.train.source.s.env.workers": 512,
        "orchestrator.train.source.s.env.args.batch_size": 10**12,
        "orchestrator.train.env.timeout.idle": 10**9,
        "seq_len": 10**7,
        "inference.kv_cache_tokens": 10**8,
        "deployment.num_train_nodes": 2048,
        "deployment.gpus_per_node": 72,
        "max_steps": 10**12,
        "seed": 2**64,
    }
    config = load(RLConfig, *(f"--{key}={value}" for key, value in settings.items()))
    assert config.deployment.ranks == 2048 * 72


def test_more_workers_than_the_memory_holds_start_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "total_host_memory", lambda: 2 * 10**9)
    with pytest.raises(ramet.UserError, match=r"env\.workers, 100 .* this machine has 2\.0 GB"):
        ramet.run("rl", rl_config(tmp_path / "absent", tmp_path, [source("letters", workers=100)]))


def test_a_format_1_config_with_an_endless_timeout_still_loads():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/format-1/runs/rl/config.json").read_text())
    stored["watchdog"]["fail_after"] = 1e30
    assert load_dict(RLConfig, stored).watchdog.fail_after == 10**9
