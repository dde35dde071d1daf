from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.triton.norm import launch_options
from packtrain.ops.triton.rows import add_rows, last_first


@triton.jit
def _standardised(cells: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """A row with a mean of 0 and a variance of 1, and what it was multiplied by."""
    values = tl.load(cells, inside, 0.0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    return values * scale, scale


@triton.jit
def _layer_norm_forward(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    outputs: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, last_first() * WIDTH + columns
    values = _standardised(rows + offsets, inside, eps, WIDTH)[0] * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(outputs + offsets, values, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _layer_norm_backward(
    rows: tl.tensor,
    weight: tl.tensor,
    grad_outputs: tl.tensor,
    grad_rows: tl.tensor,
    partials: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes many rows, and writes its sums of the weight's gradient and of the bias's."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    grad_weight, grad_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + columns
        grad = tl.load(grad_outputs + offsets, inside, 0.0).to(tl.float32)
        unit, scale = _standardised(rows + offsets, inside, eps, WIDTH)
        grad_weight += grad * unit
        grad_bias += grad
        grad *= weights
        tl.store(grad_rows + offsets, scale * (grad - (tl.sum(grad) + unit * tl.sum(grad * unit)) / WIDTH), inside)
    partials += tl.program_id(0) * 2 * WIDTH + columns
    tl.store(partials, grad_weight, inside)
    tl.store(partials + WIDTH, grad_bias, inside)


def _options(width: int) -> dict[str, int]:
    """Few warps, since each of a row's sums makes them wait for each other."""
    options = launch_options(width)
    return options | {"num_warps": max(options["num_warps"] // 4, 1)}


def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    outputs = torch.empty_like(rows)
    _layer_norm_forward[(len(rows),)](rows, weight, bias, outputs, eps, **_options(len(weight)))
    return outputs


def backward(rows: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the rows, the weight and the bias. The last two are in fp32."""
    options, grad_rows = _options(len(weight)), torch.empty_like(rows)
    programs = min(len(rows), backend.gpu_properties(rows.device).multiprocessors * 8)
    partials = rows.new_empty(programs, 2 * len(weight), dtype=torch.float32)
    _layer_norm_backward[(programs,)](rows, weight, grad, grad_rows, partials, len(rows), eps, **options)
    add_rows(sums := partials.new_zeros(2 * len(weight)), partials)
    return grad_rows, *sums.chunk(2)
