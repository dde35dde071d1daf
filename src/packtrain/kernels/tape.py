"""Backward passes written by hand, and their bridge to autograd.

One autograd node covers a whole block. That lets a kernel of the backward pass hand out a forward result as a
by-product, lets buffers be overwritten, and costs the host a fraction of a node for each operation.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from packtrain.kernels.accumulate import accumulator_of, add_product
from packtrain.kernels.backend import wide_dtype


class Tape:
    """What a forward pass keeps for its backward pass, last in first out, and where that sums weights' gradients."""

    def __init__(self, kept: Iterable[Tensor | None] = (), *, records: bool = True) -> None:
        self.kept, self.records = list(kept), records
        self.overwrites = False  # the sums of the large weights, which hold an earlier step's
        self.own_totals: dict[Tensor, Tensor] = {}  # of the parameters with no accumulator

    def keep(self, *tensors: Tensor | None) -> None:
        if self.records:
            self.kept += tensors

    def take(self, count: int) -> list[Any]:
        """The last `count`, in the order in which they were kept."""
        self.kept, taken = self.kept[:-count], self.kept[-count:]
        return taken

    def total(self, parameter: Tensor) -> Tensor:
        if (accumulator := accumulator_of(parameter)) is not None:
            return accumulator.total
        if parameter not in self.own_totals:
            self.own_totals[parameter] = torch.zeros_like(parameter, dtype=wide_dtype(parameter))
        return self.own_totals[parameter]

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        """The one term of a large weight's gradient. Without an accumulator it needs no sum."""
        if (accumulator := accumulator_of(weight)) is None:
            self.own_totals[weight] = left @ right
        else:
            add_product(accumulator.total, left, right, overwrite=self.overwrites)

    def total_if_trained(self, parameter: Tensor | None) -> Tensor | None:
        return self.total(parameter) if parameter is not None and parameter.requires_grad else None


Compute = Callable[[Tensor, Tape], Tensor]
Differentiate = Callable[[Tensor, Tape, bool], Tensor | None]  # the flag says if the inputs' gradient is needed


def by_hand(compute: Compute, differentiate: Differentiate, inputs: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`compute(inputs)` under autograd. Neither function may change the inputs or the gradient that it is given."""
    trained = [each for each in parameters if each.requires_grad] if torch.is_grad_enabled() else []
    if not (trained or (torch.is_grad_enabled() and inputs.requires_grad)):
        with torch.no_grad():
            return compute(inputs, Tape(records=False))
    outputs: Tensor = _ByHand.apply(compute, differentiate, inputs, *trained)
    return outputs


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, differentiate: Differentiate, inputs: Tensor, *trained: Tensor) -> Tensor:
        outputs = compute(inputs, tape := Tape())
        ctx.differentiate, ctx.trained = differentiate, trained
        ctx.save_for_backward(*tape.kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        differentiate, ctx.differentiate = ctx.differentiate, None
        if differentiate is None:
            raise RuntimeError("This backward pass overwrites what it kept, so it can run only once.")
        grad_inputs = differentiate(grad.contiguous(), tape := Tape(ctx.saved_tensors), ctx.needs_input_grad[2])
        trained: Sequence[Tensor] = ctx.trained
        totals = (tape.own_totals[each].to(each.dtype) if each in tape.own_totals else None for each in trained)
        return None, None, grad_inputs, *totals
