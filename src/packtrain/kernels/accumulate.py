"""Weight gradients that go straight into an fp32 sum.

A parameter may carry an accumulator. A backward pass that finds one adds to it in place and hands autograd nothing,
which saves a rounding to bf16 and a pass over memory. Without one it returns the gradient as usual; that is what
happens under FSDP2, whose gathered parameters carry none, to all but the blocks' large weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.kernels.backend import widen

_CPU_BLOCK = 1024
_ATTRIBUTE = "packtrain_accumulator"


class Accumulator(NamedTuple):
    total: Tensor  # fp32, of the parameter's shape or of those of its rows that are trained
    rows: Tensor | None = None  # their ascending numbers, if not all are; only in embeddings and heads
    is_stale: bool = False  # tells a head to replace what `total` holds


def attach_accumulator(parameter: Tensor, accumulator: Accumulator) -> None:
    setattr(parameter, _ATTRIBUTE, accumulator)


def accumulator_of(parameter: Tensor | None) -> Accumulator | None:
    return getattr(parameter, _ATTRIBUTE, None)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, scale: float = 1.0, overwrite: bool = False) -> None:
    """`total += scale * left @ right`, rounded only once, to the type of `total`."""
    beta = 0 if overwrite else 1
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, beta=beta, alpha=scale, out_dtype=total.dtype, out=total)
    elif total.is_cuda or len(right) <= 8 * _CPU_BLOCK:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta, alpha=scale)
    else:  # for a few rows the CPU adds term after term, which over a vocabulary loses the small probabilities
        blocks = zip(left.split(_CPU_BLOCK, 1), right.split(_CPU_BLOCK), strict=True)
        products = (scale * (widen(first) @ widen(second)) for first, second in blocks)
        total.copy_(sum(products, total.new_zeros(()) if overwrite else total))
