"""The vision tower: images become the decoder's inputs."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.sight import Sight
from ramet.records import Image

CACHE_BYTES = 2**29


class Vision:
    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._cache: OrderedDict[str, Tensor] | None = None

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The tower's, and those of what joins it to the decoder."""
        text = {*self._stock.get_decoder().parameters(), *self._stock.get_output_embeddings().parameters()}
        return [weight for weight in self._stock.parameters() if weight not in text]

    def freeze(self) -> None:
        """An image is then encoded once, for the sampler and the trainer together."""
        self._cache = OrderedDict()
        for weight in self.parameters:
            weight.requires_grad_(False)

    def decoder_inputs(self, tokens: Tensor, sight: Sight) -> dict[str, Any]:
        embeddings, inputs = self._stock.get_input_embeddings()(tokens), dict[str, Any]()
        if sight.images:
            rows, picked = (torch.as_tensor(array, device=tokens.device) for array in (sight.rows, sight.features))
            parts = torch.cat([self._features(image, tokens.device) for image in sight.images], dim=1)
            first, *deeper = parts[:, picked].to(embeddings.dtype)
            embeddings = embeddings.index_copy(0, rows, first)
            if deeper:
                shown = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, rows, True)
                inputs |= {"visual_pos_masks": shown[None], "deepstack_visual_embeds": deeper}
        elif torch.is_grad_enabled():  # a gradient of 0, since all ranks must reduce the same weights
            embeddings = embeddings + 0 * sum(weight.sum() for weight in self.parameters if weight.requires_grad)
        if sight.rotary is not None:
            inputs["position_ids"] = torch.as_tensor(sight.rotary[:, None], device=tokens.device)
        return inputs | {"inputs_embeds": embeddings[None]}

    def _features(self, image: Image, device: torch.device) -> Tensor:
        """[L, n, D]: what replaces the embeddings, and then what some models add after each of their first layers."""
        if self._cache is None:
            return self._encode(image, device)
        if image.digest not in self._cache:
            with torch.inference_mode(False), torch.no_grad():  # as the trainer would, which may use it next
                self._cache[image.digest] = self._encode(image, device)
            while len(self._cache) > 1 and sum(features.nbytes for features in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(image.digest)
        return self._cache[image.digest]

    def _encode(self, image: Image, device: torch.device) -> Tensor:
        inputs = {name: torch.as_tensor(array, device=device) for name, array in image.inputs.items()}
        output = self._stock.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat(list(level)) for level in levels])
