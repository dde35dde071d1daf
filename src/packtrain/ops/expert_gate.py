"""The gated activation between the experts' two matmuls, times each row's routing weight.

The second matmul is linear, so weighting its inputs equals weighting its outputs. The weight's gradient is then a dot
product of two tensors that the backward pass has anyway, and the experts' outputs need not be saved for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.gated import Activation, gated_reference
from packtrain.ops.grouped import Groups


class ClampedGate(NamedTuple):
    """gpt-oss's `(up + 1) * gate * sigmoid(slope * gate)`, of values clamped to `limit`. Its columns alternate."""

    slope: float
    limit: float


ExpertActivation = Activation | ClampedGate


def weighted_gate(gate_up: Tensor, weights: Tensor, groups: Groups, activation: ExpertActivation) -> Tensor:
    """gate_up [rows, 2 * width] and weights [tokens, top_k] -> [rows, width]"""
    if backend.uses_triton(gate_up):
        from packtrain.ops.triton import expert_gate

        return expert_gate.forward(gate_up, weights, groups.order, activation)
    return _reference(gate_up, weights, groups, activation).to(gate_up.dtype)


def weighted_gate_backward_(
    gate_up: Tensor, grad: Tensor, weights: Tensor, groups: Groups, activation: ExpertActivation, *, recompute: bool
) -> Tensor:
    """Returns the weights' gradient. Overwrites `gate_up` with its own, and with `recompute` `grad` with the result."""
    if backend.uses_triton(gate_up):
        from packtrain.ops.triton import expert_gate

        return expert_gate.backward_(gate_up, grad, weights, groups.order, activation, recompute)
    leaves = gate_up.detach().requires_grad_(), weights.detach().requires_grad_()
    with torch.enable_grad():
        out = _reference(*leaves, groups, activation)
    grad_gate_up, grad_weights = torch.autograd.grad(out, leaves, backend.widen(grad))
    gate_up.copy_(grad_gate_up)
    if recompute:
        grad.copy_(out.detach())
    return grad_weights


def _reference(gate_up: Tensor, weights: Tensor, groups: Groups, activation: ExpertActivation) -> Tensor:
    activated: Tensor
    if isinstance(activation, ClampedGate):
        slope, limit = activation
        gate, up = backend.widen(gate_up).unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=limit)
        activated = (up.clamp(-limit, limit) + 1) * gate * (slope * gate).sigmoid()
    else:
        activated = gated_reference(gate_up, activation)
    return activated * weights.flatten()[groups.order, None]
