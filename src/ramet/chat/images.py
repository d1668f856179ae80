"""Expands the image placeholders in a sequence of tokens.

A chat template writes a single placeholder token for each image. A vision model needs many tokens there, and how many
depends on the image. The model's `ImagePreparer` works that out, and `expand_images` puts those tokens in place.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ramet.errors import UserError
from ramet.records import Image

IMAGE_PROCESSOR_KEY = "ramet_image_processor"
"""The key in the tokenizer's config file under which `renderer.image_processor` is saved."""


class ImagePreparer(Protocol):
    """Turns images into a vision model's inputs."""

    token_id: int
    """The placeholder token that the chat template writes for an image."""

    def prepare(self, url: str) -> Image:
        """Return the tokens and the pixel inputs of the image at a data URL."""


class ExpandedSequence(NamedTuple):
    """A sequence in which each placeholder has become the tokens of its image."""

    token_ids: list[int]
    images: list[Image]
    """The images that were put in, each with the position at which it starts."""
    old_positions: list[int]
    """For each token, the position that it, or its placeholder, had before."""


def expand_images(token_ids: list[int], start: int, urls: Sequence[str], preparer: ImagePreparer) -> ExpandedSequence:
    """Replace the placeholders from position `start` on by the tokens of the images at `urls`, in order."""
    placeholders = [index for index in range(start, len(token_ids)) if token_ids[index] == preparer.token_id]
    if len(placeholders) != len(urls):
        raise UserError(
            f"The messages have {len(urls)} image(s), but their text has {len(placeholders)} image token(s). Either "
            "the chat template leaves out an image of that role, or a message has that token in its text."
        )
    new_ids: list[int] = []
    images = []
    old_positions: list[int] = []
    text_start = 0
    for placeholder, url in zip(placeholders, urls, strict=True):
        new_ids += token_ids[text_start:placeholder]
        old_positions += range(text_start, placeholder)
        image = replace(preparer.prepare(url), start=len(new_ids))
        images.append(image)
        new_ids += image.token_ids
        old_positions += [placeholder] * len(image.token_ids)
        text_start = placeholder + 1
    new_ids += token_ids[text_start:]
    old_positions += range(text_start, len(token_ids))
    return ExpandedSequence(new_ids, images, old_positions)
