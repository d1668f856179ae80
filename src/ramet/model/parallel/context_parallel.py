"""Context parallelism in the style of DeepSpeed Ulysses, which splits one micro-batch's tokens over several ranks.

Outside attention, each of the `cp` ranks works on its own slice of the tokens. Attention needs all of them. So an
all-to-all gives each rank every token for its own slice of the heads, and a second one swaps the result back.
"""

import math
from dataclasses import replace

from torch import Tensor
from torch.distributed import ProcessGroup

from ramet.model.attention.interface import AttentionLayout, AttentionParams
from ramet.model.parallel.mesh import all_to_all


class ContextParallelLayout:
    """Wraps the attention layout of a whole micro-batch, for a rank that holds only a slice of its tokens."""

    def __init__(self, layout: AttentionLayout, group: ProcessGroup) -> None:
        self._layout = layout
        self._group = group
        self._cp = group.size()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return the attention output of this rank's tokens. All ranks of the group must call this together."""
        # The key-value heads are repeated until they divide evenly among the ranks.
        repeats = self._cp // math.gcd(self._cp, key.shape[1])
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
        if params.sinks is not None:
            params = replace(params, sinks=params.sinks.chunk(self._cp)[self._group.rank()])
        # With N tokens and H heads of size D, each input goes from [1, H, N / cp, D] to [1, H / cp, N, D].
        out = self._layout.attend(self._reshard(query), self._reshard(key), self._reshard(value), params)
        # The output goes from [1, N, H / cp, D] to [1, N / cp, H, D].
        return self._reshard(out)

    def _reshard(self, states: Tensor) -> Tensor:
        """Scatter dimension 1 over the ranks and gather dimension 2: [1, A, B, D] becomes [1, A / cp, B * cp, D]."""
        part_for_each_rank = states[0].unflatten(0, (self._cp, -1))
        part_from_each_rank = all_to_all(part_for_each_rank, self._group)
        return part_from_each_rank.transpose(0, 1).flatten(1, 2)[None]
