"""MosaicML Streaming's MDS format, read and written directly.

`index.json` lists the shards and their columns. A shard is a count, that many offsets and one more, a JSON header, and
the samples. A sample is the length of each column without a fixed size, then the values. All is little-endian.
"""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from packtrain.data.arrays import FLOAT_TYPES, INTEGER_TYPES
from packtrain.data.readers.streams import decompressed
from packtrain.data.rows import MOST_ROW_SIZE, TOO_LARGE, RowError, Rows, check_expansion, checked_row
from packtrain.errors import UsageError, first_line, quoted

FORMAT_VERSION = 1  # of the columns that packtrain exports; the index states it
SHARD_BYTES = 2**26

_NUMBERS = {*INTEGER_TYPES, *FLOAT_TYPES}
_SPELLED: dict[str, Callable[[str], Any]] = {
    "str": str,
    "str_int": int,
    "str_float": float,
    "str_decimal": Decimal,
    "json": json.loads,
}
_HASHES: dict[str, Callable[[], Any]] = {
    name: partial(hashlib.new, name, usedforsecurity=False)
    for name in hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}  # those have no length of their own
} | {name: getattr(xxhash, name) for name in xxhash.algorithms_available}
_STREAM_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli"}
_Count = Annotated[int, Field(ge=0, lt=2**32)]


class Stored(BaseModel):
    basename: str
    bytes: _Count
    hashes: dict[str, str] = {}


class Shard(BaseModel):
    format: Literal["mds"]
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[_Count | None]
    samples: _Count
    raw_data: Stored
    compression: str | None = None
    zip_data: Stored | None = None


class _Index(BaseModel):
    version: Literal[2]
    shards: list[Shard]
    packtrain_format_version: int = FORMAT_VERSION


def read_index(content: bytes, name: str) -> list[Shard]:
    try:
        index = _Index.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its text"
        raise UsageError(f"{name} is not an MDS index ({where}: {problem['msg']}). Write the shards again.") from None
    if index.packtrain_format_version > FORMAT_VERSION:
        raise UsageError(f"{name} was exported in format {index.packtrain_format_version}. Upgrade packtrain.")
    for shard in index.shards:
        if not len(shard.column_names) == len(shard.column_encodings) == len(shard.column_sizes):
            raise UsageError(f"{name}: the columns' names, encodings and sizes differ in number. Write it again.")
        for column, encoding in zip(shard.column_names, shard.column_encodings, strict=True):
            if encoding == "pkl":
                raise UsageError(
                    f"{name}: the column {quoted(column)} is pickled, and is never loaded. Write the shards without "
                    "it, or as json or ndarray."
                )
        for path in (PurePosixPath(stored.basename) for stored in (shard.raw_data, shard.zip_data) if stored):
            if path.is_absolute() or ".." in path.parts:
                raise UsageError(f"{name}: the shard {quoted(str(path))} is outside the index's folder. Move it in.")
    return index.shards


def read_shard(file: BinaryIO, name: str, shard: Shard, *, zipped: bool) -> Rows:
    stream = _unzipped(file, name, shard) if zipped else file
    algorithm = next((each for each in shard.raw_data.hashes if each in _HASHES), None)
    digest = _HASHES[algorithm or "xxh64"]()
    damaged = UsageError(f"{name} is damaged, or is not the shard that its index describes. Copy it again.")

    def read(count: int) -> bytes:
        if not 0 <= count <= shard.raw_data.bytes or len(content := stream.read(count)) < count:
            raise damaged
        digest.update(content)
        return content

    if int.from_bytes(read(4), "little") != shard.samples:
        raise damaged
    offsets = np.frombuffer(read(4 * shard.samples + 4), "<u4").astype(np.int64)
    read(int(offsets[0]) - 4 * shard.samples - 8)  # the header repeats the index
    for number, size in enumerate(map(int, np.diff(offsets)), 1):
        place = f"{name}, row {number}"
        if size > MOST_ROW_SIZE:
            raise UsageError(f"{place}: {TOO_LARGE}.")
        sample = read(size)
        try:
            yield checked_row(_decode_sample(sample, shard), place, size)
        except (ValueError, TypeError, IndexError, RecursionError, InvalidOperation) as error:
            yield RowError(f"{place}: the sample cannot be decoded: {first_line(error)}. Write the shard again.")
    if offsets[-1] != shard.raw_data.bytes or (algorithm and digest.hexdigest() != shard.raw_data.hashes[algorithm]):
        raise damaged


