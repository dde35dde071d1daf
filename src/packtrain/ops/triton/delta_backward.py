"""The delta rule's backward kernels, in the terms of `ops/delta/__init__.py`.

Only the state's gradient passes from chunk to chunk, in a reverse scan. All else is found for all chunks at once: first
the gradients of the two matrices over pairs of tokens, and from those the queries' and keys'. Since (I + A) @ updates =
errors, A's gradient is `-grad_errors @ updates.T`, and the inversion needs no backward pass of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.delta.contract import Chunks, DeltaInputs
from packtrain.ops.delta.tree import TreeDelta
from packtrain.ops.triton.delta import (
    CHUNK,
    KEY_DIM,
    KEY_HEADS,
    VALUE_DIM,
    VALUE_HEADS,
    band_of,
    cells_by_head,
    decay_between,
    gates_of,
    launch_sizes,
    own_walk,
    qkv_cells,
    replay,
    scan,
    state_cells,
    width_of,
)


@triton.jit
def _scan_state_gradients(
    inputs: "Any",
    saved: "Any",
    spans: tl.tensor,
    walks: tl.tensor,
    forks: tl.tensor,
    grad_outputs: tl.tensor,
    grad_states: tl.tensor,
    grad_errors: tl.tensor,
    SIZES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`grad_states` are those of the state after each chunk. `forks` holds that of the state before each span."""
    qkv, _, beta = inputs
    inverses, cumulative_decay = saved
    HEADS: tl.constexpr = SIZES[VALUE_HEADS]
    dtype: tl.constexpr = qkv.dtype.element_ty
    first_span, stop_span, head, columns = own_walk(walks, SIZES, BAND)
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH)
    in_state = (dims < SIZES[KEY_DIM])[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
    for done in range(stop_span - first_span):
        span = stop_span - 1 - done
        entry = spans + 6 * span
        first, stop, first_chunk, child = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 4)
        grad_state = tl.zeros((KEY_WIDTH, BAND), tl.float32)
        while child >= 0:
            grad_state += tl.load(forks + state_cells(child, head, dims, columns, SIZES), in_state, 0.0)
            child = tl.load(spans + 6 * child + 5)
        count = tl.cdiv(stop - first, CHUNK)
        for step in tl.range(count, num_stages=STAGES):
            chunk = count - 1 - step
            rows = first + chunk * CHUNK + lanes
            in_keys = (rows < stop)[:, None] & (dims < SIZES[KEY_DIM])[None, :]
            in_values = (rows < stop)[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
            strength, cumulative, last = gates_of(beta, cumulative_decay, first + chunk * CHUNK, stop, head, HEADS)
            queries = tl.load(qkv + qkv_cells(rows, 0, head, dims, SIZES), in_keys, 0.0)
            keys = tl.load(qkv + qkv_cells(rows, 1, head, dims, SIZES), in_keys, 0.0)
            inverse = tl.load(inverses + cells_by_head(rows, head, lanes, HEADS, CHUNK), (rows < stop)[:, None], 0.0)
            cells = cells_by_head(rows, head, columns, HEADS, SIZES[VALUE_DIM])
            grad = tl.load(grad_outputs + cells, in_values, 0.0)
            rounded, decay = grad_state.to(dtype), tl.exp(cumulative)[:, None]
            tl.store(grad_states + state_cells(first_chunk + chunk, head, dims, columns, SIZES), rounded, in_state)
            scores = (tl.dot(keys, queries.T) * decay_between(cumulative, TRANSPOSED=True)).to(dtype)
            grad_updates = tl.dot(scores, grad, tl.exp(last - cumulative)[:, None] * tl.dot(keys, rounded))
            grad_error = tl.dot(inverse.T, grad_updates.to(dtype), grad_updates)
            tl.store(grad_errors + cells, grad_error, in_values)
            grad_state = tl.dot(queries.T, (decay * grad.to(tl.float32)).to(dtype), tl.exp(last) * grad_state)
            grad_state = tl.dot(keys.T, (-strength[:, None] * decay * grad_error).to(dtype), grad_state)
        has_parent = tl.load(entry + 3) >= 0
        tl.store(forks + state_cells(span, head, dims, columns, SIZES), grad_state, in_state & has_parent)
        tl.debug_barrier()  # the next span may read this gradient


@triton.jit
def _pair_gradients(
    inputs: "Any",
    cumulative_decay: tl.tensor,
    chunks: tl.tensor,
    by_value: "Any",
    grad_pairs: "Any",
    grad_qkv: tl.tensor,
    grad_gates: "Any",
    SIZES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Writes the gradients of `queries @ keys.T`, of `keys @ keys.T` and of the values, and the gates' first term."""
    qkv, _, beta = inputs
    updates, grad_errors, grad_outputs = by_value
    HEADS: tl.constexpr = SIZES[VALUE_HEADS]
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, stop = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if first == stop:
        return
    lanes, dims, columns = tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    rows = first + lanes
    in_keys = (rows < stop)[:, None] & (dims < SIZES[KEY_DIM])[None, :]
    in_values = (rows < stop)[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
    strength, cumulative, _last = gates_of(beta, cumulative_decay, first, stop, head, HEADS)
    cells = cells_by_head(rows, head, columns, HEADS, SIZES[VALUE_DIM])
    value_cells = qkv_cells(rows, 2, head, columns, SIZES)
    grad_error = tl.load(grad_errors + cells, in_values, 0.0)
    tl.store(grad_qkv + value_cells, strength[:, None] * grad_error.to(tl.float32), in_values)
    grad_beta = tl.sum(grad_error.to(tl.float32) * tl.load(qkv + value_cells, in_values, 0.0).to(tl.float32), 1)

    update = tl.load(updates + cells, in_values, 0.0)
    keys = tl.load(qkv + qkv_cells(rows, 1, head, dims, SIZES), in_keys, 0.0)
    between, is_earlier = decay_between(cumulative), lanes[:, None] > lanes[None, :]
    pair_cells = cells_by_head(rows, head, lanes, HEADS, CHUNK)
    grad_overlaps = tl.where(is_earlier, -between * tl.dot(grad_error, update.T), 0.0)
    tl.store(grad_pairs[1] + pair_cells, strength[:, None] * grad_overlaps, (rows < stop)[:, None])
    grad_overlaps *= tl.dot(keys, keys.T)
    grad_beta += tl.sum(grad_overlaps, 1)

    grad_scores = between * tl.dot(tl.load(grad_outputs + cells, in_values, 0.0), update.T)
    tl.store(grad_pairs[0] + pair_cells, grad_scores, (rows < stop)[:, None])
    grad_scores *= tl.dot(tl.load(qkv + qkv_cells(rows, 0, head, dims, SIZES), in_keys, 0.0), keys.T)
    # Of log(between). A token's own score has no decay, and would only cancel.
    grad_between = tl.where(is_earlier, grad_scores, 0.0) + strength[:, None] * grad_overlaps
    grad_decay = tl.cumsum(tl.sum(grad_between, 1) - tl.sum(grad_between, 0), reverse=True)
    terms = (rows * HEADS + head) * TERMS
    tl.store(grad_gates[0] + terms, grad_decay, rows < stop)
    tl.store(grad_gates[1] + terms, grad_beta, rows < stop)


@triton.jit
def _query_key_gradients(
    inputs: "Any",
    cumulative_decay: tl.tensor,
    chunks: tl.tensor,
    by_value: "Any",
    grad_pairs: "Any",
    grad_qkv: tl.tensor,
    grad_gates: "Any",
    states: tl.tensor,
    grad_states: tl.tensor,
    SIZES: tl.constexpr,
    BAND: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """A program takes a band of one key head, and sums over its value heads. Each band adds a term to the gates'."""
    qkv, _, beta = inputs
    updates, grad_errors, grad_outputs = by_value
    HEADS: tl.constexpr = SIZES[VALUE_HEADS]
    GROUP: tl.constexpr = HEADS // SIZES[KEY_HEADS]
    band, place = tl.program_id(0) % (TERMS - 1), tl.program_id(0) // (TERMS - 1)
    chunk, first_head = place // SIZES[KEY_HEADS], place % SIZES[KEY_HEADS] * GROUP
    first, stop = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if first == stop:
        return
    lanes, dims, columns = tl.arange(0, CHUNK), band * BAND + tl.arange(0, BAND), tl.arange(0, VALUE_WIDTH)
    rows = first + lanes
    in_keys = (rows < stop)[:, None] & (dims < SIZES[KEY_DIM])[None, :]
    in_values = (rows < stop)[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
    in_state = (dims < SIZES[KEY_DIM])[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
    query_cells, key_cells = qkv_cells(rows, 0, first_head, dims, SIZES), qkv_cells(rows, 1, first_head, dims, SIZES)
    queries, keys = tl.load(qkv + query_cells, in_keys, 0.0), tl.load(qkv + key_cells, in_keys, 0.0)
    grad_queries, grad_keys = tl.zeros((CHUNK, BAND), tl.float32), tl.zeros((CHUNK, BAND), tl.float32)
    for member in tl.static_range(GROUP):  # as a loop it spills more registers
        head = first_head + member
        strength, cumulative, last = gates_of(beta, cumulative_decay, first, stop, head, HEADS)
        decay, cells = tl.exp(cumulative), cells_by_head(rows, head, columns, HEADS, SIZES[VALUE_DIM])
        in_chunk = state_cells(chunk, head, dims, columns, SIZES)
        state, grad_state = tl.load(states + in_chunk, in_state, 0.0), tl.load(grad_states + in_chunk, in_state, 0.0)
        through_state = tl.exp(last) * tl.sum(state.to(tl.float32) * grad_state.to(tl.float32))

        term = decay[:, None] * tl.dot(tl.load(grad_outputs + cells, in_values, 0.0), state.T)
        grad_queries += term
        grad_cumulative = tl.sum(term * queries.to(tl.float32), 1)

        term = -decay[:, None] * tl.dot(tl.load(grad_errors + cells, in_values, 0.0), state.T)
        grad_keys += strength[:, None] * term
        grad_beta = tl.sum(term * keys.to(tl.float32), 1)
        grad_cumulative += strength * grad_beta

        term = tl.exp(last - cumulative)[:, None] * tl.dot(tl.load(updates + cells, in_values, 0.0), grad_state.T)
        grad_keys += term
        written = tl.sum(term * keys.to(tl.float32), 1)  # which the tokens after each decay
        grad_decay = tl.cumsum(grad_cumulative, reverse=True) + (tl.cumsum(written) - written) + through_state
        terms = (rows * HEADS + head) * TERMS + 1 + band
        tl.store(grad_gates[0] + terms, grad_decay, rows < stop)
        tl.store(grad_gates[1] + terms, grad_beta, rows < stop)

        pair_cells = cells_by_head(rows, head, lanes, HEADS, CHUNK)
        grad_scores = tl.load(grad_pairs[0] + pair_cells, (rows < stop)[:, None], 0.0)
        grad_queries = tl.dot(grad_scores, keys, grad_queries)
        grad_keys = tl.dot(grad_scores.T, queries, grad_keys)
        grad_overlaps = tl.load(grad_pairs[1] + pair_cells, (rows < stop)[:, None], 0.0)
        grad_keys = tl.dot(grad_overlaps.T, keys, tl.dot(grad_overlaps, keys, grad_keys))
    tl.store(grad_qkv + query_cells, grad_queries, in_keys)
    tl.store(grad_qkv + key_cells, grad_keys, in_keys)


def backward(plan: TreeDelta, inputs: DeltaInputs, saved: Chunks, grad: Tensor) -> DeltaInputs:
    sizes = plan.sizes
    states, updates = replay(plan, inputs, saved)
    grad_states, grad_errors = torch.empty_like(states), torch.empty_like(updates)
    scan(
        _scan_state_gradients, plan, plan.walks.unbind()[::-1], inputs, saved, grad, grad_states, grad_errors, stages=1
    )

    band = band_of(sizes.key_dim, grad.device)
    bands = -(-sizes.key_dim // band)
    grad_qkv = torch.empty_like(inputs.qkv)
    grad_pairs = torch.empty_like(saved.inverses), torch.empty_like(saved.inverses)
    grad_gates = tuple(each.new_empty(*each.shape, 1 + bands) for each in inputs[1:])
    by_value = updates, grad_errors, grad
    tensors = tuple(inputs), saved.cumulative_decay, plan.chunks, by_value, grad_pairs, grad_qkv, grad_gates
    common = {"VALUE_WIDTH": width_of(sizes.value_dim, grad.device), "TERMS": 1 + bands}
    _pair_gradients[(len(plan.chunks) * sizes.num_value_heads,)](*tensors, **launch_sizes(sizes, grad.device), **common)
    grid = (len(plan.chunks) * sizes.num_key_heads * bands,)
    _query_key_gradients[grid](*tensors, states, grad_states, tuple(sizes), band, **common)
    return DeltaInputs(grad_qkv, grad_gates[0].sum(2), grad_gates[1].sum(2))
