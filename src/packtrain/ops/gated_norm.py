"""An RMSNorm of each head, times SiLU of a gate.

heads is [tokens, heads, head_dim] and contiguous. gate is [tokens, heads * head_dim], with any stride between tokens.
"""

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.backend import widen
from packtrain.ops.norm import NormWeight, reference_norm


def gated_norm(heads: Tensor, gate: Tensor, norm: NormWeight) -> Tensor:
    """In the gate's shape."""
    if backend.uses_triton(heads):
        from packtrain.ops.triton import gated_norm as kernels

        return kernels.gated_norm(heads, gate, norm)
    return _reference(widen(heads), widen(gate), norm).to(heads.dtype)


def gated_norm_backward_(heads: Tensor, gate: Tensor, norm: NormWeight, grad: Tensor, grad_sum: Tensor | None) -> None:
    """Overwrites `grad` with the heads' gradient, `gate` with its own, and `heads` with the forward result.

    The weight's gradient is added to `grad_sum`.
    """
    if backend.uses_triton(heads):
        from packtrain.ops.triton import gated_norm as kernels

        kernels.gated_norm_backward_(heads, gate, norm, grad, grad_sum)
        return
    with torch.enable_grad():
        leaves = [widen(each).detach().requires_grad_() for each in (heads, gate, norm.weight)]
        outputs = _reference(leaves[0], leaves[1], norm._replace(weight=leaves[2]))
    grad_heads, grad_gate, grad_weight = torch.autograd.grad(outputs, leaves, widen(grad))
    grad.copy_(grad_heads.flatten(1))
    gate.copy_(grad_gate)
    heads.copy_(outputs.detach().view_as(heads))
    if grad_sum is not None:
        grad_sum += grad_weight


def _reference(heads: Tensor, gate: Tensor, norm: NormWeight) -> Tensor:
    return reference_norm(heads, norm).flatten(1) * functional.silu(gate)
