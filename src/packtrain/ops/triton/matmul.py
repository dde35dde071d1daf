from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from packtrain.ops import backend
from packtrain.ops.matmul import LowRank

_ROWS, _COLUMNS, _DEPTH_BYTES = 128, 256, 128
_BAND = 16  # row blocks that stay in the L2 cache while the weight streams past them
_MOST_RANK = 64  # that fits in shared memory beside three stages
_LEAST_USE = 0.9  # the busy share of the SMs over all waves; below it, cuBLAS's smaller tiles win


@triton.jit
def corner(work: tl.tensor, row_blocks: tl.tensor, TILES: tl.constexpr, BAND: tl.constexpr) -> Any:
    band_start = work // (BAND * TILES) * BAND
    band_size, in_band = tl.minimum(row_blocks - band_start, BAND), work % (BAND * TILES)
    return band_start + in_band % band_size, in_band // band_size


@triton.jit
def _right_block(factor: tl.tensor_descriptor, depth: tl.tensor, column: tl.tensor, TRANSPOSED: tl.constexpr) -> Any:
    return factor.load([column, depth]).T if TRANSPOSED else factor.load([depth, column])


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    low_left: tl.tensor_descriptor,
    low_right: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    row_scales: "tl.tensor | None",
    column_scales: "tl.tensor | None",
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LOW_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(num_rows, ROWS)
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    finished = tl.program_id(0) - PROGRAMS  # a counter of its own lets a tile's end overlap the next one's loads
    for work in tl.range(tl.program_id(0), row_blocks * tiles, PROGRAMS, flatten=True):
        block, tile = corner(work, row_blocks, tiles, BAND)
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, DEPTH, STEP):
            factors = left.load([block * ROWS, depth]), _right_block(right, depth, tile * COLUMNS, TRANSPOSED)
            acc = tl.dot(factors[0], factors[1], acc)

        finished += PROGRAMS
        block, tile = corner(finished, row_blocks, tiles, BAND)
        row, column = block * ROWS, tile * COLUMNS
        if row_scales is not None:
            rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
            acc *= tl.load(row_scales + rows, rows < num_rows, 0.0)[:, None]
            acc *= tl.load(column_scales + columns, columns < WIDTH, 0.0)[None, :]
        acc = tl.dot(low_left.load([row, 0]), _right_block(low_right, 0, column, LOW_TRANSPOSED), acc)
        first, second = acc.to(out.dtype).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        out.store([row, column], first)  # in halves, which take half the shared memory
        out.store([row, column + COLUMNS // 2], second)


def is_faster(left: Tensor, right: Tensor, addend: LowRank) -> bool:
    tiles = -(-len(left) // _ROWS) * -(-right.shape[1] // _COLUMNS)
    programs = backend.gpu_properties(left.device).multiprocessors
    is_aligned = all(size * each.element_size() % 16 == 0 for each in (right, addend.right) for size in each.shape)
    return is_aligned and len(addend.right) <= _MOST_RANK and tiles >= _LEAST_USE * (tiles + -tiles % programs)


def _right_operand(factor: Tensor, step: int) -> Any:
    if factor.is_contiguous():
        return TensorDescriptor.from_tensor(factor, [step, _COLUMNS])
    return TensorDescriptor.from_tensor(factor.T, [_COLUMNS, step])


def fused_matmul(
    left: Tensor, right: Tensor, addend: LowRank, row_scales: Tensor | None = None, column_scales: Tensor | None = None
) -> Tensor:
    out = addend.left.new_empty(len(left), right.shape[1])
    step, rank = _DEPTH_BYTES // left.element_size(), max(1 << (len(addend.right) - 1).bit_length(), 16)
    programs = backend.gpu_properties(left.device).multiprocessors
    _matmul[(programs,)](
        TensorDescriptor.from_tensor(left, [_ROWS, step]),
        _right_operand(right, step),
        TensorDescriptor.from_tensor(addend.left, [_ROWS, rank]),
        _right_operand(addend.right, rank),
        TensorDescriptor.from_tensor(out, [_ROWS, _COLUMNS // 2]),
        row_scales,
        column_scales,
        len(left),
        WIDTH=right.shape[1],
        DEPTH=len(right),
        TRANSPOSED=not right.is_contiguous(),
        LOW_TRANSPOSED=not addend.right.is_contiguous(),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        STEP=step,
        BAND=_BAND,
        PROGRAMS=programs,
        num_warps=8,
        num_stages=3,
    )
    return out
