"""Attention sinks: for each head, the score of one more key, which every query sees and whose value is zero.

A sink only enlarges the softmax's divisor, so it is applied after any attention kernel. That kernel's backward pass
then holds as it is: it rebuilds the probabilities as exp(score - logsumexp), and needs their dot product with their
gradient only as <grad, outputs>, to which a sink adds nothing.

outputs and grad are [tokens, heads, head_dim] and contiguous. logsumexp is [tokens, heads] with any strides, in base e
and of the scaled scores. sinks is [heads], and is not scaled.
"""

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.backend import widen


def apply_sinks_(outputs: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Takes the sinks' share out of `outputs`. Returns the log-sum-exp with the sinks, in the same layout."""
    if backend.uses_triton(outputs):
        from packtrain.ops.triton import sinks as kernels

        return kernels.apply_sinks_(outputs, logsumexp, sinks)
    outputs.mul_(torch.sigmoid(logsumexp - sinks)[..., None])
    return torch.logaddexp(logsumexp, sinks.to(logsumexp.dtype))


def add_sinks_grad(grad_sum: Tensor, outputs: Tensor, logsumexp: Tensor, sinks: Tensor, grad: Tensor) -> None:
    """Adds the sinks' gradient to `grad_sum`. `outputs` and `logsumexp` are the results of `apply_sinks_`."""
    if backend.uses_triton(outputs):
        from packtrain.ops.triton import sinks as kernels

        kernels.add_sinks_grad(grad_sum, outputs, logsumexp, sinks, grad)
        return
    grad_sum -= ((sinks - logsumexp).exp() * (widen(grad) * outputs).sum(2)).sum(0)
