from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model.architecture import attention_head_dims, has_vision_tower, non_forest_layer_types, supports_images
from ramet.model.attention.interface import IMPLEMENTATION, AttentionLayout, SingleSequence
from ramet.model.head import LMHead
from ramet.model.lora.adapter import AdapterRecord
from ramet.model.moe import MoERouting
from ramet.model.parallel.mesh import Mesh, Shard
from ramet.model.vision import ImageInputs, VisionEncoder

T = TypeVar("T")


class LanguageModel(nn.Module):
    """A stock transformers model, run on a flat list of tokens under a layout. It serves training and sampling."""

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        self.shares_prefixes = not non_forest_layer_types(hf_model.config)
        """If not, the only layout that it takes is `SingleSequence`."""
        self.vision = VisionEncoder(hf_model) if has_vision_tower(hf_model.config) else None
        self.flex_attention = False
        # No dropout: the trainer must give the probabilities that the sampler gave.
        self.hf_model: Any = hf_model.eval()
        if self.shares_prefixes:
            self.decoder.set_attn_implementation(IMPLEMENTATION)
        self.head = LMHead(hf_model.get_output_embeddings(), hf_model.config.get_text_config())
        self.routing = MoERouting(hf_model)
        self.mesh = Mesh(hf_model.device)
        self.shards: dict[str, Shard] = {}
        """By the name of the weight. Empty on one rank."""
        self.adapter: AdapterRecord | None = None

    @property
    def decoder(self) -> Any:
        return self.hf_model.get_decoder() if self.vision else self.hf_model.base_model

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.device)

    @property
    def cache_bytes_per_token(self) -> int:
        """By the config, as if every layer kept keys and values."""
        text = self.hf_model.config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        return text.num_hidden_layers * heads * sum(attention_head_dims(text)) * self.compute_dtype.itemsize

    def global_view(self, name: str, part: Tensor) -> Tensor:
        """A view of all of weight `name`, or of something shaped like it, given what this rank holds."""
        return self.shards[name].as_dtensor(part) if name in self.shards else part

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout | SingleSequence,
        read: Callable[[LMHead, Tensor], T],
        image_inputs: ImageInputs | None = None,
    ) -> T:
        """tokens and positions [N]. `read` takes what it needs from the hidden states [N, D], through the head."""
        with torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            return read(self.head, self.hidden_states(tokens, positions, layout, image_inputs))

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout | SingleSequence,
        image_inputs: ImageInputs | None = None,
    ) -> Tensor:
        assert isinstance(layout, SingleSequence) != self.shares_prefixes
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if image_inputs and not (self.vision and supports_images(self.hf_model.config)):
            raise UserError(
                f"A prompt has an image, and ramet shows none to a {self.hf_model.config.model_type} model."
            )
        if image_inputs and self.vision:
            inputs |= {"input_ids": None} | self.vision.decoder_inputs(tokens, image_inputs)
        if isinstance(layout, SingleSequence):
            output = self.decoder(**inputs, use_cache=layout.use_cache, cache=layout.state)
            layout.state, layout.length = output.get("cache"), layout.length + len(tokens)
        else:  # with a cache of its own, transformers would let packed sequences see each other
            output = self.decoder(**inputs, use_cache=False, layout=layout)
        return output.last_hidden_state[0]


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32
