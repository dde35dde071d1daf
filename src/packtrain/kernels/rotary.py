"""From the fused QKV product to attention's inputs: the optional QK-norm and the rotary embedding.

qkv is [tokens, query_heads + 2 * key_heads, head_dim]. A rotation is [tokens, head_dim] in fp32: the cosines of a
token's angles, and then their sines.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads
from packtrain.kernels.backend import widen
from packtrain.kernels.norm import Gain, norm_backward_twin, norm_twin

Gains = tuple[Gain, Gain] | None  # of the queries' norm and the keys'


def rotate(qkv: Tensor, rotation: Tensor, query_heads: int, gains: Gains) -> Heads:
    """Without a norm it works in place, since only a norm's gradient needs the product itself."""
    source = target = Heads.within(qkv, query_heads)
    if gains is not None:
        target = Heads(qkv.new_empty(source.queries.shape), qkv.new_empty(source.keys.shape), source.values)
    if backend.uses_triton(qkv):
        from packtrain.kernels.triton import rotary

        rotary.rotate(qkv, rotation, gains, target)
        return target
    for index in range(2):
        values = widen(source[index])
        target[index].copy_(_turned(values if gains is None else norm_twin(values, gains[index]), rotation, 1))
    return target


def rotate_backward_(
    grad_qkv: Tensor, grad_queries: Tensor, qkv: Tensor, rotation: Tensor, gains: Gains, totals: Sequence[Tensor | None]
) -> None:
    """Turns the gradient of attention's inputs into that of `qkv`, and adds the gains' gradients to `totals`.

    The queries' is read from `grad_queries`, which may be its part of `grad_qkv` or lie elsewhere.
    """
    if backend.uses_triton(qkv):
        from packtrain.kernels.triton import rotary

        rotary.rotate_backward_(grad_qkv, grad_queries, qkv, rotation, gains, totals)
        return
    source, grads = (Heads.within(each, grad_queries.shape[1]) for each in (qkv, grad_qkv))
    for index, given in enumerate((grad_queries, grads.keys)):
        grad = _turned(widen(given), rotation, -1)
        if gains is not None:
            grad = norm_backward_twin(widen(source[index]), gains[index], grad, totals[index])
        grads[index].copy_(grad)


def _turned(heads: Tensor, rotation: Tensor, direction: int) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, -1), rotation[:, None].chunk(2, -1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
