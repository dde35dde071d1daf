"""From the fused QKV matmul to attention's inputs: the optional QK-norm and the rotary embedding.

qkv is [tokens, num_heads + 2 * num_kv_heads, head_dim]. A rotation is [tokens, width] in fp32: the cosines of a token's
angles, and then their sines. It turns the first `width` elements of each head, and leaves the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.accumulate import accumulator_of
from packtrain.ops.attention.contract import QKV
from packtrain.ops.backend import widen
from packtrain.ops.norm import NormWeight, reference_norm, reference_norm_backward

QkNorms = tuple[NormWeight, NormWeight] | None  # of the queries' norm and the keys'


def rotate(qkv: Tensor, rotation: Tensor, num_heads: int, norms: QkNorms) -> QKV:
    """Without a norm it works in place, since only a norm's gradient needs the matmul's own result."""
    source = target = QKV.within(qkv, num_heads)
    if backend.uses_triton(qkv):
        from packtrain.ops.triton import rotary

        if norms is not None:
            target = QKV(qkv.new_empty(source.queries.shape), qkv.new_empty(source.keys.shape), source.values)
        rotary.rotate(qkv, rotation, norms, target)
        return target
    if norms is None:
        both = qkv[:, : -source.values.shape[1]]
        both.copy_(_rotated(widen(both), rotation, 1))
        return QKV.within(qkv, num_heads)
    normed = (reference_norm(widen(heads), norm) for heads, norm in zip(source, norms, strict=False))
    queries, keys = (_rotated(heads, rotation, 1).to(qkv.dtype) for heads in normed)
    return QKV(queries, keys, source.values)


def rotate_backward_(
    grad_qkv: Tensor,
    grad_queries: Tensor,
    qkv: Tensor,
    rotation: Tensor,
    norms: QkNorms,
    grad_sums: Sequence[Tensor | None],
) -> None:
    """Turns the gradient of attention's inputs into that of `qkv`, and adds the norm weights' to `grad_sums`.

    The queries' gradient is read from `grad_queries`, which may be its part of `grad_qkv` or lie elsewhere.
    """
    if backend.uses_triton(qkv):
        from packtrain.ops.triton import rotary

        rotary.rotate_backward_(grad_qkv, grad_queries, qkv, rotation, norms, grad_sums)
        return
    source, grads = (QKV.within(each, grad_queries.shape[1]) for each in (qkv, grad_qkv))
    for index, given in enumerate((grad_queries, grads.keys)):
        grad = _rotated(widen(given), rotation, -1)
        if norms is not None:
            grad = reference_norm_backward(widen(source[index]), norms[index], grad, grad_sums[index])
        grads[index].copy_(grad)


class HeadNorm(NamedTuple):
    """An RMSNorm over each head. Without a weight it only divides."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


def norm_and_rotate(heads: Tensor, norm: HeadNorm | None, rotation: Tensor | None) -> Tensor:
    """Either step or both under autograd, for one of the queries, keys and values. It saves only `heads`.

    `heads` is [tokens, heads, head_dim] with any strides between tokens and between heads. The result is contiguous.
    """
    outputs: Tensor = _NormAndRotate.apply(heads, None if norm is None else norm.weight, norm, rotation)
    return outputs


class _NormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, _: Tensor | None, norm: HeadNorm | None, rotation: Tensor | None) -> Tensor:
        ctx.norm, ctx.rotation = norm, rotation
        ctx.save_for_backward(None if norm is None else heads)
        if backend.uses_triton(heads):
            from packtrain.ops.triton import rotary

            return rotary.norm_and_rotate(heads, norm, rotation)
        outputs = widen(heads)
        if norm is not None:
            outputs = reference_norm(outputs, _with_weight(norm, heads))
        if rotation is not None:
            outputs = _rotated(outputs, rotation, 1)
        return outputs.to(heads.dtype).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (heads,), norm = ctx.saved_tensors, ctx.norm
        if not ctx.needs_input_grad[1]:
            return _norm_and_rotate_backward(heads, norm, ctx.rotation, grad, None), None, None, None
        # Straight into the fp32 sum where there is one, since autograd would first round to the weight's dtype.
        accumulator = accumulator_of(norm.weight)
        grad_sum = torch.zeros_like(widen(norm.weight)) if accumulator is None else accumulator.grad_sum
        grad_heads = _norm_and_rotate_backward(heads, norm, ctx.rotation, grad, grad_sum)
        return grad_heads, grad_sum if accumulator is None else None, None, None


def _norm_and_rotate_backward(
    heads: Tensor, norm: HeadNorm | None, rotation: Tensor | None, grad: Tensor, grad_sum: Tensor | None
) -> Tensor:
    if backend.uses_triton(grad):
        from packtrain.ops.triton import rotary

        return rotary.norm_and_rotate_backward(heads, norm, rotation, grad, grad_sum)
    grad_heads = widen(grad)
    if rotation is not None:
        grad_heads = _rotated(grad_heads, rotation, -1)
    if norm is not None:
        grad_heads = reference_norm_backward(widen(heads), _with_weight(norm, heads), grad_heads, grad_sum)
    return grad_heads.to(grad.dtype)


def _with_weight(norm: HeadNorm, heads: Tensor) -> NormWeight:
    if norm.weight is None:
        return NormWeight(heads.new_ones(heads.shape[2]), norm.eps)
    return NormWeight(norm.weight, norm.eps, norm.offset)


def _rotated(heads: Tensor, rotation: Tensor, direction: int) -> Tensor:
    width = rotation.shape[1]
    first, second = heads[..., :width].chunk(2, -1)
    cos, sin = rotation[:, None].chunk(2, -1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin, heads[..., width:]], -1)
