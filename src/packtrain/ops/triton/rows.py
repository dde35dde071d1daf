import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
_BLOCK = 1024


@triton.jit
def sigmoid_of(x: tl.tensor) -> tl.tensor:
    """To a few bits of fp32, in half the instructions of `tl.sigmoid`, whose steps each guard against subnormals."""
    root = tl.rsqrt(1 + tl.exp2(-LOG2_E * x))
    return root * root


@triton.jit
def last_first() -> tl.tensor:
    """The program id in reverse order: the rows that the previous kernel wrote last are still in the L2 cache."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)


@triton.jit
def head_cells(rows: tl.tensor, HEADS: tl.constexpr, STRIDES: tl.constexpr) -> tl.tensor:
    """Where each row begins in a strided [tokens, heads, head_dim]. A row is one head of a token, counted in int64."""
    return rows // HEADS * STRIDES[0] + rows % HEADS * STRIDES[1]


def with_dense_heads(heads: Tensor) -> Tensor:
    """`head_cells` needs each head's elements side by side, which a gradient from autograd may not have."""
    return heads if heads.stride(2) == 1 else heads.contiguous()


@triton.jit(do_not_specialize=["num_rows"])
def _scale_rows(
    values: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    PER_ROW: tl.constexpr,
    IN_PLACE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for index in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        factor = tl.load(factors + row * PER_ROW).to(tl.float32)
        if (factor != 1) | (not IN_PLACE):  # a loss's own gradient is usually 1, and the host cannot know
            for first in range(0, WIDTH, BLOCK):
                columns = first + tl.arange(0, BLOCK)
                scaled = tl.load(values + row * WIDTH + columns, columns < WIDTH).to(tl.float32) * factor
                tl.store(out + row * WIDTH + columns, scaled, columns < WIDTH)


def scale_rows(values: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    rows, width = values.shape
    _scale_rows[(min(rows, 8192),)](values, factors, out, rows, factors.ndim, out is values, width, _BLOCK)
    return out


@triton.jit
def _dot_with_rows(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    indices: tl.tensor,
    dots: tl.tensor,
    weight_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row).to(tl.int64)
    in_shard = (index >= 0) & (index < weight_rows)
    terms = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        wanted = in_shard & (columns < WIDTH)
        left = tl.load(hidden + row * WIDTH + columns, wanted, 0.0).to(tl.float32)
        terms += left * tl.load(weight + index * WIDTH + columns, wanted, 0.0).to(tl.float32)
    dot = tl.sum(terms)
    if bias is not None:
        dot += tl.load(bias + index, in_shard, 0.0).to(tl.float32)
    tl.store(dots + row, dot)


def dot_with_rows(hidden: Tensor, weight: Tensor, bias: Tensor | None, indices: Tensor) -> Tensor:
    dots = hidden.new_empty(len(hidden), dtype=torch.float32)
    _dot_with_rows[(len(hidden),)](hidden, weight, bias, indices, dots, len(weight), hidden.shape[1], _BLOCK)
    return dots


@triton.jit(do_not_specialize=["num_rows"])
def _add_rows(
    grad_sum: tl.tensor,
    partials: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, num_rows, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(partials + rows * WIDTH + columns[None, :], (rows < num_rows) & (columns < WIDTH)[None, :], 0.0)
    tl.store(grad_sum + columns, tl.load(grad_sum + columns, columns < WIDTH) + tl.sum(sums, 0), columns < WIDTH)


def add_rows(grad_sum: Tensor, partials: Tensor) -> None:
    """`grad_sum += partials.sum(0)`. Atomics would need no `partials`, but would not be deterministic."""
    width = len(grad_sum)
    _add_rows[(-(-width // 8),)](grad_sum, partials, len(partials), width, ROWS=1024, COLUMNS=8, num_warps=8)
