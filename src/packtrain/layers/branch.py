"""One branch of a block: `residual += scale * post_norm(sublayer(pre_norm(residual)))`, on a tape.

A branch's output is added to the residual inside the next norm's kernel. So branches and blocks hand on the residual as
two terms, of which the second is called `pending`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.layers.context import Context
from packtrain.layers.linear import Linear
from packtrain.layers.norm import RmsNorm
from packtrain.layers.sublayer import Sublayer
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand


def added(residual: Tensor, pending: Tensor | None) -> Tensor:
    return residual if pending is None else residual + pending


class BranchModules(NamedTuple):
    """A branch's modules, and the steps of its two passes.

    `first` is the layer behind the pre-norm: the sublayer, or a mixer's projection if that runs apart.
    """

    pre_norm: RmsNorm | None
    sublayer: Sublayer
    post_norm: RmsNorm | None
    scale: float
    follows_another: bool  # in its block, which then needs the gradient of this one's input

    def input_buffer(self, first: Sublayer | Linear, residual: Tensor, tape: Tape) -> Operand | None:
        """Where the pre-norm writes, if there is one."""
        return None if self.pre_norm is None else first.input_buffer(residual, tape)

    def enter(
        self, buffer: Operand | None, residual: Tensor, pending: Tensor | None, tape: Tape
    ) -> tuple[Tensor, Operand]:
        """Adds `pending` and applies the pre-norm. Returns the residual, and the inputs of `first`."""
        if self.pre_norm is None or buffer is None:
            residual = added(residual, pending)
            tape.save(residual)
            return residual, Operand(residual)
        return self.pre_norm.add_and_norm(residual, pending, buffer, tape), buffer

    def leave(self, outputs: Tensor, tape: Tape) -> Tensor:
        """Applies the all-reduce, the post-norm and the scale to the sublayer's outputs, which gives `pending`."""
        if self.sublayer.all_reduce is not None:
            self.sublayer.all_reduce(outputs)
        return self._scaled(outputs if self.post_norm is None else self.post_norm.taped_forward(outputs, tape))

    def leave_backward(self, grad: Tensor, tape: Tape) -> Tensor:
        grad = self._scaled(grad)
        return grad if self.post_norm is None else self.post_norm.taped_backward(grad, tape)

    def enter_backward(
        self, first: Sublayer | Linear, grad_outputs: Tensor, grad: Tensor, context: Context, tape: Tape, needed: bool
    ) -> Tensor:
        """Takes the gradient of `first`'s outputs back to the residual, and adds it to `grad` if that is `needed`."""
        needed = needed or self.follows_another or (self.pre_norm is not None and self.pre_norm.weight.requires_grad)
        grad_inputs, deferred = first.taped_backward(grad_outputs, context, tape, needed)
        del grad_outputs
        if grad_inputs is not None and self.sublayer.all_reduce is not None:
            self.sublayer.all_reduce(grad_inputs)
        if self.pre_norm is not None:
            return self.pre_norm.taped_backward(grad_inputs, tape, grad, deferred)
        (inputs,) = tape.pop(1)
        if deferred is not None:
            deferred(inputs)
        return added(grad, grad_inputs)

    def backward(self, grad: Tensor, context: Context, tape: Tape, needed: bool) -> Tensor:
        return self.enter_backward(self.sublayer, self.leave_backward(grad, tape), grad, context, tape, needed)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.scale == 1 else torch.mul(values, self.scale)


def branches_forward(
    branches: Sequence[BranchModules],
    residual: Tensor,
    pending: Tensor | None,
    context: Context,
    tape: Tape,
    *,
    needs_outputs: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`needs_outputs` is about those of the last branch. Without them, it only fills the tape."""
    for branch in branches:
        # Rebinding `inputs` frees the last branch's before `enter` allocates the new residual, which reuses that
        # memory. In the other order, each block would leave a hole in the CUDA graphs' pool.
        inputs = branch.input_buffer(branch.sublayer, residual, tape)
        residual, inputs = branch.enter(inputs, residual, pending, tape)
        pending = None
        if not needs_outputs and branch is branches[-1] and branch.post_norm is None:
            branch.sublayer.refill_tape(inputs, context, tape)
        else:
            pending = branch.leave(branch.sublayer.taped_forward(inputs, context, tape), tape)
    return residual, pending
