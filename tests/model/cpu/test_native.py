"""The C kernels equal their formulas in fp64, and an engine that uses them equals the Hugging Face model."""

import gc
import sys
import weakref
from functools import cache

import numpy as np
import pytest
import torch

from ramet.model import packed_weights
from ramet.model.config import LoraConfig
from ramet.model.cpu import native
from ramet.model.lora import inject
from tests import tiny
from tests.engines import assert_hf_logprobs, complete, engine_for, groups

CAPABILITY = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(sys.platform != "linux" or CAPABILITY not in native.TARGETS, reason="needs x86 Linux")

# This lets the AVX-512 code run on any processor. The compiler splits each vector of 16 lanes by itself, and only
# glibc's vector function needs a replacement.
WIDE_EXP = """
typedef float wide __attribute__((vector_size(64), aligned(4), may_alias));
static wide _ZGVeN16v_expf(wide x) { for (int i = 0; i < 16; i++) x[i] = __builtin_expf(x[i]); return x; }
"""


@pytest.fixture(scope="module", params=["AVX2", "AVX512"])
def kernels(request, tmp_path_factory):
    if request.param == "AVX512" and CAPABILITY != "AVX512":
        header = tmp_path_factory.mktemp("wide") / "exp.h"
        header.write_text(WIDE_EXP)
        return native.build(f"-mavx2 -mfma -DLANES=16 -include {header}")
    return native.build(native.TARGETS[request.param])


@pytest.fixture
def each_target(kernels, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: kernels)
    torch.manual_seed(0)


@pytest.mark.parametrize("by_mass", [True, False])
@pytest.mark.parametrize("width", [37, 4099])
def test_keep_likeliest_keeps_what_a_stable_sort_puts_first(each_target, width, by_mass):
    noise = torch.randn(width)
    # The rows are smooth, tied, all in one bin, equal, and mostly 0. The last one is to be left alone.
    original = torch.stack([noise, noise.round(), noise * 1e-4, noise * 0, noise * 100, noise]).softmax(-1)
    for amount in (1e-9, 0.5, 0.95) if by_mass else (1, width // 2, width):
        probs = original.clone()
        native.keep_likeliest(probs, range(5), [amount] * 5, by_mass=by_mass)
        expected = original.clone()
        for row in expected[:5]:
            descending, ids = row.double().sort(descending=True, stable=True)
            size = int((descending.cumsum(0) < amount * descending.sum()).sum()) + 1 if by_mass else amount
            row[ids[size:]] = 0
        assert torch.equal(probs, expected)


@pytest.mark.parametrize(("rows", "features", "width"), [(1, 16, 64), (16, 48, 80), (17, 101, 64), (50, 23, 576)])
def test_linear_equals_the_formula_whatever_the_batch(each_target, rows, features, width):
    input = torch.randn(1, width, rows).mT
    weight = torch.randn(features, width)
    output = native.linear(input, weight)
    assert tiny.relative_error(output, input.double() @ weight.double().T) < 1e-6
    assert torch.equal(output[:, -1:], native.linear(input[:, -1:], weight)), "a row depends on its batch"
    bias = torch.randn(features)
    assert torch.equal(native.linear(input, weight, bias), output + bias)


def test_rms_norm_equals_the_formula(each_target):
    hidden = torch.randn(2, 5, 160)[..., :80]
    weight = torch.randn(80)
    expected = torch.rms_norm(hidden.double(), [80], weight.double(), 0.1)
    assert tiny.relative_error(native.rms_norm(hidden, weight, 0.1), expected) < 1e-6


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize(
    ("kv_heads", "group_size", "width", "scale"), [(3, 3, 64, 0.1), (1, 8, 128, 3.0), (2, 1, 80, 0.2)]
)
def test_attention_equals_the_formula_whatever_the_batch(each_target, kv_heads, group_size, width, scale, window):
    paths = [torch.randperm(199)[:length] for length in (1, 31, 32, 33, 64, 150)]
    query = torch.randn(len(paths), kv_heads * group_size, width)
    keys, values = torch.randn(2, 200, kv_heads, width)
    keys[-1] = values[-1] = torch.nan  # a slot that nobody has written
    bounds = torch.as_tensor(np.cumsum([0, *map(len, paths)]))
    output = native.attend(query, native.LayerCache(keys, values, torch.cat(paths), bounds), scale, window)
    for row, path in enumerate(paths):
        seen = path[-window:] if window else path
        key, value = (part[seen].double().repeat_interleave(group_size, 1) for part in (keys, values))
        weights = (torch.einsum("hd,khd->hk", query[row].double(), key) * scale).softmax(-1)
        assert tiny.relative_error(output[row], torch.einsum("hk,khd->hd", weights, value)) < 1e-5
        alone = native.attend(
            query[[row]], native.LayerCache(keys, values, path, torch.tensor([0, len(path)])), scale, window
        )
        assert torch.equal(alone[0], output[row]), "a row depends on its batch"


def save_wide(folder, family="llama", **overrides):
    """Save a model that is wide enough for the kernels. Its norms and biases get noise, so that a mix-up shows."""
    sizes = {"hidden_size": 64, "intermediate_size": 80, "head_dim": 64, "initializer_range": 0.05}
    hf_model = tiny.hf_model(tiny.save(folder, family, **sizes | overrides))
    perturb([weight for weight in hf_model.parameters() if weight.ndim == 1], 0.2)
    hf_model.save_pretrained(folder)
    return folder


@torch.no_grad()
def perturb(weights, size):
    for weight in weights:
        weight += size * torch.randn_like(weight)


def sample_and_compare(folder):
    requests = groups(0.8)
    assert_hf_logprobs(tiny.hf_model(folder), requests, complete(engine_for(tiny.ramet_model(folder)), requests))


@pytest.fixture
def used(monkeypatch):
    """Return a set that collects the names of the kernels that are called."""
    names = set()
    for name in ("linear", "rms_norm", "attend", "decode_block"):
        kernel = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *args, name=name, kernel=kernel: names.add(name) or kernel(*args))
    return names


