"""peft adapters as `model.name`, and adapters beyond linear layers, each compared with peft itself."""

import asyncio
import json
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from ramet.errors import RunError, UserError
from ramet.model import model_files
from ramet.model.config import LoraConfig, TrainerModelConfig
from ramet.model.hf import export, load
from ramet.model.hf.peft_format import write_adapter
from ramet.model.hf.training_setup import RunStart
from ramet.model.lora.targets import TemplateTokens
from ramet.model.named_weights import gather_adapter
from ramet.records import Request
from ramet.runtime.weight_sync import FileTransport
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.weights.receiver import WeightReceiver
from ramet.weights.vllm_adapters import vllm_refusal
from tests import tiny
from tests.families import FAMILIES
from tests.model.lora.adapter_helpers import (
    TOKENS,
    adapted,
    assert_same_logits,
    backward,
    for_training,
    logits,
    perturb,
    save,
    save_peft,
    write_checkpoint,
)
from tests.samples import random_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about ties and saved embeddings

ROWS = [21, 30]
BOTH = ["embed_tokens", "lm_head"]
VARIANTS = {
    "rslora and patterns": (
        "qwen3",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"0\.self_attn\.q_proj": 3}},
    ),
    "all-linear with dropout": ("llama", {"target_modules": "all-linear", "lora_dropout": 0.3}),
    "regex": ("llama", {"target_modules": r".*\.1\.mlp\.(up|down)_proj"}),
    "some layers, and norms": ("llama", {"layers_to_transform": [1], "modules_to_save": ["norm"]}),
    "tied, both saved": ("llama", {"modules_to_save": BOTH}),
    "tied, head saved": ("llama", {"modules_to_save": ["lm_head"]}),
    "tied, embedding adapted": ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
    "untied, both adapted": ("qwen3", {"target_modules": ["q_proj", *BOTH]}),
    "scaled embedding adapted": ("gemma3_text", {"target_modules": ["q_proj", *BOTH]}),
    "tied rows": ("llama", {"trainable_token_indices": ROWS}),
    "scaled rows": ("gemma3_text", {"trainable_token_indices": ROWS}),
    "untied rows": ("qwen3", {"trainable_token_indices": {"embed_tokens": ROWS, "lm_head": [30, 5, 6]}}),
    "tied, grown": ("llama", {"vocabulary": 270}),
    "tied, grown, rows": ("llama", {"vocabulary": 270, "trainable_token_indices": [21, 268]}),
    "tied, grown, both saved": ("llama", {"vocabulary": 270, "modules_to_save": BOTH}),
    "untied, grown, both adapted": ("qwen3", {"vocabulary": 270, "target_modules": ["q_proj", *BOTH]}),
    "tied, grown, rows by layer": ("llama", {"vocabulary": 270, "trainable_token_indices": {"embed_tokens": ROWS}}),
    "biases": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "one stack of experts": ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}),
    "both stacks": ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}
TIED_BY_PEFT = {
    "tied by peft, saved": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied by peft, adapted": ("llama", {"target_modules": ["q_proj", *BOTH], "ensure_weight_tying": True}),
}


def in_peft(base, adapter, vocabulary=None):
    """Load the adapter with peft, on a base that is resized to `vocabulary` if that is given."""
    hf_model = tiny.hf_model(base)
    if vocabulary:
        hf_model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(hf_model, adapter).eval()


def assert_samples_as(engine, reference, version):
    """Publish a new version, and assert that the engine's log-probabilities are those of the reference model."""
    engine.publish(version)
    job = engine.add(Request(TOKENS.tolist(), 4, seed=0))
    while engine.busy:
        engine.step()
    expected = tiny.hf_logprobs(reference, TOKENS.tolist() + job.completion.token_ids)
    assert job.completion.logprobs == pytest.approx(expected[-4:].tolist(), abs=5e-5)


def engine_of(model):
    return Engine(model, EngineConfig(kv_cache_tokens=256), 64, tiny.tokenizer().decode)


@pytest.mark.parametrize("variant", VARIANTS | TIED_BY_PEFT)
def test_an_adapter_gives_pefts_logits_and_is_trained_further_on_the_same_base(tmp_path, variant):
    family, settings = (VARIANTS | TIED_BY_PEFT)[variant]
    base = save(tmp_path / "base", family)
    adapter = tmp_path / "adapter"
    reference = save_peft(base, adapter, **settings)
    assert tiny.relative_error(logits(reference)[:, :264], logits(tiny.hf_model(base))) > 0.01
    assert_same_logits(tiny.ramet_model(adapter), reference)
    assert load.load_config("adapter", adapter).vocab_size == settings.get("vocabulary", tiny.VOCABULARY)
    model = for_training(adapter)
    assert_same_logits(model, reference)

    if variant in VARIANTS:
        samples = random_samples(0, temperatures=[1.0])
        for sample in samples:
            tiny.hf_logprobs(reference, sample.token_ids)[sample.targets["index"] - 1].sum().backward()
        expected = sorted(float(weight.grad.norm()) for weight in reference.parameters() if weight.grad is not None)
        norms = sorted(float(gradient.norm()) for gradient in backward(model, samples).values())
        assert norms == pytest.approx(expected, rel=1e-4, abs=1e-5)

    engine = engine_of(model)
    engine.publish(0)
    perturb(model)
    export.export(model, tiny.tokenizer(), adapter, tmp_path / "export")
    assert model_files.read_adapter_settings(tmp_path / "export/adapter")["base_model_name_or_path"] == str(base)
    trained = in_peft(base, tmp_path / "export/adapter", settings.get("vocabulary"))
    assert_same_logits(trained, model)
    assert_same_logits(tiny.hf_model(tmp_path / "export"), model)
    assert_same_logits(tiny.ramet_model(tmp_path / "export/adapter"), model)
    assert_same_logits(tiny.ramet_model(write_checkpoint(model, adapter, tmp_path / "checkpoint")), model)
    assert_samples_as(engine, trained, 1)


