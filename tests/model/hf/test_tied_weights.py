"""Exports, checkpoints and weight updates give the trained logits, whatever the source's config says about ties."""

import peft
import pytest
from safetensors.torch import load_file, save_file

from ramet.errors import UserError
from ramet.model.hf import export
from ramet.weights.receiver import WeightReceiver
from ramet.weights.sender import WeightSender
from tests import tiny
from tests.model.hf import source_models
from tests.model.lora.adapter_helpers import LORA, adapted, assert_same_logits, for_training, perturb, write_checkpoint


def assert_config_tells_the_truth(folder):
    """Check the flag itself. transformers 5 forgives a wrong one, but transformers 4 ties whatever is called tied."""
    config = source_models.read_json(folder / "config.json")
    has_head = any(name.endswith(source_models.HEAD) for name in load_file(folder / "model.safetensors"))
    assert config["tie_word_embeddings"] == config.get("text_config", config)["tie_word_embeddings"] == (not has_head)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", [*source_models.TIES, "nested"])
def test_every_export_has_the_trained_logits(tmp_path, kind, lora):
    origin = source_models.with_ties(tmp_path / "origin", kind)
    model = for_training(origin, lora=lora)
    assert_same_logits(model, tiny.hf_model(origin))
    export.export(perturb(model), tiny.tokenizer(), origin, tmp_path / "of-the-run")
    checkpoint = write_checkpoint(model, origin, tmp_path / "checkpoint")
    export.export_checkpoint(checkpoint, tmp_path / "of-the-checkpoint", "float32")
    export.export(tiny.ramet_model(checkpoint), tiny.tokenizer(), checkpoint, tmp_path / "of-a-second-run")
    for name in ("of-the-run", "of-the-checkpoint", "of-a-second-run"):
        assert_same_logits(tiny.hf_model(tmp_path / name), model)
        assert_config_tells_the_truth(tmp_path / name)


def test_peft_keeps_apart_the_token_rows_of_a_head_that_the_config_calls_tied(tmp_path):
    origin = source_models.with_ties(tmp_path / "origin", "says-tied-holds-another-head")
    model = adapted(origin, trainable_token_indices=[21])
    export.export(model, tiny.tokenizer(), origin, tmp_path / "export")
    assert_same_logits(peft.PeftModel.from_pretrained(tiny.hf_model(origin), tmp_path / "export/adapter"), model)
    assert_same_logits(for_training(tmp_path / "export/adapter"), model)


def test_a_checkpoint_keeps_its_head_though_its_config_says_tied(tmp_path):
    """Checkpoints of format 1 repeat the source's `tie_word_embeddings`, even if it is wrong."""
    origin = source_models.with_ties(tmp_path / "origin", "says-tied-holds-another-head")
    model = perturb(for_training(origin))
    checkpoint = write_checkpoint(model, origin, tmp_path / "checkpoint")
    source_models.edit_json(checkpoint / "base/config.json", tie_word_embeddings=True)
    export.export_checkpoint(checkpoint, tmp_path / "export", "float32")
    assert_same_logits(tiny.hf_model(tmp_path / "export"), model)


@pytest.mark.parametrize("kind", source_models.TIES)
def test_an_engine_takes_the_trained_head(tmp_path, kind):
    origin = source_models.with_ties(tmp_path / "origin", kind)
    model = perturb(for_training(origin))
    engine = tiny.ramet_model(origin)
    assert WeightSender(model).write(tmp_path / "update") is None
    WeightReceiver(engine).read_weights(tmp_path / "update")
    assert_same_logits(engine, model)


def test_a_tied_engine_refuses_weights_with_another_head(model_folder, tmp_path):
    update = source_models.with_ties(tmp_path, "says-tied-holds-another-head")
    with pytest.raises(UserError, match="head"):
        WeightReceiver(tiny.ramet_model(model_folder)).read_weights(update)


def test_a_source_that_says_untied_and_has_no_head_is_refused(tmp_path):
    source_models.edit_json(tiny.save(tmp_path) / "config.json", tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"lm_head\.weight.*tie_word_embeddings"):
        tiny.ramet_model(tmp_path)


def test_gpt2_exports_from_its_published_tensor_names_and_stored_masks(tmp_path):
    file = tiny.save(tmp_path / "origin", "gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": tensors["ln_f.bias"].new_ones(1, 1, 8, 8).tril()}, file)
    model = perturb(for_training(file.parent))
    export.export_checkpoint(write_checkpoint(model, file.parent, tmp_path / "checkpoint"), tmp_path / "out", "float32")
    assert_same_logits(tiny.hf_model(tmp_path / "out"), model)
