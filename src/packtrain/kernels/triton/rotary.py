"""A program holds some heads as their two halves, which the rotation mixes."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads
from packtrain.kernels.rotary import Gains
from packtrain.kernels.triton.rows import add_rows, last_first

# Of each half: 16 a thread, so that no two threads hold one cell and working in place needs no barrier.
_BACKWARD_CELLS = 2048
_BACKWARD_PROGRAMS = 4  # on a multiprocessor


@triton.jit
def _load_halves(cells: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> Any:
    return tl.load(cells, inside, 0.0).to(tl.float32), tl.load(cells + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(cells: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> None:
    tl.debug_barrier()  # in place, another thread may still be reading these
    tl.store(cells, first, inside)
    tl.store(cells + HALF, second, inside)


@triton.jit
def _tile(
    rotation: tl.tensor, num_tokens: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr
) -> Any:
    """[tokens, heads, half]: each cell's token and its place in the token's heads, with the angles."""
    tokens = last_first() * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[None, :, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, None, :]
    real = (tokens < num_tokens) & (columns < HALF)
    cos, sin = _load_halves(rotation + tokens * 2 * HALF + columns, real, HALF)
    return tokens, columns, heads * 2 * HALF + columns, real & (heads < HEADS), cos, sin


@triton.jit
def _normalised(first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> Any:
    scale = tl.rsqrt(tl.sum(first * first + second * second, -1, keep_dims=True) / (2 * HALF) + eps)
    return first * scale, second * scale, scale


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate(
    qkv: tl.tensor,
    rotation: tl.tensor,
    gains: "Any",
    targets: "Any",
    num_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    stride: tl.constexpr = (QUERY_HEADS + 2 * KEY_HEADS) * 2 * HALF
    for PART in tl.static_range(2):
        tokens, columns, places, inside, cos, sin = _tile(
            rotation, num_tokens, KEY_HEADS if PART else QUERY_HEADS, HALF, TOKENS
        )
        cells = qkv + tokens * stride + PART * QUERY_HEADS * 2 * HALF + places
        first, second = _load_halves(cells, inside, HALF)
        if gains is not None:
            first_gain, second_gain = _load_halves(gains[PART] + columns, columns < HALF, HALF)
            first, second, _ = _normalised(first, second, eps, HALF)
            first, second = first * (first_gain + OFFSET), second * (second_gain + OFFSET)
            cells = targets[PART] + tokens * (KEY_HEADS if PART else QUERY_HEADS) * 2 * HALF + places
        _store_halves(cells, first * cos - second * sin, second * cos + first * sin, inside, HALF)


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_backward(
    source: tl.tensor,
    rotation: tl.tensor,
    gain: "tl.tensor | None",
    grad: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For the queries or the keys. A row is one head of a token; `partials` gets a program's part of the gain's."""
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    if gain is not None:
        first_gain, second_gain = _load_halves(gain + columns, columns < HALF, HALF)
    grad_first_gain = tl.zeros((ROWS, columns.shape[1]), tl.float32)
    grad_second_gain = tl.zeros_like(grad_first_gain)
    for start in range(tl.program_id(0) * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (num_rows - 1) // ROWS * ROWS - start + tl.arange(0, ROWS)[:, None]  # the last are still in the L2 cache
        tokens, inside = (rows // HEADS).to(tl.int64), (rows < num_rows) & (columns < HALF)
        offsets = tokens * STRIDE + rows % HEADS * 2 * HALF + columns
        along, across = _load_halves(grad + offsets, inside, HALF)
        cos, sin = _load_halves(rotation + tokens * 2 * HALF + columns, inside, HALF)
        grad_first, grad_second = along * cos + across * sin, across * cos - along * sin
        if gain is not None:
            first, second = _load_halves(source + offsets, inside, HALF)
            first, second, scale = _normalised(first, second, eps, HALF)
            grad_first_gain += grad_first * first
            grad_second_gain += grad_second * second
            grad_first, grad_second = grad_first * (first_gain + OFFSET), grad_second * (second_gain + OFFSET)
            radial = tl.sum(grad_first * first + grad_second * second, 1, keep_dims=True) / (2 * HALF)
            grad_first, grad_second = scale * (grad_first - first * radial), scale * (grad_second - second * radial)
        tl.store(grad + offsets, grad_first, inside)
        tl.store(grad + offsets + HALF, grad_second, inside)
    if partials is not None:
        partials += tl.program_id(0) * 2 * HALF + columns
        tl.store(partials, tl.sum(grad_first_gain, 0, keep_dims=True), columns < HALF)
        tl.store(partials + HALF, tl.sum(grad_second_gain, 0, keep_dims=True), columns < HALF)


def _block_half(qkv: Tensor) -> int:
    return 1 << (qkv.shape[2] // 2 - 1).bit_length()


def rotate(qkv: Tensor, rotation: Tensor, gains: Gains, target: Heads) -> None:
    (tokens, query_heads, head_dim), key_heads = target.queries.shape, target.keys.shape[1]
    cells = (1 << (query_heads - 1).bit_length()) * _block_half(qkv)
    warps = min(max(cells // 256, 4), 16)
    each = max(512 * warps // cells, 1)
    weights, settings = (None, (0.0, 0.0)) if gains is None else ((gains[0].weight, gains[1].weight), gains[0][1:])
    sizes = query_heads, key_heads, head_dim // 2, each
    _rotate[(-(-tokens // each),)](qkv, rotation, weights, target[:2], tokens, *settings, *sizes, num_warps=warps)


def rotate_backward_(
    grad_qkv: Tensor, qkv: Tensor, rotation: Tensor, query_heads: int, gains: Gains, totals: Sequence[Tensor | None]
) -> None:
    sources, grads = Heads.within(qkv, query_heads), Heads.within(grad_qkv, query_heads)
    block_rows = max(_BACKWARD_CELLS // _block_half(qkv), 1)
    for index in range(2):
        (tokens, heads, head_dim), total = sources[index].shape, totals[index] if totals else None
        weight, *settings = (None, 0.0, 0.0) if gains is None else gains[index]
        programs, partials = -(-tokens * heads // block_rows), None
        if total is not None:
            programs = min(programs, backend.card(qkv.device).multiprocessors * _BACKWARD_PROGRAMS)
            partials = total.new_empty(programs, head_dim)
        sizes = qkv.stride(0), heads, head_dim // 2, block_rows
        _rotate_backward[(programs,)](
            sources[index], rotation, weight, grads[index], partials, tokens * heads, *settings, *sizes
        )
        if total is not None and partials is not None:
            add_rows(total, partials)
