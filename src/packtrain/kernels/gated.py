"""The gated activation between a block's two feed-forward products."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from packtrain.kernels import backend

Activation = Literal["silu", "gelu_tanh"]


def gated(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]: the activation of the first half times the second."""
    if backend.uses_triton(gate_up):
        from packtrain.kernels.triton.gated import Gated

        product: Tensor = Gated.apply(gate_up, activation == "gelu_tanh")
        return product
    gate, up = backend.widen(gate_up).chunk(2, -1)
    opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (opened * up).to(gate_up.dtype)
