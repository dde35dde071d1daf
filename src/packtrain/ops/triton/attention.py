"""The kernels of tree attention; `ops/attention/tree.py` explains the method and its tables.

A program owns one block of a segment's queries (in the last kernel, of its keys), and loops over that segment's links.
Tiles of the other side are loaded whole, past the end of a segment or a head; the excess is masked or never stored. The
backward loops have no warp specialisation, which Triton ignores or fails to compile there.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from packtrain.ops.attention.contract import QKV, AttentionParams, rounded_up
from packtrain.ops.attention.tree import Pass
from packtrain.ops.triton.rows import LOG2_E


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the form with an exponential cancels, the series is accurate to fp32."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -far, far))


@triton.jit
def _table_row(table: tl.tensor, row: tl.tensor) -> Any:
    table += 4 * row
    return tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3)


@triton.jit
def _own_block(blocks: tl.tensor, HEADS: tl.constexpr, PACK: tl.constexpr, OWN: tl.constexpr) -> Any:
    """`PACK` query heads of one KV head share a block, which spans fewer tokens and wastes less on the diagonal."""
    first, stop, first_link, stop_link = _table_row(blocks, tl.program_id(0) // (HEADS // PACK))
    head = tl.program_id(0) % (HEADS // PACK) * PACK
    lanes = tl.arange(0, OWN)
    return first, stop, first_link, stop_link, head, first + lanes // PACK, head + lanes % PACK


@triton.jit
def _cells(
    rows: tl.tensor, heads: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return (rows.to(tl.int64) * STRIDE + heads * DIM)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def scores_of(qk: tl.tensor, scale: tl.tensor, softcap: "tl.tensor | None") -> Any:
    """Applies the softcap. Returns the scores, the factor that makes them base-2 logits, and the softcap's slope."""
    if softcap is None:
        qk_scale, slope = scale * LOG2_E, 1.0
    else:
        qk = _tanh(qk * (scale / softcap))
        qk_scale, slope = softcap * LOG2_E, 1 - qk * qk
    return qk, qk_scale, slope


