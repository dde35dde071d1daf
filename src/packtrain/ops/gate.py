"""`values * activation(gates)` under autograd, where the two come from different places. `gated.py` is the MLP's."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.backend import widen
from packtrain.ops.gated import Activation

GateActivation = Literal["sigmoid"] | Activation


def apply_gate(values: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
    """Both are [tokens, heads, width], with any strides between tokens and between heads. The result is contiguous."""
    outputs: Tensor = _Gate.apply(values, gates, activation)
    return outputs


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(values, gates)
        if backend.uses_triton(values):
            from packtrain.ops.triton.gate import gate_forward

            return gate_forward(values, gates, activation)
        return _reference(values, gates, activation).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, gates = ctx.saved_tensors
        if backend.uses_triton(values):
            from packtrain.ops.triton.gate import gate_backward

            return *gate_backward(values, gates, grad, ctx.activation), None
        leaves = values.detach().requires_grad_(), gates.detach().requires_grad_()
        with torch.enable_grad():
            return *torch.autograd.grad(_reference(*leaves, ctx.activation), leaves, grad), None


def _reference(values: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
    gates = widen(gates)
    if activation == "gelu_tanh":
        factors = functional.gelu(gates, approximate="tanh")
    else:
        factors = functional.silu(gates) if activation == "silu" else gates.sigmoid()
    return (widen(values) * factors).to(values.dtype)
