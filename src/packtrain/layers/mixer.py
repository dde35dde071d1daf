"""A mixer: `output(mix(projection(inputs)))`, of which only `mix` lets one token see another.

Stating the three parts lets an offloaded block run the two linear layers over tiles of the rows (`layers/tiling.py`).
"""

from abc import ABC, abstractmethod

from torch import Tensor

from packtrain.layers.context import Context
from packtrain.layers.linear import DeferredWeightGrad, Linear
from packtrain.layers.sublayer import InputGrad, Sublayer, WorstBatch
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand


class Mixer(Sublayer):
    """A subclass defines `mix`, and its backward pass is autograd's."""

    projection: Linear
    output: Linear

    def mix(self, projected: Tensor, context: Context) -> Tensor:
        """[tokens, projection.outputs] -> [tokens, output.inputs]. A `HandwrittenMixer` never calls it."""
        raise NotImplementedError

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        outputs: Tensor = self.output(self.mix(self.projection(inputs, context), context), context)
        return outputs

    def taped_mix(self, projected: Tensor, context: Context, tape: Tape) -> Tensor:
        """It may overwrite `projected`."""
        return self._record(self.mix, projected, context, tape)

    def taped_mix_backward(self, grad: Tensor, context: Context, tape: Tape) -> Tensor:
        """Returns the gradient of `projected`. It may overwrite `grad`."""
        return self._replay_backward(grad, context, tape)

    def backward_bytes(self, worst: WorstBatch, tokens: int, itemsize: int) -> float:
        """Those of `mix` alone: the gradients of its result and of its inputs, and its own."""
        gradients = self.output.inputs + self.projection.outputs
        return tokens * itemsize * (gradients + self.transient_width) + self.workspace_bytes(worst)


class HandwrittenMixer(Mixer, ABC):
    """A subclass defines the two taped passes in place of `mix`."""

    @abstractmethod
    def taped_mix(self, projected: Tensor, context: Context, tape: Tape) -> Tensor: ...

    @abstractmethod
    def taped_mix_backward(
        self, grad: Tensor, context: Context, tape: Tape, deferred: DeferredWeightGrad | None = None
    ) -> Tensor:
        """`deferred` takes the result of `taped_mix`, which was saved or is recomputed on the way."""

    def input_buffer(self, residual: Tensor, tape: Tape) -> Operand:
        return self.projection.input_buffer(residual, tape)

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        mixed = self.taped_mix(self.projection.taped_forward(inputs, context, tape), context, tape)
        return self.output.taped_forward(Operand(mixed), context, tape)

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> InputGrad:
        grad_mixed, deferred = self.output.taped_backward(grad, context, tape)
        assert grad_mixed is not None
        grad_projected = self.taped_mix_backward(grad_mixed, context, tape, deferred)
        del grad_mixed
        return self.projection.taped_backward(grad_projected, context, tape, needs_input_grad)
