"""The kernels' forward and backward halves joined under autograd, so that they can be checked like any function."""

import torch

from packtrain.ops.attention.contract import QKV
from packtrain.ops.fp8 import Operand
from packtrain.ops.gated import gated, gated_backward_
from packtrain.ops.norm import NormWeight, add_norm, norm_backward
from packtrain.ops.rotary import rotate, rotate_backward_


def joined(forward, backward, *inputs):
    """`backward` takes the outputs, then their gradients."""

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *_):
            ctx.outputs = [each.detach() for each in forward()]
            return tuple(each.clone() for each in ctx.outputs)

        @staticmethod
        def backward(ctx, *grads):
            return backward(*ctx.outputs, *(each.contiguous() for each in grads))

    return Joined.apply(*inputs)


def total_for(weight):
    return torch.zeros_like(weight, dtype=torch.float32)


def norm(stream, update, weight, eps, offset=0.0):
    gain = NormWeight(weight, eps, offset)

    def backward(summed, normed, grad_summed, grad_normed):
        grad, recomputed = norm_backward(
            summed, gain, grad_normed, grad_summed, total := total_for(weight), recompute=True
        )
        torch.testing.assert_close(recomputed, normed)
        return grad, None if update is None else grad, total

    def forward():
        normed = torch.empty_like(stream)
        return add_norm(stream, update, gain, Operand(normed)), normed

    return joined(forward, backward, stream, update, weight)


def gate(gate_up, activation):
    def backward(product, grad):
        gated_backward_(grad_gate_up := gate_up.clone(), recomputed := grad.clone(), activation, recompute=True)
        torch.testing.assert_close(recomputed, product)
        return grad_gate_up

    def forward():
        gated(gate_up, activation, product := Operand.empty(gate_up, gate_up.shape[1] // 2))
        return [product.plain]

    return joined(forward, backward, gate_up)[0]


def rotated(qkv, rotation, heads, query_weight, key_weight, eps, offset=0.0, *, apart=False):
    """With `apart`, the queries' gradient comes in a tensor of its own, as it does from cuDNN."""
    gains = (
        None if query_weight is None else (NormWeight(query_weight, eps, offset), NormWeight(key_weight, eps, offset))
    )

    def backward(*tensors):
        grad, totals = torch.cat(QKV(*tensors[3:]), 1), [total_for(gain.weight) for gain in gains or ()]
        if apart:
            grad[:, :heads] = torch.nan
        rotate_backward_(grad, tensors[3] if apart else grad[:, :heads], qkv, rotation, gains, totals)
        return grad, *(totals or (None, None))

    return joined(lambda: rotate(qkv.clone(), rotation, heads, gains), backward, qkv, query_weight, key_weight)