@pytest.mark.parametrize(
    ("family", "table"),
    [
        ("gpt2", {}),
        ("llama", {"target_modules": ["all-linear", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "trainable_token_indices": ROWS}),
        ("llama", {"modules_to_save": BOTH}),
        ("llama", {"trainable_token_indices": ROWS}),
        ("granite", {"trainable_token_indices": ROWS}),
        ("glm4_moe", {"modules_to_save": ["gate"], "target_modules": ["q_proj"]}),
    ],
)
def test_a_new_adapter_agrees_with_peft_its_export_and_an_engine(tmp_path, family, table):
    base = save(tmp_path / "base", family)
    assert_same_logits(for_training(base, lora=table), tiny.hf_model(base))
    model = adapted(base, **table)
    export.export_checkpoint(write_checkpoint(model, base, tmp_path / "checkpoint"), tmp_path / "export", "float32")
    assert_same_logits(tiny.hf_model(tmp_path / "export"), model)
    assert_same_logits(in_peft(base, tmp_path / "export/adapter"), model)

    served = tiny.ramet_model(base).requires_grad_(False)
    engine = engine_of(served)
    receiver = WeightReceiver(served)
    engine.publish(0)
    for version in (1, 2):
        write_adapter(model.adapter, gather_adapter(perturb(model)), tmp_path / "update", "float32")
        receiver.read_adapter(tmp_path / "update")
        assert_samples_as(engine, in_peft(base, tmp_path / "update"), version)
    receiver.drop_adapter()
    assert_samples_as(engine, tiny.hf_model(base), 3)


def test_an_update_replaces_the_adapter_that_an_engine_was_started_with(model_folder, tmp_path):
    first = save_peft(model_folder, tmp_path / "first", modules_to_save=["lm_head"])
    second = save_peft(model_folder, tmp_path / "second", target_modules=["o_proj"])
    config = load.load_config("first", tmp_path / "first")
    served = load.load_model("first", tmp_path / "first", config, tiny.CPU, takes_updates=True).requires_grad_(False)
    engine = engine_of(served)
    receiver = WeightReceiver(served)
    assert_samples_as(engine, first, 0)
    receiver.read_adapter(tmp_path / "second")
    assert_samples_as(engine, second, 1)
    receiver.drop_adapter()
    assert_samples_as(engine, first, 2)


def test_an_adapter_beside_its_weights_and_a_pickled_one(tmp_path):
    folder = tiny.save(tmp_path / "both")
    reference = save_peft(folder, folder)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    model = for_training(folder, lora={})
    assert_same_logits(model, reference)
    export.export(perturb(model), tiny.tokenizer(), folder, tmp_path / "export")
    assert_same_logits(tiny.hf_model(tmp_path / "export"), model)


def test_an_adapter_has_its_own_tokenizer_or_else_its_bases_and_finds_a_relative_base(tmp_path):
    adapter = tmp_path / "runs/adapter"
    save_peft(tiny.save(tmp_path / "base"), adapter)
    edit_settings(adapter, base_model_name_or_path="./base")
    assert load.load_tokenizer("adapter", model_files.fetch(str(adapter))).chat_template == tiny.TEMPLATE
    (adapter / "chat_template.jinja").write_text("{{ alone }}")
    assert load.load_tokenizer("adapter", adapter).chat_template == "{{ alone }}"
    own = tiny.tokenizer()
    own.chat_template = "{{ messages }}"
    own.save_pretrained(adapter)
    assert load.load_tokenizer("adapter", adapter).chat_template == "{{ messages }}"


def edit_settings(adapter, **changes):
    """Change keys in the adapter's `adapter_config.json`."""
    (adapter / "adapter_config.json").write_text(json.dumps(model_files.read_adapter_settings(adapter) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"lora_bias": True}, "uses lora_bias"),
        ({"layer_replication": [[0, 2]]}, "uses layer_replication"),
        ({"alora_invocation_tokens": [3]}, "uses alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"base_model_name_or_path": "/no/such/base"}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_what_ramet_cannot_compute_is_refused_by_name(model_folder, tmp_path, changes, message):
    save_peft(model_folder, tmp_path)
    edit_settings(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        load.load_config("adapter", tmp_path)


def test_an_adapter_for_another_model_is_refused(model_folder, tmp_path):
    adapter = tmp_path / "adapter"
    save_peft(model_folder, adapter)
    for sizes, message in [({"hidden_size": 16}, "does not fit"), ({"num_hidden_layers": 1}, "adapts model.layers.1")]:
        edit_settings(adapter, base_model_name_or_path=str(tiny.save(tmp_path / "other", **sizes)))
        with pytest.raises(UserError, match=message):
            load.load_config("adapter", adapter)
    save_file({}, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="holds no LoRA matrices"):
        load.load_config("adapter", adapter)


def test_a_lora_table_must_not_contradict_the_adapter(model_folder, tmp_path):
    reference = save_peft(model_folder, tmp_path)
    for table in ({}, {"rank": 4, "target_modules": ["q_proj", "v_proj"]}, LoraConfig().model_dump()):
        assert_same_logits(for_training(tmp_path, lora=table), reference)
    for key, value in {"rank": 16, "alpha": 1, "target_modules": ["mlp"], "modules_to_save": ["lm_head"]}.items():
        with pytest.raises(UserError, match=f"leave lora.{key} out"):
            for_training(tmp_path, lora={key: value})


def test_an_adapter_on_the_hub_brings_its_base_from_there(tmp_path, monkeypatch):
    hub = {"org/base": tiny.save(tmp_path / "snapshots/abc"), "org/adapter": tmp_path / "snapshots/def"}
    reference = save_peft(hub["org/base"], hub["org/adapter"])
    edit_settings(hub["org/adapter"], base_model_name_or_path="org/base")
    monkeypatch.setattr(model_files, "download_model_files", lambda name, *_: hub[name])
    model = for_training(model_files.fetch("org/adapter"))
    assert_same_logits(model, reference)
    assert (model.adapter.base, model.adapter.revision) == ("org/base", "abc")


def test_a_resumed_run_has_the_adapter_of_its_checkpoint(model_folder, tmp_path):
    checkpoint = write_checkpoint(adapted(model_folder, trainable_token_indices=ROWS), model_folder, tmp_path / "step")
    options = TrainerModelConfig(lora={})
    config = load.load_config("tiny", model_folder)
    resumed = load.load_model(str(model_folder), model_folder, config, tiny.CPU, options, start=RunStart(checkpoint))
    assert resumed.adapter.spec.token_rows == {"model.embed_tokens": ROWS}


def test_a_format_1_checkpoint_has_no_spec_and_gains_no_token_rows(tmp_path):
    base = save(tmp_path / "base", "qwen3_moe")
    model = adapted(base)
    checkpoint = write_checkpoint(model, base, tmp_path / "step")
    record = json.loads((checkpoint / "base/lora.json").read_text())
    del record["spec"], record["continued"], record["lora"]["trainable_token_indices"]
    (checkpoint / "base/lora.json").write_text(json.dumps(record))
    assert_same_logits(tiny.ramet_model(checkpoint), model)
    start = RunStart(checkpoint, TemplateTokens(used=frozenset(ROWS), introduced=frozenset(ROWS)))
    config = load.load_config("base", base)
    resumed = load.load_model(str(base), base, config, tiny.CPU, TrainerModelConfig(lora={}), start=start)
    assert resumed.adapter.spec == model.adapter.spec


@pytest.mark.parametrize(
    ("family", "table", "named"),
    [
        ("llama", {}, None),
        ("qwen3_moe", {}, None),
        ("gpt_oss", {}, None),
        ("minimax_m2", {"target_modules": ["self_attn"]}, None),
        ("minimax_m2", {}, "mlp.experts"),
        ("laguna", {}, "mlp.shared_experts.up_proj"),
        ("glm_moe_dsa", {}, "self_attn.kv_b_proj"),
        ("llama", {"trainable_token_indices": ROWS}, "token rows"),
        ("llama", {"modules_to_save": ["norm"]}, "model.norm.weight"),
        ("llama", {"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_vllm_would_apply_only_in_part_is_named(tmp_path, family, table, named):
    refusal = vllm_refusal(for_training(tiny.save(tmp_path, family, **FAMILIES.get(family, {})), lora=table))
    assert refusal is None if named is None else named in refusal


def test_an_adapter_that_vllm_would_apply_in_part_is_not_sent_to_a_running_vllm(tmp_path):
    courier = FileTransport(
        SimpleNamespace(info=SimpleNamespace(vllm_refusal="It has token rows.")), tmp_path, adapters_kept=2, timeout=1
    )
    member = SimpleNamespace(server_info=SimpleNamespace(is_vllm=True), client=SimpleNamespace(url="engine"))
    with pytest.raises(RunError, match=r"engine is vLLM\. It has token rows"):
        asyncio.run(courier.transfer([member]).__aenter__())
