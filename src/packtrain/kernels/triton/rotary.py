"""A program holds a few tokens' queries, then their keys, as the two halves of each head, which the rotation mixes."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels.attention.contract import Heads
from packtrain.kernels.rotary import Gains
from packtrain.kernels.triton.rows import add_rows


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
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[None, :, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, None, :]
    real = (tokens < num_tokens) & (columns < HALF)
    cos, sin = _load_halves(rotation + tokens * 2 * HALF + columns, real, HALF)
    return tokens, columns, heads * 2 * HALF + columns, real & (heads < HEADS), cos, sin


@triton.jit
def _normalised(first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> Any:
    scale = tl.rsqrt(tl.sum(first * first + second * second, 2, keep_dims=True) / (2 * HALF) + eps)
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


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_backward(
    qkv: tl.tensor,
    rotation: tl.tensor,
    gains: "Any",
    grad_qkv: tl.tensor,
    partials: "tl.tensor | None",
    num_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """`partials` is [2, programs, head_dim]: each program's part of the gains' gradients."""
    stride: tl.constexpr = (QUERY_HEADS + 2 * KEY_HEADS) * 2 * HALF
    for PART in tl.static_range(2):
        tokens, columns, places, inside, cos, sin = _tile(
            rotation, num_tokens, KEY_HEADS if PART else QUERY_HEADS, HALF, TOKENS
        )
        offsets = tokens * stride + PART * QUERY_HEADS * 2 * HALF + places
        along, across = _load_halves(grad_qkv + offsets, inside, HALF)
        grad_first, grad_second = along * cos + across * sin, across * cos - along * sin
        if gains is not None:
            first, second = _load_halves(qkv + offsets, inside, HALF)
            first, second, scale = _normalised(first, second, eps, HALF)
            if partials is not None:
                sums = partials + (PART * tl.num_programs(0) + tl.program_id(0)) * 2 * HALF + columns
                tl.store(sums, _over_rows(grad_first * first), columns < HALF)
                tl.store(sums + HALF, _over_rows(grad_second * second), columns < HALF)
            first_gain, second_gain = _load_halves(gains[PART] + columns, columns < HALF, HALF)
            grad_first, grad_second = grad_first * (first_gain + OFFSET), grad_second * (second_gain + OFFSET)
            radial = tl.sum(grad_first * first + grad_second * second, 2, keep_dims=True) / (2 * HALF)
            grad_first, grad_second = scale * (grad_first - first * radial), scale * (grad_second - second * radial)
        _store_halves(grad_qkv + offsets, grad_first, grad_second, inside, HALF)


@triton.jit
def _over_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 1, keep_dims=True)


def _launch(qkv: Tensor, query_heads: int, gains: Gains, cells_per_thread: int) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that both kernels take."""
    tokens, heads, head_dim = qkv.shape
    cells = (1 << (query_heads - 1).bit_length()) * (1 << (head_dim // 2 - 1).bit_length())
    warps = min(max(cells // 256, 4), 16)
    each = max(32 * warps * cells_per_thread // cells, 1)
    sizes = {"QUERY_HEADS": query_heads, "KEY_HEADS": (heads - query_heads) // 2, "HALF": head_dim // 2, "TOKENS": each}
    norm: dict[str, Any] = {"gains": None, "eps": 0.0, "OFFSET": 0.0}
    if gains is not None:
        norm = {"gains": (gains[0].weight, gains[1].weight), "eps": gains[0].eps, "OFFSET": gains[0].offset}
    return -(-tokens // each), sizes | norm | {"num_tokens": tokens, "num_warps": warps}


def rotate(qkv: Tensor, rotation: Tensor, gains: Gains, target: Heads) -> None:
    programs, arguments = _launch(qkv, target.queries.shape[1], gains, 16)
    _rotate[(programs,)](qkv, rotation, targets=(target.queries, target.keys), **arguments)


def rotate_backward_(
    grad_qkv: Tensor, qkv: Tensor, rotation: Tensor, query_heads: int, gains: Gains, totals: Sequence[Tensor | None]
) -> None:
    programs, arguments = _launch(qkv, query_heads, gains, 16)
    trained = {index: total for index, total in enumerate(totals) if total is not None}
    partials = rotation.new_empty(2, programs, qkv.shape[2]) if trained else None
    _rotate_backward[(programs,)](qkv, rotation, grad_qkv=grad_qkv, partials=partials, **arguments)
    for index, total in trained.items():
        assert partials is not None
        add_rows(total, partials[index])
