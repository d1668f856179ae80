from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ramet.model.adapter import Adapter
from ramet.model.attention import IMPLEMENTATION, Layout
from ramet.model.head import Head
from ramet.model.mesh import Mesh
from ramet.model.moe import Routing
from ramet.model.shard import Shard

T = TypeVar("T")


class LanguageModel(nn.Module):
    """A stock transformers model, run on a flat list of tokens under a layout. It serves training and sampling."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        stock.set_attn_implementation(IMPLEMENTATION)
        # No dropout: the trainer must give the probabilities that the sampler gave.
        self.stock: Any = stock.eval()
        self.head = Head(stock.get_output_embeddings(), stock.config.get_text_config())
        self.routing = Routing(stock)
        self.mesh = Mesh(stock.device)
        self.shards: dict[str, Shard] = {}
        """By the name of the weight. Empty on one rank."""
        self.adapter: Adapter | None = None

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.device)

    def whole(self, name: str, part: Tensor) -> Tensor:
        """A view of all of weight `name`, or of something shaped like it, given what this rank holds."""
        return self.shards[name].view(part) if name in self.shards else part

    def forward(self, tokens: Tensor, positions: Tensor, layout: Layout, read: Callable[[Head, Tensor], T]) -> T:
        """tokens and positions [N]. `read` takes what it needs from the hidden states [N, D], through the head."""
        with torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            return read(self.head, self.hidden_states(tokens, positions, layout))

    def hidden_states(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        # With a cache of its own, transformers would let packed sequences see each other.
        output = self.stock.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        return output.last_hidden_state[0]


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32
