import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.fp8 import Operand
from packtrain.kernels.norm import Gain
from packtrain.kernels.triton.fp8 import store_scale
from packtrain.kernels.triton.rows import add_rows, last_first


@triton.jit
def _norm_forward(
    stream: tl.tensor,
    update: "tl.tensor | None",
    weight: tl.tensor,
    summed: tl.tensor,
    normed: "tl.tensor | None",
    rounded: "tl.tensor | None",
    scales: "tl.tensor | None",
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = last_first() * WIDTH + columns
    values = tl.load(stream + offsets, inside, 0.0)
    if update is not None:
        values = (values.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(values.dtype)
        tl.store(summed + offsets, values, inside)
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    values = values * scale * gains
    if normed is not None:
        tl.store(normed + offsets, values, inside)
    if rounded is not None:
        tl.store(rounded + offsets, values * store_scale(scales + last_first(), tl.abs(values)), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward(
    summed: tl.tensor,
    weight: tl.tensor,
    grad_summed: "tl.tensor | None",
    grad_normed: tl.tensor,
    grad_stream: tl.tensor,
    normed: "tl.tensor | None",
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
        offsets = tl.cast(num_rows - 1 - row, tl.int64) * WIDTH + columns  # the last are still in the L2 cache
        values = tl.load(summed + offsets, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_normed + offsets, inside, 0.0).to(tl.float32)
        residual = 0.0 if grad_summed is None else tl.load(grad_summed + offsets, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        unit = values * scale
        if normed is not None:
            tl.store(normed + offsets, unit * gains, inside)
        grad_gains += grad * unit
        grad *= gains
        tl.store(grad_stream + offsets, residual + scale * (grad - unit * (tl.sum(grad * unit) / WIDTH)), inside)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, grad_gains, inside)


def _launch_options(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def add_norm(stream: Tensor, update: Tensor | None, gain: Gain, normed: Operand) -> Tensor:
    summed, options = stream if update is None else torch.empty_like(stream), _launch_options(len(gain.weight))
    _norm_forward[(len(stream),)](stream, update, gain.weight, summed, *normed.pointers, *gain[1:], **options)
    return summed


def norm_backward(
    stream: Tensor, gain: Gain, grad_normed: Tensor, grad_stream: Tensor | None, total: Tensor | None, remake: bool
) -> tuple[Tensor, Tensor | None]:
    grad, normed = torch.empty_like(stream), torch.empty_like(stream) if remake else None
    options, programs, partials = _launch_options(len(gain.weight)), len(stream), None
    if total is not None:
        programs = min(programs, backend.card(stream.device).multiprocessors * 32 // options["num_warps"])
        partials = total.new_empty(programs, len(total))
    _norm_backward[(programs,)](
        stream,
        gain.weight,
        grad_stream,
        grad_normed,
        grad,
        normed,
        partials,
        len(stream),
        gain.eps,
        gain.offset,
        **options,
    )
    if total is not None and partials is not None:
        add_rows(total, partials)
    return grad, normed
