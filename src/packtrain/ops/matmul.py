"""A linear layer's matmul plus LoRA's, in the compute dtype or in FP8.

On Hopper one kernel does both, as fast as cuBLAS does the large one alone. Elsewhere the small matmul writes the
result first and the large one adds to it, so that reading it back hides behind the arithmetic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.fp8 import Quantised

_MOST_FUSED_RANK = 32  # above it, the partial sums cost more than reading the gradient twice


class LowRank(NamedTuple):
    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]


Addend = LowRank | Tensor | None  # what to add to the matmul; a tensor may be overwritten


def matmul(left: Tensor, right: Tensor, addend: Addend = None) -> Tensor:
    """[rows, depth] @ [depth, columns] + addend. Each right factor is contiguous or a contiguous tensor's transpose."""
    if addend is None:
        return left @ right
    if isinstance(addend, LowRank):
        if _fuses(left, right, addend):
            from packtrain.ops.triton.matmul import fused_matmul

            return fused_matmul(left, right, addend)
        addend = addend.left @ addend.right
    return addend.addmm_(left, right)


def fp8_matmul(left: Quantised, right: Tensor, column_scales: Tensor, dtype: torch.dtype, addend: Addend) -> Tensor:
    """`right` is the transpose of contiguous FP8 values, the one layout that the tensor cores take."""
    if isinstance(addend, LowRank) and _fuses(left.values, right, addend):
        from packtrain.ops.triton.matmul import fused_matmul

        return fused_matmul(left.values, right, addend, left.scales, column_scales)
    scales = left.scales[:, None], column_scales[None]
    if right.is_cuda and dtype == torch.bfloat16:  # neither Triton nor a per-tensor scale is faster than this
        result = torch._scaled_mm(left.values, right, *scales, out_dtype=dtype, use_fast_accum=True)
    else:
        result = (left.values.float() @ right.float() * scales[0] * scales[1]).to(dtype)
    if isinstance(addend, LowRank):
        return result.addmm_(*addend)
    return result if addend is None else result.add_(addend)


def up_backward(grad: Tensor, low: Tensor, up: Tensor, scale: float, grad_low: Tensor, grad_sum: Tensor) -> None:
    """The backward pass of LoRA's B matrix: `grad_low = scale * grad @ up` and `grad_sum += grad.T @ low`.

    Both matmuls read all of `grad`, so they are fused. The activations may be column slices.
    """
    if backend.uses_hopper_kernels(grad) and len(grad) and up.shape[1] <= _MOST_FUSED_RANK:
        from packtrain.ops.triton import low_rank

        low_rank.up_backward(grad, low, up, scale, grad_low, grad_sum)
    else:
        grad_low.addmm_(grad, up, beta=0, alpha=scale)
        add_matmul(grad_sum, grad.T, low)


def _fuses(left: Tensor, right: Tensor, addend: LowRank) -> bool:
    if not backend.uses_hopper_kernels(addend.left):
        return False
    from packtrain.ops.triton.matmul import is_faster

    return is_faster(left, right, addend)
