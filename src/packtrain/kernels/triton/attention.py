"""Flash attention over trees of runs, with no gathered keys. `kernels/attention/links.py` describes its tables.

A program owns one block of a run's queries, or in the last kernel of its keys, and goes through that run's links.
Blocks of the other side are read whole, past a run's end and a head's; what lies there is masked or never stored.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from packtrain.kernels.attention.contract import Heads, Scoring
from packtrain.kernels.attention.links import Pass
from packtrain.kernels.triton.tiles import tanh

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _four(table: tl.tensor, row: tl.tensor) -> Any:
    table += 4 * row
    return tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3)


@triton.jit
def _own_block(blocks: tl.tensor, HEADS: tl.constexpr, PACK: tl.constexpr, OWN: tl.constexpr) -> Any:
    """`PACK` heads with the same keys share a block, so that it spans fewer tokens and wastes less on the diagonal."""
    first, stop, first_link, stop_link = _four(blocks, tl.program_id(0) // (HEADS // PACK))
    head = tl.program_id(0) % (HEADS // PACK) * PACK
    lanes = tl.arange(0, OWN)
    return first, stop, first_link, stop_link, head, first + lanes // PACK, head + lanes % PACK


@triton.jit
def _cells(
    rows: tl.tensor, heads: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return (rows.to(tl.int64) * STRIDE + heads * DIM)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def scores_of(products: tl.tensor, scale: tl.tensor, softcap: "tl.tensor | None") -> Any:
    """A score in base 2 is the first result times the second. The third is the softcap's slope."""
    if softcap is None:
        gain, slope = scale * _LOG2_E, 1.0
    else:
        products = tanh(products * (scale / softcap))
        gain, slope = softcap * _LOG2_E, 1 - products * products
    return products, gain, slope


