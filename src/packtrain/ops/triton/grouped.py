"""The grouped matmuls. The grid has room for any routing, and each program finds its expert from the offsets.

They load through pointers, since Hopper's tensor descriptors cannot gather rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.grouped import Groups, Terms
from packtrain.ops.triton.matmul import corner

_BAND = 8  # row tiles that stay in the L2 cache while their experts' weights stream past them
_NARROW = 64  # up to this width, as of LoRA's ranks, a matmul only waits for memory
_FEW_ROWS = 256  # below this, as in decoding, only small tiles give every SM some of the weights to read
_DEEP = 512  # from this depth, a large tile gains more than it loses by having no neighbour to hide its stores


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int  # along the sum, for two-byte elements
    warps: int
    stages: int
    registers: int | None = None  # at most, for each thread


@triton.jit
def _own_rows(offsets: tl.tensor, tile: tl.tensor, ends: tl.tensor, ROWS: tl.constexpr) -> Any:
    """The expert, the first row and the expert's last row plus one. `ends` is the running sum of the experts' tiles."""
    is_before = ends <= tile
    expert = tl.sum(is_before.to(tl.int32))
    first = tl.load(offsets + expert) + (tile - tl.max(tl.where(is_before, ends, 0))) * ROWS
    return expert.to(tl.int64), first, tl.load(offsets + expert + 1)


@triton.jit
def _accumulate(
    acc: tl.tensor,
    left_rows: tl.tensor,  # [ROWS, 1] pointers
    right_columns: tl.tensor,  # [1, COLUMNS] pointers
    in_columns: tl.tensor,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    depths = tl.arange(0, STEP)
    left_cells, right_cells = left_rows + depths[None, :], right_columns + depths[:, None] * DEPTH_STRIDE
    for done in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            left, right = tl.load(left_cells), tl.load(right_cells, in_columns, 0.0)
        else:
            inside = depths < DEPTH - done
            left = tl.load(left_cells, inside[None, :], 0.0)
            right = tl.load(right_cells, inside[:, None] & in_columns, 0.0)
        acc = tl.dot(left, right, acc)
        left_cells += STEP
        right_cells += STEP * DEPTH_STRIDE
    return acc


@triton.jit
def _grouped_matmul(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    low_left: "tl.tensor | None",
    low_right: "tl.tensor | None",
    bias: "tl.tensor | None",
    left_scales: "tl.tensor | None",
    right_scales: "tl.tensor | None",
    scale: tl.tensor,
    FROM_TOKENS: tl.constexpr,
    TO_TOKENS: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    LOW_COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    RANK_STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(offsets + experts + 1, experts < EXPERTS, 0) - tl.load(offsets + experts, experts < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(counts, ROWS), 0)
    row_tiles = tl.max(ends)
    column_tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    row_tile, column_tile = corner(tl.program_id(0), row_tiles, column_tiles, BAND)
    expert, first, stop = _own_rows(offsets, row_tile, ends, ROWS)

    in_rows = first + tl.arange(0, ROWS) < stop
    rows = tl.minimum(first + tl.arange(0, ROWS), stop - 1).to(tl.int64)  # repeating the last spares the loads a mask
    sources = tl.load(order + rows).to(tl.int32) // TOP_K if FROM_TOKENS else rows
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = _accumulate(
        tl.zeros((ROWS, COLUMNS), tl.float32),
        left + sources.to(tl.int64)[:, None] * DEPTH,
        right + expert * EXPERT_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE,
        columns < WIDTH,
        DEPTH,
        DEPTH_STRIDE,
        STEP,
    )
    if left_scales is not None:
        acc *= tl.load(left_scales + sources)[:, None] * tl.load(right_scales + expert)
    if scale is not None:
        acc *= scale
    if low_left is not None:
        low_columns = low_right + expert * RANK * WIDTH + columns * LOW_COLUMN_STRIDE
        acc = _accumulate(
            acc, low_left + rows[:, None] * RANK, low_columns, columns < WIDTH, RANK, RANK_STRIDE, RANK_STEP
        )
    if bias is not None:
        acc += tl.load(bias + expert * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    targets = tl.load(order + rows) if TO_TOKENS else rows
    tl.store(
        out + targets[:, None] * WIDTH + columns, acc.to(out.dtype.element_ty), in_rows[:, None] & (columns < WIDTH)
    )


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # the least that the tensor cores take


def _square_tile(device: Any) -> Tile:
    """On Hopper two such programs share an SM, so one multiplies while the other stores. Elsewhere they would spill."""
    return Tile(128, 128, 64, 8, 3, 128 if backend.gpu_properties(device).generation == 9 else None)


def _matmul_tile(rows: int, depth: int, width: int, device: Any) -> Tile:
    if rows < _FEW_ROWS:
        return Tile(16, min(_padded(width), 64), 128, 4, 4)
    if width <= _NARROW:
        return Tile(64, _padded(width), 128, 4, 3)
    if depth >= _DEEP and backend.gpu_properties(device).generation in (9, 10):
        return Tile(128, 256, 64, 8, 4)
    return _square_tile(device)


def matmul(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    groups: Groups,
    from_tokens: bool,
    to_tokens: bool,
    terms: Terms,
) -> None:
    scale, low_rank, bias, fp8_scales = terms
    rows, (experts, depth, width) = len(out), right.shape
    tile = _matmul_tile(rows, depth, width, out.device)
    most_row_tiles = rows // tile.rows + min(experts, rows)  # each expert's last tile may be nearly empty
    rank, low_strides = (0, (0, 0)) if low_rank is None else (low_rank.left.shape[1], low_rank.right.stride()[1:])
    _grouped_matmul[(most_row_tiles * -(-width // tile.columns),)](
        left,
        right,
        out,
        groups.order,
        groups.offsets,
        *(low_rank or (None, None)),
        bias,
        *(fp8_scales or (None, None))[:2],
        None if scale == 1 else scale,
        from_tokens,
        to_tokens,
        groups.top_k,
        experts,
        depth,
        width,
        *right.stride(),
        rank,
        *low_strides,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step * (2 if fp8_scales else 1),
        RANK_STEP=min(_padded(rank), 32),
        BAND=_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@triton.jit
def _factor(
    values: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    cells = values + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(cells, in_rows[:, None] & (columns < WIDTH)[None, :], 0.0)


@triton.jit(do_not_specialize=["keeps"])
def _grouped_weight_grad(
    sums: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    keeps: tl.tensor,  # what the sums hold; not a constant, so that a step's second micro-batch compiles nothing
    LEFT_BY_TOKEN: tl.constexpr,
    RIGHT_BY_TOKEN: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """One program sums a tile over all of an expert's rows, in their order."""
    expert = tl.program_id(1)
    first, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if first == stop and keeps != 0:
        return
    row_tile, column_tile = corner(tl.program_id(0), tl.cdiv(HEIGHT, ROWS), (WIDTH + COLUMNS - 1) // COLUMNS, BAND)
    heights, columns = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    cells = (
        sums + expert.to(tl.int64) * EXPERT_STRIDE + (heights[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE)
    )
    inside = (heights < HEIGHT)[:, None] & (columns < WIDTH)[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Carried from step to step, or Triton would split the pipeline's stages between this load and the factors'.
    places = tl.load(order + first + tl.arange(0, STEP), first + tl.arange(0, STEP) < stop, 0).to(tl.int32)
    for start in range(first, stop, STEP):
        rows = start + tl.arange(0, STEP)
        in_rows, tokens = rows < stop, places // TOP_K
        places = tl.load(order + rows + STEP, rows + STEP < stop, 0).to(tl.int32)
        left_tile = _factor(left, tokens if LEFT_BY_TOKEN else rows, in_rows, heights, HEIGHT)
        acc = tl.dot(left_tile.T, _factor(right, tokens if RIGHT_BY_TOKEN else rows, in_rows, columns, WIDTH), acc)
    if keeps != 0:
        tl.store(cells, (acc + tl.load(cells, inside)).to(sums.dtype.element_ty), inside)
    else:
        tl.store(cells, acc.to(sums.dtype.element_ty), inside)


def add_weight_grads(
    sums: Tensor, by_row: Tensor, other: Tensor, groups: Groups, other_by_token: bool, overwrite: bool
) -> None:
    factors, by_token = [by_row, other], [False, other_by_token]
    # Hopper's tensor cores take 64 rows at least, so a narrow factor gives the columns. Else the contiguous side does.
    if sums.shape[1] < sums.shape[2] if min(sums.shape[1:]) <= _NARROW else sums.stride(2) != 1:
        sums, factors, by_token = sums.mT, factors[::-1], by_token[::-1]
    experts, height, width = sums.shape
    tile = Tile(128, _padded(width), 64, 4, 4) if width <= _NARROW else _square_tile(sums.device)
    _grouped_weight_grad[(-(-height // tile.rows) * -(-width // tile.columns), experts)](
        sums,
        *factors,
        groups.order,
        groups.offsets,
        int(not overwrite),
        *by_token,
        groups.top_k,
        height,
        width,
        *sums.stride(),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        BAND=_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
