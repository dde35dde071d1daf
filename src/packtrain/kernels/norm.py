"""RMS normalisation, fused with the residual addition before it. Rows are contiguous."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.backend import widen
from packtrain.kernels.fp8 import Operand


class Gain(NamedTuple):
    """A norm multiplies by `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


def add_norm(stream: Tensor, update: Tensor | None, gain: Gain, normed: Operand) -> Tensor:
    """Returns `stream + update`, [tokens, hidden], and writes its normalised form."""
    if backend.uses_triton(stream):
        from packtrain.kernels.triton import norm

        return norm.add_norm(stream, update, gain, normed)
    if update is not None:
        stream = stream + update
    normed.fill(norm_twin(widen(stream), gain))
    return stream


def normalised(stream: Tensor, gain: Gain) -> Tensor:
    add_norm(stream, None, gain, Operand(normed := torch.empty_like(stream)))
    return normed


def norm_backward(
    stream: Tensor, gain: Gain, grad_normed: Tensor, grad_stream: Tensor | None, total: Tensor | None, *, remake: bool
) -> tuple[Tensor, Tensor | None]:
    """The stream's whole gradient, and with `remake` its normalised form. Adds the weight's gradient to `total`."""
    if backend.uses_triton(stream):
        from packtrain.kernels.triton import norm

        return norm.norm_backward(stream, gain, grad_normed, grad_stream, total, remake)
    grad = norm_backward_twin(widen(stream), gain, widen(grad_normed), total)
    normed = normalised(stream, gain) if remake else None
    return (grad if grad_stream is None else grad + grad_stream).to(stream.dtype), normed


def _inverse_rms(values: Tensor, gain: Gain) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + gain.eps)


def norm_twin(values: Tensor, gain: Gain) -> Tensor:
    return values * _inverse_rms(values, gain) * (widen(gain.weight) + gain.offset)


def norm_backward_twin(values: Tensor, gain: Gain, grad: Tensor, total: Tensor | None) -> Tensor:
    scale = _inverse_rms(values, gain)
    unit = values * scale
    if total is not None:
        total += (grad * unit).flatten(0, -2).sum(0)
    grad = grad * (widen(gain.weight) + gain.offset)
    return scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))
