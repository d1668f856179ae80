"""The C kernels against formulas in fp64, and the engine on them against the stock model."""

import sys
from functools import cache

import numpy as np
import pytest
import torch

from ramet.model import native
from tests import tiny
from tests.engines import assert_stock_logprobs, complete, engine_for, groups

CAPABILITY = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(sys.platform != "linux" or CAPABILITY not in native.TARGETS, reason="needs x86 Linux")

# 16 lanes on any processor: the compiler splits each vector, and only glibc's function must be stood in for.
WIDE_EXP = """
typedef float wide __attribute__((vector_size(64), aligned(4), may_alias));
static wide _ZGVeN16v_expf(wide x) { for (int i = 0; i < 16; i++) x[i] = __builtin_expf(x[i]); return x; }
"""


@pytest.fixture(scope="module", params=["AVX2", "AVX512"])
def kernels(request, tmp_path_factory):
    if request.param == "AVX512" and CAPABILITY != "AVX512":
        (header := tmp_path_factory.mktemp("wide") / "exp.h").write_text(WIDE_EXP)
        return native.build(f"-mavx2 -mfma -DLANES=16 -include {header}")
    return native.build(native.TARGETS[request.param])


@pytest.fixture
def each_target(kernels, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: kernels)
    torch.manual_seed(0)


@pytest.mark.parametrize(("rows", "features", "width"), [(1, 16, 64), (16, 48, 80), (17, 101, 64), (50, 23, 576)])
def test_linear(each_target, rows, features, width):
    input, weight = torch.randn(1, width, rows).mT, torch.randn(features, width)
    output = native.linear(input, weight)
    assert tiny.relative_error(output, input.double() @ weight.double().T) < 1e-6
    assert torch.equal(output[:, -1:], native.linear(input[:, -1:], weight)), "a row depends on its batch"


def test_rms_norm(each_target):
    hidden, weight = torch.randn(2, 5, 160)[..., :80], torch.randn(80)
    expected = torch.rms_norm(hidden.double(), [80], weight.double(), 0.1)
    assert tiny.relative_error(native.rms_norm(hidden, weight, 0.1), expected) < 1e-6


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize(("key_heads", "fold", "width", "scale"), [(3, 3, 64, 0.1), (1, 8, 128, 3.0), (2, 1, 80, 0.2)])
def test_attention(each_target, key_heads, fold, width, scale, window):
    paths = [torch.randperm(199)[:length] for length in (1, 31, 32, 33, 64, 150)]
    query, (keys, values) = torch.randn(len(paths), key_heads * fold, width), torch.randn(2, 200, key_heads, width)
    keys[-1] = values[-1] = torch.nan  # a slot that nobody has written
    bounds = torch.as_tensor(np.cumsum([0, *map(len, paths)]))
    output = native.attend(query, keys, values, torch.cat(paths), bounds, scale, window)
    for row, path in enumerate(paths):
        seen = path[-window:] if window else path
        key, value = (part[seen].double().repeat_interleave(fold, 1) for part in (keys, values))
        weights = (torch.einsum("hd,khd->hk", query[row].double(), key) * scale).softmax(-1)
        assert tiny.relative_error(output[row], torch.einsum("hk,khd->hd", weights, value)) < 1e-5
        alone = native.attend(query[[row]], keys, values, path, torch.tensor([0, len(path)]), scale, window)
        assert torch.equal(alone[0], output[row]), "a row depends on its batch"


@pytest.fixture
def sample_and_compare(tmp_path):
    def run(family):
        folder = tiny.save(tmp_path, family, hidden_size=64, intermediate_size=80, head_dim=64, initializer_range=0.05)
        requests = groups(0.8)
        assert_stock_logprobs(tiny.stock(folder), requests, complete(engine_for(tiny.ours(folder)), requests))

    return run


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen2"])
def test_the_engine_uses_them_and_equals_stock(sample_and_compare, monkeypatch, family):
    used = set()
    for kernel in (native.linear, native.rms_norm, native.attend):
        monkeypatch.setattr(native, kernel.__name__, lambda *args, kernel=kernel: used.add(kernel) or kernel(*args))
    sample_and_compare(family)
    assert len(used) == (2 if family == "gpt_oss" else 3)  # attention with sinks goes by tiles


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_without_a_compiler_the_engine_says_so_and_is_still_right(sample_and_compare, monkeypatch, caplog, compiler):
    monkeypatch.setattr(native, "COMPILER", compiler)
    monkeypatch.setattr(native, "library", cache(native.library.__wrapped__))
    sample_and_compare("llama")
    assert caplog.text.count("Sampling would be faster with gcc") == 1
