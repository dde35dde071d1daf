"""A row is one head of one token, and a tile has several."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.norm import NormWeight
from packtrain.ops.triton.rows import add_rows

_CELLS = 2048  # of a tile
_PROGRAMS = 4  # for each multiprocessor, where each must sum the weight's gradient over many tiles


@triton.jit
def _tile(
    index: tl.tensor,
    num_rows: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:
    """Its cells in the heads and in the gate, and which of them exist."""
    rows = (index * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    gate_cells = rows // HEADS * GATE_STRIDE + rows % HEADS * DIM + columns
    return rows * DIM + columns, gate_cells, (rows < num_rows) & (columns < DIM)


@triton.jit
def _weights(weight: tl.tensor, OFFSET: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    return tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32) + OFFSET


@triton.jit(do_not_specialize=["num_rows"])
def _gated_norm_forward(
    heads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    cells, gate_cells, inside = _tile(tl.program_id(0), num_rows, GATE_STRIDE, HEADS, DIM, ROWS)
    values = tl.load(heads + cells, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + gate_cells, inside, 0.0).to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    tl.store(outputs + cells, unit * _weights(weight, OFFSET, DIM) * gates * tl.sigmoid(gates), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _gated_norm_backward(
    heads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    weights = _weights(weight, OFFSET, DIM)
    grad_weights = tl.zeros((ROWS, weights.shape[1]), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.num_programs(0)):
        cells, gate_cells, inside = _tile(index, num_rows, GATE_STRIDE, HEADS, DIM, ROWS)
        values = tl.load(heads + cells, inside, 0.0).to(tl.float32)
        gates = tl.load(gate + gate_cells, inside, 0.0).to(tl.float32)
        grad_outputs = tl.load(grad + cells, inside, 0.0).to(tl.float32)
        scale, sigmoid = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps), tl.sigmoid(gates)
        unit = values * scale
        grad_normed = grad_outputs * gates * sigmoid
        grad_weights += grad_normed * unit
        grad_unit = grad_normed * weights
        tl.store(grad + cells, scale * (grad_unit - unit * (tl.sum(grad_unit * unit, 1, keep_dims=True) / DIM)), inside)
        tl.store(gate + gate_cells, grad_outputs * unit * weights * sigmoid * (1 + gates * (1 - sigmoid)), inside)
        tl.store(heads + cells, unit * weights * gates * sigmoid, inside)
    if partials is not None:
        columns = tl.arange(0, weights.shape[1])
        tl.store(partials + tl.program_id(0) * DIM + columns, tl.sum(grad_weights, 0), columns < DIM)


def _launch(heads: Tensor, gate: Tensor, norm: NormWeight) -> tuple[int, tuple[Any, ...]]:
    """The number of tiles, and the kernels' last arguments."""
    tokens, count, dim = heads.shape
    rows = max(_CELLS // rounded_up(dim, 1), 1)
    return -(-tokens * count // rows), (tokens * count, norm.eps, norm.offset, gate.stride(0), count, dim, rows)


def gated_norm(heads: Tensor, gate: Tensor, norm: NormWeight) -> Tensor:
    (tiles, arguments), outputs = _launch(heads, gate, norm), heads.new_empty(gate.shape)
    _gated_norm_forward[(tiles,)](heads, gate, norm.weight, outputs, *arguments)
    return outputs


def gated_norm_backward_(heads: Tensor, gate: Tensor, norm: NormWeight, grad: Tensor, grad_sum: Tensor | None) -> None:
    (programs, arguments), partials = _launch(heads, gate, norm), None
    if grad_sum is not None:
        programs = min(programs, backend.gpu_properties(heads.device).multiprocessors * _PROGRAMS)
        partials = grad_sum.new_empty(programs, len(grad_sum))
    _gated_norm_backward[(programs,)](heads, gate, norm.weight, grad, partials, *arguments)
    if grad_sum is not None and partials is not None:
        add_rows(grad_sum, partials)