@triton.jit
def _masked(
    scores: tl.tensor, last_seen: tl.tensor, keys: tl.tensor, key_stop: tl.tensor, window: "tl.tensor | None"
) -> tl.tensor:
    visible = keys <= tl.minimum(last_seen, key_stop - 1)
    if window is not None:
        visible &= keys > last_seen - window
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _needs_mask(
    last_seen: tl.tensor,
    first_key: tl.tensor,
    key_stop: tl.tensor,
    window: "tl.tensor | None",
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Whether any of a tile is masked. `last_seen` is the last key that the tile's first query sees."""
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
    row_max, row_sum = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    acc = tl.zeros((OWN, WIDTH), tl.float32)
    for link in range(first_link, stop_link):
        start, _, lag, key_stop = _table_row(links, link)
        if window is not None:
            start = tl.maximum(start, first - lag - window + 1)
        for first_key in range(start, tl.minimum(key_stop, stop - lag), OTHER):
            scores, qk_scale, _slope = scores_of(tl.dot(query, keys.load([first_key, column]).T), scale, softcap)
            if _needs_mask(first - lag, first_key, key_stop, window, OWN // PACK, OTHER):
                scores = _masked(
                    scores, (rows - lag)[:, None], first_key + tl.arange(0, OTHER)[None, :], key_stop, window
                )
            new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
            probs, decay = tl.exp2(scores * qk_scale - new_max[:, None]), tl.exp2(row_max - new_max)
            row_sum, row_max = row_sum * decay + tl.sum(probs, 1), new_max
            acc = tl.dot(probs.to(query.dtype), values.load([first_key, column]), acc * decay[:, None])
    row_sum = tl.where(rows < stop, row_sum, 1.0)
    tl.store(outputs + cells, acc * (1 / row_sum)[:, None], real)
    tl.store(logsumexp + heads * tokens + rows, (row_max + tl.log2(row_sum)) / LOG2_E, rows < stop)


@triton.jit(do_not_specialize=["window", "tokens"])
def _attend_query_gradient(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor,
    deltas: tl.tensor,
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
    """Also writes `deltas`, the dot product of each output with its gradient, for the key gradient's kernel."""
    first, stop, first_link, stop_link, head, rows, heads = _own_block(blocks, HEADS, PACK, OWN)
    if first == stop:
        return
    cells = _cells(rows, heads, HEADS * DIM, DIM, WIDTH)
    real = (rows < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    query = tl.load(queries + _cells(rows, heads, QUERY_STRIDE, DIM, WIDTH), real, 0.0)
    grad = tl.load(grad_outputs + cells, real, 0.0)
    delta = tl.sum(grad.to(tl.float32) * tl.load(outputs + cells, real, 0.0).to(tl.float32), 1)
    tl.store(deltas + heads * tokens + rows, delta, rows < stop)
    lse = tl.load(logsumexp + heads * tokens + rows, rows < stop, float("inf")) * LOG2_E
    acc, column = tl.zeros((OWN, WIDTH), tl.float32), head // GROUP * DIM
    for link in range(first_link, stop_link):
        start, _, lag, key_stop = _table_row(links, link)
        if window is not None:
            start = tl.maximum(start, first - lag - window + 1)
        for first_key in range(start, tl.minimum(key_stop, stop - lag), OTHER):
            key = keys.load([first_key, column])
            qk, grad_probs = tl.dot(query, key.T), tl.dot(grad, values.load([first_key, column]).T)
            scores, qk_scale, slope = scores_of(qk, scale, softcap)
            if _needs_mask(first - lag, first_key, key_stop, window, OWN // PACK, OTHER):
                scores = _masked(
                    scores, (rows - lag)[:, None], first_key + tl.arange(0, OTHER)[None, :], key_stop, window
                )
            grad_scores = tl.exp2(scores * qk_scale - lse[:, None]) * (grad_probs - delta[:, None]) * slope
            acc = tl.dot(grad_scores.to(key.dtype), key, acc)
    tl.store(grad_queries + _cells(rows, heads, GRAD_STRIDE, DIM, WIDTH), acc * scale, real)


@triton.jit(do_not_specialize=["window", "tokens"])
def _attend_key_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor,
    values: tl.tensor,
    logsumexp: tl.tensor,
    grad_outputs: tl.tensor_descriptor,
    deltas: tl.tensor,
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
    PARTS: tl.constexpr,
) -> None:
    """The query heads of a KV head may be cut into `PARTS`, each with gradients of its own. `GROUP` is one part's."""
    first, stop, first_link, stop_link, kv_head, rows, heads = _own_block(blocks, HEADS // GROUP, 1, OWN)
    if first == stop:
        return
    real = (rows < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    key = tl.load(keys + _cells(rows, heads // PARTS, KEY_STRIDE, DIM, WIDTH), real, 0.0)
    value = tl.load(values + _cells(rows, heads // PARTS, VALUE_STRIDE, DIM, WIDTH), real, 0.0)
    grad_key, grad_value = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for link in range(first_link, stop_link):
        start, query_stop, lag, key_stop = _table_row(links, link)
        start, end = tl.maximum(start, first + lag), query_stop
        if window is not None:
            end = tl.minimum(end, stop - 1 + lag + window)
        for step in range(tl.where(first < key_stop, tl.cdiv(end - start, OTHER) * GROUP, 0)):
            first_query, head = start + step // GROUP * OTHER, kv_head * GROUP + step % GROUP
            at = first_query + tl.arange(0, OTHER)
            query, grad = queries.load([first_query, head * DIM]), grad_outputs.load([first_query, head * DIM])
            lse = tl.load(logsumexp + head * tokens + at, at < query_stop, 0.0)
            lse = tl.where(at < query_stop, lse * LOG2_E, float("inf"))
            delta = tl.load(deltas + head * tokens + at, at < query_stop, 0.0)
            scores, qk_scale, slope = scores_of(tl.dot(key, query.T), scale, softcap)
            if _needs_mask(first_query - lag, first, key_stop, window, OTHER, OWN):
                scores = _masked(scores, (at - lag)[None, :], rows[:, None], key_stop, window)
            probs = tl.exp2(scores * qk_scale - lse[None, :])
            grad_value = tl.dot(probs.to(grad.dtype), grad, grad_value)
            grad_probs = tl.dot(value, grad.T)  # this late, it spills fewer registers
            grad_key = tl.dot((probs * (grad_probs - delta[None, :]) * slope).to(query.dtype), query, grad_key)
    cells = _cells(rows, heads, GRAD_STRIDE, DIM, WIDTH)
    tl.store(grad_keys + cells, grad_key * scale, real)
    tl.store(grad_values + cells, grad_value, real)


def _descriptor(heads: Tensor, work: Pass) -> Any:
    return TensorDescriptor.from_tensor(heads.flatten(1), [work.tile.other, rounded_up(heads.shape[2], 16)])


def _shared_arguments(heads: QKV, params: AttentionParams, work: Pass) -> dict[str, Any]:
    (tokens, count, head_dim), tile = heads.queries.shape, work.tile
    tables = {"blocks": work.blocks, "links": work.links, "tokens": tokens}
    sizes = {"HEADS": count, "GROUP": count // heads.keys.shape[1], "DIM": head_dim, "WIDTH": rounded_up(head_dim, 16)}
    tuning = {"OWN": tile.own, "OTHER": tile.other, "num_warps": tile.warps, "num_stages": tile.stages}
    return tables | params._asdict() | sizes | tuning | {"maxnreg": tile.registers}


def _over_queries(
    kernel: Any, heads: QKV, params: AttentionParams, work: Pass, *tensors: Tensor, **strides: int
) -> None:
    queries, keys, values = heads
    kernel[(len(work.blocks) * queries.shape[1] // work.tile.pack,)](
        queries,
        _descriptor(keys, work),
        _descriptor(values, work),
        *tensors,
        QUERY_STRIDE=queries.stride(0),
        PACK=work.tile.pack,
        **strides,
        **_shared_arguments(heads, params, work),
    )


def attend(heads: QKV, params: AttentionParams, work: Pass) -> tuple[Tensor, Tensor]:
    outputs = heads.queries.new_empty(heads.queries.shape)
    logsumexp = outputs.new_empty(outputs.shape[1], len(outputs), dtype=torch.float32)
    _over_queries(_attend, heads, params, work, outputs, logsumexp)
    return outputs, logsumexp.T


def attend_backward(
    heads: QKV,
    params: AttentionParams,
    works: tuple[Pass, Pass],
    outputs: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
    grads: QKV,
) -> None:
    logsumexp, (of_queries, of_keys) = logsumexp.T.contiguous(), works
    deltas = torch.empty_like(logsumexp)
    tensors = outputs, logsumexp, grad, deltas, grads.queries
    _over_queries(_attend_query_gradient, heads, params, of_queries, *tensors, GRAD_STRIDE=grads.queries.stride(0))
    (tokens, num_kv_heads, head_dim), parts = heads.keys.shape, of_keys.tile.parts
    targets = grads[1:] if parts == 1 else grad.new_empty(2, tokens, num_kv_heads * parts, head_dim).unbind()
    _attend_key_gradient[(len(of_keys.blocks) * num_kv_heads * parts,)](
        _descriptor(heads.queries, of_keys),
        heads.keys,
        heads.values,
        logsumexp,
        _descriptor(grad, of_keys),
        deltas,
        *targets,
        KEY_STRIDE=heads.keys.stride(0),
        VALUE_STRIDE=heads.values.stride(0),
        GRAD_STRIDE=targets[0].stride(0),
        PARTS=parts,
        **_shared_arguments(heads, params, of_keys) | {"GROUP": grad.shape[1] // (num_kv_heads * parts)},
    )
    for total, each in zip(grads[1:], targets, strict=True) if parts > 1 else ():
        torch.sum(each.unflatten(1, (num_kv_heads, parts)), 2, out=total)
