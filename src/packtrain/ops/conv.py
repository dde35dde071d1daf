"""A gated causal convolution over a prefix tree: `out_gate * conv(in_gate * values)`, for each channel on its own.

gates is [tokens, 3 * channels]: `in_gate`, `out_gate` and `values`. weight is [channels, taps], and its last tap meets
the token itself. In a packed batch the tokens before one need not be in the rows before it, so a table names them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, Segment, sent
from packtrain.ops import backend
from packtrain.ops.backend import widen


class ConvPlan(NamedTuple):
    """The shapes depend only on the number of tokens, so one CUDA graph serves all layouts."""

    sources: Tensor  # [tokens, taps - 1] the rows of the tokens before each, the earliest first; -1 if there is none
    # The reverse, for the backward pass. A row before a fork is read by each branch, so the counts differ.
    readers: Tensor  # [tokens * (taps - 1)] flat indices into `sources`, sorted by the row that they name
    bounds: Tensor  # [tokens + 1] where each row's readers start

    @classmethod
    def of(cls, layout: Layout, taps: int, device: torch.device) -> "ConvPlan":
        tokens = sum(segment.length for segment in layout.segments)
        previous = np.append(np.arange(-1, tokens - 1), -1)  # the last entry makes -1 its own predecessor
        for (_, start, length), path in zip(layout.segments, layout.paths, strict=True):
            if length:
                previous[path[start]] = path[start - 1] if start else -1
        sources, rows = np.empty((tokens, taps - 1), np.int32), np.arange(tokens)
        for tap in reversed(range(taps - 1)):
            sources[:, tap] = rows = previous[rows]
        readers = np.argsort(sources.ravel(), kind="stable")
        bounds = np.cumsum(np.bincount(sources.ravel() + 1, minlength=tokens + 1))
        return cls(*(sent(torch.from_numpy(each.astype(np.int32)), device) for each in (sources, readers, bounds)))

    @classmethod
    def after_histories(cls, layout: Layout, taps: int, device: torch.device) -> "ConvPlan":
        """For a layout of roots, before all of whose rows come `taps - 1` rows for each: the tokens that it follows."""
        histories = [Segment(-1, 0, taps - 1)] * len(layout.segments)
        own = (Segment(index, taps - 1, each.length) for index, each in enumerate(layout.segments))
        return cls.of(Layout((*histories, *own)), taps, device)


def gated_conv(gates: Tensor, weight: Tensor, bias: Tensor | None, plan: ConvPlan) -> Tensor:
    """[tokens, channels], under autograd. Only `gates` is saved."""
    outputs: Tensor = _GatedConv.apply(gates, weight, bias, plan)
    return outputs


def inputs_at(inputs: Tensor, sources: Tensor) -> Tensor:
    """[rows, taps - 1, ...]: those rows of the inputs, and zeros before a sequence's start."""
    return inputs[sources.long()].masked_fill(sources[..., None] < 0, 0)


def history(gates: Tensor, sources: Tensor) -> Tensor:
    """[rows, taps - 1, channels]: the convolution's inputs at the `sources`. This is a sequence's recurrent state."""
    in_gate, _, values = widen(inputs_at(gates, sources)).chunk(3, -1)
    return in_gate * values


def as_gates(histories: Tensor) -> Tensor:
    """[sequences * (taps - 1), 3 * channels]: rows whose `history` this is."""
    return functional.pad(histories.flatten(0, 1), (0, 2 * histories.shape[2]), value=1)


def conv_step(gates: Tensor, before: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Takes each token's `history`, and returns the outputs and the next token's history."""
    in_gate, out_gate, values = widen(gates).chunk(3, -1)
    window = torch.cat([widen(before), (in_gate * values)[:, None]], 1)
    mixed = (window * weight.T).sum(1)
    return (out_gate * (mixed if bias is None else mixed + bias)).to(gates.dtype), window[:, 1:]


def _reference(gates: Tensor, weight: Tensor, bias: Tensor | None, plan: ConvPlan) -> Tensor:
    return conv_step(gates, history(gates, plan.sources), weight, bias)[0]


class _GatedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, bias: Tensor | None, plan: ConvPlan) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(gates, weight, bias)
        if backend.uses_triton(gates):
            from packtrain.ops.triton import conv

            return conv.gated_conv(gates, weight, bias, plan)
        return _reference(gates, weight, bias, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, bias = ctx.saved_tensors
        if backend.uses_triton(gates):
            from packtrain.ops.triton import conv

            is_trained = any(ctx.needs_input_grad[1:3])
            grads = conv.gated_conv_backward(gates, weight, bias, ctx.plan, grad.contiguous(), is_trained)
        else:
            given = gates, weight, weight.new_zeros(len(weight)) if bias is None else bias
            grads = torch.autograd.functional.vjp(
                lambda *each: _reference(each[0], each[1], each[2], ctx.plan), given, grad
            )[1]
        return grads[0], grads[1], None if bias is None else grads[2], None
