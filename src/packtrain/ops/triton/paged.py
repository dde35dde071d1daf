"""Paged attention for decoding, with split-KV: a program takes one KV head's queries over part of a sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV, WIDEST_FLASH_HEAD, AttentionParams, rounded_up
from packtrain.ops.attention.paged import PAGE, Paged
from packtrain.ops.triton.attention import scores_of
from packtrain.ops.triton.early_launch import early_launch, wait_for_inputs
from packtrain.ops.triton.rows import LOG2_E

_TILE_CELLS, _WARPS, _STAGES = 8192, 2, 2
_WIDE_WARPS = 4  # with two, the accumulator of a head of 512 spills
_PROGRAMS = 2  # wanted for each SM; if there are too few sequences for that, their keys are split
_MOST_PARTS = 32


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["shift"])
def _attend_to_pages(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    anchor: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    sinks: "tl.tensor | None",
    outputs: tl.tensor,
    lse: "tl.tensor | None",
    table_width: tl.tensor,
    scale: tl.tensor,
    window: "tl.tensor | None",
    softcap: "tl.tensor | None",
    STRIDES: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The first part also attends to the sinks and the new token, which it writes to the cache. `lse` is in base 2."""
    wait_for_inputs(EARLY)
    head, row, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, WIDTH)
    heads, inside = head * GROUP + lanes, columns < DIM
    is_query = (lanes < GROUP)[:, None] & inside[None, :]
    query = tl.load(queries + row * STRIDES[0] + heads[:, None] * DIM + columns[None, :], is_query, 0.0)
    key = tl.load(keys + row * STRIDES[1] + head * DIM + columns, inside, 0.0)
    value = tl.load(values + row * STRIDES[2] + head * DIM + columns, inside, 0.0)

    position, table = tl.load(positions + row).to(tl.int32), table + row * table_width
    pages = anchor + tl.multiple_of(tl.load(shift), 8) + head * PAGE * DIM
    to_values: tl.constexpr = NUM_KV_HEADS * PAGE * DIM
    newest = tl.load(table + position // PAGE)
    qk_scale = scores_of(tl.zeros((1,), tl.float32), scale, softcap)[1]
    row_max, row_sum = tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32)
    acc = tl.zeros((LANES, WIDTH), tl.float32)

    first = 0 if window is None else tl.maximum(position - window + 1, 0)
    part_size = tl.cdiv(position - first, parts * TILE) * TILE
    stop = tl.minimum(first + (part + 1) * part_size, position)
    for start in range(first + part * part_size, stop, TILE):
        seen = start + tl.arange(0, TILE)
        numbers = tl.load(table + seen // PAGE, seen < stop, 0)
        cells = pages + (numbers * (2 * to_values) + seen % PAGE * DIM)[:, None] + columns[None, :]
        is_real = (seen < stop)[:, None] & inside[None, :]
        old_keys, old_values = tl.load(cells, is_real, 0.0), tl.load(cells + to_values, is_real, 0.0)
        scores = scores_of(tl.dot(query, old_keys.T), scale, softcap)[0]
        scores = tl.where((seen < stop)[None, :], scores * qk_scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(probs, 1)
        acc = tl.dot(probs.to(old_values.dtype), old_values, acc * decay[:, None])

    if part == 0:
        own = qk_scale * scores_of(tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1), scale, softcap)[0]
        highest = tl.maximum(row_max, own)
        if sinks is not None:
            sink = tl.load(sinks + heads, lanes < GROUP, 0.0).to(tl.float32) * LOG2_E
            highest = tl.maximum(highest, sink)
        own, faded = tl.exp2(own - highest), tl.exp2(row_max - highest)
        row_max, row_sum = highest, row_sum * faded + own
        if sinks is not None:
            row_sum += tl.exp2(sink - highest)
        acc = acc * faded[:, None] + own[:, None] * value.to(tl.float32)[None, :]
        place = pages + newest * (2 * to_values) + position % PAGE * DIM + columns
        tl.store(place, key, inside)
        tl.store(place + to_values, value, inside)

    slots = (row * NUM_KV_HEADS * GROUP + heads) * parts + part
    row_sum = tl.maximum(row_sum, 1e-30)  # a part may have no keys
    tl.store(outputs + slots[:, None] * DIM + columns[None, :], acc / row_sum[:, None], is_query)
    if lse is not None:
        tl.store(lse + slots, row_max + tl.log2(row_sum), lanes < GROUP)


@triton.jit
def _join_parts(
    parts: tl.tensor, lse: tl.tensor, outputs: tl.tensor, PARTS: tl.constexpr, DIM: tl.constexpr, EARLY: tl.constexpr
) -> None:
    wait_for_inputs(EARLY)
    slots, columns = tl.program_id(0) * PARTS + tl.arange(0, PARTS), tl.arange(0, triton.next_power_of_2(DIM))
    shares = tl.load(lse + slots)
    shares = tl.exp2(shares - tl.max(shares))
    values = tl.load(parts + slots[:, None] * DIM + columns[None, :], (columns < DIM)[None, :], 0.0)
    mixed = tl.sum(values * shares[:, None], 0) / tl.sum(shares)
    tl.store(outputs + tl.program_id(0) * DIM + columns, mixed, columns < DIM)


def attend(plan: Paged, heads: QKV, params: AttentionParams, sinks: Tensor | None) -> Tensor:
    (rows, count, head_dim), num_kv_heads, width = heads.queries.shape, heads.keys.shape[1], plan.table.shape[1]
    padded = rounded_up(head_dim, 16)
    tile = min(_TILE_CELLS // padded, 64)
    wanted = -(-_PROGRAMS * backend.gpu_properties(plan.anchor.device).multiprocessors // (rows * num_kv_heads))
    parts = rounded_up(min(wanted, _MOST_PARTS, -(-width * PAGE // tile)), 1)
    outputs = partials = heads.queries.new_empty(rows, count, head_dim)
    lse = None
    if parts > 1:
        partials = outputs.new_empty(rows, count, parts, head_dim, dtype=torch.float32)
        lse = partials.new_empty(rows, count, parts)
    _attend_to_pages[num_kv_heads, rows, parts](
        *heads,
        *plan[1:],
        sinks,
        partials,
        lse,
        plan.table.stride(0),
        *params,
        STRIDES=tuple(each.stride(0) for each in heads),
        NUM_KV_HEADS=num_kv_heads,
        GROUP=count // num_kv_heads,
        DIM=head_dim,
        LANES=rounded_up(count // num_kv_heads, 16),
        WIDTH=padded,
        PAGE=PAGE,
        TILE=tile,
        num_warps=_WARPS if head_dim <= WIDEST_FLASH_HEAD else _WIDE_WARPS,
        num_stages=_STAGES,
        **early_launch(outputs),
    )
    if lse is not None:
        _join_parts[(rows * count,)](partials, lse, outputs, parts, head_dim, **early_launch(outputs))
    return outputs
