"""Which tokens of a forward pass stand for parts of images. No tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ramet.records import Image, Ints


class Span(NamedTuple):
    """A pass is made of these: the tokens from `start` to `stop` of a sequence that has these images."""

    images: Sequence[Image]
    start: int
    stop: int


@dataclass(frozen=True)
class Sight:
    images: list[Image]
    """Each that the pass shows any part of, once."""
    rows: Ints
    """[M] The tokens that stand for a part, ascending."""
    features: Ints
    """[M] Which part, counted through all of `images`."""
    rotary: Ints | None
    """[3, N] Positions in time, height and width, for a model that has those."""


def sight_of(spans: Sequence[Span], part: slice = slice(None)) -> Sight:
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
    return Sight(images, np.concatenate(rows), np.concatenate(features), rotary)


def _rotary(span: Span) -> Ints:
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