@triton.jit
def _masked(
    scores: tl.tensor, last_seen: tl.tensor, keys: tl.tensor, key_stop: tl.tensor, window: "tl.tensor | None"
) -> tl.tensor:
    visible = keys <= tl.minimum(last_seen, key_stop - 1)
    if window is not None:
        visible &= keys > last_seen - window
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _is_cut(
    last_seen: tl.tensor,
    first_key: tl.tensor,
    key_stop: tl.tensor,
    window: "tl.tensor | None",
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Whether any of a tile is masked. `last_seen` is its first query's."""
    cut = first_key + KEYS > tl.minimum(last_seen + 1, key_stop)
    if window is not None:
        cut |= first_key < last_seen + QUERIES - window
    return cut


@triton.jit(do_not_specialize=["window", "tokens"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    blocks: tl.tensor,
    links: tl.tensor,
    tokens: tl.tensor,
    window: "tl.tensor | None",
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PACK: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    first, stop, first_link, stop_link, head, rows, heads = _own_block(blocks, HEADS, PACK, OWN)
    if first == stop:
        return
    cells = _cells(rows, heads, HEADS * DIM, DIM, WIDTH)
    real = (rows < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    query, column = tl.load(queries + _cells(rows, heads, QUERY_STRIDE, DIM, WIDTH), real, 0.0), head // GROUP * DIM
    peak, total = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    mixed = tl.zeros((OWN, WIDTH), tl.float32)
    for link in range(first_link, stop_link):
        start, _, lag, key_stop = _four(links, link)
        if window is not None:
            start = tl.maximum(start, first - lag - window + 1)
        for first_key in range(start, tl.minimum(key_stop, stop - lag), OTHER):
            scores, gain, _slope = scores_of(tl.dot(query, keys.load([first_key, column]).T), scale, softcap)
            if _is_cut(first - lag, first_key, key_stop, window, OWN // PACK, OTHER):
                scores = _masked(
                    scores, (rows - lag)[:, None], first_key + tl.arange(0, OTHER)[None, :], key_stop, window
                )
            higher = tl.maximum(peak, tl.max(scores, 1) * gain)
            shares, decay = tl.exp2(scores * gain - higher[:, None]), tl.exp2(peak - higher)
            total, peak = total * decay + tl.sum(shares, 1), higher
            mixed = tl.dot(shares.to(query.dtype), values.load([first_key, column]), mixed * decay[:, None])
    total = tl.where(rows < stop, total, 1.0)
    tl.store(outputs + cells, mixed * (1 / total)[:, None], real)
    tl.store(logsumexp + heads * tokens + rows, (peak + tl.log2(total)) / _LOG2_E, rows < stop)


@triton.jit(do_not_specialize=["window", "tokens"])
def _attend_query_gradient(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor,
    pulls: tl.tensor,
    grad_queries: tl.tensor,
    blocks: tl.tensor,
    links: tl.tensor,
    tokens: tl.tensor,
    window: "tl.tensor | None",
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    GRAD_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PACK: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Also writes `pulls`, each output's product with its gradient, for the keys' kernel."""
    first, stop, first_link, stop_link, head, rows, heads = _own_block(blocks, HEADS, PACK, OWN)
    if first == stop:
        return
    cells = _cells(rows, heads, HEADS * DIM, DIM, WIDTH)
    real = (rows < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    query, grad = (
        tl.load(queries + _cells(rows, heads, QUERY_STRIDE, DIM, WIDTH), real, 0.0),
        tl.load(grad_outputs + cells, real, 0.0),
    )
    pull = tl.sum(grad.to(tl.float32) * tl.load(outputs + cells, real, 0.0).to(tl.float32), 1)
    tl.store(pulls + heads * tokens + rows, pull, rows < stop)
    normaliser = tl.load(logsumexp + heads * tokens + rows, rows < stop, float("inf")) * _LOG2_E
    total, column = tl.zeros((OWN, WIDTH), tl.float32), head // GROUP * DIM
    for link in range(first_link, stop_link):
        start, _, lag, key_stop = _four(links, link)
        if window is not None:
            start = tl.maximum(start, first - lag - window + 1)
        for first_key in range(start, tl.minimum(key_stop, stop - lag), OTHER):
            key = keys.load([first_key, column])
            products, grad_shares = tl.dot(query, key.T), tl.dot(grad, values.load([first_key, column]).T)
            scores, gain, slope = scores_of(products, scale, softcap)
            if _is_cut(first - lag, first_key, key_stop, window, OWN // PACK, OTHER):
                scores = _masked(
                    scores, (rows - lag)[:, None], first_key + tl.arange(0, OTHER)[None, :], key_stop, window
                )
            grad_scores = tl.exp2(scores * gain - normaliser[:, None]) * (grad_shares - pull[:, None]) * slope
            total = tl.dot(grad_scores.to(key.dtype), key, total)
    tl.store(grad_queries + _cells(rows, heads, GRAD_STRIDE, DIM, WIDTH), total * scale, real)


@triton.jit(do_not_specialize=["window", "tokens"])
def _attend_key_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor,
    values: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor_descriptor,
    pulls: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    blocks: tl.tensor,
    links: tl.tensor,
    tokens: tl.tensor,
    window: "tl.tensor | None",
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    first, stop, first_link, stop_link, key_head, rows, heads = _own_block(blocks, HEADS // GROUP, 1, OWN)
    if first == stop:
        return
    real = (rows < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    key = tl.load(keys + _cells(rows, heads, KEY_STRIDE, DIM, WIDTH), real, 0.0)
    value = tl.load(values + _cells(rows, heads, VALUE_STRIDE, DIM, WIDTH), real, 0.0)
    grad_key, grad_value = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for link in range(first_link, stop_link):
        start, query_stop, lag, key_stop = _four(links, link)
        start, end = tl.maximum(start, first + lag), query_stop
        if window is not None:
            end = tl.minimum(end, stop - 1 + lag + window)
        for step in range(tl.where(first < key_stop, tl.cdiv(end - start, OTHER) * GROUP, 0)):
            first_query, head = start + step // GROUP * OTHER, key_head * GROUP + step % GROUP
            at = first_query + tl.arange(0, OTHER)
            query, grad = queries.load([first_query, head * DIM]), grad_outputs.load([first_query, head * DIM])
            normaliser = tl.load(logsumexp + head * tokens + at, at < query_stop, 0.0)
            normaliser = tl.where(at < query_stop, normaliser * _LOG2_E, float("inf"))
            pull = tl.load(pulls + head * tokens + at, at < query_stop, 0.0)
            scores, gain, slope = scores_of(tl.dot(key, query.T), scale, softcap)
            if _is_cut(first_query - lag, first, key_stop, window, OTHER, OWN):
                scores = _masked(scores, (at - lag)[None, :], rows[:, None], key_stop, window)
            shares = tl.exp2(scores * gain - normaliser[None, :])
            grad_value = tl.dot(shares.to(grad.dtype), grad, grad_value)
            grad_shares = tl.dot(value, grad.T)  # this late, it spills fewer registers
            grad_key = tl.dot((shares * (grad_shares - pull[None, :]) * slope).to(query.dtype), query, grad_key)
    cells = _cells(rows, heads, GRAD_STRIDE, DIM, WIDTH)
    tl.store(grad_keys + cells, grad_key * scale, real)
    tl.store(grad_values + cells, grad_value, real)


def _in_blocks(heads: Tensor, work: Pass) -> Any:
    return TensorDescriptor.from_tensor(heads.flatten(1), [work.tile.other, _width(heads)])


def _width(heads: Tensor) -> int:
    return max(1 << (heads.shape[2] - 1).bit_length(), 16)


def _shared_arguments(heads: Heads, scoring: Scoring, work: Pass) -> dict[str, Any]:
    (tokens, count, head_dim), tile = heads.queries.shape, work.tile
    tables = {"blocks": work.blocks, "links": work.links, "tokens": tokens}
    sizes = {"HEADS": count, "GROUP": count // heads.keys.shape[1], "DIM": head_dim, "WIDTH": _width(heads.queries)}
    tuning = {"OWN": tile.own, "OTHER": tile.other, "num_warps": tile.warps, "num_stages": tile.stages}
    return tables | scoring._asdict() | sizes | tuning | {"maxnreg": tile.registers}


def _over_queries(kernel: Any, heads: Heads, scoring: Scoring, work: Pass, *tensors: Tensor, **strides: int) -> None:
    queries, keys, values = heads
    kernel[(len(work.blocks) * queries.shape[1] // work.tile.pack,)](
        queries,
        _in_blocks(keys, work),
        _in_blocks(values, work),
        *tensors,
        QUERY_STRIDE=queries.stride(0),
        PACK=work.tile.pack,
        **strides,
        **_shared_arguments(heads, scoring, work),
    )


def attend(heads: Heads, scoring: Scoring, work: Pass) -> tuple[Tensor, Tensor]:
    outputs = heads.queries.new_empty(heads.queries.shape)
    logsumexp = outputs.new_empty(outputs.shape[1], len(outputs), dtype=torch.float32)
    _over_queries(_attend, heads, scoring, work, outputs, logsumexp)
    return outputs, logsumexp.T


def attend_backward(
    heads: Heads,
    scoring: Scoring,
    works: tuple[Pass, Pass],
    outputs: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
    grads: Heads,
) -> None:
    logsumexp, (of_queries, of_keys), stride = logsumexp.T.contiguous(), works, grads.queries.stride(0)
    pulls = torch.empty_like(logsumexp)
    tensors = outputs, logsumexp, grad, pulls, grads.queries
    _over_queries(_attend_query_gradient, heads, scoring, of_queries, *tensors, GRAD_STRIDE=stride)
    _attend_key_gradient[(len(of_keys.blocks) * heads.keys.shape[1],)](
        _in_blocks(heads.queries, of_keys),
        heads.keys,
        heads.values,
        logsumexp,
        _in_blocks(grad, of_keys),
        pulls,
        grads.keys,
        grads.values,
        KEY_STRIDE=heads.keys.stride(0),
        VALUE_STRIDE=heads.values.stride(0),
        GRAD_STRIDE=stride,
        **_shared_arguments(heads, scoring, of_keys),
    )
