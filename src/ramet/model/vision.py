"""Images as inputs to the decoder.

An image takes up placeholder tokens in its sequence. The model's vision tower turns it into one *feature* vector for
each placeholder, and the features replace those tokens' embeddings. The placeholders are found by the places that the
renderer recorded, and never by token id, so a sampled token with the same id stays text.

A forward pass may hold parts of many sequences, and only a part of an image. The trainer and the sampler describe a
pass as a list of `TokenSpan`s. `build_image_inputs` works out from them which token takes which feature, and
`VisionEncoder` then runs the tower and builds the embeddings.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ramet.records import Image, Ints

CACHE_BYTES = 2**29
"""The size of the cache of image features, which is used while the tower is frozen."""


class TokenSpan(NamedTuple):
    """Consecutive tokens of a forward pass: those from `start` to `stop` of one sequence."""

    images: Sequence[Image]
    """All the images of that sequence, including those outside the span."""
    start: int
    stop: int


@dataclass(frozen=True)
class ImageInputs:
    """Which tokens of a forward pass are placeholders for images, and which feature each of them takes."""

    images: list[Image]
    """The images of which the pass holds any part, each listed once."""
    token_indices: Ints
    """[M] The index of each placeholder in the pass, in ascending order."""
    feature_indices: Ints
    """[M] The index of each placeholder's feature, among the concatenated features of `images`."""
    mrope_positions: Ints | None
    """[3, tokens] Each token's position in time, height and width, for a model with multimodal RoPE, such as Qwen."""


def build_image_inputs(spans: Sequence[TokenSpan], part: slice = slice(None)) -> ImageInputs:
    """Locate the images in a pass that consists of `spans`, one after another.

    Under context parallelism, `part` is this rank's slice of the pass, and the result covers only that.
    """
    part_start, part_stop, _ = part.indices(sum(span.stop - span.start for span in spans))
    images: list[Image] = []
    first_feature_of: dict[str, int] = {}
    token_indices = [np.empty(0, np.int64)]
    feature_indices = [np.empty(0, np.int64)]
    span_start = 0  # This and the other bounds below are indices into the pass.
    for span in spans:
        span_stop = span_start + span.stop - span.start
        for image in span.images:
            placeholders = image.places - span.start + span_start
            is_present = (placeholders >= max(span_start, part_start)) & (placeholders < min(span_stop, part_stop))
            present = np.flatnonzero(is_present)
            if not len(present):
                continue
            if image.digest not in first_feature_of:
                first_feature_of[image.digest] = sum(len(earlier.offsets) for earlier in images)
                images.append(image)
            token_indices.append(placeholders[present] - part_start)
            feature_indices.append(present + first_feature_of[image.digest])
        span_start = span_stop

    mrope_positions = None
    if any(image.grid for span in spans for image in span.images):
        mrope_positions = np.concatenate([_mrope_positions(span) for span in spans], axis=1)[:, part]
    return ImageInputs(images, np.concatenate(token_indices), np.concatenate(feature_indices), mrope_positions)


def _mrope_positions(span: TokenSpan) -> Ints:
    """Return [3, tokens]: the positions of a span's tokens in time, height and width.

    Text advances on all three axes at once. An image stands still in time and spreads over the other two axes. It takes
    up only as many positions as its longer side, so the positions of all later tokens are lower than their indices.
    """
    places = np.arange(span.start, span.stop)
    positions = np.tile(places, (3, 1))
    total_shift = 0
    for image in span.images:
        assert image.grid
        height, width = image.grid
        size = height * width
        offsets = places - image.places[0]
        inside = (offsets >= 0) & (offsets < size)
        grid_positions = np.stack([np.zeros_like(offsets), offsets // width, offsets % width])
        positions[:, inside] = image.places[0] - total_shift + grid_positions[:, inside]
        shift = size - max(height, width)
        positions[:, offsets >= size] -= shift
        total_shift += shift
    return positions


class VisionEncoder:
    """Runs a model's vision tower, and merges its features into the embeddings of the text."""

    def __init__(self, hf_model: Any) -> None:
        self._hf_model = hf_model
        self._cache: OrderedDict[str, Tensor] | None = None
        """The features of recent images by their digest, or None while the tower is trained."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The weights of the vision tower, and of the projector that joins it to the decoder."""
        text_weights = set(self._hf_model.get_decoder().parameters())
        text_weights.update(self._hf_model.get_output_embeddings().parameters())
        return [weight for weight in self._hf_model.parameters() if weight not in text_weights]

    def freeze(self) -> None:
        """Stop training the tower and start caching its features, so the sampler and trainer encode an image once."""
        self._cache = OrderedDict()
        for weight in self.parameters:
            weight.requires_grad_(False)

    def decoder_inputs(self, tokens: Tensor, image_inputs: ImageInputs) -> dict[str, Any]:
        """Return the keyword arguments that the decoder takes in place of token ids, for a pass with images."""
        embeddings = self._hf_model.get_input_embeddings()(tokens)
        inputs: dict[str, Any] = {}
        if image_inputs.images:
            token_indices = torch.as_tensor(image_inputs.token_indices, device=tokens.device)
            feature_indices = torch.as_tensor(image_inputs.feature_indices, device=tokens.device)
            features = torch.cat([self._features(image, tokens.device) for image in image_inputs.images], dim=1)
            input_features, *deepstack_features = features[:, feature_indices].to(embeddings.dtype)
            embeddings = embeddings.index_copy(0, token_indices, input_features)
            if deepstack_features:
                is_placeholder = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, token_indices, True)
                inputs["visual_pos_masks"] = is_placeholder[None]
                inputs["deepstack_visual_embeds"] = deepstack_features
        elif torch.is_grad_enabled():
            # All ranks must reduce the same gradients, so a pass without an image gives the tower a gradient of 0.
            embeddings = embeddings + 0 * sum(weight.sum() for weight in self.parameters if weight.requires_grad)
        if image_inputs.mrope_positions is not None:
            inputs["position_ids"] = torch.as_tensor(image_inputs.mrope_positions[:, None], device=tokens.device)
        inputs["inputs_embeds"] = embeddings[None]
        return inputs

    def _features(self, image: Image, device: torch.device) -> Tensor:
        """Return the result of `_encode`, from the cache if the tower is frozen."""
        if self._cache is None:
            return self._encode(image, device)
        if image.digest not in self._cache:
            # The trainer may use these features next, and autograd refuses a tensor that was made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                self._cache[image.digest] = self._encode(image, device)
            while len(self._cache) > 1 and sum(features.nbytes for features in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(image.digest)
        return self._cache[image.digest]

    def _encode(self, image: Image, device: torch.device) -> Tensor:
        """Run the tower on an image, and return its features as [levels, placeholders, hidden size].

        The first level replaces the embeddings. Qwen3-VL has more ("DeepStack"), which it adds after its first blocks.
        """
        inputs = {name: torch.as_tensor(array, device=device) for name, array in image.inputs.items()}
        output = self._hf_model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([torch.cat(list(level)) for level in levels])
