"""The gated activation (SwiGLU or GeGLU) between an MLP's two matmuls. Rows are contiguous."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.fp8 import Operand, Quantised, quantised
from packtrain.ops.matmul import Addend, matmul

Activation = Literal["silu", "gelu_tanh"]


def gated(gate_up: Tensor, activation: Activation, out: Operand) -> None:
    """[tokens, 2 * width] -> [tokens, width]: the activation of the first half times the second."""
    if backend.uses_triton(gate_up):
        from packtrain.ops.triton import gated

        gated.gated(gate_up, activation == "gelu_tanh", out)
    else:
        out.fill(gated_reference(gate_up, activation))


def gated_backward_(
    gate_up: Tensor, grad: Tensor, activation: Activation, *, recompute: bool, fp8_scales: Tensor | None = None
) -> Quantised | None:
    """Overwrites `gate_up` with its gradient, and with `recompute` overwrites `grad` with the forward result.

    Given `fp8_scales` for its columns, it also returns that gradient times them in FP8.
    """
    if backend.uses_triton(gate_up):
        from packtrain.ops.triton.gated import gated_backward_

        return gated_backward_(gate_up, grad, activation == "gelu_tanh", recompute, fp8_scales)
    with torch.enable_grad():
        out = gated_reference(leaf := gate_up.detach().requires_grad_(), activation)
    gate_up.copy_(torch.autograd.grad(out, leaf, backend.widen(grad))[0])
    if recompute:
        grad.copy_(out.detach())
    return None if fp8_scales is None else quantised(gate_up, fp8_scales)


def matmul_through_gate_(
    gate_up: Tensor, grad: Tensor, weight: Tensor, activation: Activation, addend: Addend = None, *, recompute: bool
) -> Tensor | None:
    """`gated_backward_` of `grad @ weight + addend`. With `recompute` it returns the forward result."""
    if backend.uses_hopper_kernels(grad) and not isinstance(addend, Tensor):
        from packtrain.ops.triton import gated_matmul

        if gated_matmul.is_faster(weight, addend):
            return gated_matmul.matmul_through_gate_(
                gate_up, grad, weight, addend, activation == "gelu_tanh", recompute
            )
    gated_backward_(gate_up, out := matmul(grad, weight, addend), activation, recompute=recompute)
    return out if recompute else None


def gated_reference(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = backend.widen(gate_up).chunk(2, -1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up
