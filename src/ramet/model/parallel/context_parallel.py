"""Ulysses: outside attention a rank has some of the tokens, and inside it all of them for some of the heads."""

import math
from dataclasses import replace

from torch import Tensor
from torch.distributed import ProcessGroup

from ramet.model.attention.interface import AttentionLayout, AttentionParams
from ramet.model.parallel.mesh import all_to_all


class ContextParallelLayout:
    def __init__(self, whole: AttentionLayout, group: ProcessGroup) -> None:
        self._whole, self._group, self._size = whole, group, group.size()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        copies = self._size // math.gcd(self._size, key.shape[1])  # so that every rank gets whole key heads
        key, value = (states.repeat_interleave(copies, dim=1) for states in (key, value))
        if rules.sinks is not None:
            rules = replace(rules, sinks=rules.sinks.chunk(self._size)[self._group.rank()])
        out = self._whole.attend(self._by_head(query), self._by_head(key), self._by_head(value), rules)
        # [1, N, H / cp, D] -> [1, N / cp, H, D]
        return all_to_all(out[0].unflatten(0, (self._size, -1)), self._group).transpose(0, 1).flatten(1, 2)[None]

    def _by_head(self, states: Tensor) -> Tensor:
        """[1, H, N / cp, D] -> [1, H / cp, N, D]"""
        return all_to_all(states[0].unflatten(0, (self._size, -1)), self._group).transpose(0, 1).flatten(1, 2)[None]
