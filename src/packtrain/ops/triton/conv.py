"""A program takes a band of channels, and a row at a time. The neighbouring rows come from the L2 cache."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.conv import ConvPlan

_BAND, _WARPS = 1024, 4
_PROGRAMS = 8  # for each multiprocessor, where each must sum the weight's gradient over many rows


@triton.jit
def _load(gates: tl.tensor, row: tl.tensor, part: tl.constexpr, columns: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Part 0 is the in gate, 1 the out gate and 2 the values. Row -1 reads as zeros."""
    cells = gates + (tl.cast(row, tl.int64) * 3 + part) * WIDTH + columns
    return tl.load(cells, (columns < WIDTH) & (row >= 0), 0.0).to(tl.float32)


@triton.jit
def _taps(weight: tl.tensor, tap: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> Any:
    return tl.load(weight + tap * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _conv_forward(
    gates: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    sources: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BAND + tl.arange(0, BAND)
    mixed = tl.zeros((BAND,), tl.float32) if bias is None else _taps(bias, 0, columns, WIDTH)
    for tap in tl.static_range(TAPS):
        source = row if tap == TAPS - 1 else tl.load(sources + row * (TAPS - 1) + tap)
        inputs = _load(gates, source, 0, columns, WIDTH) * _load(gates, source, 2, columns, WIDTH)
        mixed += inputs * _taps(weight, tap, columns, WIDTH)
    cells = outputs + tl.cast(row, tl.int64) * WIDTH + columns
    tl.store(cells, mixed * _load(gates, row, 1, columns, WIDTH), columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def _conv_backward(
    gates: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    plan: "Any",
    grad: tl.tensor,
    grad_gates: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`partials` is [programs, TAPS + 1, WIDTH]: each program's part of the gradients of the taps and of the bias."""
    sources, readers, bounds = plan
    columns = tl.program_id(1) * BAND + tl.arange(0, BAND)
    inside, lanes = columns < WIDTH, tl.arange(0, triton.next_power_of_2(TAPS + 1))[:, None]
    grad_weight = tl.zeros((lanes.shape[0], BAND), tl.float32)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        grad_out = tl.load(grad + tl.cast(row, tl.int64) * WIDTH + columns, inside, 0.0).to(tl.float32)
        grad_mixed = grad_out * _load(gates, row, 1, columns, WIDTH)
        in_gate, values = _load(gates, row, 0, columns, WIDTH), _load(gates, row, 2, columns, WIDTH)
        mixed = tl.zeros((BAND,), tl.float32) if bias is None else _taps(bias, 0, columns, WIDTH)
        for tap in tl.static_range(TAPS):
            inputs = in_gate * values
            if tap < TAPS - 1:
                source = tl.load(sources + row * (TAPS - 1) + tap)
                inputs = _load(gates, source, 0, columns, WIDTH) * _load(gates, source, 2, columns, WIDTH)
            mixed += inputs * _taps(weight, tap, columns, WIDTH)
            grad_weight += tl.where(lanes == tap, (grad_mixed * inputs)[None, :], 0.0)
        grad_weight += tl.where(lanes == TAPS, grad_mixed[None, :], 0.0)
        grad_inputs = grad_mixed * _taps(weight, TAPS - 1, columns, WIDTH)
        for index in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
            entry = tl.load(readers + index)
            reader = entry // (TAPS - 1)
            theirs = tl.load(grad + tl.cast(reader, tl.int64) * WIDTH + columns, inside, 0.0).to(tl.float32)
            theirs *= _load(gates, reader, 1, columns, WIDTH)
            grad_inputs += theirs * _taps(weight, entry % (TAPS - 1), columns, WIDTH)
        cells = grad_gates + tl.cast(row, tl.int64) * 3 * WIDTH + columns
        tl.store(cells, grad_inputs * values, inside)
        tl.store(cells + WIDTH, grad_out * mixed, inside)
        tl.store(cells + 2 * WIDTH, grad_inputs * in_gate, inside)
    if partials is not None:
        sums = partials + (tl.program_id(0) * (TAPS + 1) + lanes) * WIDTH + columns[None, :]
        tl.store(sums, grad_weight, (lanes <= TAPS) & inside[None, :])


def _sizes(weight: Tensor) -> dict[str, int]:
    width, taps = weight.shape
    return {"WIDTH": width, "TAPS": taps, "BAND": min(triton.next_power_of_2(width), _BAND), "num_warps": _WARPS}


def gated_conv(gates: Tensor, weight: Tensor, bias: Tensor | None, plan: ConvPlan) -> Tensor:
    outputs = gates.new_empty(len(gates), len(weight))
    grid = len(gates), -(-len(weight) // _BAND)
    _conv_forward[grid](gates, weight.T.contiguous(), bias, plan.sources, outputs, **_sizes(weight))
    return outputs


def gated_conv_backward(
    gates: Tensor, weight: Tensor, bias: Tensor | None, plan: ConvPlan, grad: Tensor, is_trained: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of the gates, and if they are trained of the weight and of a bias."""
    (width, taps), programs, partials = weight.shape, len(gates), None
    bands, grad_gates = -(-width // _BAND), gates.new_empty(gates.shape)
    if is_trained:
        programs = min(programs, -(-backend.gpu_properties(gates.device).multiprocessors * _PROGRAMS // bands))
        partials = gates.new_empty(programs, taps + 1, width, dtype=backend.wide_dtype(gates))
    arguments = gates, weight.T.contiguous(), bias, tuple(plan), grad, grad_gates, partials, len(gates)
    _conv_backward[programs, bands](*arguments, **_sizes(weight))
    if partials is None:
        return grad_gates, None, None
    sums = partials.sum(0)
    return grad_gates, sums[:taps].T, sums[taps]
