"""Matrices in FP8 (e4m3), with a scale for each row.

A token has its own scale, found from its present values, and so has each of a weight's outputs. An outlier thus
costs precision only in its own row, nothing saturates, and no scale depends on history or on how a step is cut.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.kernels import backend

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_PEAK = 1e-30  # a row of zeros still needs a scale
MULTIPLE = 16  # of a product's width and depth


class Quantised(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    values: Tensor  # [rows, width]
    scales: Tensor  # [rows] in fp32


def quantised(rows: Tensor, column_scales: Tensor | None = None) -> Quantised:
    """Of `rows * column_scales`. `rows` is contiguous."""
    if backend.uses_triton(rows):
        from packtrain.kernels.triton import fp8

        return fp8.quantised(rows, column_scales)
    wide = rows.float() if column_scales is None else rows.float() * column_scales
    scales = wide.abs().amax(1).clamp(min=SMALLEST_PEAK) / LARGEST
    return Quantised((wide * scales.reciprocal()[:, None]).to(FP8), scales)


def transposed(weight: Tensor, scales: Tensor, like: Tensor) -> Tensor:
    """The transposed values of a weight with these scales. It may be in FP8 already. `like` has the compute type."""
    if backend.uses_triton(like):
        from packtrain.kernels.triton import fp8

        return fp8.transposed(weight, scales)
    values = weight if weight.dtype == FP8 else (weight.float() * scales.reciprocal()[:, None]).to(FP8)
    return values.T.contiguous()
