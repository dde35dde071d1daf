"""Sharded safetensors, read and written a few rows at a time, so that no tensor is ever copied or cast whole."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from packtrain.errors import UsageError, first_line
from packtrain.storage.checksums import checksum_of
from packtrain.storage.files import read_json, write_json

SHARD_BYTES = 2 * 10**9
CHUNK_ELEMENTS = 1 << 22

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Chunked(NamedTuple):
    """A lazy tensor, made a few rows at a time. `rows` takes a span of the first dimension; a scalar ignores it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[slice], Tensor]

    @classmethod
    def of(cls, tensor: "Tensor | Chunked") -> "Chunked":
        if isinstance(tensor, Chunked):
            return tensor
        return cls(tuple(tensor.shape), tensor.dtype, torch.atleast_1d(tensor.detach()).__getitem__)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def spans(self) -> Iterator[slice]:
        height = self.shape[0] if self.shape else 1
        step = max(CHUNK_ELEMENTS // max(math.prod(self.shape[1:]), 1), 1)
        return (slice(first, min(first + step, height)) for first in range(0, height, step))

    def copy_into(self, target: Tensor) -> None:
        for span in self.spans():
            torch.atleast_1d(target)[span].copy_(self.rows(span))

    def whole(self, device: torch.device | None = None) -> Tensor:
        self.copy_into(result := torch.empty(self.shape, dtype=self.dtype, device=device))
        return result


class Piece(NamedTuple):
    """A rectangle of a named tensor, which is all of it unless the model is split over ranks."""

    name: str
    shape: tuple[int, ...]  # of the whole
    corner: tuple[int, int]  # its first row and column
    values: Tensor  # with at least one dimension; a part of one row has two, whatever the whole has

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), (0, 0), torch.atleast_1d(tensor.detach()))

    def within(self, whole: Tensor) -> Tensor:
        """The same rectangle of another tensor of this name, as far as that reaches."""
        spans = (slice(first, first + size) for first, size in zip(self.corner, self.values.shape, strict=False))
        whole = whole.flatten(1) if whole.ndim > self.values.ndim else torch.atleast_1d(whole)
        return whole[tuple(spans)]


def file_names(stem: str, sizes: Mapping[str, int], *, shard: bool = True) -> dict[str, str]:
    """Each tensor's file, given its bytes: `stem.safetensors`, or a shard as transformers names them."""
    numbers = {}
    count, filled = 1, 0  # the shards so far, and the bytes in the last
    for name, size in sizes.items():
        if shard and filled and filled + size > SHARD_BYTES:
            count, filled = count + 1, 0
        numbers[name] = count
        filled += size
    suffix = "-{:05}-of-" + f"{count:05}" if count > 1 else ""
    return {name: f"{stem}{suffix.format(number)}.safetensors" for name, number in numbers.items()}


def write_index(folder: Path, stem: str, files: Mapping[str, str], total_size: int) -> None:
    """Writes the index of the shards, if there are several."""
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": files}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def write_tensors(folder: Path, stem: str, tensors: Mapping[str, Tensor | Chunked], *, shard: bool = True) -> None:
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    files = file_names(stem, sizes, shard=shard)
    contents: dict[str, dict[str, Chunked]] = {} if files else {f"{stem}.safetensors": {}}
    for name, tensor in tensors.items():
        contents.setdefault(files[name], {})[name] = Chunked.of(tensor)
    for file, content in contents.items():
        write_file(folder / file, content)
    write_index(folder, stem, files, sum(sizes.values()))


def write_file(path: Path, tensors: Mapping[str, Chunked], metadata: Mapping[str, str] | None = None) -> None:
    """Streams a safetensors file. The library's own writer needs all of it in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each one aligned
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for span in tensor.spans():
                rows = tensor.rows(span).to("cpu", tensor.dtype).contiguous()
                file.write(rows.view(-1).view(torch.uint8).numpy().data)


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
        raise UsageError(f"{index}: 'weight_map' must map tensors to files beside it. Restore it from a copy.")
    return sorted(set(files.values()))


class _Place(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int  # its first byte in the file
    version: tuple[int, int, int]  # of the file


def _version(path: Path) -> tuple[int, int, int]:
    """The size comes first."""
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns


class TensorFiles(Mapping[str, Tensor]):
    """The tensors that `write_tensors` or transformers wrote. A file is mapped only while a part of it is in use."""

    def __init__(self, folder: Path, stem: str) -> None:
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        paths = [single] if single.exists() or not index.exists() else [folder / name for name in shard_names(index)]
        self.places = {place.name: place for path in paths for place in self._places_in(path)}

    @staticmethod
    def _places_in(path: Path) -> list[_Place]:
        try:
            version = _version(path)
            with safe_open(path, "pt") as file:  # which checks that the tensors fill the file to its end, with no gap
                parts = {name: file.get_slice(name) for name in file.offset_keys()}
                found = [(name, tuple(part.get_shape()), _DTYPES[part.get_dtype()]) for name, part in parts.items()]
        except (OSError, SafetensorError, KeyError) as error:
            raise UsageError(f"{path} is missing or damaged: {first_line(error)}. Restore it from a copy.") from error
        sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in found]
        starts = accumulate(sizes, initial=version[0] - sum(sizes))
        return [_Place(path, *each, start, version) for each, start in zip(found, starts, strict=False)]

    def chunked(self, name: str) -> Chunked:
        place = self.places[name]
        return Chunked(place.shape, place.dtype, lambda span: torch.atleast_1d(self[name])[span])

    def copy_into(self, target: Tensor, name: str) -> None:
        self.chunked(name).copy_into(target)

    def are_equal(self, first: str, second: str) -> bool:
        one, other = self.chunked(first), self.chunked(second)
        return one.shape == other.shape and all(torch.equal(one.rows(span), other.rows(span)) for span in one.spans())

    def fingerprint(self) -> str:
        """A hash of all the files' bytes. Runs store it, so it must not change between releases."""
        return checksum_of(*sorted({place.path for place in self.places.values()})).xxh3

    def __getitem__(self, name: str) -> Tensor:
        """A view of the mapped file. `safe_open` would parse the header again, which may list thousands of tensors."""
        place = self.places[name]
        if _version(place.path) != place.version:  # a save has replaced it
            place = {each.name: each for each in self._places_in(place.path)}[place.name]
        size = math.prod(place.shape) * place.dtype.itemsize
        mapped = torch.from_file(str(place.path), shared=False, size=place.start + size, dtype=torch.uint8)
        storage = mapped.untyped_storage()[place.start :]
        if place.start % place.dtype.itemsize:  # other writers need not align it
            storage = storage.clone()
        return mapped.new_empty(0, dtype=place.dtype).set_(storage).view(place.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
