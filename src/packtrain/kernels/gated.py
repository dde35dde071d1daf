"""The gated activation between a block's two feed-forward products. Rows are contiguous."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels import backend

Activation = Literal["silu", "gelu_tanh"]


def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]: the activation of the first half times the second."""
    if backend.uses_triton(gate_up):
        from packtrain.kernels.triton import gated

        return gated.gated(gate_up, activation == "gelu_tanh")
    gate, up = backend.widen(gate_up).chunk(2, -1)
    opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (opened * up).to(gate_up.dtype)


def gated_backward_(gate_up: Tensor, grad: Tensor, activation: Activation, *, remake: bool) -> None:
    """Overwrites `gate_up` with its gradient, and with `remake` overwrites `grad` with the forward result."""
    if backend.uses_triton(gate_up):
        from packtrain.kernels.triton.gated import gated_backward_

        gated_backward_(gate_up, grad, activation == "gelu_tanh", remake)
        return
    with torch.enable_grad():
        product = gated(leaf := gate_up.detach().requires_grad_(), activation)
    gate_up.copy_(torch.autograd.grad(product, leaf, grad)[0])
    if remake:
        grad.copy_(product.detach())
