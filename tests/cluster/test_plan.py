"""What needs no process: the launch plan, its refusals, and the command that starts vLLM."""

import pytest

import ramet
from ramet.launch.cluster.engine_command import engine_command
from ramet.launch.cluster.plan import plan_processes
from ramet.launch.commands import launch
from ramet.launch.config import RLConfig
from ramet.launch.loader import load_dict
from tests.runs import rl_config

ONE_ENGINE = {"num_infer_devices": 1}


@pytest.mark.parametrize(
    ("deployment", "each", "trainers", "engines"),
    [
        ({}, 1, [(0, [0])], []),
        ({"gpus_per_node": 2}, 1, [(0, [0, 1])], []),
        ({"num_train_devices": 2, "num_infer_devices": 4}, 2, [(0, [0, 1])], [(0, [2, 3]), (0, [4, 5])]),
        ({"num_train_nodes": 2, "num_infer_devices": 1}, 1, [(0, [0]), (1, [0])], [(0, [1])]),
        ({"num_infer_nodes": 2, "gpus_per_node": 2}, 2, [(0, [0, 1])], [(1, [0, 1]), (2, [0, 1])]),
    ],
)
def test_each_device_goes_to_one_process(deployment, each, trainers, engines):
    plan = plan_processes(load_dict(RLConfig, rl_config("model", ".", deployment=deployment)).deployment, each)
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
def test_a_dry_run_refuses(model_folder, tmp_path, more, message):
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
    arguments, environment = engine_command(load_dict(RLConfig, config), model_folder, "127.0.0.1", "secret")
    line = " ".join(arguments)
    assert line.startswith(f"vllm serve {model_folder} --host 127.0.0.1") and "secret" not in line
    assert line.endswith(
        '--quantization fp8 --enable-expert-parallel --no-enable-prefix-caching --hf-overrides {"a": 1}'
    )
    assert "--return-sampling-mask --enable-return-routed-experts --enable-lora --max-lora-rank 32" in line
    assert environment["VLLM_API_KEY"] == "secret"
