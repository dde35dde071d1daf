"""RMSNorm, fused with the residual addition before it. Rows are contiguous."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.backend import widen
from packtrain.ops.fp8 import Operand


class NormWeight(NamedTuple):
    """A norm multiplies by `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


def add_norm(residual: Tensor, branch: Tensor | None, norm: NormWeight, normed: Operand) -> Tensor:
    """Returns the new residual, `residual + branch` [tokens, hidden], and writes its RMSNorm into `normed`."""
    if backend.uses_triton(residual):
        from packtrain.ops.triton import norm as kernels

        return kernels.add_norm(residual, branch, norm, normed)
    if branch is not None:
        residual = residual + branch
    normed.fill(reference_norm(widen(residual), norm))
    return residual


def normalised(residual: Tensor, norm: NormWeight) -> Tensor:
    add_norm(residual, None, norm, Operand(normed := torch.empty_like(residual)))
    return normed


def norm_backward(
    residual: Tensor,
    norm: NormWeight,
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    grad_sum: Tensor | None,
    *,
    recompute: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the residual's gradient and, with `recompute`, the norm's output. The weight's is added to `grad_sum`."""
    if backend.uses_triton(residual):
        from packtrain.ops.triton import norm as kernels

        return kernels.norm_backward(residual, norm, grad_normed, grad_residual, grad_sum, recompute)
    grad = reference_norm_backward(widen(residual), norm, widen(grad_normed), grad_sum)
    normed = normalised(residual, norm) if recompute else None
    return (grad if grad_residual is None else grad + grad_residual).to(residual.dtype), normed


def _inverse_rms(values: Tensor, norm: NormWeight) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + norm.eps)


def reference_norm(values: Tensor, norm: NormWeight) -> Tensor:
    return values * _inverse_rms(values, norm) * (widen(norm.weight) + norm.offset)


def reference_norm_backward(values: Tensor, norm: NormWeight, grad: Tensor, grad_sum: Tensor | None) -> Tensor:
    scale = _inverse_rms(values, norm)
    unit = values * scale
    if grad_sum is not None:
        grad_sum += (grad * unit).flatten(0, -2).sum(0)
    grad = grad * (widen(norm.weight) + norm.offset)
    return scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))
