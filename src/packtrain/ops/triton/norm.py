import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.fp8 import Operand
from packtrain.ops.norm import NormWeight
from packtrain.ops.triton.early_launch import early_launch, wait_for_inputs
from packtrain.ops.triton.fp8 import store_scale
from packtrain.ops.triton.rows import add_rows, last_first


@triton.jit
def _norm_forward(
    residual: tl.tensor,
    branch: "tl.tensor | None",
    weight: tl.tensor,
    summed: tl.tensor,
    normed: "tl.tensor | None",
    in_fp8: "tl.tensor | None",
    scales: "tl.tensor | None",
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = last_first() * WIDTH + columns
    values = tl.load(residual + offsets, inside, 0.0)
    if branch is not None:
        values = (values.to(tl.float32) + tl.load(branch + offsets, inside, 0.0).to(tl.float32)).to(values.dtype)
        tl.store(summed + offsets, values, inside)
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    values = values * scale * weights
    if normed is not None:
        tl.store(normed + offsets, values, inside)
    if in_fp8 is not None:
        tl.store(in_fp8 + offsets, values * store_scale(scales + last_first(), tl.abs(values)), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward(
    summed: tl.tensor,
    weight: tl.tensor,
    grad_summed: "tl.tensor | None",
    grad_normed: tl.tensor,
    grad_residual: tl.tensor,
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
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    grad_weights = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        offsets = tl.cast(num_rows - 1 - row, tl.int64) * WIDTH + columns  # the last are still in the L2 cache
        values = tl.load(summed + offsets, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_normed + offsets, inside, 0.0).to(tl.float32)
        skip = 0.0 if grad_summed is None else tl.load(grad_summed + offsets, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        unit = values * scale
        if normed is not None:
            tl.store(normed + offsets, unit * weights, inside)
        grad_weights += grad * unit
        grad *= weights
        tl.store(grad_residual + offsets, skip + scale * (grad - unit * (tl.sum(grad * unit) / WIDTH)), inside)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, grad_weights, inside)


def launch_options(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def add_norm(residual: Tensor, branch: Tensor | None, norm: NormWeight, normed: Operand) -> Tensor:
    summed = residual if branch is None else torch.empty_like(residual)
    options = launch_options(len(norm.weight)) | early_launch(residual)
    _norm_forward[(len(residual),)](residual, branch, norm.weight, summed, *normed.pointers, *norm[1:], **options)
    return summed


def norm_backward(
    residual: Tensor,
    norm: NormWeight,
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    grad_sum: Tensor | None,
    recompute: bool,
) -> tuple[Tensor, Tensor | None]:
    grad, normed = torch.empty_like(residual), torch.empty_like(residual) if recompute else None
    options, programs, partials = launch_options(len(norm.weight)), len(residual), None
    if grad_sum is not None:
        programs = min(programs, backend.gpu_properties(residual.device).multiprocessors * 32 // options["num_warps"])
        partials = grad_sum.new_empty(programs, len(grad_sum))
    _norm_backward[(programs,)](
        residual,
        norm.weight,
        grad_residual,
        grad_normed,
        grad,
        normed,
        partials,
        len(residual),
        norm.eps,
        norm.offset,
        **options,
    )
    if grad_sum is not None and partials is not None:
        add_rows(grad_sum, partials)
    return grad, normed
