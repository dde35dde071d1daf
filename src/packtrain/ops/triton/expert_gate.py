from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.expert_gate import ClampedGate, ExpertActivation
from packtrain.ops.triton.gated import activated, gate_gradients
from packtrain.ops.triton.rows import last_first

_BLOCK = 1024
_THREADS = 128  # in a smaller block two warps would hold one element, and one could overwrite it before the other read


@triton.jit
def _load_pair(
    row: tl.tensor, first: tl.tensor, ALTERNATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    if ALTERNATE:
        columns = 2 * first + tl.arange(0, 2 * BLOCK)
        gate, up = tl.load(row + columns, columns < 2 * WIDTH, 0.0).reshape(BLOCK, 2).split()
    else:
        columns = first + tl.arange(0, BLOCK)
        gate, up = tl.load(row + columns, columns < WIDTH, 0.0), tl.load(row + WIDTH + columns, columns < WIDTH, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, SLOPE: tl.constexpr, LIMIT: tl.constexpr) -> Any:
    """The result, and its slopes in `gate` and `up`. A NaN stays one, so that the step is skipped."""
    is_open, is_inside = gate <= LIMIT, tl.abs(up) <= LIMIT
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    sigmoid = tl.sigmoid(SLOPE * gate)
    by_gate = up * sigmoid * (1 + SLOPE * gate * (1 - sigmoid))
    return up * gate * sigmoid, tl.where(is_open, by_gate, 0.0), tl.where(is_inside, gate * sigmoid, 0.0)


@triton.jit
def _expert_gate_forward(
    gate_up: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    SLOPE: tl.constexpr,  # None unless the gate is clamped
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = last_first()
    weight = tl.load(weights + tl.load(order + row))
    for first in range(0, WIDTH, BLOCK):
        gate, up = _load_pair(gate_up + row * 2 * WIDTH, first, SLOPE is not None, WIDTH, BLOCK)
        values = activated(gate, up, GELU) if SLOPE is None else _clamped(gate, up, SLOPE, LIMIT)[0]
        columns = first + tl.arange(0, BLOCK)
        tl.store(out + row * WIDTH + columns, weight * values, columns < WIDTH)


@triton.jit
def _expert_gate_backward(
    gate_up: tl.tensor,
    grad_out: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    grad_weights: tl.tensor,
    RECOMPUTE: tl.constexpr,
    GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = last_first()
    place, pair = tl.load(order + row), gate_up + row * 2 * WIDTH
    weight, terms = tl.load(weights + place), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        gate, up = _load_pair(pair, first, SLOPE is not None, WIDTH, BLOCK)
        grad = tl.load(grad_out + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        if SLOPE is None:
            values = activated(gate, up, GELU)
            grad_gate, grad_up = gate_gradients(gate, up, weight * grad, GELU)
            tl.store(pair + columns, grad_gate, columns < WIDTH)
            tl.store(pair + WIDTH + columns, grad_up, columns < WIDTH)
        else:
            values, by_gate, by_up = _clamped(gate, up, SLOPE, LIMIT)
            both = 2 * first + tl.arange(0, 2 * BLOCK)
            tl.store(pair + both, tl.interleave(weight * grad * by_gate, weight * grad * by_up), both < 2 * WIDTH)
        terms += grad * values
        if RECOMPUTE:
            tl.store(grad_out + row * WIDTH + columns, weight * values, columns < WIDTH)
    tl.store(grad_weights + place, tl.sum(terms))


def _constants(gate_up: Tensor, activation: ExpertActivation) -> tuple[Any, ...]:
    width = gate_up.shape[1] // 2
    slope, limit = map(float, activation) if isinstance(activation, ClampedGate) else (None, None)
    block = min(max(triton.next_power_of_2(width), _THREADS), _BLOCK)
    return activation == "gelu_tanh", slope, limit, width, block


def forward(gate_up: Tensor, weights: Tensor, order: Tensor, activation: ExpertActivation) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _expert_gate_forward[(len(out),)](gate_up, weights, order, out, *_constants(gate_up, activation))
    return out


def backward_(
    gate_up: Tensor, grad: Tensor, weights: Tensor, order: Tensor, activation: ExpertActivation, recompute: bool
) -> Tensor:
    grad_weights = torch.empty_like(weights)
    _expert_gate_backward[(len(grad),)](
        gate_up, grad, weights, order, grad_weights, recompute, *_constants(gate_up, activation)
    )
    return grad_weights
