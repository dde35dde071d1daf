"""A large matrix product plus a low-rank one, in the compute type or in FP8.

On Hopper one kernel does both, as fast as cuBLAS does the large one alone. Elsewhere the small product writes the
result first and the large one adds to it, so that reading it back hides behind the arithmetic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.fp8 import Quantised


class LowRank(NamedTuple):
    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]


Addend = LowRank | Tensor | None  # a tensor is overwritten


def product(left: Tensor, right: Tensor, addend: Addend = None) -> Tensor:
    """[rows, depth] @ [depth, columns]. A right factor is contiguous or transposed, here and in the addend."""
    if addend is None:
        return left @ right
    if isinstance(addend, LowRank):
        if _fuses(left, right, addend):
            from packtrain.kernels.triton.product import fused_product

            return fused_product(left, right, addend)
        addend = addend.left @ addend.right
    return addend.addmm_(left, right)


def fp8_product(left: Quantised, right: Tensor, column_scales: Tensor, dtype: torch.dtype, addend: Addend) -> Tensor:
    """`right` is the transpose of contiguous FP8 values, the one layout that the tensor cores take."""
    if isinstance(addend, LowRank) and _fuses(left.values, right, addend):
        from packtrain.kernels.triton.product import fused_product

        return fused_product(left.values, right, addend, left.scales, column_scales)
    scales = left.scales[:, None], column_scales[None]
    if right.is_cuda and dtype == torch.bfloat16:
        result = torch._scaled_mm(left.values, right, *scales, out_dtype=dtype, use_fast_accum=True)
    else:
        result = (left.values.float() @ right.float() * scales[0] * scales[1]).to(dtype)
    if isinstance(addend, LowRank):
        return result.addmm_(*addend)
    return result if addend is None else result.add_(addend)


def _fuses(left: Tensor, right: Tensor, addend: LowRank) -> bool:
    if not backend.uses_triton(addend.left) or backend.card(left.device).generation != 9:
        return False
    from packtrain.kernels.triton.product import pays

    return pays(left, right, addend)
