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
_BACKWARD_PROGRAMS, _BACKWARD_REGISTERS = 4, 128  # on a multiprocessor, and what that leaves a thread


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
    gains: "Any",
    grad: tl.tensor,
    grad_queries: tl.tensor,
    partials: "tl.tensor | None",
    query_stride: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    BANDS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program keeps to one band of `HEADS` heads: the last band is the keys, and the others are the queries.

    A row is one head of a token. `partials` gets a program's part of its gain's gradient.
    """
    band, program, programs = tl.program_id(0) % BANDS, tl.program_id(0) // BANDS, tl.num_programs(0) // BANDS
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    stride: tl.constexpr = (BANDS + 1) * HEADS * 2 * HALF
    given = grad if band == BANDS - 1 else grad_queries
    given_stride = tl.where(band == BANDS - 1, stride, query_stride)
    if gains is not None:
        gain = gains[1] if band == BANDS - 1 else gains[0]
        first_gain, second_gain = _load_halves(gain + columns, columns < HALF, HALF)
    grad_first_gain = tl.zeros((ROWS, columns.shape[1]), tl.float32)
    grad_second_gain = tl.zeros_like(grad_first_gain)
    for start in range(program * ROWS, num_rows, programs * ROWS):
        rows = (num_rows - 1) // ROWS * ROWS - start + tl.arange(0, ROWS)[:, None]  # the last are still in the L2 cache
        tokens, inside = (rows // HEADS).to(tl.int64), (rows < num_rows) & (columns < HALF)
        places = (band * HEADS + rows % HEADS) * 2 * HALF + columns
        offsets = tokens * stride + places
        along, across = _load_halves(given + tokens * given_stride + places, inside, HALF)
        cos, sin = _load_halves(rotation + tokens * 2 * HALF + columns, inside, HALF)
        grad_first, grad_second = along * cos + across * sin, across * cos - along * sin
        if gains is not None:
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
        partials += (band * programs + program) * 2 * HALF + columns
        tl.store(partials, tl.sum(grad_first_gain, 0, keep_dims=True), columns < HALF)
        tl.store(partials + HALF, tl.sum(grad_second_gain, 0, keep_dims=True), columns < HALF)


def _block_half(qkv: Tensor) -> int:
    return 1 << (qkv.shape[2] // 2 - 1).bit_length()


def _arguments(gains: Gains) -> tuple[tuple[Tensor, Tensor] | None, tuple[float, float]]:
    """The weights, and the epsilon and offset that they share."""
    return (None, (0.0, 0.0)) if gains is None else ((gains[0].weight, gains[1].weight), gains[0][1:])


def rotate(qkv: Tensor, rotation: Tensor, gains: Gains, target: Heads) -> None:
    (tokens, query_heads, head_dim), key_heads = target.queries.shape, target.keys.shape[1]
    cells = (1 << (query_heads - 1).bit_length()) * _block_half(qkv)
    warps = min(max(cells // 256, 4), 16)
    each = max(512 * warps // cells, 1)
    weights, settings = _arguments(gains)
    sizes = query_heads, key_heads, head_dim // 2, each
    _rotate[(-(-tokens // each),)](qkv, rotation, weights, target[:2], tokens, *settings, *sizes, num_warps=warps)


def rotate_backward_(
    grad_qkv: Tensor, grad_queries: Tensor, qkv: Tensor, rotation: Tensor, gains: Gains, totals: Sequence[Tensor | None]
) -> None:
    tokens, query_heads, head_dim = grad_queries.shape
    key_heads = Heads.within(qkv, query_heads).keys.shape[1]
    bands, block_rows = query_heads // key_heads + 1, max(_BACKWARD_CELLS // _block_half(qkv), 1)
    programs, partials = -(-tokens * key_heads // block_rows), None
    if any(total is not None for total in totals):
        programs = min(programs, max(backend.card(qkv.device).multiprocessors * _BACKWARD_PROGRAMS // bands, 1))
        partials = qkv.new_empty(bands * programs, head_dim, dtype=backend.wide_dtype(qkv))
    (weights, settings), sizes = _arguments(gains), (bands, key_heads, head_dim // 2, block_rows)
    arguments = qkv, rotation, weights, grad_qkv, grad_queries, partials, grad_queries.stride(0), tokens * key_heads
    _rotate_backward[(bands * programs,)](*arguments, *settings, *sizes, maxnreg=_BACKWARD_REGISTERS)
    if partials is not None:
        for total, rows in zip(totals, (partials[:-programs], partials[-programs:]), strict=True):
            if total is not None:
                add_rows(total, rows)
