"""The kernels of `ops/few_rows.py`. A tile of results is [columns, rows], which makes the weight the left factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend, nf4
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.few_rows import LoraWeights, Weight
from packtrain.ops.fp8 import Operand, Quantised
from packtrain.ops.triton.early_launch import early_launch, prefetch, wait_for_inputs

_GROUP, _NESTED = tl.constexpr(nf4.GROUP), tl.constexpr(nf4.NESTED)
_WHOLE = tl.constexpr(1 << 30)
_MOST_PARTS = 8
_FINISH_ROWS, _FINISH_COLUMNS, _FINISH_WARPS = 16, 64, 2


class Tile(NamedTuple):
    rows: int  # 1 takes no tensor cores
    columns: int
    step: int  # along the sum
    warps: int
    stages: int
    ahead: int = 0  # elements of each of the weight's rows that are prefetched


@triton.jit
def _dequantised(stack: "Any", columns: tl.tensor, depth: tl.tensor, first: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    packed, levels, scale_codes, scale_levels, scale_scales, scale_offset = stack
    COLUMNS: tl.constexpr = columns.shape[0]
    pairs, groups = first // 2 + tl.arange(0, STEP // 2), first // _GROUP + tl.arange(0, STEP // _GROUP)
    row_bytes = tl.multiple_of(depth // 2, _GROUP // 2)
    pairs = tl.max_contiguous(tl.multiple_of(pairs, _GROUP // 2), STEP // 2)
    codes = tl.load(packed + columns[:, None] * row_bytes + pairs[None, :], (pairs < row_bytes)[None, :], 0)
    groups = columns[:, None] * (depth // _GROUP) + tl.minimum(groups, depth // _GROUP - 1)[None, :]
    scales = tl.load(scale_levels + tl.load(scale_codes + groups).to(tl.int32))
    scales = scales * tl.load(scale_scales + groups // _NESTED) + tl.load(scale_offset)
    codes = tl.interleave(codes.to(tl.int32) >> 4, codes.to(tl.int32) & 15).reshape(COLUMNS * STEP)
    weights = tl.gather(tl.load(levels + tl.arange(0, 16)), codes, 0).reshape(COLUMNS, STEP // _GROUP, _GROUP)
    return (weights * scales[:, :, None]).reshape(COLUMNS, STEP)


@triton.jit
def _part_of_tile(
    inputs: tl.tensor,
    weight: "Any",
    scales: "Any",
    out: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    num_rows: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    IS_NF4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    part, rows = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    own = tile * COLUMNS + tl.arange(0, COLUMNS)
    columns, lanes = tl.minimum(own, width - 1), tl.arange(0, STEP)  # repeating the last spares the loads a mask
    size = tl.cdiv(depth, tl.num_programs(1) * STEP) * STEP
    if EARLY and AHEAD > 0 and tl.program_id(2) == 0:
        length = tl.minimum(tl.minimum(size, AHEAD), depth - part * size)
        prefetch(weight + part * size, depth, tile * COLUMNS, tl.minimum((tile + 1) * COLUMNS, width), length)
    wait_for_inputs(EARLY)
    acc = tl.zeros((COLUMNS, STEP if ROWS == 1 else ROWS), tl.float32)
    for first in range(part * size, tl.minimum((part + 1) * size, depth), STEP):
        depths = (tl.multiple_of(first, STEP) + lanes)[None, :]
        if IS_NF4:
            weights = _dequantised(weight, columns, depth, first, STEP)
        else:
            weights = tl.load(weight + columns[:, None] * depth + depths, depths < depth, 0.0)
        values = tl.load(inputs + rows[:, None] * depth + depths, (rows < num_rows)[:, None] & (depths < depth), 0.0)
        if ROWS == 1:
            acc += weights.to(tl.float32) * values.to(tl.float32)
        else:
            acc = tl.dot(weights.to(values.dtype), values.T, acc)
    sums = tl.sum(acc, 1, keep_dims=True) if ROWS == 1 else acc
    if scales is not None:
        sums *= tl.load(scales[1] + columns)[:, None] * tl.load(scales[0] + rows, rows < num_rows, 0.0)[None, :]
    cells = out + (part * num_rows + rows)[None, :] * OUT_STRIDE + own[:, None]
    tl.store(cells, sums, (own < width)[:, None] & (rows < num_rows)[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_in_parts(
    inputs: tl.tensor,
    weights: "Any",
    scales: "Any",
    out: "tl.tensor | None",
    lora: "Any",
    depth: tl.tensor,
    num_rows: tl.tensor,
    WIDTHS: tl.constexpr,  # of the `weights`, whose outputs follow each other
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    IS_NF4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    LOW_COLUMNS: tl.constexpr,
    LOW_STEP: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The first programs take LoRA's A matrices, and the others the weights. Either may be missing."""
    tile = tl.program_id(0)
    if lora is not None:
        plain, down, low = lora
        if tile * LOW_COLUMNS < RANKS:
            _part_of_tile(
                plain,
                down,
                None,
                low,
                tile,
                RANKS,
                depth,
                num_rows,
                RANKS,
                False,
                ROWS,
                LOW_COLUMNS,
                LOW_STEP,
                _WHOLE,
                EARLY,
            )
        tile -= tl.cdiv(RANKS, LOW_COLUMNS)
    for at in tl.static_range(len(WIDTHS)):
        if tile >= 0 and tile * COLUMNS < WIDTHS[at]:
            _part_of_tile(
                inputs,
                weights[at],
                scales,
                out,
                tile,
                WIDTHS[at],
                depth,
                num_rows,
                WIDTH,
                IS_NF4,
                ROWS,
                COLUMNS,
                STEP,
                AHEAD,
                EARLY,
            )
        tile -= tl.cdiv(WIDTHS[at], COLUMNS)
        out += WIDTHS[at]


