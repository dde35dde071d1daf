"""Writes tensors that lie in pieces on many ranks as ordinary safetensors files, which any layout can load.

The files are dealt out to the ranks. Each receives its files' pieces through host memory, a tensor at a time.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from packtrain.parallel.ranks import Ranks
from packtrain.tensor_files import Chunked, Piece, file_names, write_file, write_index


class _Held(NamedTuple):
    rank: int
    tag: int  # its number among the pieces that this rank gives
    outline: Piece  # with values on the meta device


class Assembly:
    def __init__(self, stem: str, pieces: Sequence[Piece], ranks: Ranks, *, shard: bool = True) -> None:
        """Agrees with the other ranks on who gives and who writes what."""
        self._stem = stem
        self._held: dict[str, dict[tuple[int, int], _Held]] = {}
        self.tensors: list[Tensor] = []  # those that this rank gives; of several copies, the first rank's
        described = [(*piece[:3], piece.values.shape, piece.values.dtype) for piece in pieces]
        for rank, theirs in enumerate(ranks.gather(described)):
            tag = 0
            for index, (name, shape, corner, size, dtype) in enumerate(theirs):
                if corner not in self._held.setdefault(name, {}):
                    outline = Piece(name, shape, corner, torch.empty(size, dtype=dtype, device="meta"))
                    self._held[name][corner], tag = _Held(rank, tag, outline), tag + 1
                    self.tensors += [pieces[index].values] if rank == ranks.rank else []
        self._sizes = {
            name: sum(each.outline.values.nbytes for each in held.values()) for name, held in self._held.items()
        }
        for name, covered in self._sizes.items():
            assert covered == math.prod((first := self._first(name)).shape) * first.values.itemsize, f"{name} has gaps"
        self._files = file_names(stem, self._sizes, shard=shard)
        self._writers = {file: number % ranks.size for number, file in enumerate(dict.fromkeys(self._files.values()))}

    def _first(self, name: str) -> Piece:
        return next(iter(self._held[name].values())).outline

    def write(self, folder: Path, tensors: Sequence[Tensor], ranks: Ranks) -> None:
        """`tensors` are this rank's, or copies of them. A rank that cannot write still lets the others finish."""
        files, failure = list(self._writers), None
        for first in range(0, len(files), ranks.size):  # a file for each rank at a time, which bounds the host's copies
            names = [name for name, file in self._files.items() if file in files[first : first + ranks.size]]
            own = [name for name in names if self._writers[self._files[name]] == ranks.rank]
            sends = [send for name in names if name not in own for send in self._sent(name, tensors, ranks)]
            awaited = set(own)
            try:
                if own and failure is None:
                    self._write_file(folder, own, awaited, tensors, ranks)
            except OSError as error:
                failure = error
            for name in awaited:
                self._assembled(name, tensors, ranks)
            while sends:
                sends.pop()[1].wait()
        if failure is not None:
            raise failure
        if ranks.is_first:
            write_index(folder, self._stem, self._files, sum(self._sizes.values()))

    def _sent(self, name: str, tensors: Sequence[Tensor], ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        for rank, tag, _ in self._held[name].values():
            if rank == ranks.rank:
                values = _as_bytes(tensors[tag].cpu().contiguous())
                yield values, distributed.isend(values, self._writers[self._files[name]], ranks.on_host, tag)

    def _write_file(
        self, folder: Path, names: Sequence[str], awaited: set[str], tensors: Sequence[Tensor], ranks: Ranks
    ) -> None:
        """Takes each name out of `awaited` once its pieces are received."""

        @lru_cache(maxsize=1)
        def whole(name: str) -> Tensor:
            awaited.discard(name)
            return self._assembled(name, tensors, ranks)

        def chunked(name: str) -> Chunked:
            return Chunked(self._first(name).shape, self._first(name).values.dtype, lambda span: whole(name)[span])

        write_file(folder / self._files[names[0]], {name: chunked(name) for name in names})

    def _assembled(self, name: str, tensors: Sequence[Tensor], ranks: Ranks) -> Tensor:
        def values_of(held: _Held) -> Tensor:
            if held.rank == ranks.rank:
                return tensors[held.tag]
            values = torch.empty_like(held.outline.values, device="cpu")
            distributed.recv(_as_bytes(values), held.rank, group=ranks.on_host, tag=held.tag)
            return values

        parts, first = list(self._held[name].values()), self._first(name)
        if len(parts) == 1:
            return values_of(parts[0])
        whole = torch.empty(first.shape, dtype=first.values.dtype)
        for held in parts:
            held.outline.within(whole).copy_(values_of(held))
        return whole


def _as_bytes(values: Tensor) -> Tensor:
    return values.view(-1).view(torch.uint8)
