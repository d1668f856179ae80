"""LoRA on two ranks: adapters on the embedding and the head, and adapters that are loaded from a folder."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.model.lora.adapter_helpers import assert_same_logits, save_peft
from tests.model.parallel.cases import Case, batch
from tests.model.parallel.test_layouts import assert_close, assert_equals_one_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft warns of the embeddings that it saves


@pytest.mark.parametrize(
    "table",
    [
        {"trainable_token_indices": [3]},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
)
def test_a_new_adapter_on_a_tied_model(run_on, folders, table):
    case = Case(folders["dense"], model={"lora": {"rank": 3} | table}, batches=[batch("sft")])
    expected, (first, _) = assert_equals_one_process(run_on, "fsdp2", case)
    assert_close(first["before"], expected["before"], tolerance=0)
    assert all(np.any(gradient) for gradient in expected["grads"][0].values())


def test_a_resized_adapter_on_pickled_weights_is_trained_further(run_on, tmp_path):
    base = tiny.save(tmp_path / "base")
    reference = save_peft(base, tmp_path / "adapter", vocabulary=271, trainable_token_indices=[21, 270])
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert_equals_one_process(run_on, "fsdp2", Case(tmp_path / "adapter", keep_adapter=True, batches=[batch("sft")]))
    run_on(2, Case(tmp_path / "adapter", keep_adapter=True, export=tmp_path / "export"))
    assert_same_logits(tiny.hf_model(tmp_path / "export"), reference)
