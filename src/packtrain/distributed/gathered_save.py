"""Writes tensors that lie in pieces on many ranks as ordinary safetensors files, which any layout can load.

The files are dealt out to the ranks. Each receives its files' pieces through host memory, a tensor at a time.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from packtrain.distributed.mesh import Ranks
from packtrain.models.hf.file_layout import Conversion, FileLayout
from packtrain.storage.tensor_files import Chunked, Piece, file_names, write_file, write_index

_CARRIED = "carried:"  # keeps the keys of carried tensors apart from the model's names


class _Held(NamedTuple):
    rank: int
    tag: int  # its number among the pieces that this rank gives
    outline: Piece  # with values on the meta device


class Assembly:
    def __init__(
        self,
        stem: str,
        pieces: Sequence[Piece],
        ranks: Ranks,
        *,
        shard: bool = True,
        layout: FileLayout | None = None,
        conversions: Iterable[Conversion] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Agrees with the other ranks on who gives and who writes what.

        The tensors are stored under their own names, unless there is a `layout` or a conversion for them.
        """
        self._stem, self._metadata = stem, metadata
        self._held: dict[str, dict[tuple[int, int], _Held]] = {}
        self._counts = [0] * ranks.size  # of the pieces that each rank gives
        conversions = list(layout.conversions if layout else conversions)
        needed = {name for conversion in conversions for name in conversion.names}
        # The values that this rank gives. Where several ranks hold the same piece, the first gives it.
        self.tensors = self._offer([piece for piece in pieces if not layout or piece.name in needed], ranks)
        self._carried: list[Tensor] = []  # likewise, but they never change, so a save needs no copy of them
        if layout:
            carried = [Piece.whole(_CARRIED + key, tensor) for key, tensor in layout.carried.items()]
            self._carried = self._offer(carried, ranks)
        unconverted = (name for name in self._held if name not in needed)
        conversions += [Conversion.renaming(name, [name.removeprefix(_CARRIED)]) for name in unconverted]

        for each in conversions:
            inputs = {name: self._outline(name) for name in each.names}
            each.outlines = each.outlines or each.convert(inputs)
        sizes = {each.names[0]: sum(result.nbytes for result in each.outlines.values()) for each in conversions}
        self._total_size = sum(sizes.values())
        self._conversions: dict[str, list[Conversion]] = {}  # by the file that takes all their results
        for conversion, file in zip(conversions, file_names(stem, sizes, shard=shard).values(), strict=True):
            self._conversions.setdefault(file, []).append(conversion)

    def _offer(self, pieces: Sequence[Piece], ranks: Ranks) -> list[Tensor]:
        """Notes all ranks' pieces. Returns the values of those that this rank is to give."""
        given = []
        described = [(*piece[:3], piece.values.shape, piece.values.dtype) for piece in pieces]
        for rank, theirs in enumerate(ranks.gather(described)):
            for index, (name, shape, corner, size, dtype) in enumerate(theirs):
                if corner not in self._held.setdefault(name, {}):
                    outline = Piece(name, shape, corner, torch.empty(size, dtype=dtype, device="meta"))
                    self._held[name][corner] = _Held(rank, self._counts[rank], outline)
                    self._counts[rank] += 1
                    given += [pieces[index].values] if rank == ranks.rank else []
        return given

    def _first(self, name: str) -> Piece:
        return next(iter(self._held[name].values())).outline

    def _outline(self, name: str) -> Tensor:
        """The whole tensor on the meta device."""
        first, covered = self._first(name), sum(each.outline.values.numel() for each in self._held[name].values())
        assert covered == math.prod(first.shape), f"{name} has gaps"
        return first.values.new_empty(first.shape)

    def write(self, folder: Path, tensors: Sequence[Tensor], ranks: Ranks) -> None:
        """Writes this rank's files, from `self.tensors` or copies. A rank that cannot write lets the others finish."""
        tensors, files, failure = [*tensors, *self._carried], list(self._conversions), None
        for first in range(0, len(files), ranks.size):  # a file for each rank at a time, which bounds the host's copies
            dealt = dict(enumerate(files[first : first + ranks.size]))  # by writer
            own = dealt.pop(ranks.rank, None)
            sends = [send for writer, file in dealt.items() for send in self._sent(file, writer, tensors, ranks)]
            awaited = set(self._names_for(own)) if own else set()
            try:
                if own and failure is None:
                    self._write_file(folder / own, awaited, tensors, ranks)
            except OSError as error:
                failure = error
            for name in awaited:
                self._assembled(name, tensors, ranks)
            while sends:
                sends.pop()[1].wait()
        if failure is not None:
            raise failure
        if ranks.is_first:
            places = {key: file for file, some in self._conversions.items() for each in some for key in each.outlines}
            write_index(folder, self._stem, places, self._total_size)

    def _names_for(self, file: str) -> list[str]:
        return [name for conversion in self._conversions[file] for name in conversion.names]

    def _sent(self, file: str, writer: int, tensors: Sequence[Tensor], ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        for name in self._names_for(file):
            for rank, tag, _ in self._held[name].values():
                if rank == ranks.rank:
                    values = _as_bytes(tensors[tag].cpu().contiguous())
                    yield values, distributed.isend(values, writer, ranks.on_host, tag)

    def _write_file(self, path: Path, awaited: set[str], tensors: Sequence[Tensor], ranks: Ranks) -> None:
        """Writes one file, and takes each name out of `awaited` once its pieces are received."""
        conversions = self._conversions[path.name]

        @lru_cache(maxsize=1)  # a conversion's results follow one another in the file
        def results(number: int) -> dict[str, Tensor]:
            conversion, inputs = conversions[number], {}
            for name in conversion.names:
                awaited.remove(name)
                inputs[name] = self._assembled(name, tensors, ranks).view(self._first(name).shape)
            return conversion.convert(inputs)

        def rows(number: int, key: str, span: slice) -> Tensor:
            return Chunked.of(results(number)[key]).rows(span)

        contents = {
            key: Chunked(tuple(outline.shape), outline.dtype, partial(rows, number, key))
            for number, conversion in enumerate(conversions)
            for key, outline in conversion.outlines.items()
        }
        write_file(path, contents, self._metadata)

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
