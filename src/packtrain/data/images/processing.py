"""Turns an image into tokens when the data is prepared, and into the vision tower's inputs when it is trained on.

Both come from transformers' own processor. Its tokens depend only on an image's size, so they are learnt once for each
size from a blank image. The chat template writes one token for an image, and those tokens' text then takes its place.
"""

import hashlib
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import ImageSpan
from packtrain.data.formats.documents import Image
from packtrain.data.images.ahead import Decoder
from packtrain.data.images.loading import ImageError, Source, content_of, described, source_of
from packtrain.data.rows import RowError
from packtrain.data.tokenize.tokenizer import Rendering
from packtrain.errors import UsageError, first_line

_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_SIZES_ALONE = {"do_rescale": False, "do_normalize": False, "resample": 0}  # they cannot change the tokens


class Expansion(NamedTuple):
    """What the processor writes for an image of some size."""

    text: str
    placeholders: int
    grid: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Pixels:
    """An `ImageSpan`'s `inputs`."""

    processor: "ImageProcessor"
    source: Source
    digest: int
    expansion: Expansion | None = None  # the token cache does not keep it

    def __call__(self) -> Mapping[str, Tensor]:
        return self.processor.decoder.take(self.digest, self.compute)

    def compute(self) -> Mapping[str, Tensor]:
        return self.processor.inputs(self.source, self.digest)

    def picture(self) -> Any:
        """A PIL image as it is viewed, at its own size, which the caller may change."""
        from packtrain.data.images.viewing import decoded_on_demand

        with _faults_of(self.source):
            picture: Any = decoded_on_demand(content_of(self.source))
        picture.filename = str(self.source) if isinstance(self.source, Path) else ""  # as `Image.open` sets it
        return picture

    def content_hash(self) -> str:
        """Unlike the digest, it is the same for every model."""
        with _faults_of(self.source):
            return hashlib.sha256(content_of(self.source)).hexdigest()

    def description(self) -> dict[str, Any]:
        """Its file, if it has one, and its size as viewed."""
        from packtrain.data.images.viewing import checked_size

        with _faults_of(self.source):
            width, height = checked_size(content_of(self.source))
        return {"file": str(self.source) if isinstance(self.source, Path) else None, "width": width, "height": height}


@contextmanager
def _faults_of(source: Source) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        name = repr(str(source)) if isinstance(source, Path) else "of a row"
        raise UsageError(f"The image {name} {error}.") from None


class PreparedImage(NamedTuple):
    expansion: Expansion
    pixels: Pixels


