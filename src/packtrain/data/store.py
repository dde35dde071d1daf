"""Tokenised data in flat, memory-mapped tables, so that a corpus need not fit in memory.

tokens     int32   every sequence, end to end; a token that is not scored is stored as its complement
sequences  int64   (end in tokens, parent, start): the sequence's segment in its example's tree
examples   int64   (end in sequences, tokens to compute, sequences on a pair's rejected side or LABELLED_FALSE)
rows       int64   (end in examples, status): one for each row read, also a dropped one
values     float64 (example, value): the numbers that a row gives its example, such as a label; most data has none
types      uint8   each token's type, if the tokenizer has types

`images/tables.py` has the tables for images.
"""

import hashlib
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import Example, Segment, TokenSequence
from packtrain.data.images import tables as image_tables
from packtrain.data.images.processing import ImageProcessor
from packtrain.data.tokenize.encoding import Encoded

TABLES = {
    "tokens": np.dtype("<i4"),
    "sequences": np.dtype("3<i8"),
    "examples": np.dtype("3<i8"),
    "rows": np.dtype("2<i8"),
    "values": np.dtype("2<f8"),
    "types": np.dtype("u1"),
    **image_tables.IMAGE_TABLES,
}
_OPTIONAL = "values", "types", "images"
_BLOCK = 2**20  # tokens
_KEPT, _CUT = -1, -2  # a row's status; any other is an index into the reasons for dropping


class Chunk(NamedTuple):
    """The tables of some rows. Their first columns hold counts, which `StoreWriter` turns into running ends."""

    tables: dict[str, NDArray[Any]]
    reasons: list[str | None]  # why each row was dropped
    image_sources: image_tables.Sources


def chunk_of(rows: Sequence[Encoded]) -> Chunk:
    examples = [(example, row.rejected) for row in rows for example in row.examples]
    sequences = [sequence for example, _ in examples for sequence in example.sequences]
    assert all(each.content_keys is None or each.images for each in sequences), "only images' content keys are stored"
    tokens = np.concatenate([np.zeros(0, np.int32), *(sequence.tokens for sequence in sequences)])
    weights = np.concatenate([np.zeros(0, np.float32), *(sequence.weights for sequence in sequences)])
    values = [row.values for row in rows for _ in row.examples]
    tables = {
        "tokens": np.where(weights != 0, tokens, ~tokens),
        "sequences": [
            (segment.start + segment.length, *segment[:2]) for example, _ in examples for segment in example.segments
        ],
        "examples": [(len(example.segments), example.num_tokens, rejected) for example, rejected in examples],
        "rows": [(len(row.examples), _CUT if row.cut else _KEPT) for row in rows],
        "values": [(index, value) for index, some in enumerate(values) for value in some],
        "types": np.concatenate([np.zeros(0, np.uint8), *(each.types for each in sequences if each.types is not None)]),
        "images": image_tables.rows_of(sequences),
        "image_files": image_tables.lines_of(stamp for row in rows for stamp in row.image_files),
    }
    arrays = {
        name: np.array(table, TABLES[name].base).reshape(-1, *TABLES[name].shape) for name, table in tables.items()
    }
    return Chunk(arrays, [row.dropped for row in rows], image_tables.sources_of(sequences))


class StoreWriter:
    def __init__(self, files: Mapping[str, BinaryIO]) -> None:
        self._files = files
        self._digests = {name: hashlib.sha256() for name in TABLES if name not in image_tables.PLACE_TABLES}
        self._image_sources = image_tables.SourceWriter()
        self._written = dict.fromkeys(TABLES, 0)
        self.reasons: dict[str, int] = {}

    def add(self, chunk: Chunk) -> None:
        tables = chunk.tables | self._image_sources.tables_of(chunk.image_sources)
        for name, counted in (("sequences", "tokens"), ("examples", "sequences"), ("rows", "examples")):
            tables[name][:, 0] = tables[name][:, 0].cumsum() + self._written[counted]
        tables["values"][:, 0] += self._written["examples"]
        tables["images"][:, 0] += self._written["sequences"]
        for index, reason in enumerate(chunk.reasons):
            if reason:
                tables["rows"][index, 1] = self.reasons.setdefault(reason, len(self.reasons))
        for name, table in tables.items():
            self._files[name].write(content := table.tobytes())
            if name in self._digests:
                self._digests[name].update(content)
            self._written[name] += len(table)

    @property
    def fingerprint(self) -> str:
        """A hash of the tables. Resuming checks it, so the same data must give the same one in every release."""
        names = (name for name in self._digests if self._written[name] or name not in _OPTIONAL)
        return hashlib.sha256(b"".join(self._digests[name].digest() for name in names)).hexdigest()


