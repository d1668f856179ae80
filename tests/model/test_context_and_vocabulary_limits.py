"""A model's context limit, the tokens that its embedding has rows for, and the rows that LoRA trains."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from ramet.chat.config import RendererConfig
from ramet.config.loader import load_dict
from ramet.config.schemas import SFTConfig
from ramet.errors import UserError
from ramet.model import architecture
from ramet.model.hf import load
from ramet.records import Request
from ramet.runtime.tokenizer import check_embedding, load_renderer
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from tests import tiny
from tests.model.lora.adapter_helpers import assert_same_logits, for_training
from tests.training import trainer_of_run

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("declared", "rope", "limit"),
    [
        (8, {}, 8),
        (8, YARN, 32),
        (32, YARN, 32),
        (8, {"rope_type": "linear", "factor": 3.0}, 24),
        (8, {"rope_type": "dynamic", "factor": 3.0}, 8),
        (32, YARN | LONGROPE, 8),
        (16, YARN | LLAMA3, 16),
    ],
)
def test_the_context_limit_follows_the_rope_scaling(declared, rope, limit):
    sizes = tiny.SIZES | {"max_position_embeddings": declared}
    config = AutoConfig.for_model("llama", **sizes, rope_parameters={"rope_theta": 1e4} | rope)
    assert architecture.context_limit(config) == limit
    architecture.check_config("tiny", config, limit)
    with pytest.raises(UserError, match=f"at most {limit} tokens"):
        architecture.check_config("tiny", config, limit + 1)


def test_yarn_gives_the_logits_of_transformers_beyond_the_declared_length(tmp_path):
    folder = tiny.save(tmp_path, "qwen3", max_position_embeddings=8, rope_parameters=YARN | {"rope_theta": 1e4})
    model = load.load_model("tiny", folder, load.load_config("tiny", folder, 32), tiny.CPU)
    assert_same_logits(model, tiny.hf_model(folder))


def test_a_token_outside_the_embedding_is_refused_where_it_is_used(tmp_path):
    folder = tiny.save(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    check_embedding("tiny", folder, load_renderer("tiny", folder, RendererConfig()))
    engine = Engine(tiny.ramet_model(folder), EngineConfig(kv_cache_tokens=64), 64, tokenizer.decode)
    with pytest.raises(UserError, match=r"'<\|new\|>' \(id 264\)"):
        engine.add(Request([5, 264], 1))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<|start|>", "<|new|>"))
    with pytest.raises(UserError, match=r"has 264 rows.*'<\|new\|>'"):
        check_embedding("tiny", folder, load_renderer("tiny", folder, RendererConfig()))


def token_rows(folder, lora=None, **renderer):
    """Return the token rows that an SFT run with this `lora` table and these `renderer` settings would train."""
    table = {"model": {"name": str(folder), "lora": lora or {}}, "renderer": renderer, "data": {"type": "fake"}}
    return trainer_of_run(tiny.CPU, load_dict(SFTConfig, table), folder).model.adapter.spec.token_rows


@pytest.mark.parametrize(
    ("family", "untrained_in", "layers"),
    [("llama", "model.embed_tokens", ["model.embed_tokens"]), ("qwen3", "lm_head", ["model.embed_tokens", "lm_head"])],
)
def test_lora_trains_the_rows_of_a_templates_untrained_tokens(tmp_path, family, untrained_in, layers):
    folder = tiny.save(tmp_path, family)
    assert token_rows(folder) == {}
    weights = load_file(folder / "model.safetensors")
    matrix = weights[f"{untrained_in}.weight"]
    matrix[[tiny.END, 200, 201]] = matrix[200] + 1e-3 * torch.randn(3, 32)
    save_file(weights, folder / "model.safetensors")
    assert token_rows(folder) == {layer: [tiny.END] for layer in layers}
    assert token_rows(folder, {"trainable_token_indices": []}) == {}


def test_lora_trains_the_rows_of_tokens_that_a_new_template_introduces(tmp_path):
    folder = tiny.save(tmp_path / "base")
    template = (folder / "chat_template.jinja").rename(tmp_path / "template.jinja")
    assert token_rows(folder, chat_template=str(template)) == {"model.embed_tokens": [0]}


def test_a_moe_option_that_cannot_act_is_refused(tmp_path):
    folder = tiny.save(tmp_path, num_experts=4)  # The config counts experts, and no layer has the experts interface.
    with pytest.raises(UserError, match="router_replay cannot act on"):
        for_training(folder, router_replay=True)
