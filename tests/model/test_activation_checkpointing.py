"""Activation checkpointing saves memory by running blocks again, and changes no result."""

from collections import Counter

import pytest
import torch

from tests.model.lora.adapter_helpers import LORA, backward, for_training, logits, perturb, save
from tests.samples import random_samples


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_moe"])
def test_checkpointing_changes_no_name_and_no_gradient(tmp_path, family, lora):
    folder = save(tmp_path, family)

    def gradients(ac):
        torch.manual_seed(0)
        return backward(perturb(for_training(folder, lora=lora, ac=ac)), random_samples(0))

    plain = gradients(None)
    assert plain
    torch.testing.assert_close(gradients({}), plain, rtol=0, atol=0)


@pytest.mark.parametrize(("ac", "passes"), [(None, [1, 1]), ({}, [2, 2]), ({"freq": 2}, [2, 1])])
def test_one_block_in_freq_runs_again_in_the_backward_pass(model_folder, ac, passes):
    model = for_training(model_folder, ac=ac)
    calls = Counter()
    for number, block in enumerate(model.hf_model.model.layers):
        block.self_attn.register_forward_pre_hook(lambda *_, number=number: calls.update([number]))
    backward(model, random_samples(0, count=1))
    assert [calls[0], calls[1]] == passes
    assert logits(model).equal(logits(for_training(model_folder)))


def test_checkpointing_keeps_far_fewer_activations(model_folder):
    def kept_bytes(ac):
        model = for_training(model_folder, ac=ac)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            backward(model, random_samples(0))
        return sum(sizes)

    assert kept_bytes({}) < kept_bytes(None) / 4