class Store:
    """The examples of one source. It also knows which row each came from, and why a row was dropped."""

    def __init__(self, files: Mapping[str, BinaryIO], reasons: Sequence[str]) -> None:
        self._reasons = reasons
        self._tables = {name: _mapped(files[name], kind) for name, kind in TABLES.items()}
        self._tokens, self._sequences, self._examples, self._rows, self._values, self._types, *_ = self._tables.values()
        self.num_rows, self.num_sequences = len(self._rows), len(self._sequences)
        self._images: image_tables.StoredImages | None = None

    @property
    def has_images(self) -> bool:
        return bool(len(self._tables["images"]))

    def read_images_with(self, processor: ImageProcessor | None) -> None:
        """Examples have their images only after this."""
        if processor and self.has_images:
            self._images = image_tables.StoredImages(self._tables, processor)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        span = _span(self._examples, index)
        begin = _span(self._sequences, span.start).start
        sequences = []
        segments = []
        for end, parent, start in self._sequences[span.start : span.stop].tolist():
            stored = self._tokens[begin:end]
            scored = stored >= 0
            types = self._types[begin:end] if len(self._types) else None
            sequences.append(TokenSequence(np.where(scored, stored, ~stored), scored.astype(np.float32), types=types))
            segments.append(Segment(parent, start, end - begin - start))
            begin = end
        if images := self._images:
            sequences = [each.with_images(images.of_sequence(at)) for each, at in zip(sequences, span, strict=True)]
        return Example(tuple(sequences), tuple(segments))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def sizes(self, indices: NDArray[np.int64] | int) -> NDArray[np.int64]:
        """The tokens to compute for each of these examples."""
        return self._examples[:, 1][indices]

    def token_blocks(self, first: int, step: int) -> Iterator[NDArray[np.int32]]:
        """Blocks of all the tokens, from block `first` on and `step` apart."""
        for start in range(first * _BLOCK, len(self._tokens), step * _BLOCK):
            stored = self._tokens[start : start + _BLOCK]
            yield np.where(stored >= 0, stored, ~stored)

    def least_tokens(self) -> int:
        """The length of the shortest sequence."""
        return int(np.diff(self._sequences[:, 0], prepend=0).min())

    def most_shared(self) -> tuple[int, int]:
        """The most sequences of an example that fork from another, and the longest prefix that one of them shares."""
        starts = self._sequences[:, 2]
        owners = self._examples[:, 0].searchsorted(np.flatnonzero(starts), "right")
        return int(np.bincount(owners).max(initial=0)), int(starts.max(initial=0))

    def rejected(self, index: int) -> int:
        return int(self._examples[index, 2])

    def values(self, index: int) -> tuple[float, ...]:
        start, stop = self._values[:, 0].searchsorted([index - 0.5, index + 0.5])
        return tuple(self._values[start:stop, 1].tolist())

    def row_of(self, index: int) -> int:
        return int(self._rows[:, 0].searchsorted(index, "right"))

    def rows_of(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._rows[:, 0].searchsorted(indices, "right")

    def examples_of(self, row: int) -> range:
        return _span(self._rows, row)

    def row(self, row: int) -> Encoded:
        indices = self.examples_of(row)
        status = self._rows[row, 1]
        if not indices:
            return Encoded(dropped=self._reasons[status])
        examples = tuple(map(self.__getitem__, indices))
        first = indices[0]
        return Encoded(examples, cut=bool(status == _CUT), rejected=self.rejected(first), values=self.values(first))


ExampleIndex = tuple[Store, int]


def _span(table: NDArray[np.int64], index: int) -> range:
    return range(table[index - 1, 0] if index else 0, table[index, 0])


def _mapped(file: BinaryIO, kind: np.dtype[Any]) -> NDArray[Any]:
    if not file.seek(0, 2):
        return np.zeros(0, kind)
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # reading ahead would only push out pages that are needed
    return np.frombuffer(memory, kind)
