"""A data URL as the tokens and arrays that a model takes, by the model's own processor."""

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

SETTINGS_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
CACHED_IMAGES = 32
"""Siblings and later turns show the same one."""


class ImageProcessor:
    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        self._folder, self._config = metadata_folder(folder), config
        self._settings = tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {})
        self.token_id: int = config.image_token_id
        self._token = tokenizer.convert_ids_to_tokens(self.token_id)
        self._cached = lru_cache(CACHED_IMAGES)(self._prepare)
        if unknown := [key for key in self._settings if not hasattr(self._pixels, key)]:
            raise UserError(f"renderer.image_processor.{unknown[0]} is no setting of {type(self._pixels).__name__}.")

    def prepare(self, url: str) -> Image:
        return self._cached(url)

    def _prepare(self, url: str) -> Image:
        picture, grid = decode_image(url), None
        try:
            if merge := getattr(self._config.vision_config, "spatial_merge_size", None):
                inputs = dict(self._pixels(images=[picture], return_tensors="np", **self._settings))
                _, rows, columns = (inputs["image_grid_thw"][0] // merge).tolist()
                token_ids, grid = [self.token_id] * (rows * columns), (rows, columns)
            else:  # tiles, between tokens that only the whole processor knows
                arguments = {"text": self._token, "images": [picture], "add_special_tokens": False}
                inputs = dict(self._whole(return_tensors="np", **arguments, **self._settings))
                token_ids = inputs["input_ids"][0].tolist()
        except (ValueError, TypeError) as error:
            raise UserError(f"An image of {picture.width} by {picture.height} cannot be processed: {error}") from None
        arrays = {name: array for name, array in inputs.items() if name.startswith(("pixel_", "image_"))}
        offsets = np.flatnonzero(np.equal(token_ids, self.token_id))
        return Image(url, hashlib.sha256(url.encode()).hexdigest(), token_ids, offsets, arrays, grid)

    @cached_property
    def _pixels(self) -> Any:
        return self._load("AutoImageProcessor")

    @cached_property
    def _whole(self) -> Any:
        return self._load("AutoProcessor")

    def _load(self, kind: str) -> Any:
        try:
            return getattr(transformers, kind).from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            reason = first_line(error)
            raise UserError(f"The image processor in {self._folder} cannot be loaded: {reason}") from None


def patch_processor(files: SourceFiles, tokenizer: Any) -> None:
    """Put the settings that the model was trained under into its processor's files, if it has any."""
    settings = tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {})
    if SETTINGS_FILE in files:
        with files.editing(SETTINGS_FILE) as content:
            content.update(settings)
    with files.editing(PROCESSOR_FILE) as content:
        content.get("image_processor", {}).update(settings)
