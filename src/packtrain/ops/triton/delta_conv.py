"""The convolution before the delta rule. A tile is [rows, one head], so that it can take the head's norm.

The neighbouring rows come from the cache. Here the weight is [taps, channels].
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.conv import ConvPlan
from packtrain.ops.delta.contract import DeltaSizes
from packtrain.ops.delta.conv import NORM_EPS
from packtrain.ops.triton.delta import KEY_DIM, KEY_HEADS, VALUE_DIM, VALUE_HEADS
from packtrain.ops.triton.rows import sigmoid_of

_EPS = tl.constexpr(NORM_EPS)
_CELLS = 1024  # of a tile: 8 for each thread, so that no two threads hold one cell and working in place is safe
_PROGRAMS = 8  # for each multiprocessor, where each must sum the weight's gradient over many tiles


@triton.jit
def own_head(SIZES: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """The program's place among those of its head, the head, its channels as [1, WIDTH], and which of them exist."""
    heads: tl.constexpr = 2 * SIZES[KEY_HEADS] + SIZES[VALUE_HEADS]
    head, lanes = tl.program_id(0) % heads, tl.arange(0, WIDTH)[None, :]
    if SIZES[KEY_DIM] == SIZES[VALUE_DIM]:
        first, size = head * SIZES[KEY_DIM], SIZES[KEY_DIM]
    else:
        first = head * SIZES[KEY_DIM] + tl.maximum(head - 2 * SIZES[KEY_HEADS], 0) * (SIZES[VALUE_DIM] - SIZES[KEY_DIM])
        size = tl.where(head < 2 * SIZES[KEY_HEADS], SIZES[KEY_DIM], SIZES[VALUE_DIM])
    return tl.program_id(0) // heads, head, first + lanes, lanes < size


@triton.jit
def _inverse_norm(activated: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> Any:
    """One over each row's length, and the length that the row is to have."""
    length = tl.where(head < SIZES[KEY_HEADS], SIZES[KEY_DIM] ** -0.5, 1.0)
    return tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + _EPS), length


