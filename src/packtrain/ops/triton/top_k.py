"""Top-k by compare-and-swap.

The k largest values lie in the k groups with the largest maxima. So one pass finds each group's maximum, and a bitonic
network then selects twice among a few thousand numbers: the groups, and the values in them.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.attention.contract import rounded_up

_CELLS = 4096


@triton.jit
def _merged(values: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Sorts bitonic runs of 2**LEVELS, downwards and upwards in turn."""
    for level in tl.static_range(LEVELS):
        values = _swapped(values, 1 << (LEVELS - 1 - level), 1 << LEVELS)
    return values


@triton.jit
def _swapped(values: tl.tensor, DISTANCE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    count: tl.constexpr = values.shape[0] // (2 * DISTANCE)
    pairs = values.reshape(count, 2, DISTANCE)
    high_side = (tl.arange(0, count) * (2 * DISTANCE) // RUN % 2)[:, None, None]
    high, low = tl.max(pairs, 1, keep_dims=True), tl.min(pairs, 1, keep_dims=True)
    return tl.where(tl.arange(0, 2)[None, :, None] == high_side, high, low).reshape(values.shape[0])


@triton.jit
def _largest(values: tl.tensor, LEVELS: tl.constexpr, HALVINGS: tl.constexpr) -> tl.tensor:
    """Bitonic top-k: the elementwise maximum of a falling and a rising run is their larger half, and is bitonic."""
    for level in tl.static_range(1, LEVELS + 1):
        values = _merged(values, level)
    for _ in tl.static_range(HALVINGS):
        runs = values.reshape(values.shape[0] >> (LEVELS + 1), 2, 1 << LEVELS)
        values = _merged(tl.max(runs, 1).reshape(values.shape[0] // 2), LEVELS)
    return values


@triton.jit
def _group_maxima(
    logits: tl.tensor, maxima: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr, EACH: tl.constexpr
) -> None:
    row, groups = tl.program_id(1).to(tl.int64), tl.program_id(0) * EACH + tl.arange(0, EACH)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    tl.store(maxima + row * tl.num_programs(0) * EACH + groups, tl.max(values, 1))


@triton.jit
def _select(
    logits: tl.tensor,
    maxima: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LOG_GROUPS: tl.constexpr,
    LOG_GROUP: tl.constexpr,
    LOG_K: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, 1 << LOG_GROUPS)
    bits = tl.load(maxima + (row << LOG_GROUPS) + groups).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # integers in the floats' order
    best = _largest(ordered.to(tl.int64) << 32 | groups, LOG_K, LOG_GROUPS - LOG_K).to(tl.int32)
    columns = (best << LOG_GROUP)[:, None] + tl.arange(0, 1 << LOG_GROUP)[None, :]
    values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    values = _largest(values.reshape(1 << (LOG_K + LOG_GROUP)), LOG_K, LOG_GROUP)
    tl.store(out + (row << LOG_K) + tl.arange(0, 1 << LOG_K), values)


def top_k(logits: Tensor, k: int) -> Tensor:
    rows, width = logits.shape
    group = rounded_up(math.isqrt(width // k), 2)
    groups = rounded_up(-(-width // group), k)
    maxima, out, each = logits.new_empty(rows, groups), logits.new_empty(rows, k), min(_CELLS // group, groups)
    _group_maxima[groups // each, rows](logits, maxima, width, group, each)
    logs = (size.bit_length() - 1 for size in (groups, group, k))
    _select[(rows,)](logits, maxima, out, width, *logs, num_warps=min(max(groups // 256, 1), 16))
    return out