@triton.jit
def _sum_of_parts(cells: tl.tensor, inside: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(cells, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(cells + part * stride, inside, 0.0)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_finish(
    parts: tl.tensor,
    low: "tl.tensor | None",
    ups: "Any",
    out: tl.tensor,
    num_rows: tl.tensor,
    SPANS: tl.constexpr,  # for each of `ups`: its first column, its columns, its first rank, its rank and its scale
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,  # of the rows of `parts`
    LOW_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    LOW_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    first, rows = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    wait_for_inputs(EARLY)
    total = _sum_of_parts(parts + rows * STRIDE + columns, inside, num_rows * STRIDE, PARTS)
    for at in tl.static_range(len(SPANS)):
        own = columns - SPANS[at][0]
        if first + COLUMNS > SPANS[at][0] and first < SPANS[at][0] + SPANS[at][1]:
            for first_rank in range(0, SPANS[at][3], 16):
                ranks = first_rank + tl.arange(0, 16)
                in_rank = ranks < SPANS[at][3]
                in_up = in_rank[:, None] & (own >= 0) & (own < SPANS[at][1])
                up = tl.load(ups[at] + own * SPANS[at][3] + ranks[:, None], in_up, 0.0)
                low_cells, in_low = low + rows * LOW_STRIDE + SPANS[at][2] + ranks[None, :], (rows < num_rows) & in_rank
                scaled = SPANS[at][4] * _sum_of_parts(low_cells, in_low, num_rows * LOW_STRIDE, LOW_PARTS)
                total = tl.dot(scaled.to(up.dtype), up, total)
    tl.store(out + rows * WIDTH + columns, total, inside)


def _tile(rows: int, weight: Weight, device: torch.device) -> tuple[Tile, float]:
    """With it, how many programs each SM should have. If the columns give too few, the sum is cut into parts."""
    if isinstance(weight, Tensor):
        return (Tile(1, 4, 1024, 4, 1, ahead=1024), 0) if rows == 1 else (Tile(rounded_up(rows, 16), 64, 128, 4, 4), 1)
    if isinstance(weight, Quantised):
        return Tile(rounded_up(rows, 16), 64, 256, 4, 4 if backend.gpu_properties(device).generation == 9 else 3), 1
    return (Tile(1, 4, 512, 2, 1), 12) if rows == 1 else (Tile(rounded_up(rows, 16), 64, 128, 4, 3), 4)


def _low_tile(rows: int) -> tuple[Tile, int]:
    """With it, the parts of the sum. Few programs, since each keeps one of cuBLAS's off its SM."""
    return Tile(16, 16, 128, 2, 4), 2 if rows <= 64 else 4


def _launch(
    tile: Tile,
    inputs: Tensor,
    weights: Sequence[tuple[Any, int]],
    scales: Any,
    parts: Tensor | None,
    lora: Any,
) -> None:
    """`weights` come with their widths. `lora` is the plain inputs, the A matrices and the room for their results."""
    (rows, depth), widths = inputs.shape, tuple(width for _, width in weights)
    down = () if lora is None else lora[1]
    count = len(lora[2] if parts is None else parts)
    rides_along = weights and tile.rows > 1  # its tile must then fit in the same shared memory, at two bytes each
    low_columns, low_step = (16, min(tile.step, 128)) if rides_along else (tile.columns, tile.step)
    tiles = -(-len(down) // low_columns) + sum(-(-width // tile.columns) for width in widths)
    _matmul_in_parts[tiles, count, -(-rows // tile.rows)](
        inputs,
        tuple(each for each, _ in weights),
        scales,
        parts,
        lora,
        depth,
        rows,
        WIDTHS=widths,
        WIDTH=sum(widths),
        RANKS=len(down),
        IS_NF4=any(isinstance(each, tuple) for each, _ in weights),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        LOW_COLUMNS=low_columns,
        LOW_STEP=low_step,
        AHEAD=tile.ahead,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **early_launch(inputs),
    )


def linear(inputs: Operand, weight: Weight, lora: LoraWeights | None, like: Tensor) -> Tensor:
    given: Any = inputs.plain
    weights: Sequence[tuple[Any, int]]
    scales = None
    if isinstance(weight, Tensor):
        weights = [(weight, len(weight))]
    elif isinstance(weight, Quantised):
        assert inputs.in_fp8 is not None
        given, scales = inputs.in_fp8.values, (inputs.in_fp8.scales, weight.scales)
        weights = [(weight.values, len(weight.values))]
    else:
        weights = [(tuple(stack), outputs) for stack, outputs in weight]
    (rows, depth), width = given.shape, sum(each for _, each in weights)
    tile, programs = _tile(rows, weight, like.device)
    wanted = programs * backend.gpu_properties(like.device).multiprocessors * tile.columns / width
    count, outputs = max(min(round(wanted), _MOST_PARTS, depth // tile.step), 1), like.new_empty(rows, width)
    parts = outputs[None] if count == 1 else outputs.new_empty(count, rows, width, dtype=torch.float32)
    low = None if lora is None else parts.new_empty(count, rows, len(lora.down), dtype=torch.float32)
    _launch(tile, given, weights, scales, parts, lora and (inputs.plain, lora.down, low))
    return outputs if count == 1 and lora is None else finish(parts, low, lora, outputs)


def empty_low(inputs: Tensor, lora: LoraWeights) -> Tensor:
    return inputs.new_empty(_low_tile(len(inputs))[1], len(inputs), len(lora.down), dtype=torch.float32)


def project_down(inputs: Tensor, lora: LoraWeights, low: Tensor) -> None:
    _launch(_low_tile(len(inputs))[0], inputs, [], None, None, (inputs, lora.down, low))


def finish(parts: Tensor, low: Tensor | None, lora: LoraWeights | None, out: Tensor) -> Tensor:
    """`out` may be the one part."""
    count, rows, width = parts.shape
    ups, spans = ((), ()) if lora is None else lora[1:]
    layout = tuple(
        (s.first_column, len(up), s.first_rank, up.shape[1], s.scale) for up, s in zip(ups, spans, strict=True)
    )
    low_parts, low_stride = (0, 0) if low is None else (len(low), low.stride(1))
    height, columns, warps = _FINISH_ROWS, _FINISH_COLUMNS, _FINISH_WARPS
    grid = -(-width // columns), -(-rows // height)
    _matmul_finish[grid](
        parts,
        low,
        ups,
        out,
        rows,
        layout,
        width,
        parts.stride(1),
        low_stride,
        count,
        low_parts,
        height,
        columns,
        num_warps=warps,
        **early_launch(out),
    )
    return out
