from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
_GELU_GAIN = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)


@triton.jit
def _opening(gate: tl.tensor, GELU: tl.constexpr) -> Any:
    """Both activations are `gate * sigmoid(u)`. Returns the sigmoid, and the slope of `u`."""
    if GELU:
        bend = 0.044715 * gate * gate
        argument, slope = _GELU_GAIN * gate * (1 + bend), _GELU_GAIN * (1 + 3 * bend)
    else:
        argument, slope = gate, 1.0
    return tl.sigmoid(argument), slope


@triton.jit
def _gated_forward(
    gate_up: tl.tensor, product: tl.tensor, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = index // blocks, index % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    opening, _ = _opening(gate, GELU)
    tl.store(product + row * WIDTH + columns, gate * opening * up, inside)


@triton.jit
def _gated_backward(
    gate_up: tl.tensor,
    grad_product: tl.tensor,
    GELU: tl.constexpr,
    REMAKE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = index // blocks, index % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = row * 2 * WIDTH + columns
    gate = tl.load(gate_up + offsets, inside).to(tl.float32)
    up = tl.load(gate_up + offsets + WIDTH, inside).to(tl.float32)
    grad = tl.load(grad_product + row * WIDTH + columns, inside).to(tl.float32)
    opening, slope = _opening(gate, GELU)
    tl.store(gate_up + offsets, grad * up * opening * (1 + gate * (1 - opening) * slope), inside)
    tl.store(gate_up + offsets + WIDTH, grad * gate * opening, inside)
    if REMAKE:
        tl.store(grad_product + row * WIDTH + columns, gate * opening * up, inside)


def _grid(rows: int, width: int) -> tuple[int]:
    return (rows * -(-width // _BLOCK),)


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    product = gate_up.new_empty(rows, width)
    _gated_forward[_grid(rows, width)](gate_up, product, gelu, width, _BLOCK)
    return product


def gated_backward_(gate_up: Tensor, grad: Tensor, gelu: bool, remake: bool) -> None:
    _gated_backward[_grid(*grad.shape)](gate_up, grad, gelu, remake, grad.shape[1], _BLOCK)
