"""FP8 (e4m3) matrices with dynamic row-wise scaling.

Each token and each output channel of a weight has its own scale, taken from its current values. An outlier thus costs
precision only in its own row, nothing saturates, and no scale depends on history or on the micro-batches.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_PEAK = 1e-30  # a row of zeros still needs a scale
MULTIPLE = 16  # an FP8 matmul's N and K must be multiples of this


class Quantised(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    values: Tensor  # [rows, width]
    scales: Tensor  # [rows] in fp32


class Operand(NamedTuple):
    """A matmul's input in the compute dtype, in FP8 or both. The kernel that produces it writes each form at once."""

    plain: Tensor | None
    in_fp8: Quantised | None = None

    @classmethod
    def empty(cls, like: Tensor, width: int, *, plain: bool = True, in_fp8: bool = False) -> "Operand":
        shape = len(like), width
        return cls(like.new_empty(shape) if plain else None, empty_quantised(like, width) if in_fp8 else None)

    def fill(self, values: Tensor) -> None:
        if self.plain is not None:
            self.plain.copy_(values)
        if self.in_fp8 is not None:
            for target, source in zip(self.in_fp8, quantised(values), strict=True):
                target.copy_(source)

    @property
    def pointers(self) -> tuple[Tensor | None, ...]:
        return self.plain, *(self.in_fp8 or (None, None))


def empty_quantised(like: Tensor, width: int) -> Quantised:
    return Quantised(like.new_empty(len(like), width, dtype=FP8), like.new_empty(len(like), dtype=torch.float32))


def quantised(rows: Tensor, column_scales: Tensor | None = None) -> Quantised:
    """Quantises `rows * column_scales` to FP8. `rows` is contiguous."""
    if backend.uses_triton(rows):
        from packtrain.ops.triton import fp8

        return fp8.quantised(rows, column_scales)
    wide = rows.float() if column_scales is None else rows.float() * column_scales
    scales = wide.abs().amax(1).clamp(min=SMALLEST_PEAK) / LARGEST
    return Quantised((wide * scales.reciprocal()[:, None]).to(FP8), scales)


def quantised_experts(weights: Tensor) -> tuple[Tensor, Tensor]:
    """[experts, outputs, inputs] -> contiguous FP8 values, and a scale for each expert.

    Scales for each output would lie along the backward matmul's sum, and differ between a token's experts. FP8's
    exponent covers what a matrix's rows differ by. A power of two scales bf16 without rounding it.
    """
    peaks = torch.linalg.vector_norm(weights, torch.inf, dim=(1, 2)).float()
    scales = (peaks.clamp(min=SMALLEST_PEAK) / LARGEST).log2().ceil().exp2()
    values = torch.empty(weights.shape, dtype=FP8, device=weights.device)
    return values.copy_(weights / scales.to(weights.dtype)[:, None, None]), scales


def transposed(weight: Tensor, scales: Tensor, like: Tensor) -> Tensor:
    """Returns `weight.T` in FP8, given its row scales. `weight` may be FP8 already; `like` has the compute dtype."""
    if backend.uses_triton(like):
        from packtrain.ops.triton import fp8

        return fp8.transposed(weight, scales)
    values = weight if weight.dtype == FP8 else (weight.float() * scales.reciprocal()[:, None]).to(FP8)
    return values.T.contiguous()
