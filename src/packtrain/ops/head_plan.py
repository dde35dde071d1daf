"""How the head cuts its [rows, vocabulary] exponentials into blocks that fit a scratch budget.

Blocks that span the whole vocabulary are computed once, but each adds to all of the weight's gradient, and a small
budget makes many of them. Blocks of a part of the vocabulary can be tall, so that the weight's gradient is written few
times, but they are computed twice: a row's statistics must be complete before its gradient begins.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

from torch import Tensor

TAKES_ALL_FROM = 0.8  # from this share of the budget, allocate all of it: near-equal sizes fragment the allocator
_ROW_MULTIPLE = 128
_FEWEST_COLUMNS = 256
_COLUMN_MULTIPLE = 64  # aligned rows keep the matmuls on their fast kernels
_VALUES_PER_ROW = 24  # the statistics and weights that every row has throughout
_ALLOCATOR_SLACK = 4 << 20  # a large tensor may be given up to 1 MiB more than it needs


class Plan(NamedTuple):
    """The shape of a block. Fewer columns than the vocabulary's must be a multiple of 64."""

    rows: int
    columns: int
    room: int = 0  # rows to allocate, if more than `rows`

    def scratch(self, hidden: Tensor) -> Tensor:
        rows = min(self.rows, len(hidden))
        return hidden.new_empty(max(rows, self.room), _aligned(self.columns))[:rows, : self.columns]


def spans(length: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def sums_in_own_type(rows: int, plan: Plan) -> bool:
    """Whether the weight's gradient is summed in its own dtype. Two terms cannot drift, so need no fp32 buffer."""
    return rows <= 2 * plan.rows


class TileCosts(Protocol):
    @property
    def operations_per_byte(self) -> int: ...

    def scratch_bytes_per_row(self, vocabulary: int, width: int) -> int: ...


@dataclass(frozen=True)
class Sizes:
    rows: int
    width: int
    vocabulary: int
    trained: int  # how many of the weight's rows get a gradient
    itemsize: int
    tiles: TileCosts

    @property
    def wide_itemsize(self) -> int:
        return max(self.itemsize, 4)

    @property
    def statistics_bytes(self) -> int:
        """The scratch with which all rows are scored at once, without gradients."""
        return self.rows * self.tiles.scratch_bytes_per_row(self.vocabulary, self.width)

    def flops(self, cost: float) -> float:
        return cost * self.width

    def statistics_rows(self, budget: int) -> int:
        """The rows in a block when only the softmax statistics are computed, and no exponentials are stored."""
        return self._even_rows(self._usable(budget) // self.tiles.scratch_bytes_per_row(self.vocabulary, self.width))

    @property
    def whole_bytes(self) -> int:
        """The scratch memory needed to take all rows as one block."""
        return self.rows * (self._row_bytes(self.vocabulary) + _VALUES_PER_ROW * self.wide_itemsize)

    def most_rows(self, budget: int, columns: int) -> int:
        usable = self._usable(budget)
        if 0 < self.trained < self.vocabulary:  # their columns are copied, or formed from a copy of their weights
            usable -= min(columns, self.trained) * self.width * self.itemsize
        return usable // self._row_bytes(columns)

    def _row_bytes(self, columns: int) -> int:
        stored = _aligned(columns) + _aligned(self.trained) * (self.trained < columns == self.vocabulary)
        gradients = self.width * (self.wide_itemsize + self.itemsize)  # the hidden states' sum, and their scaled copy
        return stored * self.itemsize + gradients + self.tiles.scratch_bytes_per_row(columns, self.width)

    def plan(self, budget: int, columns: int) -> Plan:
        most = self.most_rows(budget, columns)
        is_large = 0 < TAKES_ALL_FROM * most <= self.rows
        return Plan(self._even_rows(most), columns, most - most % _ROW_MULTIPLE if is_large else 0)

    def cost(self, plan: Plan, *, have_statistics: bool) -> int:
        """Estimates the time to compute the gradients, in FLOPs for each unit of the hidden size."""
        row_blocks, column_blocks = -(-self.rows // plan.rows), -(-self.vocabulary // plan.columns)
        # A matmul of few rows waits for the weight to be read.
        paid_rows = max(self.rows, row_blocks * self.tiles.operations_per_byte * self.itemsize // 2)
        matmuls = 2 if have_statistics or column_blocks == 1 else 3
        sums = row_blocks * self.trained + column_blocks * self.rows  # each is read and written
        arithmetic = 2 * paid_rows * (matmuls * self.vocabulary + self.trained)
        moved = 2 * sums * self.wide_itemsize + row_blocks * self.vocabulary * self.itemsize
        return arithmetic + moved * self.tiles.operations_per_byte

    def _usable(self, budget: int) -> int:
        reserved = self.rows * _VALUES_PER_ROW * self.wide_itemsize + min(_ALLOCATOR_SLACK, budget // 16)
        return max(budget - reserved, budget // 4)  # a budget that the rows alone exceed must not stall the head

    def _even_rows(self, most: int) -> int:
        """The block height, from 1 to `most`, that gives the fewest blocks and makes them about equal."""
        if most < 1 or most >= self.rows:
            return max(min(most, self.rows), 1)
        multiple = _ROW_MULTIPLE if most >= _ROW_MULTIPLE else 1
        count = -(-self.rows // (most - most % multiple))
        return -(-self.rows // (count * multiple)) * multiple


@lru_cache(maxsize=256)
def cheapest_plan(sizes: Sizes, budget: int, *, have_statistics: bool) -> Plan:
    """The fastest block that fits, or else the smallest. Partial widths are powers of two, to fill a GPU's waves."""
    partial_widths = [
        _FEWEST_COLUMNS << power for power in range(((sizes.vocabulary - 1) // _FEWEST_COLUMNS).bit_length())
    ]
    widths = [*partial_widths, sizes.vocabulary]
    fitting = [columns for columns in widths if sizes.most_rows(budget, columns) > 0] or widths[:1]
    plans = [sizes.plan(budget, columns) for columns in reversed(fitting)]
    return min(plans, key=lambda plan: sizes.cost(plan, have_statistics=have_statistics))


def _aligned(columns: int) -> int:
    return -(-columns // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