SOME_SLIDE = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("family", "overrides", "attention"),
    [
        ("llama", {}, {"decode_block"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 80}, {"decode_block"}),
        ("llama", {"rope_parameters": YARN, "sliding_window": 5, "num_key_value_heads": 4}, {"decode_block"}),
        ("mistral", {}, {"decode_block"}),
        ("qwen2", SOME_SLIDE, {"decode_block"}),
        ("qwen3", SOME_SLIDE | {"head_dim": 128}, {"decode_block"}),
        ("qwen3", {"sliding_window": 5}, {"decode_block"}),
        ("llama", {"hidden_act": "gelu"}, {"attend"}),
        ("llama", {"intermediate_size": 72}, {"attend"}),
        ("granite", {}, {"attend"}),
        ("gpt_oss", {}, set()),  # The C kernel does not handle attention sinks.
    ],
)
def test_the_engine_uses_the_kernels_and_equals_the_hf_model(each_target, used, tmp_path, family, overrides, attention):
    sample_and_compare(save_wide(tmp_path, family, **overrides))
    assert used == {"linear", "rms_norm", *attention}


def test_many_rows_and_few_share_one_cache(used, tmp_path, monkeypatch):
    """Only the last steps, when the short replies have ended, have few enough rows to be fused."""
    monkeypatch.setattr(native, "MAX_ROWS", native.BLOCK)
    folder = save_wide(tmp_path)
    requests = groups(count=2, siblings=12, max_tokens=4) + groups(count=1, max_tokens=12)
    assert_hf_logprobs(tiny.hf_model(folder), requests, complete(engine_for(tiny.ramet_model(folder)), requests))
    assert {"decode_block", "attend"} <= used


def test_a_fused_block_follows_an_update_and_keeps_no_old_copy(used, tmp_path):
    model = tiny.ramet_model(save_wide(tmp_path))
    reference = tiny.hf_model(tmp_path)
    requests = groups()
    engine = engine_for(model)
    old_copy = weakref.ref(model.decoder.layers[0].mlp.up_proj.packed)
    packed_weights.drop_trained(model)
    gc.collect()
    assert old_copy() is None
    perturb(model.parameters(), 0.02)
    reference.load_state_dict(model.hf_model.state_dict())
    engine.publish(1)
    assert_hf_logprobs(reference, requests, complete(engine, requests))
    assert "decode_block" in used


def test_a_block_that_gets_an_adapter_is_no_longer_fused(used, tmp_path):
    model = tiny.ramet_model(save_wide(tmp_path))
    reference = tiny.hf_model(tmp_path)
    requests = groups()
    engine = engine_for(model)
    inject.install_new_adapter(model.hf_model, LoraConfig(target_modules=["layers.0.mlp.down_proj"]), seed=0)
    layer = model.decoder.layers[0].mlp.down_proj
    perturb([layer.lora_B], 0.1)
    reference.model.layers[0].mlp.down_proj.weight.data += (
        layer.weight_lora_scale * layer.lora_B.data @ layer.lora_A.data
    )
    engine.publish(0)
    assert_hf_logprobs(reference, requests, complete(engine, requests))
    assert {"decode_block", "attend"} <= used


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_without_a_compiler_the_engine_says_so_and_is_still_right(tmp_path, monkeypatch, caplog, compiler):
    monkeypatch.setattr(native, "COMPILER", compiler)
    monkeypatch.setattr(native, "library", cache(native.library.__wrapped__))
    sample_and_compare(save_wide(tmp_path))
    assert caplog.text.count("Sampling would be faster with gcc") == 1
