"""Gemma 4's per-layer embeddings: each block gets a small vector for each token, and adds it through a gate.

The vectors of all blocks are made at once, [tokens, layers, width], from a row of a table and a projection of the
token's embedding. Each block's part is a side tensor of its own, so that its gradient is no larger than that part.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from packtrain.layers.block import Stage
from packtrain.layers.context import Context
from packtrain.layers.entry import EntrySpec, Table
from packtrain.layers.linear import Linear
from packtrain.layers.norm import NormSpec, RmsNorm
from packtrain.layers.sublayer import Sublayer, SublayerSpec
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand
from packtrain.ops.gate import apply_gate
from packtrain.ops.gated import Activation

_SUM_SCALE = math.sqrt(0.5)  # of the table's row plus the projection


def _side(layer: int) -> str:
    return f"inputs of layer {layer}"


@dataclass(frozen=True)
class PerLayerInputsSpec(EntrySpec):
    layers: int
    width: int
    eps: float

    @property
    def tables(self) -> tuple[Table, ...]:
        scale = math.sqrt(self.width)
        return (Table("embed_tokens_per_layer", self.layers * self.width, scale, "vocab_size_per_layer_input"),)

    def build(self) -> "PerLayerInputs":
        return PerLayerInputs(self)


class PerLayerInputs(Stage):
    def __init__(self, spec: PerLayerInputsSpec) -> None:
        super().__init__(spec.hidden)
        self.spec = spec
        self.projection = Linear(spec.hidden, [spec.layers * spec.width], ["per_layer_model_projection"])
        # The model divides the projection by sqrt(hidden) before the norm, which only makes its epsilon count for more.
        self.per_layer_projection_norm = RmsNorm(spec.width, NormSpec(spec.eps * spec.hidden))

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        embedded, rows = residual.tensor_split([self.spec.hidden], 1)
        embedded = embedded.clone(memory_format=torch.contiguous_format)
        tape.save(embedded)
        projected = self.projection.taped_forward(Operand(embedded), context, tape)
        normed = self.per_layer_projection_norm.taped_forward(projected.view(-1, self.spec.width), tape)
        inputs = normed.view(rows.shape).add_(rows).mul_(_SUM_SCALE)
        for layer, part in enumerate(inputs.split(self.spec.width, 1)):
            context.sides[_side(layer)] = part
        return embedded, None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        grad_rows = torch.cat([context.side_grads.pop(_side(layer)) for layer in range(self.spec.layers)], 1)
        grad_rows *= _SUM_SCALE
        grad_projected = self.per_layer_projection_norm.taped_backward(grad_rows.view(-1, self.spec.width), tape)
        grad_embedded, deferred = self.projection.taped_backward(
            grad_projected.view(grad_rows.shape), context, tape, needs_input_grad
        )
        (embedded,) = tape.pop(1)
        if deferred is not None:
            deferred(embedded)
        return grad if grad_embedded is None else torch.cat([grad_embedded.add_(grad), grad_rows], 1)


@dataclass(frozen=True)
class PerLayerGateSpec(SublayerSpec):
    hidden: int
    width: int
    activation: Activation
    layer: int

    def build(self) -> "PerLayerGate":
        return PerLayerGate(self)

    @property
    def reads(self) -> dict[str, int]:
        return {_side(self.layer): self.width}


class PerLayerGate(Sublayer):
    spec: PerLayerGateSpec

    def __init__(self, spec: PerLayerGateSpec) -> None:
        super().__init__(spec)
        self.gate = Linear(spec.hidden, [spec.width], ["per_layer_input_gate"])
        self.output = Linear(spec.width, [spec.hidden], ["per_layer_projection"])

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        own, gates = context.sides[_side(self.spec.layer)], self.gate(inputs, context)
        gated = apply_gate(own.unsqueeze(1), gates.unsqueeze(1), self.spec.activation)
        outputs: Tensor = self.output(gated.squeeze(1), context)
        return outputs

    @property
    def transient_width(self) -> int:
        return 0  # it follows the MLP, whose backward pass takes more
