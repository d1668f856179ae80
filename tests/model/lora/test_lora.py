"""A new LoRA adapter: its targets, its gradients against peft's, sampling with it, its export and its checkpoints."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.config import LoraConfig, TrainerModelConfig
from ramet.model.hf import export, load
from ramet.model.lora.layers import LoraLinear
from ramet.model.named_weights import checkpoint_weights, named_weights, with_checkpoint_keys
from ramet.records import Request
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from tests import tiny
from tests.model.lora.adapter_helpers import (
    LORA,
    TOKENS,
    adapted,
    assert_same_logits,
    backward,
    for_training,
    logits,
    perturb,
    save,
    write_checkpoint,
)
from tests.samples import random_samples

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


def lora_layers(hf_model):
    return {name: module for name, module in hf_model.named_modules() if isinstance(module, LoraLinear)}


def in_peft(model, folder):
    """Return the model in `folder`, with a copy of `model`'s adapter in peft's own layers."""
    layers = lora_layers(model.hf_model)
    config = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=list(layers))
    reference = peft.inject_adapter_in_model(config, tiny.hf_model(folder)).eval()
    for name, layer in layers.items():
        reference.get_submodule(name).lora_A.default.weight.data.copy_(layer.lora_A)
        reference.get_submodule(name).lora_B.default.weight.data.copy_(layer.lora_B)
    return reference


def test_a_fresh_adapter_changes_nothing_and_is_all_that_trains(model_folder):
    model = for_training(model_folder, lora={})
    base = tiny.hf_model(model_folder)
    assert_same_logits(model, base)
    frozen = {name for name, weight in model.hf_model.named_parameters() if not weight.requires_grad}
    assert frozen == dict(base.named_parameters()).keys()
    trained = {f"model.{name}" for name, _ in model.hf_model.named_parameters() if name not in frozen}
    assert checkpoint_weights(model).keys() == trained and len(trained) == 2 * 7 * 2


@pytest.mark.parametrize(
    ("family", "targets", "kinds", "count"),
    [
        ("llama", None, ATTENTION | MLP, 14),
        ("gpt_oss", None, ATTENTION, 8),
        ("afmoe", None, ATTENTION | MLP, 16),  # its router is a linear layer, and its attention has a gate_proj
        ("llama", ["q_proj", "mlp"], {"q_proj"} | MLP, 8),
        ("llama", [r"layers\.1\..*[kv]_proj$"], {"k_proj", "v_proj"}, 2),
        ("glm4_moe", ["shared_experts.down_proj"], {"down_proj"}, 1),
    ],
)
def test_target_modules_selects_these_layers(tmp_path, family, targets, kinds, count):
    names = lora_layers(adapted(save(tmp_path, family), target_modules=targets).hf_model)
    assert {name.rpartition(".")[2] for name in names} == kinds and len(names) == count


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [
        ("llama", "proj", r"'proj' matches no linear layer.* self_attn\.q_proj, .*mlp\.down_proj"),
        ("llama", "norm", "'norm' matches no linear layer"),
        ("gpt_oss", "router", r"'router' matches no linear layer.* mlp\.experts\.gate_up_proj"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(tmp_path, family, target, message):
    with pytest.raises(UserError, match=message):
        adapted(save(tmp_path, family), target_modules=["q_proj", target])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"dropout": 0.1}, "same probabilities as the sampler"), ({"target_modules": ["*_proj"]}, "regular expression")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        LoraConfig(**settings)


def test_initial_values_depend_on_seed_and_name_alone(model_folder):
    def initial(seed, targets):
        layers = lora_layers(for_training(model_folder, seed, lora={"target_modules": targets}).hf_model)
        return [layer.lora_A for name, layer in layers.items() if name.endswith("v_proj")]

    first, second = initial(0, None)
    assert not first.equal(second) and 0.9 * 32**-0.5 < first.abs().max() <= 32**-0.5
    assert initial(0, ["layers.1.self_attn.v_proj"])[0].equal(second)
    assert not initial(1, None)[0].equal(first)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "granite"])
def test_forest_gradients_equal_those_of_peft(tiny_folder, family):
    targets = ["self_attn"] if family == "gpt_oss" else None  # test_moe.py has the experts
    model = adapted(tiny_folder(family), target_modules=targets)
    samples = random_samples(0, temperatures=[1.0])
    reference = in_peft(model, tiny_folder(family))
    for sample in samples:
        tiny.hf_logprobs(reference, sample.token_ids)[sample.targets["index"] - 1].sum().backward()
    expected = {n.removesuffix(".default.weight"): w.grad for n, w in reference.named_parameters() if w.requires_grad}
    gradients = backward(model, samples)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert tiny.relative_error(gradient, expected[name]) < 1e-5, name


def test_the_engine_follows_a_hundred_updates_and_the_base_stays_bit_identical(model_folder):
    model = adapted(model_folder)
    engine = Engine(model, EngineConfig(kv_cache_tokens=256), 64, tiny.tokenizer().decode)
    engine.publish(0)
    copies = [layer.packed for layer in lora_layers(model.hf_model).values()]
    for version in range(1, 101):
        perturb(model, 0.005)
        engine.publish(version)
        if version % 50 == 0:
            job = engine.add(Request(TOKENS.tolist(), 8, seed=version))
            while engine.busy:
                engine.step()
            expected = tiny.hf_logprobs(in_peft(model, model_folder), TOKENS.tolist() + job.completion.token_ids)
            assert job.completion.logprobs == pytest.approx(expected[-8:].tolist(), abs=2e-5)
    for layer, copy in zip(lora_layers(model.hf_model).values(), copies, strict=True):
        assert copy is not None and layer.packed is copy
    for name, tensor in tiny.hf_model(model_folder).state_dict().items():
        assert tensor.equal(model.hf_model.state_dict()[name]), name


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_moe", "glm4_moe"])
def test_the_export_is_the_trained_model_merged_and_in_peft(tmp_path, family):
    origin = save(tmp_path / "origin", family)
    folder = tmp_path / "export"
    model = adapted(origin)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    export.export(model, tiny.tokenizer(), origin, folder)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert load_file(folder / "model.safetensors").keys() == load_file(origin / "model.safetensors").keys()
    assert tiny.relative_error(logits(model), logits(tiny.hf_model(origin))) > 0.1
    assert_same_logits(tiny.hf_model(folder), model)
    assert_same_logits(peft.PeftModel.from_pretrained(tiny.hf_model(origin), folder / "adapter"), model)


IN_A_NEW_PROCESS = """
import json, sys, torch, transformers
model, tokens = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.tensor([json.loads(sys.argv[2])])
reply = model.generate(tokens, max_new_tokens=5, do_sample=False)[0, tokens.shape[1]:]
print(json.dumps([model(tokens).logits[0].tolist(), reply.tolist()]))
"""


def test_plain_transformers_in_a_new_process_gives_the_logits_and_stops_at_the_end_of_turn(model_folder, tmp_path):
    model = adapted(model_folder)
    end_of_turn = int(logits(model)[-1].argmax())
    assert end_of_turn != tiny.END
    export.export(model, tiny.tokenizer(), model_folder, tmp_path / "export", stop_ids=frozenset({end_of_turn}))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path / "export", json.dumps(TOKENS.tolist())]
    exported, reply = json.loads(subprocess.check_output(command))
    assert tiny.relative_error(torch.tensor(exported), logits(model)) < 1e-5
    assert reply == [end_of_turn]


def test_a_checkpoint_loads_merged_and_can_be_the_base_of_another(model_folder, tmp_path):
    first = adapted(model_folder)
    loaded = tiny.ramet_model(write_checkpoint(first, model_folder, tmp_path / "first", frozenset({7})))
    assert_same_logits(loaded, first)
    assert checkpoint_weights(loaded).keys() == with_checkpoint_keys(named_weights(tiny.hf_model(model_folder))).keys()
    assert all(weight.requires_grad for weight in loaded.parameters())
    assert loaded.hf_model.generation_config.eos_token_id == [tiny.END, 7]
    second = adapted(tmp_path / "first", rank=2)
    assert_same_logits(tiny.ramet_model(write_checkpoint(second, tmp_path / "first", tmp_path / "second")), second)


def test_a_base_may_move_with_its_checkpoint_but_not_change_or_vanish(tmp_path):
    model = adapted(tiny.save(tmp_path / "old/origin"))
    write_checkpoint(model, tmp_path / "old/origin", tmp_path / "old/checkpoint")
    project = (tmp_path / "old").rename(tmp_path / "new")
    assert_same_logits(tiny.ramet_model(project / "checkpoint"), model)
    tiny.save(project / "origin", seed=1)
    with pytest.raises(UserError, match="origin, whose weights or config have changed"):
        tiny.ramet_model(project / "checkpoint")
    shutil.rmtree(project / "origin")
    with pytest.raises(UserError, match="origin, which is missing"):
        tiny.ramet_model(project / "checkpoint")


def test_a_base_on_the_hub_is_fetched_at_the_revision_that_was_trained(tmp_path, monkeypatch):
    snapshots = {"abc": tiny.save(tmp_path / "snapshots/abc"), None: tiny.save(tmp_path / "snapshots/def", seed=1)}
    monkeypatch.setattr(
        model_files, "download_model_files", lambda name, patterns, ignored, revision: snapshots[revision]
    )
    config = load.load_config("org/tiny", snapshots["abc"], 64)
    model = perturb(load.load_model("org/tiny", snapshots["abc"], config, tiny.CPU, TrainerModelConfig(lora=LORA)))
    checkpoint = write_checkpoint(model, snapshots["abc"], tmp_path / "checkpoint")
    assert_same_logits(tiny.ramet_model(checkpoint), model)
    del snapshots["abc"]
    with pytest.raises(UserError, match="org/tiny at revision abc"):
        tiny.ramet_model(checkpoint)


def test_tensors_that_the_model_does_not_load_reach_the_export_from_the_base(tmp_path):
    origin = save(tmp_path / "origin", "glm4_moe")
    name = "model.layers.46.eh_proj.weight"
    save_file(load_file(origin / "model.safetensors") | {name: torch.ones(3)}, origin / "model.safetensors")
    checkpoint = write_checkpoint(adapted(origin), origin, tmp_path / "checkpoint")
    assert not list(checkpoint.rglob("*.safetensors"))
    export.export_checkpoint(checkpoint, tmp_path / "export", "float32")
    assert load_file(tmp_path / "export/model.safetensors")[name].equal(torch.ones(3))
