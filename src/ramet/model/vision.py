"""Which tokens of a forward pass stand for parts of images. No tensors.

The vision tower: images become the decoder's inputs.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ramet.records import Image, Ints


class TokenSpan(NamedTuple):
    """A pass is made of these: the tokens from `start` to `stop` of a sequence that has these images."""

    images: Sequence[Image]
    start: int
    stop: int


@dataclass(frozen=True)
class ImageInputs:
    images: list[Image]
    """Each that the pass shows any part of, once."""
    rows: Ints
    """[M] The tokens that stand for a part, ascending."""
    features: Ints
    """[M] Which part, counted through all of `images`."""
    rotary: Ints | None
    """[3, N] Positions in time, height and width, for a model that has those."""


def build_image_inputs(spans: Sequence[TokenSpan], part: slice = slice(None)) -> ImageInputs:
    """`part` is what a rank has of the pass, under context parallelism."""
    first, last, _ = part.indices(sum(span.stop - span.start for span in spans))
    images: list[Image] = []
    first_features: dict[str, int] = {}
    rows, features, passed = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
    for own, start, stop in spans:
        for image in own:
            at = image.places - start + passed
            shown = np.flatnonzero((at >= max(passed, first)) & (at < min(passed + stop - start, last)))
            if len(shown) and image.digest not in first_features:
                first_features[image.digest] = sum(len(earlier.offsets) for earlier in images)
                images.append(image)
            rows.append(at[shown] - first)
            features.append(shown + first_features.get(image.digest, 0))
        passed += stop - start
    has_grids = any(image.grid for span in spans for image in span.images)
    rotary = np.concatenate([_rotary(span) for span in spans], axis=1)[:, part] if has_grids else None
    return ImageInputs(images, np.concatenate(rows), np.concatenate(features), rotary)


def _rotary(span: TokenSpan) -> Ints:
    """Text advances on all three axes. An image spreads over two, and takes up as many positions as its longer side."""
    places = np.arange(span.start, span.stop)
    positions, saved = np.tile(places, (3, 1)), 0
    for image in span.images:
        assert image.grid
        (height, width), into = image.grid, places - image.places[0]
        inside = (into >= 0) & (into < height * width)
        positions[:, inside] = image.places[0] - saved + np.stack([0 * into, into // width, into % width])[:, inside]
        positions[:, into >= height * width] -= height * width - max(height, width)
        saved += height * width - max(height, width)
    return positions


CACHE_BYTES = 2**29


class VisionEncoder:
    def __init__(self, hf_model: Any) -> None:
        self._hf_model = hf_model
        self._cache: OrderedDict[str, Tensor] | None = None

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The tower's, and those of what joins it to the decoder."""
        text = {*self._hf_model.get_decoder().parameters(), *self._hf_model.get_output_embeddings().parameters()}
        return [weight for weight in self._hf_model.parameters() if weight not in text]

    def freeze(self) -> None:
        """An image is then encoded once, for the sampler and the trainer together."""
        self._cache = OrderedDict()
        for weight in self.parameters:
            weight.requires_grad_(False)

    def decoder_inputs(self, tokens: Tensor, image_inputs: ImageInputs) -> dict[str, Any]:
        embeddings, inputs = self._hf_model.get_input_embeddings()(tokens), dict[str, Any]()
        if image_inputs.images:
            rows, picked = (
                torch.as_tensor(array, device=tokens.device) for array in (image_inputs.rows, image_inputs.features)
            )
            parts = torch.cat([self._features(image, tokens.device) for image in image_inputs.images], dim=1)
            first, *deeper = parts[:, picked].to(embeddings.dtype)
            embeddings = embeddings.index_copy(0, rows, first)
            if deeper:
                shown = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, rows, True)
                inputs |= {"visual_pos_masks": shown[None], "deepstack_visual_embeds": deeper}
        elif torch.is_grad_enabled():  # a gradient of 0, since all ranks must reduce the same weights
            embeddings = embeddings + 0 * sum(weight.sum() for weight in self.parameters if weight.requires_grad)
        if image_inputs.rotary is not None:
            inputs["position_ids"] = torch.as_tensor(image_inputs.rotary[:, None], device=tokens.device)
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
        output = self._hf_model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat(list(level)) for level in levels])
