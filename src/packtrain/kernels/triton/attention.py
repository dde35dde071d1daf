"""Flash attention with a softcap, which torch's kernel lacks. Its arguments are laid out as for that one.

A program takes a block of one run's queries, or in the second backward kernel of its keys. `at` is a place on the
run's path; its queries are the path's last.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.batch import Layout
from packtrain.kernels import backend
from packtrain.kernels.triton.tiles import tanh


@triton.jit
def _run(query_offsets: tl.tensor, key_offsets: tl.tensor) -> Any:
    """The rows that place 0 has among the queries and the keys, the first query's place, and the path's length."""
    run = tl.program_id(2)
    first_query, first_key = tl.load(query_offsets + run), tl.load(key_offsets + run)
    length = tl.load(key_offsets + run + 1) - first_key
    start = length - (tl.load(query_offsets + run + 1) - first_query)
    return (first_query - start).to(tl.int64), first_key.to(tl.int64), start, length


@triton.jit
def _block(
    rows: tl.tensor, inside: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> Any:
    columns = tl.arange(0, WIDTH)[None, :]
    return (rows * HEADS + head)[:, None] * DIM + columns, inside[:, None] & (columns < DIM)


@triton.jit
def _scores(products: tl.tensor, distance: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> Any:
    """The scores, and their slope with respect to the products."""
    squashed = tanh(products * (scale / softcap))
    visible = (distance >= 0) & (distance < window)
    return tl.where(visible, squashed * softcap, -float("inf")), (1 - squashed * squashed) * scale


@triton.jit(do_not_specialize=["window"])
def _capped_forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    query_row, key_row, start, length = _run(query_offsets, key_offsets)
    first, head = start + tl.program_id(0) * OWN, tl.program_id(1)
    if first >= length:
        return
    at = first + tl.arange(0, OWN)
    own, real = _block(query_row + at, at < length, head, HEADS, DIM, WIDTH)
    query = tl.load(queries + own, real, 0.0)
    peak = tl.zeros((OWN,), tl.float32) - softcap  # no score is lower
    total, mixed = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for first_key in range(tl.maximum(first - window + 1, 0), tl.minimum(first + OWN, length), OTHER):
        key_at = first_key + tl.arange(0, OTHER)
        other, inside = _block(key_row + key_at, key_at < length, head // GROUP, HEADS // GROUP, DIM, WIDTH)
        products = tl.dot(query, tl.trans(tl.load(keys + other, inside, 0.0)))
        scores, _ = _scores(products, at[:, None] - key_at[None, :], window, scale, softcap)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total, peak = total * decay + tl.sum(shares, 1), higher
        mixed = tl.dot(shares.to(query.dtype), tl.load(values + other, inside, 0.0), mixed * decay[:, None])
    total = tl.where(at < length, total, 1.0)
    tl.store(outputs + own, mixed / total[:, None], real)
    tl.store(logsumexp + (query_row + at) * HEADS + head, peak + tl.log(total), at < length)


@triton.jit(do_not_specialize=["window"])
def _capped_query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor,
    pulls: tl.tensor,
    grad_queries: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Also writes `pulls`, each output's product with its gradient, for the keys' kernel."""
    query_row, key_row, start, length = _run(query_offsets, key_offsets)
    first, head = start + tl.program_id(0) * OWN, tl.program_id(1)
    if first >= length:
        return
    at = first + tl.arange(0, OWN)
    own, real = _block(query_row + at, at < length, head, HEADS, DIM, WIDTH)
    query, grad = tl.load(queries + own, real, 0.0), tl.load(grad_outputs + own, real, 0.0)
    pull = tl.sum(grad.to(tl.float32) * tl.load(outputs + own, real, 0.0).to(tl.float32), 1)
    tl.store(pulls + (query_row + at) * HEADS + head, pull, at < length)
    normaliser = tl.load(logsumexp + (query_row + at) * HEADS + head, at < length, float("inf"))
    total = tl.zeros((OWN, WIDTH), tl.float32)
    for first_key in range(tl.maximum(first - window + 1, 0), tl.minimum(first + OWN, length), OTHER):
        key_at = first_key + tl.arange(0, OTHER)
        other, inside = _block(key_row + key_at, key_at < length, head // GROUP, HEADS // GROUP, DIM, WIDTH)
        key = tl.load(keys + other, inside, 0.0)
        scores, slope = _scores(tl.dot(query, tl.trans(key)), at[:, None] - key_at[None, :], window, scale, softcap)
        grad_shares = tl.dot(grad, tl.trans(tl.load(values + other, inside, 0.0)))
        grad_products = tl.exp(scores - normaliser[:, None]) * (grad_shares - pull[:, None]) * slope
        total = tl.dot(grad_products.to(key.dtype), key, total)
    tl.store(grad_queries + own, total, real)


@triton.jit(do_not_specialize=["window"])
def _capped_key_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor,
    pulls: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    query_row, key_row, start, length = _run(query_offsets, key_offsets)
    first, key_head = tl.program_id(0) * OWN, tl.program_id(1)
    if first >= length:
        return
    key_at = first + tl.arange(0, OWN)
    own, real = _block(key_row + key_at, key_at < length, key_head, HEADS // GROUP, DIM, WIDTH)
    key, value = tl.load(keys + own, real, 0.0), tl.load(values + own, real, 0.0)
    grad_key, grad_value = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        for first_query in range(tl.maximum(first, start), tl.minimum(first + OWN - 1 + window, length), OTHER):
            at = first_query + tl.arange(0, OTHER)
            other, inside = _block(query_row + at, at < length, head, HEADS, DIM, WIDTH)
            query, grad = tl.load(queries + other, inside, 0.0), tl.load(grad_outputs + other, inside, 0.0)
            normaliser = tl.load(logsumexp + (query_row + at) * HEADS + head, at < length, float("inf"))
            pull = tl.load(pulls + (query_row + at) * HEADS + head, at < length, 0.0)
            scores, slope = _scores(tl.dot(key, tl.trans(query)), at[None, :] - key_at[:, None], window, scale, softcap)
            shares = tl.exp(scores - normaliser[None, :])
            grad_value = tl.dot(shares.to(grad.dtype), grad, grad_value)
            grad_products = shares * (tl.dot(value, tl.trans(grad)) - pull[None, :]) * slope
            grad_key = tl.dot(grad_products.to(query.dtype), query, grad_key)
    tl.store(grad_keys + own, grad_key, real)
    tl.store(grad_values + own, grad_value, real)


class CappedAttention:
    """Keys and values are those of each run's path, already gathered."""

    def __init__(self, layout: Layout, window: int | None, scale: float, softcap: float) -> None:
        self._layout = layout
        self._arguments = layout.query_offsets, layout.key_offsets, window or layout.longest_path, scale, softcap

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values = (each.contiguous() for each in (queries, keys, values))
        outputs, logsumexp = torch.empty_like(queries), queries.new_empty(queries.shape[:2], dtype=torch.float32)
        options = _launch_options(queries, keys)
        grid = self._grid(self._layout.longest_run, queries, options)
        _capped_forward[(*grid,)](queries, keys, values, outputs, logsumexp, *self._arguments, **options)
        return outputs, logsumexp

    def backward(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        grad, *inputs, outputs, logsumexp = (each.contiguous() for each in (grad, *saved))
        grads, pulls = [torch.empty_like(each) for each in inputs], torch.empty_like(logsumexp)
        options = _launch_options(*inputs[:2])
        grid = self._grid(self._layout.longest_run, inputs[0], options)
        _capped_query_gradient[(*grid,)](
            *inputs, outputs, logsumexp, grad, pulls, grads[0], *self._arguments, **options
        )
        grid = self._grid(self._layout.longest_path, inputs[1], options)
        _capped_key_gradient[(*grid,)](*inputs, logsumexp, grad, pulls, *grads[1:], *self._arguments, **options)
        return tuple(grads)

    def _grid(self, longest: int, own: Tensor, options: dict[str, int]) -> tuple[int, int, int]:
        return -(-longest // options["OWN"]), own.shape[1], len(self._layout.runs)


def _launch_options(queries: Tensor, keys: Tensor) -> dict[str, int]:
    _, heads, head_dim = queries.shape
    width = max(1 << (head_dim - 1).bit_length(), 16)
    own, other = 64, 32
    if width > 128 and backend.card(queries.device).generation < 9:  # to stay within 99 KB of shared memory
        own = 32
    sizes = {"HEADS": heads, "GROUP": heads // keys.shape[1], "DIM": head_dim, "WIDTH": width}
    return sizes | {"OWN": own, "OTHER": other, "num_warps": 8 if width > 128 else 4, "num_stages": 2}
