from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model.adapter import Adapter
from ramet.model.attention import IMPLEMENTATION, Layout, OnePath
from ramet.model.head import Head
from ramet.model.kinds import has_tower, head_sizes, sees_images, unshared_layers
from ramet.model.mesh import Mesh
from ramet.model.moe import Routing
from ramet.model.shard import Shard
from ramet.model.sight import Sight
from ramet.model.vision import Vision

T = TypeVar("T")


class LanguageModel(nn.Module):
    """A stock transformers model, run on a flat list of tokens under a layout. It serves training and sampling."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.shares_prefixes = not unshared_layers(stock.config)
        """If not, the only layout that it takes is `OnePath`."""
        self.vision = Vision(stock) if has_tower(stock.config) else None
        self.flex_attention = False
        # No dropout: the trainer must give the probabilities that the sampler gave.
        self.stock: Any = stock.eval()
        if self.shares_prefixes:
            self.decoder.set_attn_implementation(IMPLEMENTATION)
        self.head = Head(stock.get_output_embeddings(), stock.config.get_text_config())
        self.routing = Routing(stock)
        self.mesh = Mesh(stock.device)
        self.shards: dict[str, Shard] = {}
        """By the name of the weight. Empty on one rank."""
        self.adapter: Adapter | None = None

    @property
    def decoder(self) -> Any:
        return self.stock.get_decoder() if self.vision else self.stock.base_model

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.device)

    @property
    def cache_bytes_per_token(self) -> int:
        """By the config, as if every layer kept keys and values."""
        text = self.stock.config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        return text.num_hidden_layers * heads * sum(head_sizes(text)) * self.compute_dtype.itemsize

    def whole(self, name: str, part: Tensor) -> Tensor:
        """A view of all of weight `name`, or of something shaped like it, given what this rank holds."""
        return self.shards[name].view(part) if name in self.shards else part

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: Layout | OnePath,
        read: Callable[[Head, Tensor], T],
        sight: Sight | None = None,
    ) -> T:
        """tokens and positions [N]. `read` takes what it needs from the hidden states [N, D], through the head."""
        with torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            return read(self.head, self.hidden_states(tokens, positions, layout, sight))

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, layout: Layout | OnePath, sight: Sight | None = None
    ) -> Tensor:
        assert isinstance(layout, OnePath) != self.shares_prefixes
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if sight and not (self.vision and sees_images(self.stock.config)):
            raise UserError(f"A prompt has an image, and ramet shows none to a {self.stock.config.model_type} model.")
        if sight and self.vision:
            inputs |= {"input_ids": None} | self.vision.decoder_inputs(tokens, sight)
        if isinstance(layout, OnePath):
            output = self.decoder(**inputs, use_cache=layout.remembers, cache=layout.state)
            layout.state, layout.length = output.get("cache"), layout.length + len(tokens)
        else:  # with a cache of its own, transformers would let packed sequences see each other
            output = self.decoder(**inputs, use_cache=False, layout=layout)
        return output.last_hidden_state[0]


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32
