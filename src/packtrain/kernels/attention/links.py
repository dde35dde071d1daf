"""A tree of runs as tables for an attention kernel, which then needs neither gathered keys nor the longest length.

A link joins a run's queries to the keys of one run on its path, itself included. Its four numbers are the rows at
which the other side starts and stops, the lag, and the row at which the keys stop. The query in row `q` sees the
link's keys up to row `q - lag`. A block is a stretch of one run: its first row, its stop, and those of its links.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Layout, Run, sent
from packtrain.kernels import backend
from packtrain.kernels.attention.contract import LEAST_RUNS, Heads, Scoring, Sizes, rounded_up

Tables = tuple[NDArray[np.int64], NDArray[np.int64]]  # the blocks and the links, each [rows, 4]


class Tile(NamedTuple):
    own: int  # a program's rows: tokens times `pack`
    other: int
    warps: int
    stages: int
    pack: int = 1  # query heads in a block
    registers: int | None = None  # a thread's, where a limit lets two programs share a multiprocessor


class Pass(NamedTuple):
    tile: Tile
    blocks: Tensor
    links: Tensor


def _tiles(sizes: Sizes, scoring: Scoring) -> tuple[Tile, Tile, Tile]:
    """For the outputs, the queries' gradient, and that of the keys and values."""
    group, is_hopper = sizes.heads // sizes.key_heads, backend.card(sizes.device).generation == 9
    pack = min(group & -group, 8)
    if is_hopper and sizes.head_dim <= 128 and scoring.softcap is None:
        return Tile(64, 64, 4, 3, pack), Tile(128, 32, 8, 3, pack, registers=128), Tile(64, 64, 4, 2)
    # Within the 99 KB of shared memory of the smallest Ampere card.
    tile = Tile(64, 32, 4, 2) if sizes.head_dim <= 128 else Tile(64 if is_hopper else 32, 32, 8, 2)
    return tile._replace(pack=pack), tile._replace(pack=pack), tile


class Linked(NamedTuple):
    """Our own kernel."""

    tables: Tensor  # each pass's blocks and links, padded with empty ones
    heights: tuple[int, ...]
    tiles: tuple[Tile, Tile, Tile]

    @classmethod
    def plan(cls, layout: Layout, sizes: Sizes, scoring: Scoring) -> "Linked":
        links, tiles = _Links(layout.runs), _tiles(sizes, scoring)
        tokens, runs = sum(run.length for run in layout.runs), rounded_up(len(layout.runs), LEAST_RUNS)
        tables: list[NDArray[np.int64]] = []
        heights: list[int] = []
        for tile, tabulate in zip(tiles, (links.of_queries, links.of_queries, links.of_keys), strict=True):
            tables += tabulate(span := tile.own // tile.pack)
            heights += tokens // span + runs, rounded_up(len(tables[-1]), 4 * runs)
        padded = np.zeros((sum(heights), 4), np.int32)
        for table, first in zip(tables, np.cumsum([0, *heights[:-1]]), strict=True):
            padded[first : first + len(table)] = table
        return cls(sent(torch.from_numpy(padded), sizes.device), tuple(heights), tiles)

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        from packtrain.kernels.triton.attention import attend

        return attend(heads, scoring, self._pass(0))

    def backward(
        self, heads: Heads, scoring: Scoring, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: Heads
    ) -> Tensor:
        from packtrain.kernels.triton.attention import attend_backward

        attend_backward(heads, scoring, (self._pass(1), self._pass(2)), outputs, logsumexp, grad, grads)
        return grads.queries

    def _pass(self, index: int) -> Pass:
        return Pass(self.tiles[index], *self.tables.split_with_sizes(self.heights)[2 * index : 2 * index + 2])


class _Links:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._lengths = np.array([run.length for run in runs])
        self._stops = np.cumsum(self._lengths)
        self._starts = self._stops - self._lengths
        shifts = (self._starts - [run.start for run in runs]).tolist()  # a token's row less its position
        found = []
        for own, run in enumerate(runs):
            other, seen = own, run.keys
            while other >= 0 and seen:
                if seen > runs[other].start:
                    found.append((own, other, shifts[own] - shifts[other], shifts[other] + seen))
                other, seen = runs[other].parent, min(seen, runs[other].start)
        self._query_runs, self._key_runs, self._lags, self._key_stops = np.array(found).reshape(-1, 4).T

    def of_queries(self, size: int) -> Tables:
        return self._tables(
            size, self._query_runs, self._starts[self._key_runs], self._key_stops, later_costs_more=True
        )

    def of_keys(self, size: int) -> Tables:
        others = self._query_runs
        return self._tables(size, self._key_runs, self._starts[others], self._stops[others], later_costs_more=False)

    def _tables(
        self, size: int, owners: NDArray[np.int64], *other_side: NDArray[np.int64], later_costs_more: bool
    ) -> Tables:
        """The dearest blocks come first, so that the card's last wave is short."""
        links = np.stack([*other_side, self._lags, self._key_stops], 1)[np.argsort(owners, kind="stable")]
        bounds = np.cumsum([0, *np.bincount(owners, minlength=len(self._lengths))])
        counts = -(-self._lengths // size)
        runs = np.repeat(np.arange(len(counts)), counts)
        before = (np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]) * size
        firsts = self._starts[runs] + before
        blocks = np.stack([firsts, np.minimum(firsts + size, self._stops[runs]), bounds[runs], bounds[runs + 1]], 1)
        linked = np.bincount(owners, other_side[1] - other_side[0], len(counts))[runs]
        costs = linked - (self._lengths[runs] - before if later_costs_more else before)
        return blocks[np.argsort(-costs, kind="stable")], links