@triton.jit
def activate(mixed: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    activated = mixed * sigmoid_of(mixed)
    inverse, length = _inverse_norm(activated, head, SIZES)
    return activated * tl.where(head < 2 * SIZES[KEY_HEADS], inverse * length, 1.0)


@triton.jit
def _taps(weight: tl.tensor, channels: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr) -> Any:
    """A tuple of a [1, WIDTH] for each tap."""
    taps: "Any" = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + tap * CHANNELS + channels, inside, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _convolve(
    inputs: tl.tensor,
    taps: "Any",
    sources: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    is_real: tl.tensor,
    STRIDE: tl.constexpr,
) -> Any:
    """The results, and a tuple of the inputs that meet each tap. `inputs` points at the head's channels."""
    last: tl.constexpr = len(taps) - 1
    mixed = 0.0
    window: "Any" = ()
    for tap in tl.static_range(last + 1):
        source = tl.where(is_real, rows, -1) if tap == last else tl.load(sources + rows * last + tap, is_real, -1)
        window += (tl.load(inputs + source.to(tl.int64) * STRIDE, inside & (source >= 0), 0.0).to(tl.float32),)
        mixed += window[tap] * taps[tap]
    return mixed, window


@triton.jit(do_not_specialize=["num_rows"])
def _conv_qkv_forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    qkv: tl.tensor,
    num_rows: tl.tensor,
    SIZES: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index, head, channels, inside = own_head(SIZES, WIDTH)
    rows, taps = index * ROWS + tl.arange(0, ROWS)[:, None], _taps(weight, channels, inside, CHANNELS, TAPS)
    mixed, _ = _convolve(inputs + channels, taps, sources, rows, inside, rows < num_rows, STRIDE)
    tl.store(qkv + rows.to(tl.int64) * CHANNELS + channels, activate(mixed, head, SIZES), inside & (rows < num_rows))


@triton.jit(do_not_specialize=["num_rows"])
def _activate_backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    grad: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    SIZES: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turns `grad` into that of the convolution's results. `partials` gets the program's part of the weight's."""
    program, head, channels, inside = own_head(SIZES, WIDTH)
    taps = _taps(weight, channels, inside, CHANNELS, TAPS)
    grad_taps = (tl.zeros((ROWS, WIDTH), tl.float32),) * TAPS
    programs = tl.num_programs(0) // (2 * SIZES[KEY_HEADS] + SIZES[VALUE_HEADS])
    for first in range(program * ROWS, num_rows, programs * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        cells, is_real = grad + rows.to(tl.int64) * CHANNELS + channels, inside & (rows < num_rows)
        grad_activated = tl.load(cells, is_real, 0.0).to(tl.float32)
        mixed, window = _convolve(inputs + channels, taps, sources, rows, inside, rows < num_rows, STRIDE)
        sigmoid = sigmoid_of(mixed)
        if head < 2 * SIZES[KEY_HEADS]:
            inverse, length = _inverse_norm(mixed * sigmoid, head, SIZES)
            unit = mixed * sigmoid * inverse
            radial = tl.sum(grad_activated * unit, 1, keep_dims=True)
            grad_activated = inverse * length * (grad_activated - unit * radial)
        grad_mixed = grad_activated * sigmoid * (1 + mixed * (1 - sigmoid))
        tl.store(cells, grad_mixed, is_real)
        sums: "Any" = ()
        for tap in tl.static_range(TAPS):
            sums += (grad_taps[tap] + grad_mixed * window[tap],)
        grad_taps = sums
    if partials is not None:
        for tap in tl.static_range(TAPS):
            total = tl.sum(grad_taps[tap], 0, keep_dims=True)
            tl.store(partials + (program * TAPS + tap) * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _conv_input_gradient(
    grad_inputs: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    readers: tl.tensor,
    bounds: tl.tensor,
    grad_mixed: tl.tensor,
    num_rows: tl.tensor,
    SIZES: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row sums over the rows that read it. Those are the next `TAPS - 1`, unless it ends a sequence or forks."""
    index, _head, channels, inside = own_head(SIZES, WIDTH)
    lanes, taps = index * ROWS + tl.arange(0, ROWS), _taps(weight, channels, inside, CHANNELS, TAPS)
    rows, last = lanes[:, None], TAPS - 1
    is_real, cells = inside & (rows < num_rows), grad_mixed + rows.to(tl.int64) * CHANNELS + channels
    first, stop = tl.load(bounds + lanes, lanes < num_rows, 0), tl.load(bounds + lanes + 1, lanes < num_rows, 0)
    total, others = tl.load(cells, is_real, 0.0).to(tl.float32) * taps[TAPS - 1], stop - first
    for ahead in tl.static_range(1, TAPS):
        reads = tl.load(sources + (lanes + ahead) * last + last - ahead, lanes + ahead < num_rows, -1) == lanes
        total += tl.load(cells + ahead * CHANNELS, inside & reads[:, None], 0.0).to(tl.float32) * taps[TAPS - 1 - ahead]
        others -= reads.to(tl.int32)
    for step in range(tl.max(tl.where(others > 0, stop - first, 0))):  # the first rows of branches
        entry = tl.load(readers + first + step, first + step < stop, 0)
        reader, tap = entry // last, entry % last
        is_other = (first + step < stop) & (reader != lanes + last - tap)
        theirs = tl.load(
            grad_mixed + reader.to(tl.int64)[:, None] * CHANNELS + channels, inside & is_other[:, None], 0.0
        )
        total += theirs.to(tl.float32) * tl.load(weight + tap[:, None] * CHANNELS + channels, inside, 0.0).to(
            tl.float32
        )
    tl.store(grad_inputs + rows.to(tl.int64) * STRIDE + channels, total, is_real)


def head_sizes(inputs: Tensor, weight: Tensor, sizes: DeltaSizes) -> tuple[int, dict[str, Any]]:
    """The number of query, key and value heads together, and the sizes that `own_head` and its kernels need."""
    channels, taps = weight.shape
    width = rounded_up(max(sizes.key_dim, sizes.value_dim), 1)
    common = {"SIZES": tuple(sizes), "STRIDE": inputs.stride(0), "CHANNELS": channels, "TAPS": taps, "WIDTH": width}
    return 2 * sizes.num_key_heads + sizes.num_value_heads, common


def conv_qkv(inputs: Tensor, weight: Tensor, plan: ConvPlan, sizes: DeltaSizes) -> Tensor:
    (heads, common), qkv = head_sizes(inputs, weight, sizes), inputs.new_empty(inputs.shape)
    rows = 4 * _CELLS // common["WIDTH"]
    grid = (heads * -(-len(inputs) // rows),)
    _conv_qkv_forward[grid](inputs, weight.T.contiguous(), plan.sources, qkv, len(inputs), ROWS=rows, **common)
    return qkv


def conv_qkv_backward_(
    inputs: Tensor, weight: Tensor, plan: ConvPlan, sizes: DeltaSizes, grad: Tensor, grad_sum: Tensor | None
) -> None:
    (heads, common), taps, tokens = head_sizes(inputs, weight, sizes), weight.T.contiguous(), len(inputs)
    rows = _CELLS // common["WIDTH"]
    programs = min(-(-tokens // rows), -(-backend.gpu_properties(inputs.device).multiprocessors * _PROGRAMS // heads))
    partials = None if grad_sum is None else grad_sum.new_empty(programs, *taps.shape)
    _activate_backward[(heads * programs,)](inputs, taps, plan.sources, grad, partials, tokens, ROWS=rows, **common)
    if grad_sum is not None and partials is not None:
        grad_sum += partials.sum(0).T
    grid = (heads * -(-tokens // (2 * rows)),)
    _conv_input_gradient[grid](inputs, taps, *plan, grad, tokens, ROWS=2 * rows, **common)