class ImageProcessor:
    """A model's processor, which is loaded by the first image."""

    def __init__(self, load: Callable[[], Any], settings: str, placeholder: int, markers: Collection[str]) -> None:
        """`placeholder` is the id of the token that takes features, and `markers` are all the tokens around images."""
        self.settings = settings
        self.placeholder = placeholder
        self.markers = frozenset(markers)
        self.decoder = Decoder()
        self._load = load
        self._loaded: Any = None
        self._lock = threading.Lock()
        self._expansion = lru_cache(4096)(self._find_expansion)

    @property
    def _processor(self) -> Any:
        with self._lock:
            if self._loaded is None:
                from packtrain.data.images.viewing import blank

                self._loaded = processor = self._load()
                # A first call may set its tokenizer's padding, which fails while another thread is tokenising.
                processor(text=[processor.image_token], images=[[blank((64, 64))]], **_SIZES_ALONE)
            return self._loaded

    @cached_property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    def prepare(self, image: Image, place: str) -> PreparedImage:
        """Reads, checks and measures an image."""
        from packtrain.data.images.viewing import checked_size

        try:
            source = source_of(image)
            content = content_of(source)
            expansion = self._expansion(checked_size(content))
        except ImageError as error:
            raise RowError(f"{place}: {described(image)} {error}.") from None
        return PreparedImage(expansion, Pixels(self, source, self._digest(content), expansion))

    def expanded(self, rendering: Rendering, images: Sequence[PreparedImage]) -> Rendering:
        """Puts each image's tokens where the template wrote it. The text may end before the last images."""
        starts = self.written_at(rendering)
        used = tuple(images[: len(starts)])
        if not used:
            return rendering
        pieces: list[str] = []
        growth = [0]
        done = 0
        for start, image in zip(starts, used, strict=True):
            pieces += rendering.text[done:start], image.expansion.text
            growth.append(growth[-1] + len(image.expansion.text) - len(self.token))
            done = start + len(self.token)

        def moved(at: int) -> int:
            return at + growth[bisect_right(starts, at - 1)]

        spans = tuple((moved(start), moved(end)) for start, end in rendering.spans)
        text = "".join(pieces) + rendering.text[done:]
        return rendering._replace(text=text, spans=spans, cuts=tuple(map(moved, rendering.cuts)), images=used)

    def written_at(self, rendering: Rendering) -> list[int]:
        """Where the template wrote images. If a user's text spells the same token, that has a cut inside it."""
        starts = []
        start = rendering.text.find(self.token)
        while start >= 0:
            end = start + len(self.token)
            if not any(start < cut < end for cut in rendering.cuts):
                starts.append(start)
            start = rendering.text.find(self.token, end)
        return starts

    def spans_in(self, ids: NDArray[np.integer], images: Sequence[PreparedImage], place: str) -> list[ImageSpan]:
        """Finds the images in the ids of an `expanded` text."""
        rows = np.flatnonzero(ids == self.placeholder).tolist()
        if len(rows) != sum(image.expansion.placeholders for image in images):
            raise UsageError(
                f"{place}: the tokenizer and the processor disagree on the images' tokens. Restore the model's own "
                "tokenizer and chat template."
            )
        spans = []
        first = 0
        for (_, count, grid), pixels in images:
            spans.append(ImageSpan(rows[first], rows[first + count - 1] + 1, pixels.digest, grid, pixels))
            first += count
        return spans

    def inputs(self, source: Source, digest: int) -> dict[str, Tensor]:
        from packtrain.data.images.viewing import decoded

        with _faults_of(source):
            content = content_of(source)
            if self._digest(content) != digest:
                raise ImageError("has changed since the data was prepared. Restore it, or start the command again")
            outputs = self._call(decoded(content), return_tensors="pt")
        return {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def _digest(self, content: bytes) -> int:
        """A cryptographic hash is used, since a server's clients share what is cached under equal digests."""
        hashed = hashlib.sha256(self.settings.encode())
        hashed.update(content)
        return int.from_bytes(hashed.digest()[:8]) >> 1  # it fits an int64

    def _find_expansion(self, size: tuple[int, int]) -> Expansion:
        from packtrain.data.images.viewing import blank

        outputs = self._call(blank(size), return_tensors="np", **_SIZES_ALONE)
        ids = outputs["input_ids"][0].tolist()
        if self.placeholder not in ids:
            raise UsageError("The model's processor writes none of its config's image_token_id. Restore both files.")
        text = self._processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        grid = outputs["image_grid_thw"][0].tolist() if "image_grid_thw" in outputs else ()
        return Expansion(text, ids.count(self.placeholder), tuple(grid))

    def _call(self, image: Any, **options: Any) -> Any:
        processor = self._processor
        try:
            return processor(
                text=[self.token],
                images=[[image]],
                add_special_tokens=False,
                **options,
            )
        except ValueError as error:
            problem = f"has {image.width} x {image.height} pixels, which the model's processor refuses"
            raise ImageError(f"{problem}: {first_line(error)}. Crop or replace it") from None


def decode_ahead(spans: Iterable[ImageSpan]) -> None:
    """Starts to decode the images that are needed next, in this order. Others that were named before are dropped."""
    pixels = [span.inputs for span in spans if isinstance(span.inputs, Pixels)]
    if pixels:
        pixels[0].processor.decoder.expect({each.digest: each.compute for each in pixels})