def _unzipped(file: BinaryIO, name: str, shard: Shard) -> BinaryIO:
    compression = (shard.compression or "").partition(":")[0]
    check_expansion(name, file.seek(0, io.SEEK_END), shard.raw_data.bytes)
    if compression in _STREAM_CODECS:
        return decompressed(file, name, _STREAM_CODECS[compression])
    if compression != "snappy":
        raise UsageError(f"{name} is compressed with {quoted(compression)}, which MDS does not have. Write it again.")
    file.seek(0)
    try:
        return io.BytesIO(pa.decompress(file.read(), shard.raw_data.bytes, "snappy"))
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"{name} is not a whole snappy file: {first_line(error)}. Copy it again.") from None


def _decode_sample(sample: bytes, shard: Shard) -> dict[str, Any]:
    stated = np.frombuffer(sample, "<u4", shard.column_sizes.count(None)).tolist()
    at = 4 * len(stated)
    lengths = iter(stated)
    fields = {}
    for column, encoding, size in zip(shard.column_names, shard.column_encodings, shard.column_sizes, strict=True):
        end = at + (next(lengths) if size is None else size)
        fields[column], at = _decode(sample[at:end], encoding, fixed=size is not None), end
    if at != len(sample):
        raise ValueError("its columns' lengths do not add up")
    return fields


def _decode(value: bytes, encoding: str, *, fixed: bool) -> Any:
    encoding, *details = ("int64" if encoding == "int" else encoding).split(":")
    if encoding in _NUMBERS:  # packed corpora leave the size open, and mean an array
        numbers = np.frombuffer(value, _little(encoding))
        return numbers.item() if fixed else numbers
    if encoding == "ndarray":
        return _decode_array(value, *details)
    return _SPELLED[encoding](value.decode()) if encoding in _SPELLED else value


def _decode_array(value: bytes, dtype: str = "", shape: str = "") -> NDArray[Any]:
    if not dtype:
        dtype, value = f"{('uint', 'int', 'float')[value[0] & 3]}{value[0] & ~3}", value[1:]
    if shape:
        dimensions = [int(each) for each in shape.split(",")]
    else:
        count, width = value[0] >> 2, 1 << (value[0] & 3)
        dimensions, value = np.frombuffer(value, f"<u{width}", count, 1).tolist(), value[1 + count * width :]
    return np.frombuffer(value, _little(dtype)).reshape(dimensions)


def _little(dtype: str) -> np.dtype[Any]:
    if dtype not in _NUMBERS:
        raise ValueError(f"{quoted(dtype)} is not a type of number")
    return np.dtype(dtype).newbyteorder("<")


def write_shards(folder: Path, columns: Mapping[str, str], samples: Iterable[Mapping[str, NDArray[Any]]]) -> int:
    """Writes shards and their index, and returns the number of samples. Each column is a 1-D array."""
    names = sorted(columns)
    header = {
        "column_encodings": [f"ndarray:{columns[name]}" for name in names],
        "column_names": names,
        "column_sizes": [None] * len(names),
        "compression": None,
        "format": "mds",
        "hashes": ["sha1"],
        "size_limit": SHARD_BYTES,
        "version": 2,
    }
    encoded = (_encode_sample([sample[name].astype(_little(columns[name])) for name in names]) for sample in samples)
    text = json.dumps(header).encode()
    shards: list[dict[str, Any]] = []
    for number, some in enumerate(_by_shard(encoded, SHARD_BYTES - len(text) - 8)):
        offsets = np.cumsum([4 * len(some) + 8 + len(text), *map(len, some)])
        content = b"".join([np.array([len(some), *offsets], "<u4").tobytes(), text, *some])
        hashes = {"sha1": hashlib.sha1(content, usedforsecurity=False).hexdigest()}
        stored = Stored(basename=f"shard.{number:05}.mds", bytes=len(content), hashes=hashes)
        (folder / stored.basename).write_bytes(content)
        shards.append(header | {"raw_data": stored.model_dump(), "samples": len(some), "zip_data": None})
    index = {"shards": shards, "version": 2, "packtrain_format_version": FORMAT_VERSION}
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")
    return sum(shard["samples"] for shard in shards)


def _encode_sample(arrays: list[NDArray[Any]]) -> bytes:
    one_dimension_of_four_bytes = bytes([1 << 2 | 2])
    values = [one_dimension_of_four_bytes + len(array).to_bytes(4, "little") + array.tobytes() for array in arrays]
    return b"".join([*(len(value).to_bytes(4, "little") for value in values), *values])


def _by_shard(samples: Iterable[bytes], room: int) -> Iterator[list[bytes]]:
    held: list[bytes] = []
    filled = 0
    for sample in samples:
        if held and filled + len(sample) + 4 > room:
            yield held
            held, filled = [], 0
        held.append(sample)
        filled += len(sample) + 4
    if held:
        yield held
