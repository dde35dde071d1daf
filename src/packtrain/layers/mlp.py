"""The gated MLP: `down(activation(gate(x)) * up(x))`, with gate and up as one matmul."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from packtrain.layers.context import Context
from packtrain.layers.linear import Linear, under_autograd
from packtrain.layers.sublayer import InputGrad, Sublayer, SublayerSpec, divided
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand
from packtrain.ops.gated import Activation, gated, gated_backward_, matmul_through_gate_


@dataclass(frozen=True)
class MlpSpec(SublayerSpec):
    hidden: int
    intermediate: int
    activation: Activation = "silu"
    bias: bool = False
    gate_up_names: tuple[str, ...] = ("gate_proj", "up_proj")  # one name if the checkpoint stores them fused
    down_name: str = "down_proj"

    def build(self) -> "Mlp":
        return Mlp(self)

    def split(self, parts: int) -> Self:
        return replace(self, intermediate=divided(self.intermediate, parts, "MLP units (intermediate_size)"))


class Mlp(Sublayer):
    spec: MlpSpec

    def __init__(self, spec: MlpSpec) -> None:
        super().__init__(spec)
        self.gate_up = Linear(spec.hidden, [spec.intermediate] * 2, spec.gate_up_names, bias=spec.bias)
        self.down = Linear(spec.intermediate, [spec.hidden], [spec.down_name], bias=spec.bias)

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        """Under autograd, as part of another sublayer."""
        return under_autograd(self, inputs, context)

    def input_buffer(self, residual: Tensor, tape: Tape) -> Operand:
        return self.gate_up.input_buffer(residual, tape)

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        return self.down.taped_forward(self._activated(inputs, context, tape), context, tape)

    def refill_tape(self, inputs: Operand, context: Context, tape: Tape) -> None:
        self.down.refill_tape(self._activated(inputs, context, tape), context, tape)

    def _activated(self, inputs: Operand, context: Context, tape: Tape) -> Operand:
        gate_up = self.gate_up.taped_forward(inputs, context, tape)
        activated = self.down.input_buffer(gate_up, tape)
        gated(gate_up, self.spec.activation, activated)
        tape.save(gate_up, activated.plain if tape.saves_all else None)
        return activated

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> InputGrad:
        # One buffer holds the activation's gradient and then the activation. A fused matmul needs only the latter.
        buffer = addend = quantised = None
        if self.down.is_in_fp8:
            buffer, deferred = self.down.taped_backward(grad, context, tape)
        else:
            addend, deferred = self.down.start_backward(grad, context, tape)
        gate_up, activated = tape.pop(2)
        activation, recompute = self.spec.activation, deferred is not None and activated is None
        if buffer is None:
            buffer = matmul_through_gate_(gate_up, grad, self.down.dense(), activation, addend, recompute=recompute)
        else:
            scales = self.gate_up.gradient_scales(tape)
            quantised = gated_backward_(gate_up, buffer, activation, recompute=recompute, fp8_scales=scales)
        if deferred is not None:
            deferred(buffer if recompute and buffer is not None else activated)
        del buffer, activated, addend
        return self.gate_up.taped_backward(gate_up, context, tape, needs_input_grad, quantised)  # now its gradient

    @property
    def transient_width(self) -> int:
        return self.spec.intermediate
