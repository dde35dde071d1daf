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


class Operand(NamedTuple):
    """A product's input in the forms that it takes, so that the kernel before it can write them in its own pass."""

    plain: Tensor | None
    rounded: Quantised | None = None

    @classmethod
    def empty(cls, like: Tensor, width: int, *, plain: bool = True, rounded: bool = False) -> "Operand":
        shape = len(like), width
        return cls(like.new_empty(shape) if plain else None, empty_quantised(like, width) if rounded else None)

    def fill(self, values: Tensor) -> None:
        if self.plain is not None:
            self.plain.copy_(values)
        if self.rounded is not None:
            for target, source in zip(self.rounded, quantised(values), strict=True):
                target.copy_(source)

    @property
    def pointers(self) -> tuple[Tensor | None, ...]:
        return self.plain, *(self.rounded or (None, None))


def empty_quantised(like: Tensor, width: int) -> Quantised:
    return Quantised(like.new_empty(len(like), width, dtype=FP8), like.new_empty(len(like), dtype=torch.float32))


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
