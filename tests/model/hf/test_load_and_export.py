"""Loading refuses a model that it would get wrong, and an export keeps the original names and the exact weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ramet.errors import UserError
from ramet.model import language_model
from ramet.model.hf import export, verify
from tests import tiny

HYBRID = {"layer_types": ["conv", "full_attention"], "head_dim": 8}


def test_a_layer_that_mixes_tokens_is_refused_if_the_config_does_not_declare_it(tmp_path, monkeypatch):
    hf_model = tiny.hf_model(tiny.save(tmp_path, "lfm2", **HYBRID))
    monkeypatch.setattr(language_model, "non_forest_layer_types", lambda config: [])
    with pytest.raises(UserError, match=r"\(lfm2\) yet: .* a kind of layer that ramet does not know"):
        verify.wrap_and_verify("hybrid", hf_model)


def test_missing_weights_are_refused(tmp_path):
    file = tiny.save(tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(UserError, match=r"model\.norm\.weight"):
        tiny.ramet_model(tmp_path)


@pytest.mark.parametrize("shard_bytes", [20_000, 2**30])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_export_has_the_original_names_and_keeps_small_steps(tmp_path, monkeypatch, family, shard_bytes):
    monkeypatch.setattr(export, "SHARD_BYTES", shard_bytes)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in family else {}
    origin = tiny.save(tmp_path / "origin", family, dtype=torch.bfloat16, **experts)
    model = tiny.ramet_model(origin)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 1e-6
    export.export(model, tiny.tokenizer(), origin, tmp_path / "export")
    exported = {k: v for file in (tmp_path / "export").glob("*.safetensors") for k, v in load_file(file).items()}
    original = load_file(origin / "model.safetensors")
    assert exported.keys() == original.keys()
    assert all(exported[name].equal(original[name].float() + 1e-6) for name in original)
    for name, tensor in tiny.hf_model(tmp_path / "export").state_dict().items():
        assert tensor.equal(model.hf_model.state_dict()[name])
