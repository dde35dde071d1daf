from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.fp8 import Operand, Quantised, empty_quantised
from packtrain.ops.triton.early_launch import early_launch, wait_for_inputs
from packtrain.ops.triton.fp8 import store_scale
from packtrain.ops.triton.rows import last_first, sigmoid_of

_BLOCK, _FP8_BLOCK, _CELLS_PER_WARP = 1024, 2048, 512
_GELU_SCALE = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)


@triton.jit
def _sigmoid_and_slope(gate: tl.tensor, GELU: tl.constexpr) -> Any:
    """Both activations are `gate * sigmoid(u)`. Returns the sigmoid, and the slope of `u`."""
    if GELU:
        bend = 0.044715 * gate * gate
        argument, slope = _GELU_SCALE * gate * (1 + bend), _GELU_SCALE * (1 + 3 * bend)
    else:
        argument, slope = gate, 1.0
    return sigmoid_of(argument), slope


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    return gate * _sigmoid_and_slope(gate, GELU)[0] * up.to(tl.float32)


@triton.jit
def gate_gradients(gate: tl.tensor, up: tl.tensor, grad: tl.tensor, GELU: tl.constexpr) -> Any:
    gate, up, grad = gate.to(tl.float32), up.to(tl.float32), grad.to(tl.float32)
    sigmoid, slope = _sigmoid_and_slope(gate, GELU)
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid) * slope), grad * gate * sigmoid


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    index = last_first()
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    columns = index % blocks * BLOCK + tl.arange(0, BLOCK)
    return index // blocks, columns, columns < WIDTH


@triton.jit
def _gated_forward(
    gate_up: tl.tensor,
    out: "tl.tensor | None",
    in_fp8: "tl.tensor | None",
    scales: "tl.tensor | None",
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY)
    row, columns, inside = _place(WIDTH, BLOCK)
    cells = gate_up + row * 2 * WIDTH + columns
    values = activated(tl.load(cells, inside, 0.0), tl.load(cells + WIDTH, inside, 0.0), GELU)
    if out is not None:
        tl.store(out + row * WIDTH + columns, values, inside)
    if in_fp8 is not None:
        tl.store(in_fp8 + row * WIDTH + columns, values * store_scale(scales + row, tl.abs(values)), inside)


@triton.jit
def _overwrite_with_gradients(
    gates: tl.tensor,
    grads: tl.tensor,
    inside: tl.tensor,
    GELU: tl.constexpr,
    RECOMPUTE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    gate, up = tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0)
    grad_gate, grad_up = gate_gradients(gate, up, tl.load(grads, inside, 0.0), GELU)
    tl.store(gates, grad_gate, inside)
    tl.store(gates + WIDTH, grad_up, inside)
    if RECOMPUTE:
        tl.store(grads, activated(gate, up, GELU), inside)
    return grad_gate.to(gate.dtype), grad_up.to(gate.dtype)


@triton.jit
def _gated_backward(
    gate_up: tl.tensor,
    grad_out: tl.tensor,
    GELU: tl.constexpr,
    RECOMPUTE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH, BLOCK)
    gates, grads = gate_up + row * 2 * WIDTH + columns, grad_out + row * WIDTH + columns
    _overwrite_with_gradients(gates, grads, inside, GELU, RECOMPUTE, WIDTH)


@triton.jit
def _gated_backward_to_fp8(
    gate_up: tl.tensor,
    grad_out: tl.tensor,
    column_scales: tl.tensor,
    in_fp8: tl.tensor,
    scales: tl.tensor,
    GELU: tl.constexpr,
    RECOMPUTE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row in two passes, the second from the L2 cache. Held whole, a row would take all of an SM's registers."""
    row, peaks = last_first(), tl.zeros((BLOCK,), tl.float32)
    gate_up += row * 2 * WIDTH
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        grads = _overwrite_with_gradients(
            gate_up + columns, grad_out + row * WIDTH + columns, inside, GELU, RECOMPUTE, WIDTH
        )
        for half in tl.static_range(2):
            peaks = tl.maximum(
                peaks, tl.abs(grads[half] * tl.load(column_scales + half * WIDTH + columns, inside, 0.0))
            )
    factor = store_scale(scales + row, peaks)
    tl.debug_barrier()
    for first in range(0, 2 * WIDTH, 2 * BLOCK):
        both = first + tl.arange(0, 2 * BLOCK)
        scaled = tl.load(gate_up + both, both < 2 * WIDTH) * tl.load(column_scales + both, both < 2 * WIDTH)
        tl.store(in_fp8 + row * 2 * WIDTH + both, scaled * factor, both < 2 * WIDTH)


def _launch(rows: int, width: int, *, whole_rows: bool) -> tuple[int, dict[str, int]]:
    """Returns the grid size and launch options. Quantising to FP8 needs a whole row in one program, for its scale."""
    block = 1 << (width - 1).bit_length() if whole_rows else _BLOCK
    warps = min(max(block // _CELLS_PER_WARP, 4), 32)
    return rows * -(-width // block), {"WIDTH": width, "BLOCK": block, "num_warps": warps}


def gated(gate_up: Tensor, gelu: bool, out: Operand) -> None:
    programs, options = _launch(len(gate_up), gate_up.shape[1] // 2, whole_rows=out.in_fp8 is not None)
    _gated_forward[(programs,)](gate_up, *out.pointers, gelu, **options, **early_launch(gate_up))


def gated_backward_(
    gate_up: Tensor, grad: Tensor, gelu: bool, recompute: bool, scales: Tensor | None
) -> Quantised | None:
    rows, width = grad.shape
    if scales is None:
        programs, options = _launch(rows, width, whole_rows=False)
        _gated_backward[(programs,)](gate_up, grad, gelu, recompute, **options)
        return None
    in_fp8, block = empty_quantised(gate_up, 2 * width), _FP8_BLOCK
    _gated_backward_to_fp8[(rows,)](
        gate_up, grad, scales, *in_fp8, gelu, recompute, width, block, num_warps=block // 256
    )
    return in_fp8
