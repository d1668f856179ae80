"""A template writes one token for an image. Here it becomes as many as the model takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ramet.errors import UserError
from ramet.records import Image

IMAGE_PROCESSOR_KEY = "ramet_image_processor"
"""Where a tokenizer keeps `renderer.image_processor`, and so saves it with the model."""


class ImagePreparer(Protocol):
    token_id: int
    """The one that the template writes."""

    def prepare(self, url: str) -> Image: ...


def expand(
    token_ids: list[int], start: int, urls: Sequence[str], preparer: ImagePreparer
) -> tuple[list[int], list[Image], list[int]]:
    """From `start` on. Returns the new ids, the images, and for each new id the place of the old one."""
    marks = [place for place in range(start, len(token_ids)) if token_ids[place] == preparer.token_id]
    if len(marks) != len(urls):
        raise UserError(
            f"The messages have {len(urls)} image(s), and their text has {len(marks)} image token(s). Either the chat "
            "template leaves out an image of that role, or a text spells the token itself."
        )
    ids: list[int] = []
    images, origins, done = [], [], 0
    for mark, url in zip(marks, urls, strict=True):
        ids += token_ids[done:mark]
        images.append(image := replace(preparer.prepare(url), start=len(ids)))
        ids += image.token_ids
        origins += [*range(done, mark), *[mark] * len(image.token_ids)]
        done = mark + 1
    return ids + token_ids[done:], images, [*origins, *range(done, len(token_ids))]
