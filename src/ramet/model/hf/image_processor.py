"""Turning an image into the placeholder tokens and pixel arrays that a model takes.

The chat renderer calls `ImageProcessor.prepare` for each image of a prompt. The model's own Hugging Face processor does
the work, under the settings of `renderer.image_processor`. Those are stored with the tokenizer, so that they follow the
model into its checkpoints and exports.
"""

import hashlib
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ramet.chat.images import IMAGE_PROCESSOR_KEY
from ramet.errors import UserError, first_line
from ramet.files.images import decode_image
from ramet.model.hf.source_files import SourceFiles
from ramet.model.model_files import metadata_folder
from ramet.records import Image

IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
CACHED_IMAGES = 32
"""How many prepared images are cached. The rollouts of a group, and the turns of each, show the same images."""


class ImageProcessor:
    """Prepares images for one model."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        self._folder = metadata_folder(folder)
        self._config = config
        self._settings = tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {})
        self.token_id: int = config.image_token_id
        """The id of the placeholder token, which stands for one feature of an image."""
        self._token = tokenizer.convert_ids_to_tokens(self.token_id)
        self._prepare_cached = lru_cache(CACHED_IMAGES)(self._prepare)
        for key in self._settings:
            if not hasattr(self._hf_image_processor, key):
                processor_name = type(self._hf_image_processor).__name__
                raise UserError(f"renderer.image_processor.{key} is not a setting of the model's {processor_name}.")

    def prepare(self, url: str) -> Image:
        """Return the tokens and the vision tower's inputs for the image in a data URL."""
        return self._prepare_cached(url)

    def _prepare(self, url: str) -> Image:
        picture = decode_image(url)
        merge_size = getattr(self._config.vision_config, "spatial_merge_size", None)
        grid = None
        try:
            if merge_size:
                # Qwen's models take one grid of patches, with a token for each square of `merge_size` patches a side.
                inputs = dict(self._hf_image_processor(images=[picture], return_tensors="np", **self._settings))
                _, rows, columns = (inputs["image_grid_thw"][0] // merge_size).tolist()
                token_ids = [self.token_id] * (rows * columns)
                grid = (rows, columns)
            else:
                # SmolVLM cuts an image into tiles, and only the full processor knows the tokens that go between them.
                arguments = {"text": self._token, "images": [picture], "add_special_tokens": False}
                inputs = dict(self._hf_processor(return_tensors="np", **arguments, **self._settings))
                token_ids = inputs["input_ids"][0].tolist()
        except (ValueError, TypeError) as error:
            size = f"{picture.width} by {picture.height} pixels"
            raise UserError(f"An image of {size} cannot be processed: {error}") from None
        return Image(
            url=url,
            digest=hashlib.sha256(url.encode()).hexdigest(),
            token_ids=token_ids,
            offsets=np.flatnonzero(np.equal(token_ids, self.token_id)),
            inputs={name: array for name, array in inputs.items() if name.startswith(("pixel_", "image_"))},
            grid=grid,
        )

    @cached_property
    def _hf_image_processor(self) -> Any:
        """The processor that handles pixels alone."""
        return self._load("AutoImageProcessor")

    @cached_property
    def _hf_processor(self) -> Any:
        """The full processor, which handles text and pixels together."""
        return self._load("AutoProcessor")

    def _load(self, auto_class: str) -> Any:
        try:
            return getattr(transformers, auto_class).from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"The image processor in {self._folder} cannot be loaded: {first_line(error)}") from None


def patch_processor(files: SourceFiles, tokenizer: Any) -> None:
    """Write the image settings under which the model was trained into its processor's files, if it has any."""
    settings = tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {})
    if IMAGE_PROCESSOR_FILE in files:
        with files.editing(IMAGE_PROCESSOR_FILE) as content:
            content.update(settings)
    with files.editing(PROCESSOR_FILE) as content:
        content.get("image_processor", {}).update(settings)
