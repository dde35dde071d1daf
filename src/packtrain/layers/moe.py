"""A mixture of experts: a router, the experts that it chooses, and perhaps an expert that all tokens share.

The experts are nearly all of the work, and have a hand-written backward pass. What families vary is small and stands
around them, so it runs under autograd, in `before_experts`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtrain.batch import Layout, sent
from packtrain.layers.context import Context
from packtrain.layers.experts import Experts, ExpertsSpec
from packtrain.layers.linear import LinearBase, UnroundedLinear
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.router import Router, RouterSpec, Routing
from packtrain.layers.router_loss import router_sums
from packtrain.layers.sublayer import InputGrad, Sublayer, SublayerSpec
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand


@dataclass(frozen=True)
class MoeSpec(SublayerSpec):
    hidden: int
    router: RouterSpec
    experts: ExpertsSpec
    shared: MlpSpec | None = None
    shared_name: str = "shared_expert"
    gates_shared: bool = False  # its output is scaled by a sigmoid of the inputs

    def build(self) -> "MoeBase":
        return Moe(self)


class BeforeExperts(NamedTuple):
    routing: Routing
    expert_inputs: Tensor
    addend: Tensor | None  # to the experts' output


class MoeBase(Sublayer, ABC):
    spec: MoeSpec

    def __init__(self, spec: MoeSpec) -> None:
        super().__init__(spec)
        self.experts = Experts(spec.router.experts, spec.hidden, spec.experts)
        self.load: Tensor | None = None  # [experts]; a backward pass adds the tokens that each got

    @abstractmethod
    def before_experts(self, inputs: Tensor, context: Context) -> BeforeExperts: ...

    @property
    def handwritten_linears(self) -> list[LinearBase]:
        return [self.experts.gate_up_proj, self.experts.down_proj]

    @property
    def is_rowwise(self) -> bool:
        return True

    def plan(self, layout: Layout, like: Tensor) -> Tensor:
        """For each token, how many sequences hold it, so that the load does not depend on packing. Padding has 0."""
        counts = np.bincount(np.concatenate(layout.paths))
        counts[len(counts) - layout.padding :] = 0
        return sent(torch.from_numpy(counts), like.device)

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        routing, expert_inputs, addend = self._recorded(inputs, context, tape)
        if context.router_sums is not None:
            context.router_sums += router_sums(routing.scores, routing.chosen)
        outputs = self._after_experts(self.experts.taped_forward(expert_inputs, *routing[:2], tape), tape)
        return outputs if addend is None else outputs.add_(addend)

    def _after_experts(self, outputs: Tensor, tape: Tape) -> Tensor:
        return outputs

    def _after_experts_backward(self, grad: Tensor, tape: Tape) -> Tensor:
        return grad

    def _recorded(self, inputs: Operand, context: Context, tape: Tape) -> BeforeExperts:
        def flat(inputs: Tensor) -> list[Tensor | None]:
            routing, *others = self.before_experts(inputs, context)
            return [*routing, *others]

        assert inputs.plain is not None
        handwritten = self.experts.handwritten_parameters
        parameters = (each for each in self.parameters() if each not in handwritten)
        chosen, weights, scores, expert_inputs, addend = tape.record(flat, [inputs.plain], parameters)
        tape.save(chosen)
        return BeforeExperts(Routing(chosen, weights, scores), expert_inputs, addend)

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> InputGrad:
        grad_expert_inputs, grad_weights = self.experts.taped_backward(self._after_experts_backward(grad, tape), tape)
        (chosen,) = tape.pop(1)
        if self.load is not None:
            self.load.scatter_add_(0, chosen.flatten(), context.plans[self.spec].repeat_interleave(chosen.shape[1]))
        grad_scores = None if context.router_grad is None else context.router_grad[:, : self.experts.count]
        (grad_inputs,) = tape.replay_backward([None, grad_weights, grad_scores, grad_expert_inputs, grad])
        return grad_inputs, None

    @property
    def transient_width(self) -> int:
        """Each row's activation, or each row's result before a token's rows are summed."""
        return self.spec.router.top_k * (self.spec.experts.width + self.spec.hidden)


class Moe(MoeBase):
    def __init__(self, spec: MoeSpec) -> None:
        super().__init__(spec)
        self.router = Router(spec.hidden, spec.router)
        if spec.shared is not None:
            self.add_module(spec.shared_name, spec.shared.build())
        self.shared_gate = (
            UnroundedLinear(spec.hidden, [1], [f"{spec.shared_name}_gate"]) if spec.gates_shared else None
        )

    def before_experts(self, inputs: Tensor, context: Context) -> BeforeExperts:
        routing = self.router.route(inputs, context)
        addend = self.experts.weighted_bias(routing.chosen, routing.weights)
        if self.spec.shared is not None:
            shared = getattr(self, self.spec.shared_name)(inputs, context)
            if self.shared_gate is not None:
                shared = shared * self.shared_gate(inputs, context).sigmoid().to(shared.dtype)
            addend = shared if addend is None else addend + shared
        return BeforeExperts(routing, inputs, addend)

    def refill_tape(self, inputs: Operand, context: Context, tape: Tape) -> None:
        routing, expert_inputs, _ = self._recorded(inputs, context, tape)
        self.experts.refill_tape(expert_inputs, *routing[:2], tape)
