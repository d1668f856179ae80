"""RL and SFT on a real mixture of experts, of 1.3 billion parameters. Each test needs about 10 GB of memory."""

import shutil
from pathlib import Path

import pytest

import ramet
from tests.runs import steps

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples/reverse-words"
LORA = {"rank": 8, "target_modules": ["experts"]}


def run(command, tmp_path, name, config, **model):
    common = {"output_dir": str(tmp_path), "run": {"name": name}, "export": {"dtype": "bfloat16"}}
    model = {"name": "ibm-granite/granite-3.1-1b-a400m-instruct"} | model
    folder = ramet.run(command, common | {"model": model} | config)
    shutil.rmtree(folder / "model")
    return steps(folder)


def test_lora_rl_with_router_replay_has_no_mismatch_once_the_adapter_has_moved(tmp_path):
    source = {"name": "words", "env": {"id": f"{EXAMPLE}/reverse_words.py:train"}}
    train = {"sampling": {"max_completion_tokens": 8}, "source": [source]}
    config = {
        "max_steps": 3,
        "trainer": {"optim": {"lr": 5e-4}, "model": {"lora": {"rank": 8}, "router_replay": True}},
        "orchestrator": {"batch_size": 8, "group_size": 8, "max_off_policy_steps": 0, "train": train},
    }
    metrics = run("rl", tmp_path, "rl", config)
    assert all(step["optim/grad_norm"] > 0 and step["mismatch_kl/mean"] < 1e-7 for step in metrics)


def test_sft_with_two_expert_ranks_has_the_norm_of_one(tmp_path):
    config = {"max_steps": 2, "optim": {"lr": 2e-4}, "data": {"name": str(EXAMPLE / "sft.jsonl"), "batch_size": 4}}
    one = run("sft", tmp_path, "one", config, lora=LORA)
    two = run("sft", tmp_path, "two", config | {"deployment": {"num_train_devices": 2}}, lora=LORA, ep=2)
    norms = [[step["optim/grad_norm"] for step in each] for each in (one, two)]
    print("norms with ep 1 and ep 2:", *norms)
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
