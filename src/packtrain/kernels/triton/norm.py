from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.accumulate import WeightGradient
from packtrain.kernels.triton.rows import add_rows


@triton.jit
def _norm_forward(
    stream: tl.tensor,
    update: "tl.tensor | None",
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(stream + offsets, inside, 0.0)
    if update is not None:
        values = (values.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(values.dtype)
        tl.store(summed + offsets, values, inside)
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    tl.store(normed + offsets, values * scale * gains, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward(
    summed: tl.tensor,
    weight: tl.tensor,
    grad_summed: "tl.tensor | None",
    grad_normed: tl.tensor,
    grad_stream: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes many rows, and writes one row of partial sums of the weight's gradient."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    grad_gains = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + columns
        values = tl.load(summed + offsets, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_normed + offsets, inside, 0.0).to(tl.float32)
        residual = 0.0 if grad_summed is None else tl.load(grad_summed + offsets, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        unit = values * scale
        grad_gains += grad * unit
        grad *= gains
        tl.store(grad_stream + offsets, residual + scale * (grad - unit * (tl.sum(grad * unit) / WIDTH)), inside)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, grad_gains, inside)


def _launch_options(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        summed = stream = stream.contiguous()
        if update is not None:
            update, summed = update.contiguous(), torch.empty_like(stream)
        normed = torch.empty_like(stream)
        _norm_forward[(len(stream),)](
            stream, update, weight, summed, normed, eps, offset, **_launch_options(len(weight))
        )
        ctx.norm, ctx.gradient = (eps, offset), WeightGradient(weight)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(summed, weight)
        return summed, normed

    @staticmethod
    def backward(ctx: Any, grad_summed: Tensor | None, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        summed, weight = ctx.saved_tensors
        _, needs_update, needs_weight, *_ = ctx.needs_input_grad
        grad = torch.empty_like(summed)
        options = _launch_options(len(weight))
        programs = min(len(summed), backend.card(summed.device).multiprocessors * 32 // options["num_warps"])
        partials = weight.new_empty(programs, len(weight), dtype=torch.float32) if needs_weight else None
        grad_summed = None if grad_summed is None else grad_summed.contiguous()
        _norm_backward[(programs,)](
            summed, weight, grad_summed, grad_normed.contiguous(), grad, partials, len(summed), *ctx.norm, **options
        )
        grad_weight = None
        if partials is not None:
            grad_weight = ctx.gradient.for_autograd(add_rows(ctx.gradient.begin(weight), partials))
        return grad, grad if needs_update else None, grad_weight, None, None
