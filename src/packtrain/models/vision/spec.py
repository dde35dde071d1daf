"""What a model's text layers must know of its images. None of it needs the vision tower or the pixels."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import BatchImages, ImageSpan, TokenSequence


class GridPositions(NamedTuple):
    """Qwen's rotary positions have three axes: time, height and width.

    Text has the same position on all three. An image's tokens have their places in its grid, counted from where it
    begins, and the text after it goes on from the highest. So it takes fewer positions than it has tokens.
    """

    merge: int  # patches along each side of a token
    sections: tuple[int, ...]  # see `Rotary.interleaved`

    def shape(self, image: ImageSpan) -> tuple[int, int, int]:
        frames, height, width = image.grid
        return frames, height // self.merge, width // self.merge


class VisionSpec(NamedTuple):
    image_token: int
    parts: tuple[str, ...]  # the tower and the projector, as attributes of transformers' base model
    is_bidirectional: bool = False  # in any layer, among an image's tokens
    grid: GridPositions | None = None
    deepstack: int = 0  # the levels of `layers/deepstack.py`
    prefix: str = "model"  # the base model's name

    @property
    def modules(self) -> list[str]:
        return [f"{self.prefix}.{part}" for part in self.parts]

    def holds(self, name: str) -> bool:
        """Whether the module or tensor with that name in transformers lies in one of the `parts`."""
        return any(f"{name}.".startswith(f"{module}.") for module in self.modules)

    def bidirectional_rows(self, images: BatchImages) -> tuple[range, ...]:
        """For `Layout.bidirectional`: each run of placeholders. An image that is cut into crops has several."""
        runs: list[range] = []
        for _, rows, first, count in images.placements(self.image_token) if self.is_bidirectional else ():
            # It may begin inside one, since the cached rows have seen all of it.
            assert first + len(rows) == count, "a chunk must not end inside an image whose tokens see each other"
            parts = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
            runs += (range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part))
        return tuple(runs)

    def rotary_positions(self, sequence: TokenSequence) -> NDArray[np.int64]:
        """[tokens, 3], in a model with a `grid`."""
        assert self.grid is not None
        positions = np.arange(len(sequence.tokens))[:, None].repeat(3, 1)
        for image in sequence.images:
            shape = self.grid.shape(image)
            places = np.indices(shape).reshape(3, -1).T
            first = image.start + int((sequence.tokens[image.start : image.stop] == self.image_token).argmax())
            positions[first : first + len(places)] = positions[first] + places
            positions[first + len(places) :] += max(shape) - len(places)
        return positions

    def rotary_offset(self, images: Iterable[ImageSpan]) -> int:
        """The rotary position of a token after these images, minus its index in the sequence."""
        shapes = [] if self.grid is None else map(self.grid.shape, images)
        return sum(max(shape) - math.prod(shape) for shape in shapes)
