"""One pass leaves partial sums of both gradients, and a second kernel adds each up in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend

_COLUMNS, _STAGES = 256, 3
_SUMMED = 512  # elements, by one program


@triton.jit(do_not_specialize=["num_rows", "chunk_rows"])
def _low_rank_partials(
    grad: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    low_partials: tl.tensor,
    up_partials: tl.tensor,
    num_rows: tl.tensor,
    chunk_rows: tl.tensor,
    GRAD_STRIDE: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns, ranks = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    up_cells, in_up = columns[:, None] * RANK + ranks, (columns[:, None] < WIDTH) & (ranks < RANK)
    factor, grad_up = tl.load(up + up_cells, in_up, 0.0), tl.zeros((COLUMNS, RANKS), tl.float32)
    for first in range(chunk * chunk_rows, tl.minimum((chunk + 1) * chunk_rows, num_rows), ROWS):
        rows = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        in_low = (rows < num_rows) & (ranks < RANK)
        values = tl.load(
            grad + rows * GRAD_STRIDE + columns[None, :], (rows < num_rows) & (columns < WIDTH)[None, :], 0.0
        )
        grad_up = tl.dot(values.T, tl.load(low + rows * LOW_STRIDE + ranks, in_low, 0.0), grad_up)
        tl.store(low_partials + (tile * num_rows + rows) * RANK + ranks, tl.dot(values, factor), in_low)
    tl.store(up_partials + chunk * WIDTH * RANK + up_cells, grad_up, in_up)


@triton.jit
def _summed(partials: tl.tensor, parts: tl.tensor, size: tl.tensor, cells: tl.tensor) -> tl.tensor:
    sums = tl.zeros((8, cells.shape[0]), tl.float32)
    for first in range(0, parts, 8):
        some = first + tl.arange(0, 8).to(tl.int64)[:, None]
        sums += tl.load(partials + some * size + cells[None, :], (some < parts) & (cells < size)[None, :], 0.0)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["num_rows", "tiles", "chunks"])
def _low_rank_sums(
    low_partials: tl.tensor,
    up_partials: tl.tensor,
    grad_low: tl.tensor,
    grad_sum: tl.tensor,
    num_rows: tl.tensor,
    tiles: tl.tensor,
    chunks: tl.tensor,
    scale: tl.tensor,
    LOW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number, low_programs = tl.program_id(0), tl.cdiv(num_rows * RANK, BLOCK)
    if number < low_programs:
        cells = number * BLOCK + tl.arange(0, BLOCK)
        sums = _summed(low_partials, tiles, num_rows * RANK, cells) * scale
        tl.store(grad_low + cells // RANK * LOW_STRIDE + cells % RANK, sums, cells < num_rows * RANK)
    else:
        cells = (number - low_programs) * BLOCK + tl.arange(0, BLOCK)
        sums = _summed(up_partials, chunks, WIDTH * RANK, cells) + tl.load(grad_sum + cells, cells < WIDTH * RANK)
        tl.store(grad_sum + cells, sums, cells < WIDTH * RANK)


def up_backward(grad: Tensor, low: Tensor, up: Tensor, scale: float, grad_low: Tensor, grad_sum: Tensor) -> None:
    rows, (width, rank) = len(grad), up.shape
    height, warps, at_once = (128, 8, 1) if rank <= 16 else (64, 4, 2)  # the tallest that fits in shared memory
    tiles, programs = -(-width // _COLUMNS), backend.gpu_properties(grad.device).multiprocessors * at_once
    chunk_rows = max(-(-rows // (height * max(programs // tiles, 1))), 1) * height  # one wave of programs
    chunks = -(-rows // chunk_rows)
    partials = [grad.new_empty(*shape, rank, dtype=torch.float32) for shape in ((tiles, rows), (chunks, width))]
    _low_rank_partials[(tiles, chunks)](
        grad,
        low,
        up,
        *partials,
        rows,
        chunk_rows,
        GRAD_STRIDE=grad.stride(0),
        LOW_STRIDE=low.stride(0),
        WIDTH=width,
        RANK=rank,
        RANKS=max(1 << (rank - 1).bit_length(), 16),
        ROWS=height,
        COLUMNS=_COLUMNS,
        num_warps=warps,
        num_stages=_STAGES,
    )
    _low_rank_sums[(-(-rows * rank // _SUMMED) + -(-width * rank // _SUMMED),)](
        *partials, grad_low, grad_sum, rows, tiles, chunks, scale, grad_low.stride(0), width, rank, _SUMMED
    )
