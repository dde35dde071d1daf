"""LFM2's mixer: a short gated convolution between two linear layers. Its backward pass is autograd's."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from packtrain.batch import Layout
from packtrain.layers.context import Context, Decode, Prefill
from packtrain.layers.linear import Linear
from packtrain.layers.sublayer import Sublayer, SublayerSpec, divided
from packtrain.ops.conv import ConvPlan, conv_step, gated_conv, history


@dataclass(frozen=True)
class ShortConvSpec(SublayerSpec):
    hidden: int
    channels: int
    taps: int
    bias: bool = False

    def build(self) -> "ShortConv":
        return ShortConv(self)

    def split(self, parts: int) -> Self:
        return replace(self, channels=divided(self.channels, parts, "convolution channels (hidden_size)"))


class ShortConv(Sublayer):
    spec: ShortConvSpec

    def __init__(self, spec: ShortConvSpec) -> None:
        super().__init__(spec)
        self.conv = nn.Conv1d(spec.channels, spec.channels, spec.taps, groups=spec.channels, bias=spec.bias)
        self.gates = Linear(spec.hidden, [spec.channels] * 3, ["in_proj"], bias=spec.bias)
        self.output = Linear(spec.channels, [spec.hidden], ["out_proj"], bias=spec.bias)
        self.state_shape = (spec.taps - 1, spec.channels)

    def plan(self, layout: Layout, like: Tensor) -> ConvPlan:
        return ConvPlan.of(layout, self.spec.taps, like.device)

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        gates, weight, step = self.gates(inputs, context), self.conv.weight.squeeze(1), context.sampling
        if isinstance(step, Decode):
            states = step.caches[self].states
            mixed, after = conv_step(gates, states.rows(step.slots), weight, self.conv.bias)
            states.set_rows(step.slots, after.to(gates.dtype))
        else:
            plan = context.plans[self.spec]
            mixed = gated_conv(gates, weight, self.conv.bias, plan)
            if isinstance(step, Prefill):
                before = history(gates, plan.sources[step.last_rows])
                step.caches[self].states.set_rows(step.slots, before.to(gates.dtype))
        outputs: Tensor = self.output(mixed, context)
        return outputs

    @property
    def transient_width(self) -> int:
        return 0  # its gradients take the room that the MLP after it has freed
