"""The gated activation's backward pass, in the epilogue of the matmul before it, whose result never reaches memory.

The tiles are small enough for two programs to share an SM, so one can multiply while the other stores. The forward pass
is not fused like this: that gains only 0.3 ms of a 0.6B step, and is slower up to 1,024 tokens.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from packtrain.ops.matmul import LowRank
from packtrain.ops.triton.gated import activated, gate_gradients
from packtrain.ops.triton.matmul import corner

_ROWS, _COLUMNS, _DEPTH_BYTES = 128, 128, 128
_BAND = 8  # row blocks that stay in the L2 cache while the weight streams past them
_MOST_DEPTH = 2048  # at 4,096, cuBLAS's larger tiles gain more than the epilogue saves
_MOST_RANK = 64


@triton.jit
def _halves(tile: tl.tensor) -> Any:
    return tile.reshape(2, tile.shape[0] // 2, tile.shape[1]).permute(1, 2, 0).split()


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_through_gate(
    grad: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    low_rank: "Any",
    gate_up: tl.tensor,
    recomputed: "tl.tensor | None",
    num_rows: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    block, tile = corner(tl.program_id(0), tl.cdiv(num_rows, ROWS), WIDTH // COLUMNS, BAND)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    if low_rank is not None:
        ranks = tl.arange(0, max(triton.next_power_of_2(RANK), 16))
        low_rows, low_columns = block * ROWS + tl.arange(0, ROWS)[:, None], tile * COLUMNS + tl.arange(0, COLUMNS)
        left = tl.load(
            low_rank[0] + low_rows * RANK + ranks[None, :], (low_rows < num_rows) & (ranks < RANK)[None, :], 0.0
        )
        right = tl.load(low_rank[1] + ranks[:, None] * WIDTH + low_columns[None, :], (ranks < RANK)[:, None], 0.0)
        acc = tl.dot(left, right, acc)
    for depth in range(0, DEPTH, STEP):
        acc = tl.dot(grad.load([block * ROWS, depth]), weight.load([depth, tile * COLUMNS]), acc)

    upper, lower = _halves(acc.to(grad.dtype))
    rows, columns = tl.arange(0, ROWS // 4)[:, None], tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for QUARTER in tl.static_range(4):  # a whole tile would not fit in the registers
        first = tl.cast(block * ROWS + QUARTER * (ROWS // 4), tl.int64)
        cells, inside = gate_up + first * 2 * WIDTH + (rows * 2 * WIDTH + columns), first + rows < num_rows
        gate, up = tl.load(cells, inside), tl.load(cells + WIDTH, inside)
        grad_gate, grad_up = gate_gradients(gate, up, _halves(lower if QUARTER > 1 else upper)[QUARTER % 2], GELU)
        tl.store(cells, grad_gate, inside)
        tl.store(cells + WIDTH, grad_up, inside)
        if recomputed is not None:
            tl.store(recomputed + first * WIDTH + (rows * WIDTH + columns), activated(gate, up, GELU), inside)


def is_faster(weight: Tensor, low_rank: LowRank | None) -> bool:
    depth, width = weight.shape
    if low_rank is not None and len(low_rank.right) > _MOST_RANK:
        return False
    return depth <= _MOST_DEPTH and depth % 8 == width % _COLUMNS == 0


def matmul_through_gate_(
    gate_up: Tensor, grad: Tensor, weight: Tensor, low_rank: LowRank | None, gelu: bool, recompute: bool
) -> Tensor | None:
    rows, (depth, width), step = len(grad), weight.shape, _DEPTH_BYTES // grad.element_size()
    recomputed = grad.new_empty(rows, width) if recompute else None
    _matmul_through_gate[(-(-rows // _ROWS) * (width // _COLUMNS),)](
        TensorDescriptor.from_tensor(grad, [_ROWS, step]),
        TensorDescriptor.from_tensor(weight, [step, _COLUMNS]),
        low_rank and tuple(low_rank),
        gate_up,
        recomputed,
        rows,
        gelu,
        width,
        depth,
        len(low_rank.right) if low_rank else 0,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        STEP=step,
        BAND=_BAND,
        num_warps=8,
        num_stages=3,
        maxnreg=128,
    )
    return recomputed
