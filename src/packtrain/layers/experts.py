"""A block's experts: gated MLPs, of which each token passes through those that the router chose for it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.layers.tape import Tape
from packtrain.ops.expert_gate import ExpertActivation, weighted_gate, weighted_gate_backward_
from packtrain.ops.grouped import Groups, add_weight_grads


@dataclass(frozen=True)
class ExpertsSpec:
    width: int
    activation: ExpertActivation = "silu"
    bias: bool = False
    is_transposed: bool = False  # the weights are stored as [experts, inputs, outputs]


class Experts(nn.Module):
    """The backward pass is written by hand. It saves the first matmul's result, and recomputes the activation."""

    def __init__(self, count: int, hidden: int, spec: ExpertsSpec) -> None:
        super().__init__()
        self.count, self.spec = count, spec
        stored = {"is_transposed": spec.is_transposed}
        self.gate_up_proj = GroupedLinear(count, hidden, 2 * spec.width, reads_tokens=True, **stored)
        self.down_proj = GroupedLinear(count, spec.width, hidden, reads_tokens=False, **stored)
        self.gate_up_proj_bias = nn.Parameter(torch.empty(count, 2 * spec.width)) if spec.bias else None
        # The caller adds this one, since it needs only the routing: see `weighted_bias`.
        self.down_proj_bias = nn.Parameter(torch.empty(count, hidden)) if spec.bias else None

    def weighted_bias(self, chosen: Tensor, weights: Tensor) -> Tensor | None:
        """The second matmul's biases, weighted and summed for each token, under autograd."""
        if self.down_proj_bias is None:
            return None
        dense = weights.new_zeros(len(weights), self.count).scatter(1, chosen, weights)
        return dense.to(self.down_proj_bias.dtype) @ self.down_proj_bias

    @property
    def handwritten_parameters(self) -> set[nn.Parameter]:
        return {each for each in self.parameters() if each is not self.down_proj_bias}

    def taped_forward(self, inputs: Tensor, chosen: Tensor, weights: Tensor, tape: Tape) -> Tensor:
        """inputs [tokens, hidden], chosen and weights [tokens, top_k] -> the weighted sum, [tokens, hidden]"""
        groups = Groups.of(chosen, self.count)
        outputs = self.down_proj.taped_forward(self._activated(inputs, weights, groups, tape), groups, tape)
        tape.save(groups.order, groups.offsets, weights)
        return outputs

    def refill_tape(self, inputs: Tensor, chosen: Tensor, weights: Tensor, tape: Tape) -> None:
        groups = Groups.of(chosen, self.count)
        self.down_proj.refill_tape(self._activated(inputs, weights, groups, tape), groups, tape)
        tape.save(groups.order, groups.offsets, weights)

    def _activated(self, inputs: Tensor, weights: Tensor, groups: Groups, tape: Tape) -> Tensor:
        gate_up = self.gate_up_proj.taped_forward(inputs, groups, tape, self.gate_up_proj_bias)
        tape.save(inputs, gate_up)
        return weighted_gate(gate_up, weights, groups, self.spec.activation)

    def taped_backward(self, grad: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the inputs and of the weights."""
        order, offsets, weights = tape.pop(3)
        groups = Groups(order, offsets, weights.shape[1])
        buffer, deferred = self.down_proj.taped_backward(grad, groups, tape)
        inputs, gate_up = tape.pop(2)
        grad_weights = weighted_gate_backward_(
            gate_up, buffer, weights, groups, self.spec.activation, recompute=deferred is not None
        )
        if deferred is not None:
            deferred(buffer)  # now the activation
        del buffer
        grad_gate_up = gate_up  # overwritten above
        if (bias_grad := tape.grad_sum_if_trained(self.gate_up_proj_bias)) is not None:
            ones = grad_gate_up.new_ones(len(order), 1)
            add_weight_grads(bias_grad[:, None], ones, grad_gate_up, groups, other_by_token=False)
        grad_inputs, deferred = self.gate_up_proj.taped_backward(grad_gate_up, groups, tape)
        if deferred is not None:
            deferred(inputs)
        return grad_inputs, grad_weights
