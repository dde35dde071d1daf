"""Tree attention: flash attention over a prefix tree, reading each shared key and value where it lies.

A batch stores a shared prefix once. A prompt P with answers A and B is the segments [P A] and [B], where B forks from
the first after P. So B's queries must see P, skip A, and then see B itself causally:

    keys:      P P P A A B B
    query A1   x x x x . . .
    query B1   x x x . . x .
    query B2   x x x . . x x

Variable-length flash attention needs each sequence's keys contiguous, so `gathered.py` copies P for every answer, and
adds up the copies' gradients. Here a segment instead has one link to each segment on its path, itself included, and
the kernel carries its online softmax from link to link. Nothing is copied, no tile of A is visited for B, and the key
gradient needs no atomics. The price is a partly masked tile at the end of each link, and two tables, built on the host:

    link    (start, stop) of the other side's rows, lag, key_stop: query row q sees the keys < key_stop and <= q - lag
    block   (first, stop) of one program's rows, all in one segment, and (first, stop) of that segment's links

A run of rows that sees all of itself, such as an image, becomes a segment, and its link to itself gets a negative lag.
A window counts back from `q - lag`, so there it keeps its causal link, and gets further ones that each lag by one
window less: the second adds the keys from q + 1 to q + window.

The tables are padded to a few sizes, so that one CUDA graph serves many layouts. On long sequences cuDNN is faster even
with the copies; `ranking` chooses.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Layout, Segment, sent
from packtrain.ops import backend
from packtrain.ops.attention.contract import LEAST_SEGMENTS, QKV, WIDEST_FLASH_HEAD, AttentionParams, Sizes, rounded_up

Tables = tuple[NDArray[np.int64], NDArray[np.int64]]  # the blocks and the links, each [rows, 4]


class Tile(NamedTuple):
    own: int  # rows that a program owns: tokens times `pack`
    other: int  # rows of the other side in one iteration
    warps: int
    stages: int
    pack: int = 1  # query heads in a block
    registers: int | None = None  # a limit for each thread, which lets two programs share an SM
    parts: int = 1  # of a KV head's query heads, each with programs of its own


# With no diagonal to waste it on, a taller forward tile is a quarter faster on long documents, such as images' patches.
_TALL, _TALL_FROM_KEYS = Tile(128, 64, 8, 3), 1024  # keys for the average query


class Pass(NamedTuple):
    tile: Tile
    blocks: Tensor
    links: Tensor


def _tiles(sizes: Sizes, params: AttentionParams) -> tuple[Tile, Tile, Tile]:
    """The tiles of the three passes: forward, the query gradient, and the key and value gradients."""
    group, is_hopper = sizes.heads // sizes.num_kv_heads, backend.gpu_properties(sizes.device).generation == 9
    pack = min(group & -group, 8)
    if sizes.head_dim > WIDEST_FLASH_HEAD:
        forward, of_queries, of_keys = _wide_tiles(backend.gpu_properties(sizes.device).generation)
        return forward._replace(pack=pack), of_queries._replace(pack=pack), of_keys
    if is_hopper and sizes.head_dim <= 128 and params.softcap is None:
        return Tile(64, 64, 4, 3, pack), Tile(128, 32, 8, 3, pack, registers=128), Tile(64, 64, 4, 2)
    if is_hopper and params.softcap is None:
        parts = min(pack, 2) if sizes.num_kv_heads == 1 else 1  # one KV head would leave too few programs
        return Tile(128, 64, 8, 2, pack), Tile(128, 32, 8, 3, pack), Tile(64, 64, 8, 2, parts=parts)
    # Within the 99 KB of shared memory of the smallest Ampere GPU.
    tile = Tile(64, 32, 4, 2) if sizes.head_dim <= 128 else Tile(64 if is_hopper else 32, 32, 8, 2)
    return tile._replace(pack=pack), tile._replace(pack=pack), tile


def _wide_tiles(generation: int) -> tuple[Tile, Tile, Tile]:
    """For heads of 512: the largest that fit shared memory and spill few registers or none, as `ptxas -v` reports.

    The last pass has two accumulators in fp32, which for 64 keys would be all of an SM's registers.
    """
    if generation == 9:  # 227 KB; wgmma needs 64 rows
        return Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(16, 32, 4, 2)
    if generation == 10:  # 227 KB; below 64 rows it keeps its accumulators out of the scarce tensor memory
        return Tile(32, 32, 8, 2), Tile(32, 32, 8, 2), Tile(16, 32, 8, 2)
    if generation == 8:  # 99 KB, and with no TMA the tiles pass through registers
        return Tile(32, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)
    return Tile(32, 32, 8, 2), Tile(32, 16, 8, 2), Tile(16, 16, 8, 2)  # 99 KB


class TreeAttention(NamedTuple):
    tables: Tensor  # each pass's blocks and links, padded with empty ones
    heights: tuple[int, ...]  # of those six tables
    tiles: tuple[Tile, Tile, Tile]

    @classmethod
    def plan(cls, layout: Layout, sizes: Sizes, params: AttentionParams, *, is_causal: bool = True) -> "TreeAttention":
        """Attention that is not causal is for Hopper, and for ungrouped heads of up to 128."""
        pieces, apart = _with_runs_apart(layout) if layout.bidirectional else (layout.segments, ())
        links, tiles = _Links(pieces, is_causal, apart, params.window), _tiles(sizes, params)
        tokens = sum(segment.length for segment in layout.segments)
        if not is_causal and sum(segment.length**2 for segment in layout.segments) >= _TALL_FROM_KEYS * tokens:
            tiles = _TALL, *tiles[1:]
        segments = rounded_up(len(pieces), LEAST_SEGMENTS)
        tables: list[NDArray[np.int64]] = []
        heights: list[int] = []
        for tile, tabulate in zip(tiles, (links.of_queries, links.of_queries, links.of_keys), strict=True):
            tables += tabulate(span := tile.own // tile.pack)
            heights += tokens // span + segments, rounded_up(len(tables[-1]), 4 * segments)
        padded = np.zeros((sum(heights), 4), np.int32)
        for table, first in zip(tables, np.cumsum([0, *heights[:-1]]), strict=True):
            padded[first : first + len(table)] = table
        return cls(sent(torch.from_numpy(padded), sizes.device), tuple(heights), tiles)

    def forward(self, heads: QKV, params: AttentionParams) -> tuple[Tensor, Tensor]:
        from packtrain.ops.triton.attention import attend

        return attend(heads, params, self._pass(0))

    def backward(
        self, heads: QKV, params: AttentionParams, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: QKV
    ) -> Tensor:
        from packtrain.ops.triton.attention import attend_backward

        attend_backward(heads, params, (self._pass(1), self._pass(2)), outputs, logsumexp, grad, grads)
        return grads.queries

    def _pass(self, index: int) -> Pass:
        return Pass(self.tiles[index], *self.tables.split_with_sizes(self.heights)[2 * index : 2 * index + 2])


def forward_pass(
    queries: Sequence[int],
    keys: Sequence[range],
    sizes: Sizes,
    params: AttentionParams,
    bidirectional: Sequence[range] = (),
) -> Pass:
    """For sequences with so many queries each, which are those of the last of their rows in other tensors of keys."""
    tile = _tiles(sizes, params)[0]
    span = tile.own // tile.pack
    links: list[tuple[int, int, int, int]] = []
    blocks = []
    for own, pieces in zip(keys, _pieces(queries, bidirectional), strict=True):
        lag = pieces[-1].stop - own.stop
        for rows in pieces:
            first_link, key_stop = len(links), rows.stop - lag
            lags = _lags_within(len(rows), params.window) if rows in bidirectional else [0]
            links += ((own.start, key_stop, lag + each, key_stop) for each in lags)
            for first in rows[::span]:
                stop = min(first + span, rows.stop)
                blocks.append((stop - lag - own.start, (first, stop, first_link, len(links))))
    blocks.sort(key=lambda block: -block[0])  # those with most keys first
    tables = sent(torch.from_numpy(np.array([block for _, block in blocks] + links, np.int32)), sizes.device)
    return Pass(tile, *tables.split_with_sizes([len(blocks), len(links)]))


def _pieces(lengths: Sequence[int], runs: Sequence[range]) -> Iterator[list[range]]:
    """The rows of each segment, cut at both ends of the ascending `runs`."""
    cuts, first = [end for run in runs for end in (run.start, run.stop)], 0
    for length in lengths:
        inside = dict.fromkeys(cuts[bisect_right(cuts, first) : bisect_left(cuts, first + length)])
        yield list(starmap(range, pairwise([first, *inside, first + length])))
        first += length


def _lags_within(length: int, window: int | None) -> Sequence[int]:
    """Those of the links with which a run of rows sees all of itself, apart from what its window has left behind."""
    return [-length] if window is None else range(0, 1 - length - window, -window)


def _with_runs_apart(layout: Layout) -> tuple[list[Segment], set[int]]:
    """The same tree, in which each bidirectional run is a segment, and the indices of those."""
    segments: list[Segment] = []
    last_pieces: list[int] = []
    apart, runs = set(), set(layout.bidirectional)
    lengths = [segment.length for segment in layout.segments]
    for (parent, start, _), pieces in zip(layout.segments, _pieces(lengths, layout.bidirectional), strict=True):
        previous = last_pieces[parent] if parent >= 0 else -1
        for rows in pieces:
            segments.append(Segment(previous, start + rows.start - pieces[0].start, len(rows)))
            previous = len(segments) - 1
            if rows in runs:
                apart.add(previous)
        last_pieces.append(previous)
    return segments, apart


class _Links:
    def __init__(
        self,
        segments: Sequence[Segment],
        is_causal: bool = True,
        bidirectional: Collection[int] = (),
        window: int | None = None,
    ) -> None:
        self._lengths = np.array([segment.length for segment in segments])
        self._stops = np.cumsum(self._lengths)
        self._starts = self._stops - self._lengths
        shifts = (self._starts - [segment.start for segment in segments]).tolist()  # a token's row minus its position
        found = []
        for own, segment in enumerate(segments):
            other, seen = own, segment.keys
            if own in bidirectional:
                found += [(own, own, lag, shifts[own] + seen) for lag in _lags_within(segment.length, window)]
                other, seen = segment.parent, segment.start
            while other >= 0 and seen:
                if seen > segments[other].start:
                    found.append((own, other, shifts[own] - shifts[other], shifts[other] + seen))
                other, seen = segments[other].parent, min(seen, segments[other].start)
        self._query_segments, self._key_segments, self._lags, self._key_stops = np.array(found).reshape(-1, 4).T
        if not is_causal:  # each query then counts as later than all keys
            self._lags -= self._stops[-1]

    def of_queries(self, size: int) -> Tables:
        return self._tables(
            size, self._query_segments, self._starts[self._key_segments], self._key_stops, later_costs_more=True
        )

    def of_keys(self, size: int) -> Tables:
        others = self._query_segments
        return self._tables(size, self._key_segments, self._starts[others], self._stops[others], later_costs_more=False)

    def _tables(
        self, size: int, owners: NDArray[np.int64], *other_side: NDArray[np.int64], later_costs_more: bool
    ) -> Tables:
        """Groups the links by `owners`. The costliest blocks come first, so that the GPU's last wave is short."""
        links = np.stack([*other_side, self._lags, self._key_stops], 1)[np.argsort(owners, kind="stable")]
        bounds = np.cumsum([0, *np.bincount(owners, minlength=len(self._lengths))])
        counts = -(-self._lengths // size)
        segments = np.repeat(np.arange(len(counts)), counts)
        before = (np.arange(len(segments)) - (np.cumsum(counts) - counts)[segments]) * size
        firsts = self._starts[segments] + before
        blocks = np.stack(
            [firsts, np.minimum(firsts + size, self._stops[segments]), bounds[segments], bounds[segments + 1]], 1
        )
        linked = np.bincount(owners, other_side[1] - other_side[0], len(counts))[segments]
        costs = linked - (self._lengths[segments] - before if later_costs_more else before)
        return blocks[np.argsort(-costs, kind="stable")], links
