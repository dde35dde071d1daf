"""The images of a store. It holds where each is and never its pixels.

images         int64  (sequence, start, stop, digest, the grid's t, h and w): one for each image of each sequence
image_sources  int64  (digest, start, stop, whether it is a path): a span of `image_bytes` for each distinct image
image_bytes    uint8  the path of an image's file, or else its compressed bytes
image_files    uint8  a line of JSON for each file that a row names, also a missing one: its path and its version

Only `images` counts in the data's fingerprint, so a run resumes after its data has moved to another folder.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import ImageSpan, TokenSequence
from packtrain.data.images.loading import Source, Stamp, version_of
from packtrain.data.images.processing import ImageProcessor, Pixels

PLACE_TABLES = {"image_sources": np.dtype("4<i8"), "image_bytes": np.dtype("u1"), "image_files": np.dtype("u1")}
IMAGE_TABLES = {"images": np.dtype("7<i8"), **PLACE_TABLES}

Sources = dict[int, Source]  # by digest


def rows_of(sequences: Sequence[TokenSequence]) -> list[tuple[int, ...]]:
    return [
        (number, image.start, image.stop, image.digest, *(image.grid or (0, 0, 0)))
        for number, sequence in enumerate(sequences)
        for image in sequence.images
    ]


def sources_of(sequences: Iterable[TokenSequence]) -> Sources:
    pixels = (image.inputs for sequence in sequences for image in sequence.images)
    return {each.digest: each.source for each in pixels if isinstance(each, Pixels)}


def lines_of(stamps: Iterable[Stamp]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(json.dumps(each) + "\n" for each in dict.fromkeys(stamps)).encode(), np.uint8)


def have_changed(image_files: Path) -> bool:
    """Whether any file in that table is no longer as it was."""
    with image_files.open("rb") as lines:
        return any(version_of(path) != version for path, version in map(json.loads, lines))


class SourceWriter:
    def __init__(self) -> None:
        self._stored: set[int] = set()
        self._end = 0

    def tables_of(self, sources: Sources) -> dict[str, NDArray[Any]]:
        """The rows for those of `sources` that no earlier call had."""
        rows = []
        contents = []
        for digest, source in sources.items():
            if digest not in self._stored:
                self._stored.add(digest)
                contents.append(content := os.fsencode(source) if isinstance(source, Path) else source)
                rows.append((digest, self._end, self._end + len(content), isinstance(source, Path)))
                self._end += len(content)
        return {
            "image_sources": np.array(rows, np.int64).reshape(-1, 4),
            "image_bytes": np.frombuffer(b"".join(contents), np.uint8),
        }


class StoredImages:
    def __init__(self, tables: Mapping[str, NDArray[Any]], processor: ImageProcessor) -> None:
        self._processor = processor
        self._images, self._sources, self._bytes = tables["images"], tables["image_sources"], tables["image_bytes"]
        self._sequences = np.ascontiguousarray(self._images[:, 0])
        self._order = self._sources[:, 0].argsort()
        self._digests = self._sources[self._order, 0]

    def of_sequence(self, number: int) -> list[ImageSpan]:
        first, last = self._sequences.searchsorted([number, number + 1])
        return [
            ImageSpan(start, stop, digest, tuple(grid) if any(grid) else (), self._pixels(digest))
            for _, start, stop, digest, *grid in self._images[first:last].tolist()
        ]

    def _pixels(self, digest: int) -> Pixels:
        _, start, stop, is_path = self._sources[self._order[self._digests.searchsorted(digest)]]
        content = self._bytes[start:stop].data
        return Pixels(self._processor, Path(os.fsdecode(bytes(content))) if is_path else content, digest)
