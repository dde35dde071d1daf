"""The tape: how the decoder's blocks run their backward pass without an autograd node for each operation.

A block's `taped_forward` pushes what its backward pass needs onto a stack, and `taped_backward` pops it. One autograd
node (`taped_call`) or one pair of CUDA graphs wraps the two. That costs the host little, lets a backward kernel
overwrite its input, and lets it hand out a forward result as a by-product, so that the result need not be saved.

The price is a backward pass written by hand. Code that does not want to pay it goes the other way: `Tape.record`
runs a plain torch function under autograd, and `Tape.replay_backward` later runs autograd's backward pass for it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from packtrain.ops.accumulate import WriteGrad, accumulator_of
from packtrain.ops.backend import wide_dtype


class _Recording(NamedTuple):
    outputs: list[GradientEdge | None]  # edges, so that the outputs' memory is not held
    inputs: list[Tensor]
    parameters: list[Tensor]


class Tape:
    """What a forward pass saves for its backward pass, last in first out, and where the weights' gradients go."""

    def __init__(self, *, records: bool = True) -> None:
        self.records = records
        self.saves_all = False  # also the activations that are cheap to recompute
        self.saved: list[Tensor | None] = []
        self.recordings: list[_Recording] = []
        self.stale: set[object] = set()  # the linear layers whose gradient sum still holds the last step's
        self.own_grads: dict[Tensor, Tensor] = {}  # of the parameters with no accumulator, as outside an `Engine`

    def save(self, *tensors: Tensor | None) -> None:
        if self.records:
            self.saved += tensors

    def pop(self, count: int) -> list[Any]:
        """The last `count` tensors, in the order in which they were saved."""
        kept = len(self.saved) - count
        self.saved, popped = self.saved[:kept], self.saved[kept:]
        return popped

    def grad_sum(self, parameter: Tensor) -> Tensor:
        """The fp32 buffer to which the parameter's gradient is added."""
        if (accumulator := accumulator_of(parameter)) is not None:
            return accumulator.grad_sum
        if parameter not in self.own_grads:
            self.own_grads[parameter] = torch.zeros_like(parameter, dtype=wide_dtype(parameter))
        return self.own_grads[parameter]

    def grad_sum_if_trained(self, parameter: Tensor | None) -> Tensor | None:
        return self.grad_sum(parameter) if parameter is not None and parameter.requires_grad else None

    def add_large_grad(self, weight: Tensor, write: WriteGrad, overwrite: bool) -> None:
        """Adds a term to a large weight's gradient. A lone term needs no fp32 buffer."""
        # A second stream would gain nothing here: the GPU is at its power limit.
        if accumulator_of(weight) is None and weight not in self.own_grads:
            self.own_grads[weight] = torch.empty_like(weight)
            overwrite = True
        write(self.grad_sum(weight), overwrite)

    def record(
        self, function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor], parameters: Iterable[Tensor]
    ) -> list[Any]:
        """Runs `function(*inputs)` under autograd, for a later `replay_backward`."""
        if not self.records:
            return list(function(*inputs))
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            outputs = function(*leaves)
            edges = [get_gradient_edge(each) if each is not None and each.requires_grad else None for each in outputs]
        self.save(*inputs)  # the leaves hold them anyway, and here the planner sees them
        self.recordings.append(_Recording(edges, leaves, [each for each in parameters if each.requires_grad]))
        return [None if each is None else each.detach() for each in outputs]

    def replay_backward(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Takes the gradients of the last recording's outputs, and returns those of its inputs.

        The parameters' gradients go to their sums. One that was not used gets zeros, so that all ranks reduce it.
        """
        edges, inputs, parameters = self.recordings.pop()
        self.pop(len(inputs))
        reached: Any = [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if edge and grad is not None]
        outputs, output_grads = zip(*reached, strict=True)
        found = torch.autograd.grad(outputs, [*inputs, *parameters], output_grads, allow_unused=True)
        for parameter, grad in zip(parameters, found[len(inputs) :], strict=True):
            grad_sum = self.grad_sum(parameter)
            if grad is not None:
                grad_sum += grad
        pairs = zip(inputs, found, strict=False)
        return [torch.zeros_like(leaf) if grad is None else grad.contiguous() for leaf, grad in pairs]


TapedForward = Callable[[Tensor, Tape], Tensor]
TapedBackward = Callable[[Tensor, Tape, bool], Tensor | None]  # the flag says if the inputs' gradient is needed


def taped_call(forward: TapedForward, backward: TapedBackward, inputs: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`forward(inputs)` as one autograd node. Neither function may change the inputs or the gradient that it gets."""
    trained = [each for each in parameters if each.requires_grad] if torch.is_grad_enabled() else []
    if not (trained or (torch.is_grad_enabled() and inputs.requires_grad)):
        with torch.no_grad():
            return forward(inputs, Tape(records=False))
    outputs: Tensor = _TapedCall.apply(forward, backward, inputs, *trained)
    return outputs


class _TapedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: TapedForward, backward: TapedBackward, inputs: Tensor, *trained: Tensor) -> Tensor:
        tape = Tape()
        outputs = forward(inputs, tape)
        ctx.taped_backward, ctx.trained, ctx.recordings = backward, trained, tape.recordings
        ctx.save_for_backward(*tape.saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward, ctx.taped_backward = ctx.taped_backward, None
        if backward is None:
            raise RuntimeError("This backward pass overwrites what it saved, so it can run only once.")
        tape = Tape()
        tape.saved, tape.recordings = list(ctx.saved_tensors), ctx.recordings
        grad_inputs = backward(grad.contiguous(), tape, ctx.needs_input_grad[2])
        grads = (tape.own_grads[each].to(each.dtype) if each in tape.own_grads else None for each in ctx.trained)
        return None, None, grad_inputs, *grads
