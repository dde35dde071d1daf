"""A program holds one token's heads as two [heads, head_dim / 2] halves, which the rotation mixes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.accumulate import WeightGradient
from packtrain.kernels.triton.rows import add_rows


@triton.jit
def _load_halves(base: tl.tensor, offsets: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> Any:
    first = tl.load(base + offsets, inside, 0.0).to(tl.float32)
    return first, tl.load(base + offsets + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _tile(HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr) -> Any:
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    return columns, heads * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit
def _rotate(
    source: tl.tensor,
    rotation: tl.tensor,
    gain: "tl.tensor | None",
    rotated: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns, offsets, inside = _tile(HEADS, HALF, BLOCK_HEADS, BLOCK_HALF)
    first, second = _load_halves(source + token * STRIDE, offsets, inside, HALF)
    cos, sin = _load_halves(rotation + token * 2 * HALF, columns, columns < HALF, HALF)
    if gain is not None:
        first_gain, second_gain = _load_halves(gain, columns, columns < HALF, HALF)
        scale = _inverse_rms(first, second, eps, HALF)
        first, second = first * scale * (first_gain + OFFSET), second * scale * (second_gain + OFFSET)
    rotated += token * HEADS * 2 * HALF + offsets
    tl.store(rotated, first * cos - second * sin, inside)
    tl.store(rotated + HALF, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_backward(
    source: "tl.tensor | None",
    rotation: tl.tensor,
    gain: "tl.tensor | None",
    grad_rotated: tl.tensor,
    grad_source: tl.tensor,
    partials: "tl.tensor | None",
    num_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    columns, offsets, inside = _tile(HEADS, HALF, BLOCK_HEADS, BLOCK_HALF)
    if gain is not None:
        first_gain, second_gain = _load_halves(gain, columns, columns < HALF, HALF)
    grad_first_gain = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    grad_second_gain = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    for index in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        along, across = _load_halves(grad_rotated + token * HEADS * 2 * HALF, offsets, inside, HALF)
        cos, sin = _load_halves(rotation + token * 2 * HALF, columns, columns < HALF, HALF)
        grad_first, grad_second = along * cos + across * sin, across * cos - along * sin
        if gain is not None:
            first, second = _load_halves(source + token * STRIDE, offsets, inside, HALF)
            scale = _inverse_rms(first, second, eps, HALF)
            first, second = first * scale, second * scale
            grad_first_gain += grad_first * first
            grad_second_gain += grad_second * second
            grad_first, grad_second = grad_first * (first_gain + OFFSET), grad_second * (second_gain + OFFSET)
            radial = tl.sum(grad_first * first + grad_second * second, 1, keep_dims=True) / (2 * HALF)
            grad_first, grad_second = scale * (grad_first - first * radial), scale * (grad_second - second * radial)
        tl.store(grad_source + token * STRIDE + offsets, grad_first, inside)
        tl.store(grad_source + token * STRIDE + offsets + HALF, grad_second, inside)
    if partials is not None:  # of the gain's gradient, a row for each program
        partials += tl.program_id(0) * 2 * HALF + columns
        tl.store(partials, tl.sum(grad_first_gain, 0, keep_dims=True), columns < HALF)
        tl.store(partials + HALF, tl.sum(grad_second_gain, 0, keep_dims=True), columns < HALF)


def _launch_options(part: Tensor) -> dict[str, int]:
    """`part` is the queries or the keys, as a view of a QKV tensor."""
    _, heads, head_dim = part.shape
    block_heads, block_half = 1 << (heads - 1).bit_length(), 1 << (head_dim // 2 - 1).bit_length()
    return {
        "STRIDE": part.stride(0),
        "HEADS": heads,
        "HALF": head_dim // 2,
        "BLOCK_HEADS": block_heads,
        "BLOCK_HALF": block_half,
        "num_warps": min(max(block_heads * block_half // 256, 1), 16),
    }


class SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        rotation: Tensor,
        query_heads: int,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        eps: float,
        offset: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        key_heads = (qkv.shape[1] - query_heads) // 2
        ctx.heads, ctx.norm, gains = [query_heads, key_heads, key_heads], (eps, offset), (query_gain, key_gain)
        qkv, rotation = qkv.contiguous(), rotation.contiguous()
        *parts, values = qkv.split_with_sizes(ctx.heads, 1)
        queries, keys = (part.new_empty(part.shape) for part in parts)
        for part, gain, rotated in zip(parts, gains, (queries, keys), strict=True):
            _rotate[(len(qkv),)](part, rotation, gain, rotated, eps, offset, **_launch_options(part))
        ctx.gradients = [None if gain is None else WeightGradient(gain) for gain in gains]
        if query_gain is None:  # only the norm's gradient needs the product, so copy the values out and let it go
            ctx.save_for_backward(rotation, None, None, None, None)
            return queries, keys, values.contiguous()
        ctx.save_for_backward(rotation, *parts, *gains)
        return queries, keys, values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotation, *saved = ctx.saved_tensors
        tokens, _, head_dim = grads[0].shape
        grad_qkv = grads[0].new_empty(tokens, sum(ctx.heads), head_dim)
        grad_parts = grad_qkv.split_with_sizes(ctx.heads, 1)
        grad_parts[2].copy_(grads[2])
        grad_gains = []
        for index, (part, gain, gradient) in enumerate(zip(saved[:2], saved[2:], ctx.gradients, strict=True)):
            options = _launch_options(grad_parts[index])
            programs = min(tokens, backend.card(grad_qkv.device).multiprocessors * 16 // options["num_warps"])
            partials = rotation.new_empty(programs, head_dim) if ctx.needs_input_grad[3 + index] else None
            grad = grads[index].contiguous()
            _rotate_backward[(programs,)](
                part, rotation, gain, grad, grad_parts[index], partials, tokens, *ctx.norm, **options
            )
            grad_gains.append(
                None if partials is None else gradient.for_autograd(add_rows(gradient.begin(gain), partials))
            )
        return grad_qkv, None, None, *grad_gains, None, None
