"""LFM2's mixer: a short gated convolution between two linear layers. Its backward pass is autograd's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from packtrain.batch import Layout
from packtrain.layers.context import Context, Decode, Prefill
from packtrain.layers.linear import Linear
from packtrain.layers.mixer import Mixer
from packtrain.layers.sublayer import SublayerSpec, divided
from packtrain.ops.conv import ConvPlan, as_gates, conv_step, gated_conv, history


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


class ShortConv(Mixer):
    spec: ShortConvSpec

    def __init__(self, spec: ShortConvSpec) -> None:
        super().__init__(spec)
        self.conv = nn.Conv1d(spec.channels, spec.channels, spec.taps, groups=spec.channels, bias=spec.bias)
        self.projection = Linear(spec.hidden, [spec.channels] * 3, ["in_proj"], bias=spec.bias)
        self.output = Linear(spec.channels, [spec.hidden], ["out_proj"], bias=spec.bias)
        self.state_shape = (spec.taps - 1, spec.channels)

    def plan(self, layout: Layout, like: Tensor) -> ConvPlan:
        return ConvPlan.of(layout, self.spec.taps, like.device)

    def plan_continued(self, layout: Layout, positions: Sequence[range], like: Tensor) -> ConvPlan:
        return ConvPlan.after_histories(layout, self.spec.taps, like.device)

    def mix(self, projected: Tensor, context: Context) -> Tensor:
        weight, step = self.conv.weight.squeeze(1), context.sampling
        if isinstance(step, Decode):
            states = step.caches[self].states
            mixed, after = conv_step(projected, states.rows(step.slots), weight, self.conv.bias)
            states.set_rows(step.slots, after.to(projected.dtype))
            return mixed
        if isinstance(step, Prefill):
            return self._prefill(step, projected, weight, context.plans[self.spec])
        return gated_conv(projected, weight, self.conv.bias, context.plans[self.spec])

    def _prefill(self, step: Prefill, gates: Tensor, weight: Tensor, plan: ConvPlan) -> Tensor:
        states, tokens = step.caches[self].states, len(gates)
        if step.continues:
            gates = torch.cat([as_gates(step.states_before(states.values).to(gates.dtype)), gates])
        states.set_rows(step.slots, history(gates, plan.sources[-tokens:][step.last_rows]).to(gates.dtype))
        return gated_conv(gates, weight, self.conv.bias, plan)[-tokens:]

    @property
    def transient_width(self) -> int:
        return 0  # its gradients take the room that the MLP after it has freed
