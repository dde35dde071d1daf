"""What makes the delta rule's qkv: a causal convolution over the prefix tree, SiLU, and an L2 norm of queries and keys.

inputs is [tokens, channels], with any stride between tokens. weight is [channels, taps], as in `ops/conv.py`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.backend import widen
from packtrain.ops.conv import ConvPlan, inputs_at
from packtrain.ops.delta.contract import DeltaSizes

NORM_EPS = 1e-6


def conv_qkv(inputs: Tensor, weight: Tensor, plan: ConvPlan, sizes: DeltaSizes) -> Tensor:
    if backend.uses_triton(inputs) and sizes.has_kernels:
        from packtrain.ops.triton import delta_conv

        return delta_conv.conv_qkv(inputs, weight, plan, sizes)
    return reference_qkv(inputs_at(inputs, plan.sources), inputs, weight, sizes)


def conv_qkv_backward_(
    inputs: Tensor, weight: Tensor, plan: ConvPlan, sizes: DeltaSizes, grad: Tensor, grad_sum: Tensor | None
) -> None:
    """Overwrites `inputs` with their gradient, and adds the weight's to `grad_sum`. `grad` is overwritten too."""
    if backend.uses_triton(inputs) and sizes.has_kernels:
        from packtrain.ops.triton import delta_conv

        delta_conv.conv_qkv_backward_(inputs, weight, plan, sizes, grad, grad_sum)
        return
    with torch.enable_grad():
        leaves = [widen(each).detach().requires_grad_() for each in (inputs, weight)]
        qkv = reference_qkv(inputs_at(leaves[0], plan.sources), leaves[0], leaves[1], sizes)
    grad_inputs, grad_weight = torch.autograd.grad(qkv, leaves, widen(grad))
    inputs.copy_(grad_inputs)
    if grad_sum is not None:
        grad_sum += grad_weight


def reference_qkv(before: Tensor, inputs: Tensor, weight: Tensor, sizes: DeltaSizes) -> Tensor:
    """`before` is [tokens, taps - 1, channels]: the inputs of the tokens before each."""
    window = torch.cat([widen(before), widen(inputs)[:, None]], 1)
    queries, keys, values = functional.silu((window * weight.T).sum(1)).split(sizes.widths, 1)

    def unit(flat: Tensor) -> Tensor:
        heads = flat.reshape(len(flat), -1, sizes.key_dim)
        return (heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + NORM_EPS)).flatten(1)

    return torch.cat([unit(queries) * sizes.key_dim**-0.5, unit(keys), values], 1).to(inputs.dtype)
