"""`LanguageModel`, the wrapper through which both the trainer and the sampler run a Hugging Face model.

A forward pass takes one flat list of tokens with their positions, and a *layout* that says which tokens attend to which
(see `attention/interface.py`). So one pass can hold many sequences, and a prefix that they share is computed once.
Models are built by `hf/load.py`, or on several ranks by `hf/load_sharded.py`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model.adapter import AdapterRecord
from ramet.model.architecture import attention_head_dims, has_vision_tower, non_forest_layer_types, supports_images
from ramet.model.attention.interface import IMPLEMENTATION, AttentionLayout, SingleSequence
from ramet.model.head import LMHead
from ramet.model.moe import MoERouting
from ramet.model.parallel.mesh import Mesh, Shard
from ramet.model.vision import ImageInputs, VisionEncoder

T = TypeVar("T")


class LanguageModel(nn.Module):
    """A Hugging Face model that runs with ramet's attention, experts and output head."""

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        self.shares_prefixes = not non_forest_layer_types(hf_model.config)
        """Whether every layer can follow a layout. If not, a forward pass takes only a `SingleSequence`."""
        self.vision = VisionEncoder(hf_model) if has_vision_tower(hf_model.config) else None
        self.flex_attention = False
        """Whether the trainer uses FlexAttention on a device that supports it."""
        # Eval mode turns dropout off, since the trainer must compute the probabilities that the sampler did.
        self.hf_model: Any = hf_model.eval()
        if self.shares_prefixes:
            self.decoder.set_attn_implementation(IMPLEMENTATION)
        self.head = LMHead(hf_model.get_output_embeddings(), hf_model.config.get_text_config())
        self.routing = MoERouting(hf_model)
        self.mesh = Mesh(hf_model.device)
        self.shards: dict[str, Shard] = {}
        """How each weight is split over the ranks, by the weight's name. It is empty on a single rank."""
        self.adapter: AdapterRecord | None = None
        """The LoRA adapter that is being trained, if there is one."""

    @property
    def decoder(self) -> Any:
        """The text decoder: the model without its output head and vision tower."""
        return self.hf_model.get_decoder() if self.vision else self.hf_model.base_model

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the matmuls and activations. The weights themselves are held in fp32."""
        return compute_dtype(self.device)

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one token in the KV cache, estimated from the config as if every layer kept keys and values."""
        text_config = self.hf_model.config.get_text_config()
        kv_heads = getattr(text_config, "num_key_value_heads", None) or text_config.num_attention_heads
        numbers_per_layer = kv_heads * sum(attention_head_dims(text_config))
        return text_config.num_hidden_layers * numbers_per_layer * self.compute_dtype.itemsize

    def global_view(self, name: str, part: Tensor) -> Tensor:
        """Return a DTensor over all ranks, given this rank's `part` of the weight `name`, its gradient or its state.

        Nothing is copied or sent. If the model is not sharded, `part` is already the whole, and is returned as it is.
        """
        return self.shards[name].as_dtensor(part) if name in self.shards else part

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout | SingleSequence,
        read: Callable[[LMHead, Tensor], T],
        image_inputs: ImageInputs | None = None,
    ) -> T:
        """Run the decoder on `tokens` [N] at `positions` [N], and return `read(head, hidden_states)`.

        The caller's `read` applies the head only to the tokens that it needs. It is a callback because the head must
        run inside this call, where autocast is on and FSDP has gathered the head's weight.
        """
        with torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            return read(self.head, self.hidden_states(tokens, positions, layout, image_inputs))

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout | SingleSequence,
        image_inputs: ImageInputs | None = None,
    ) -> Tensor:
        """Return the decoder's last hidden states [N, hidden size]."""
        assert isinstance(layout, SingleSequence) != self.shares_prefixes
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if image_inputs:
            if not (self.vision and supports_images(self.hf_model.config)):
                model_type = self.hf_model.config.model_type
                raise UserError(f"This prompt has an image, but {model_type} models take text only in ramet.")
            inputs["input_ids"] = None  # The decoder gets embeddings in their place.
            inputs |= self.vision.decoder_inputs(tokens, image_inputs)
        if isinstance(layout, SingleSequence):
            output = self.decoder(**inputs, use_cache=layout.use_cache, cache=layout.state)
            layout.state = output.get("cache")
            layout.length += len(tokens)
        else:
            # With a cache of its own, `transformers` would let the sequences of a pass see each other.
            output = self.decoder(**inputs, use_cache=False, layout=layout)
        return output.last_hidden_state[0]


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 for a GPU that supports it in hardware, and fp32 for any other device."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32
