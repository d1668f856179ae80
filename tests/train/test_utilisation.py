"""The FLOPs behind `perf/mfu` agree with PyTorch's own count."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ramet.records import TARGET, Sample
from ramet.train.forest import pack
from ramet.train.metrics import Utilisation
from tests import tiny


def test_mfu_counts_what_torch_counts_with_the_real_head_size(tmp_path):
    folder = tiny.save(tmp_path, "qwen3", head_dim=24)  # The hidden size divided by the heads would be 8.
    length = 40
    targets = np.zeros(length, TARGET)
    targets["index"] = 1 + np.arange(length)
    hf_model = tiny.hf_model(folder)
    tokens = np.arange(length + 1)
    with FlopCounterMode(display=False) as counter:
        hf_model(torch.as_tensor(tokens[None, :-1])).logits.sum().backward()
    counted = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    rotary = 2 * length * 24 // 2
    # Eager attention fills the whole square of scores, of which only the causal part counts.
    causal = (counted["aten.bmm"] - rotary) * (length + 1) / (2 * length)
    flops = Utilisation(tiny.ramet_model(folder)).flops(pack([Sample(tokens, targets)], 100))
    assert flops == pytest.approx(counted["aten.mm"] + causal, rel=1e-3)
