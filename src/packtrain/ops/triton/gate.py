"""A program takes a few whole rows. A row is one head of a token."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.gate import GateActivation
from packtrain.ops.triton.gated import activated, gate_gradients
from packtrain.ops.triton.rows import head_cells, last_first, with_dense_heads

_CELLS = 1024


@triton.jit
def _tile(num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> Any:
    rows = last_first() * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def _gate_forward(
    values: tl.tensor,
    gates: tl.tensor,
    outputs: tl.tensor,
    num_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, inside = _tile(num_rows, WIDTH, ROWS)
    value = tl.load(values + head_cells(rows, HEADS, VALUE_STRIDES) + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + head_cells(rows, HEADS, GATE_STRIDES) + columns, inside, 0.0).to(tl.float32)
    gated = value * tl.sigmoid(gate) if ACTIVATION == "sigmoid" else activated(gate, value, ACTIVATION == "gelu_tanh")
    tl.store(outputs + rows * WIDTH + columns, gated, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _gate_backward(
    values: tl.tensor,
    gates: tl.tensor,
    grad_outputs: tl.tensor,
    grad_values: tl.tensor,
    grad_gates: tl.tensor,
    num_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, inside = _tile(num_rows, WIDTH, ROWS)
    value = tl.load(values + head_cells(rows, HEADS, VALUE_STRIDES) + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + head_cells(rows, HEADS, GATE_STRIDES) + columns, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_outputs + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "sigmoid":
        sigmoid = tl.sigmoid(gate)
        grad_gate, grad_value = grad * value * sigmoid * (1 - sigmoid), grad * sigmoid
    else:
        grad_gate, grad_value = gate_gradients(gate, value, grad, ACTIVATION == "gelu_tanh")
    tl.store(grad_values + rows * WIDTH + columns, grad_value, inside)
    tl.store(grad_gates + rows * WIDTH + columns, grad_gate, inside)


def _launch(kernel: Any, values: Tensor, gates: Tensor, activation: GateActivation, *dense: Tensor) -> None:
    values, gates = with_dense_heads(values), with_dense_heads(gates)
    tokens, heads, width = values.shape
    rows = max(_CELLS // triton.next_power_of_2(width), 1)
    strides = values.stride()[:2], gates.stride()[:2]
    kernel[(-(-tokens * heads // rows),)](
        values, gates, *dense, tokens * heads, activation, *strides, heads, width, rows
    )


def gate_forward(values: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
    outputs = values.new_empty(values.shape)
    _launch(_gate_forward, values, gates, activation, outputs)
    return outputs


def gate_backward(values: Tensor, gates: Tensor, grad: Tensor, activation: GateActivation) -> tuple[Tensor, Tensor]:
    grad_values, grad_gates = values.new_empty(values.shape), gates.new_empty(gates.shape)
    _launch(_gate_backward, values, gates, activation, grad.contiguous(), grad_values, grad_gates)
    return grad_values, grad_gates
