import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import fp8
from packtrain.ops.fp8 import FP8, Quantised
from packtrain.ops.triton.rows import last_first

_LARGEST, _SMALLEST_PEAK = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.SMALLEST_PEAK)
_TILE = 128


@triton.jit
def store_scale(cell: tl.tensor, magnitudes: tl.tensor) -> tl.tensor:
    """Stores a row's FP8 scale in `cell`, and returns its reciprocal."""
    scale = tl.maximum(tl.max(magnitudes), _SMALLEST_PEAK) / _LARGEST
    tl.store(cell, scale)
    return 1 / scale


@triton.jit
def _quantise(
    rows: tl.tensor,
    column_scales: "tl.tensor | None",
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number, columns = last_first(), tl.arange(0, BLOCK)
    row = tl.load(rows + number * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    if column_scales is not None:
        row *= tl.load(column_scales + columns, columns < WIDTH, 0.0)
    tl.store(values + number * WIDTH + columns, row * store_scale(scales + number, tl.abs(row)), columns < WIDTH)


def quantised(rows: Tensor, column_scales: Tensor | None) -> Quantised:
    result = fp8.empty_quantised(rows, rows.shape[1])
    block = 1 << (rows.shape[1] - 1).bit_length()
    warps = min(max(block // 1024, 2), 32)
    _quantise[(len(rows),)](rows, column_scales, *result, rows.shape[1], block, num_warps=warps)
    return result


@triton.jit
def _transpose(
    weight: tl.tensor,
    scales: "tl.tensor | None",
    result: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    values = tl.load(weight + rows * WIDTH + columns, inside)
    if scales is not None:
        values = (values.to(tl.float32) * (1 / tl.load(scales + rows, rows < HEIGHT, 1.0))).to(tl.float8e4nv)
    tl.store(result + columns * HEIGHT + rows, values, inside)


def transposed(weight: Tensor, scales: Tensor) -> Tensor:
    height, width = weight.shape
    result = weight.new_empty(width, height, dtype=FP8)
    _transpose[(-(-height // _TILE), -(-width // _TILE))](
        weight, None if weight.dtype == FP8 else scales, result, height, width, _TILE, num_warps=8
    )
    return result
