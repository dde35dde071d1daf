"""A frozen product with low-rank updates on spans of its columns.

The small products write the result first, and the large one adds to it. Reading the result back then hides behind
the large product's arithmetic, where adding afterwards would cost two more passes over it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.kernels.accumulate import WeightGradient, add_product
from packtrain.kernels.linear import Rebuild

Frozen = Callable[[], Tensor]  # gives the weight [out, in], which need not exist between the two passes
Drop = Callable[[Tensor, int], Tensor]  # applies the dropout mask of the span with that number


class Span(NamedTuple):
    """`outputs[:, columns] += scale * inputs @ down[ranks].T @ up.T`"""

    columns: slice
    ranks: slice
    scale: float


class LowRank(NamedTuple):
    width: int  # of the outputs
    spans: Sequence[Span]
    down: Tensor  # [the sum of the ranks, in]
    ups: Sequence[Tensor]  # [columns, rank] for each span
    drop: Drop | None = None


def lora_linear(inputs: Tensor, update: LowRank, frozen: Frozen | None, rebuild: Rebuild | None = None) -> Tensor:
    """[tokens, in] -> [tokens, out]: the update, plus the frozen product if there is one."""
    outputs: Tensor = _LoraLinear.apply(update, frozen, rebuild, inputs, update.down, *update.ups)
    if frozen is not None:  # outside the node, for the reason given in linear.py
        with torch.no_grad():
            outputs.addmm_(inputs, frozen().T)
    return outputs


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        update: LowRank,
        frozen: Frozen | None,
        rebuild: Rebuild | None,
        inputs: Tensor,
        down: Tensor,
        *ups: Tensor,
    ) -> Tensor:
        spans, drop = update.spans, update.drop
        if drop is None:
            low = inputs @ down.T
        else:
            low = torch.cat([drop(inputs, index) @ down[span.ranks].T for index, span in enumerate(spans)], 1)
        allocate = inputs.new_empty if sum(map(len, ups)) == update.width else inputs.new_zeros
        outputs = allocate(len(inputs), update.width)
        for span, up in zip(spans, ups, strict=True):
            outputs[:, span.columns].addmm_(low[:, span.ranks], up.T, beta=0, alpha=span.scale)
        ctx.update, ctx.frozen, ctx.gradients = update, frozen, [WeightGradient(each) for each in (down, *ups)]
        ctx.rebuild, kept = rebuild or (None, (inputs,))
        ctx.save_for_backward(low, *kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, *kept = ctx.saved_tensors
        _, spans, down, ups, drop = ctx.update
        totals = [gradient.begin(weight) for gradient, weight in zip(ctx.gradients, (down, *ups), strict=True)]
        grad_low = torch.empty_like(low)
        for span, up, total in zip(spans, ups, totals[1:], strict=True):
            part = grad[:, span.columns]
            grad_low[:, span.ranks].addmm_(part, up, beta=0, alpha=span.scale)
            add_product(total, part.T, low[:, span.ranks], scale=span.scale)

        inputs = ctx.rebuild(*kept) if ctx.rebuild else kept[0]
        if drop is None:
            add_product(totals[0], grad_low.T, inputs)
        else:
            for index, span in enumerate(spans):
                add_product(totals[0][span.ranks], grad_low[:, span.ranks].T, drop(inputs, index))
        del inputs

        grad_inputs = None
        if ctx.needs_input_grad[3]:
            grad_inputs = _input_gradient(grad_low, ctx.update)
            if ctx.frozen is not None:
                grad_inputs.addmm_(grad, ctx.frozen())
        grads = (gradient.for_autograd(total) for gradient, total in zip(ctx.gradients, totals, strict=True))
        return None, None, None, grad_inputs, *grads


def _input_gradient(grad_low: Tensor, update: LowRank) -> Tensor:
    if (drop := update.drop) is None:
        return grad_low @ update.down
    parts = (drop(grad_low[:, span.ranks] @ update.down[span.ranks], index) for index, span in enumerate(update.spans))
    total = next(parts)
    for part in parts:
        total += part
    return total


def frozen_linear(inputs: Tensor, frozen: Frozen) -> Tensor:
    outputs: Tensor = _FrozenLinear.apply(inputs, frozen)
    return outputs


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, frozen: Frozen) -> Tensor:
        ctx.frozen = frozen
        return inputs @ frozen().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.frozen(), None
