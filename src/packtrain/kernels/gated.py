"""The gated activation between a block's two feed-forward products. Rows are contiguous."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels import backend
from packtrain.kernels.fp8 import Operand, Quantised, quantised

Activation = Literal["silu", "gelu_tanh"]


def gated(gate_up: Tensor, activation: Activation, product: Operand) -> None:
    """[tokens, 2 * width] -> [tokens, width]: the activation of the first half times the second."""
    if backend.uses_triton(gate_up):
        from packtrain.kernels.triton import gated

        gated.gated(gate_up, activation == "gelu_tanh", product)
    else:
        product.fill(_twin(gate_up, activation))


def gated_backward_(
    gate_up: Tensor, grad: Tensor, activation: Activation, *, remake: bool, fp8_scales: Tensor | None = None
) -> Quantised | None:
    """Overwrites `gate_up` with its gradient, and with `remake` overwrites `grad` with the forward result.

    Given `fp8_scales` for its columns, it also returns that gradient times them in FP8.
    """
    if backend.uses_triton(gate_up):
        from packtrain.kernels.triton.gated import gated_backward_

        return gated_backward_(gate_up, grad, activation == "gelu_tanh", remake, fp8_scales)
    with torch.enable_grad():
        product = _twin(leaf := gate_up.detach().requires_grad_(), activation)
    gate_up.copy_(torch.autograd.grad(product, leaf, backend.widen(grad))[0])
    if remake:
        grad.copy_(product.detach())
    return None if fp8_scales is None else quantised(gate_up, fp8_scales)


def product_through_gate_(
    gate_up: Tensor, grad: Tensor, weight: Tensor, activation: Activation, *, remake: bool
) -> Tensor | None:
    """`gated_backward_` of `grad @ weight`. With `remake` it returns the forward result."""
    if backend.uses_triton(grad) and backend.card(grad.device).generation == 9:
        from packtrain.kernels.triton import gated_product

        if gated_product.pays(weight):
            return gated_product.product_through_gate_(gate_up, grad, weight, activation == "gelu_tanh", remake)
    gated_backward_(gate_up, product := grad @ weight, activation, remake=remake)
    return product if remake else None


def _twin(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = backend.widen(gate_up).chunk(2, -1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up
