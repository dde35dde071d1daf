"""A program takes the query heads that share one key head, over a part of one sequence's keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads, Scoring, rounded_up
from packtrain.kernels.attention.paged import PAGE, Paged
from packtrain.kernels.triton.attention import scores_of

_TILE_CELLS, _WARPS, _STAGES = 8192, 2, 2
_PROGRAMS = 2  # for each multiprocessor; with fewer sequences than make up that many, their keys are split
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
    outputs: tl.tensor,
    weights: "tl.tensor | None",
    table_width: tl.tensor,
    scale: tl.tensor,
    window: "tl.tensor | None",
    softcap: "tl.tensor | None",
    STRIDES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The first part also attends to the new key and value, and stores them. `weights` are in base 2."""
    head, row, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, WIDTH)
    heads, inside = head * GROUP + lanes, columns < DIM
    is_query = (lanes < GROUP)[:, None] & inside[None, :]
    query = tl.load(queries + row * STRIDES[0] + heads[:, None] * DIM + columns[None, :], is_query, 0.0)
    key = tl.load(keys + row * STRIDES[1] + head * DIM + columns, inside, 0.0)
    value = tl.load(values + row * STRIDES[2] + head * DIM + columns, inside, 0.0)

    position, table = tl.load(positions + row).to(tl.int32), table + row * table_width
    pages = anchor + tl.multiple_of(tl.load(shift), 8) + head * PAGE * DIM
    to_values: tl.constexpr = KEY_HEADS * PAGE * DIM
    newest = tl.load(table + position // PAGE)
    gain = scores_of(tl.zeros((1,), tl.float32), scale, softcap)[1]
    peak, total = tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, WIDTH), tl.float32)

    first = 0 if window is None else tl.maximum(position - window + 1, 0)
    share = tl.cdiv(position - first, parts * TILE) * TILE
    stop = tl.minimum(first + (part + 1) * share, position)
    for start in range(first + part * share, stop, TILE):
        seen = start + tl.arange(0, TILE)
        numbers = tl.load(table + seen // PAGE, seen < stop, 0)
        cells = pages + (numbers * (2 * to_values) + seen % PAGE * DIM)[:, None] + columns[None, :]
        is_real = (seen < stop)[:, None] & inside[None, :]
        old_keys, old_values = tl.load(cells, is_real, 0.0), tl.load(cells + to_values, is_real, 0.0)
        scores = scores_of(tl.dot(query, old_keys.T), scale, softcap)[0]
        scores = tl.where((seen < stop)[None, :], scores * gain, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fading + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(old_values.dtype), old_values, mixed * fading[:, None])

    if part == 0:
        own = gain * scores_of(tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1), scale, softcap)[0]
        highest = tl.maximum(peak, own)
        own, faded = tl.exp2(own - highest), tl.exp2(peak - highest)
        peak, total = highest, total * faded + own
        mixed = mixed * faded[:, None] + own[:, None] * value.to(tl.float32)[None, :]
        place = pages + newest * (2 * to_values) + position % PAGE * DIM + columns
        tl.store(place, key, inside)
        tl.store(place + to_values, value, inside)

    slots = (row * KEY_HEADS * GROUP + heads) * parts + part
    total = tl.maximum(total, 1e-30)  # a part may have no keys
    tl.store(outputs + slots[:, None] * DIM + columns[None, :], mixed / total[:, None], is_query)
    if weights is not None:
        tl.store(weights + slots, peak + tl.log2(total), lanes < GROUP)


@triton.jit
def _join_parts(
    parts: tl.tensor, weights: tl.tensor, outputs: tl.tensor, PARTS: tl.constexpr, DIM: tl.constexpr
) -> None:
    slots, columns = tl.program_id(0) * PARTS + tl.arange(0, PARTS), tl.arange(0, triton.next_power_of_2(DIM))
    shares = tl.load(weights + slots)
    shares = tl.exp2(shares - tl.max(shares))
    values = tl.load(parts + slots[:, None] * DIM + columns[None, :], (columns < DIM)[None, :], 0.0)
    mixed = tl.sum(values * shares[:, None], 0) / tl.sum(shares)
    tl.store(outputs + tl.program_id(0) * DIM + columns, mixed, columns < DIM)


def attend(plan: Paged, heads: Heads, scoring: Scoring) -> Tensor:
    (rows, count, head_dim), key_heads, width = heads.queries.shape, heads.keys.shape[1], plan.table.shape[1]
    padded = rounded_up(head_dim, 16)
    tile = min(_TILE_CELLS // padded, 64)
    wanted = -(-_PROGRAMS * backend.card(plan.anchor.device).multiprocessors // (rows * key_heads))
    parts = rounded_up(min(wanted, _MOST_PARTS, -(-width * PAGE // tile)), 1)
    outputs = partials = heads.queries.new_empty(rows, count, head_dim)
    weights = None
    if parts > 1:
        partials = outputs.new_empty(rows, count, parts, head_dim, dtype=torch.float32)
        weights = partials.new_empty(rows, count, parts)
    _attend_to_pages[key_heads, rows, parts](
        *heads,
        *plan[1:],
        partials,
        weights,
        plan.table.stride(0),
        *scoring,
        STRIDES=tuple(each.stride(0) for each in heads),
        KEY_HEADS=key_heads,
        GROUP=count // key_heads,
        DIM=head_dim,
        LANES=rounded_up(count // key_heads, 16),
        WIDTH=padded,
        PAGE=PAGE,
        TILE=tile,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    if weights is not None:
        _join_parts[(rows * count,)](partials, weights, outputs, parts, head_dim)
    return outputs
