"""Accumulates weight gradients straight into an fp32 buffer.

A parameter may carry an accumulator. A backward pass that finds one adds to it in place and hands autograd nothing,
which saves a rounding to bf16 and a pass over memory. Without one it returns the gradient as usual, as it does under
FSDP2.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops.backend import widen

_CPU_BLOCK = 1024
_ATTRIBUTE = "packtrain_accumulator"

WriteGrad = Callable[[Tensor, bool], object]  # adds a weight's gradient to the tensor, or with the flag overwrites it


class Accumulator(NamedTuple):
    grad_sum: Tensor  # fp32, of the parameter's shape or of those of its rows that are trained
    rows: Tensor | None = None  # the trained rows' ascending indices, or None for all; only in embeddings and heads
    is_stale: bool = False  # tells a head to overwrite `grad_sum` instead of adding to it


def attach_accumulator(parameter: Tensor, accumulator: Accumulator) -> None:
    setattr(parameter, _ATTRIBUTE, accumulator)


def accumulator_of(parameter: Tensor | None) -> Accumulator | None:
    return getattr(parameter, _ATTRIBUTE, None)


def add_matmul(out: Tensor, left: Tensor, right: Tensor, *, scale: float = 1.0, overwrite: bool = False) -> None:
    """`out += scale * left @ right`, rounded only once, to the dtype of `out`."""
    beta = 0 if overwrite else 1
    if out.is_cuda and left.dtype != out.dtype:  # Triton's bulk reductions are a fifth slower, at 1,024 rows
        torch.addmm(out, left, right, beta=beta, alpha=scale, out_dtype=out.dtype, out=out)
    elif out.is_cuda or len(right) <= 8 * _CPU_BLOCK:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=beta, alpha=scale)
    else:  # for a few rows the CPU adds term after term, which over a vocabulary loses the small probabilities
        blocks = zip(left.split(_CPU_BLOCK, 1), right.split(_CPU_BLOCK), strict=True)
        terms = (scale * (widen(first) @ widen(second)) for first, second in blocks)
        out.copy_(sum(terms, out.new_zeros(()) if overwrite else out))
