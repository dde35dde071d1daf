"""Gated DeltaNet's decoding step. It takes as long as reading and writing the states does.

The convolution is a launch of its own, since several programs of the second kernel read each key head.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.delta.contract import DeltaSizes
from packtrain.ops.delta.step import DecayWeights, state_size
from packtrain.ops.movable import Movable
from packtrain.ops.triton.delta import KEY_DIM, VALUE_DIM, VALUE_HEADS, qkv_start, state_cells
from packtrain.ops.triton.delta_conv import activate, head_sizes, own_head

_BAND, _WARPS = 32, 4  # the columns of a state that one program holds


@triton.jit
def _own_state(cache: "Any", row: tl.tensor, STATE: tl.constexpr) -> tl.tensor:
    anchor, shift, slots = cache
    return anchor + tl.multiple_of(tl.load(shift), 4) + tl.load(slots + row).to(tl.int64) * STATE


@triton.jit
def _softplus(values: tl.tensor) -> tl.tensor:
    """Far below 0, `log(1 + x)` would round x away, and a large rate makes that count."""
    small = tl.exp(-tl.abs(values))
    return tl.maximum(values, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small)
    )


@triton.jit(do_not_specialize_on_alignment=["shift"])
def _conv_step(
    inputs: tl.tensor,
    weight: tl.tensor,
    anchor: tl.tensor,
    shift: tl.tensor,
    slots: tl.tensor,
    qkv: tl.tensor,
    STATE: tl.constexpr,
    HISTORY: tl.constexpr,
    SIZES: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The convolution's inputs start at `HISTORY` in a state, and move up by one token."""
    row, head, channels, inside = own_head(SIZES, WIDTH)
    history = _own_state((anchor, shift, slots), row, STATE) + HISTORY + channels
    mixed = 0.0
    window: "Any" = ()
    for tap in tl.static_range(TAPS):
        cells = inputs + row * STRIDE + channels if tap == TAPS - 1 else history + tap * CHANNELS
        window += (tl.load(cells, inside, 0.0).to(tl.float32),)
        mixed += window[tap] * tl.load(weight + channels * TAPS + tap, inside, 0.0).to(tl.float32)
    tl.store(qkv + row * CHANNELS + channels, activate(mixed, head, SIZES), inside)
    tl.debug_barrier()  # another thread may still be reading these
    for tap in tl.static_range(TAPS - 1):
        tl.store(history + tap * CHANNELS, window[tap + 1], inside)


@triton.jit(do_not_specialize_on_alignment=["shift"])
def _delta_step(
    qkv: tl.tensor,
    gates: tl.tensor,
    weights: "Any",
    anchor: tl.tensor,
    shift: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    STATE: tl.constexpr,
    SIZES: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    band, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    dims, columns = tl.arange(0, KEY_WIDTH), band * BAND + tl.arange(0, BAND)
    in_keys, in_values = dims < SIZES[KEY_DIM], columns < SIZES[VALUE_DIM]
    cells = _own_state((anchor, shift, slots), row, STATE) + state_cells(0, head, dims, columns, SIZES)
    state = tl.load(cells, in_keys[:, None] & in_values[None, :], 0.0)
    qkv += row * CHANNELS
    query = tl.load(qkv + qkv_start(0, head, SIZES) + dims, in_keys, 0.0).to(tl.float32)
    key = tl.load(qkv + qkv_start(1, head, SIZES) + dims, in_keys, 0.0).to(tl.float32)
    value = tl.load(qkv + qkv_start(2, head, SIZES) + columns, in_values, 0.0).to(tl.float32)
    gates += row * GATE_STRIDE + head
    rate, bias = tl.exp(tl.load(weights[0] + head).to(tl.float32)), tl.load(weights[1] + head).to(tl.float32)
    state *= tl.exp(-rate * _softplus(tl.load(gates + SIZES[VALUE_HEADS]).to(tl.float32) + bias))
    update = tl.sigmoid(tl.load(gates).to(tl.float32)) * (value - tl.sum(key[:, None] * state, 0))
    state += key[:, None] * update[None, :]
    tl.store(cells, state, in_keys[:, None] & in_values[None, :])
    output = tl.sum(query[:, None] * state, 0)
    tl.store(outputs + (row * SIZES[VALUE_HEADS] + head) * SIZES[VALUE_DIM] + columns, output, in_values)


def delta_step(
    inputs: Tensor,
    gates: Tensor,
    conv_weight: Tensor,
    weights: DecayWeights,
    states: Movable,
    slots: Tensor,
    sizes: DeltaSizes,
) -> Tensor:
    (heads, common), rows = head_sizes(inputs, conv_weight, sizes), len(inputs)
    cache, size = (states.anchor, states.shift, slots), state_size(sizes, conv_weight.shape[1])
    qkv = inputs.new_empty(inputs.shape)
    _conv_step[(rows * heads,)](
        inputs, conv_weight, *cache, qkv, size, math.prod(sizes.state_shape), num_warps=1, **common
    )
    outputs = inputs.new_empty(rows, sizes.num_value_heads, sizes.value_dim)
    tile = rounded_up(sizes.key_dim, 1), _BAND
    grid = -(-sizes.value_dim // _BAND), sizes.num_value_heads, rows
    strides = qkv.stride(0), gates.stride(0)
    _delta_step[grid](
        qkv, gates, tuple(weights), *cache, outputs, size, tuple(sizes), *strides, *tile, num_warps=_WARPS
    )
    return outputs
