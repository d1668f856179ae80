"""Placing processes on devices, refusing impossible deployments, and vLLM's command line. No process is started."""

import json
import pkgutil

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import ramet
from ramet.cluster.placement import plan_processes
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.recipes.launch import launch
from ramet.runtime.engines import engine_command
from tests.runs import rl_config

ONE_ENGINE = {"num_infer_devices": 1}


@pytest.mark.parametrize(
    ("deployment", "devices_per_engine", "trainers", "engines"),
    [
        ({}, 1, [(0, [0])], []),
        ({"gpus_per_node": 2}, 1, [(0, [0, 1])], []),
        ({"num_train_devices": 2, "num_infer_devices": 4}, 2, [(0, [0, 1])], [(0, [2, 3]), (0, [4, 5])]),
        ({"num_train_nodes": 2, "num_infer_devices": 1}, 1, [(0, [0]), (1, [0])], [(0, [1])]),
        ({"num_infer_nodes": 2, "gpus_per_node": 2}, 2, [(0, [0, 1])], [(1, [0, 1]), (2, [0, 1])]),
    ],
)
def test_each_device_goes_to_one_process(deployment, devices_per_engine, trainers, engines):
    plan = plan_processes(
        load_dict(RLConfig, rl_config("model", ".", deployment=deployment)).deployment, devices_per_engine
    )
    assert [(place.node, list(place.devices)) for place in plan.trainers + plan.engines] == trainers + engines


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"deployment": {"num_train_devices": 2}}, "cannot also sample"),
        ({"deployment": {"num_infer_nodes": 1}}, r"2 nodes, which needs a \[slurm\]"),
        ({"deployment": {"num_infer_devices": 2, "gpus_per_node": 2}}, "needs 3 devices on a node"),
        ({"deployment": ONE_ENGINE, "deterministic": True}, "deterministic"),
        ({"deployment": ONE_ENGINE, "inference": {"base_urls": ["http://127.0.0.1:1"]}}, "Give one of them"),
        ({"inference": {"base_urls": ["http://me:secret@127.0.0.1:1"]}}, "password in a URL"),
        ({"inference": {"vllm": {"hf_token": "secret"}}}, "HF_TOKEN"),
        ({"inference": {"vllm": {}}}, "num_infer_devices is 0"),
        ({"deployment": ONE_ENGINE, "inference": {"vllm": {"tensor_parallel_size": 2}}}, "takes 2 device"),
        ({"deployment": ONE_ENGINE, "inference": {"vllm": {"port": 1}}}, "ramet sets port"),
        ({"deployment": ONE_ENGINE, "inference": {"vllm": {}, "vllm_command": ["no-vllm"]}}, "no-vllm is not found"),
        ({"deployment": ONE_ENGINE, "inference": {"vllm": {}}, "weight_broadcast": {"type": "nccl"}}, "not supported"),
        ({"orchestrator": {"concurrency": {"min_inflight": 9, "max_inflight": 8}}}, "must not decrease"),
    ],
)
def test_a_dry_run_refuses_an_impossible_deployment(model_folder, tmp_path, more, message):
    with pytest.raises(ramet.UserError, match=message):
        launch(
            "rl",
            load_dict(RLConfig, rl_config(model_folder, tmp_path, **more)),
            resume=False,
            clean=False,
            dry_run=True,
        )


def test_vllms_keys_pass_through_and_its_key_stays_off_the_command_line(model_folder, tmp_path):
    vllm = {
        "quantization": "fp8",
        "enable-expert-parallel": True,
        "enable_prefix_caching": False,
        "hf_overrides": {"a": 1},
    }
    config = rl_config(model_folder, tmp_path, deployment=ONE_ENGINE, inference={"vllm": vllm})
    config["trainer"]["model"] = {"lora": {"rank": 20}, "router_replay": True}
    config["orchestrator"]["train"]["sampling"]["top_k"] = 5
    arguments, environment = engine_command(
        load_dict(RLConfig, config).session_config(), model_folder, "127.0.0.1", "secret"
    )
    line = " ".join(arguments)
    assert line.startswith(f"vllm serve {model_folder} --host 127.0.0.1") and "secret" not in line
    assert (
        '--quantization fp8_per_tensor --enable-expert-parallel --no-enable-prefix-caching --hf-overrides {"a": 1}'
        in line
    )
    assert "--return-sampling-mask --enable-lora --max-lora-rank 32" in line, "a dense model has no experts to return"
    assert environment["VLLM_API_KEY"] == "secret"


def vllm_for(folder, vllm, **trainer_model):
    config = rl_config(folder, folder, deployment=ONE_ENGINE, inference={"vllm": vllm})
    config["trainer"]["model"] = trainer_model
    return engine_command(load_dict(RLConfig, config).session_config(), folder, "127.0.0.1", "secret")


def test_vllm_is_started_with_the_trainers_head_dtype_and_router_replay(tmp_path):
    (tmp_path / "config.json").write_text('{"num_local_experts": 4, "quantization_config": {"quant_method": "fp8"}}')
    vllm = {"hf_overrides": '{"a": 1}', "quantization": "fp8"}
    arguments, _ = vllm_for(tmp_path, vllm, router_replay=True, fp32_lm_head=True)
    assert json.loads(arguments[arguments.index("--hf-overrides") + 1]) == {"head_dtype": "float32", "a": 1}
    assert arguments[arguments.index("--quantization") + 1] == "fp8"
    assert "--enable-return-routed-experts" in arguments


def test_the_middleware_that_vllm_is_given_guards_its_updates(model_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/the/users")
    arguments, environment = vllm_for(model_folder, {})
    ours, users = environment["PYTHONPATH"].split(":")
    assert users == "/the/users"
    monkeypatch.syspath_prepend(ours)
    monkeypatch.setenv("VLLM_API_KEY", environment["VLLM_API_KEY"])
    app = FastAPI()
    app.post("/{path}")(lambda path: path)
    app.add_middleware(pkgutil.resolve_name(arguments[arguments.index("--middleware") + 1]))
    with TestClient(app) as client:
        assert client.post("/health").status_code == 200
        for key, status in [("", 401), ("Bearer wrong", 401), ("Bearer secret", 200)]:
            assert client.post("/collective_rpc", headers={"Authorization": key}).status_code == status
