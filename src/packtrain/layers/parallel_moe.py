"""Gemma 4's feed-forward with experts: a dense MLP and the experts side by side, each between norms of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packtrain.layers.context import Context
from packtrain.layers.moe import BeforeExperts, MoeBase, MoeSpec
from packtrain.layers.norm import NormSpec, RmsNorm, rms_norm
from packtrain.layers.router import Router, Routing
from packtrain.layers.tape import Tape


@dataclass(frozen=True, kw_only=True)
class ParallelMoeSpec(MoeSpec):
    """Its inputs are the residual itself, and `shared` is the dense MLP."""

    norm: NormSpec

    def build(self) -> "ParallelMoe":
        return ParallelMoe(self)


class NormedRouter(nn.Module):
    """A router with a norm before it, and a learnt factor for each expert's weight."""

    def __init__(self, spec: ParallelMoeSpec) -> None:
        super().__init__()
        self.norm = spec.norm
        self.proj = Router(spec.hidden, spec.router)
        self.scale = nn.Parameter(torch.empty(spec.hidden))
        self.per_expert_scale = nn.Parameter(torch.empty(spec.router.experts))

    def route(self, inputs: Tensor, context: Context) -> Routing:
        routing = self.proj.route(rms_norm(inputs, self.scale, self.norm) * len(self.scale) ** -0.5, context)
        # Indexing would sum the gradient with many atomic additions to each of a few places.
        factors = self.per_expert_scale.to(routing.weights).expand(len(inputs), -1).gather(1, routing.chosen)
        return routing._replace(weights=routing.weights * factors)


class ParallelMoe(MoeBase):
    def __init__(self, spec: ParallelMoeSpec) -> None:
        super().__init__(spec)
        assert spec.shared is not None
        self.router, self.mlp = NormedRouter(spec), spec.shared.build()
        self.pre_feedforward_layernorm = RmsNorm(spec.hidden, spec.norm)
        self.post_feedforward_layernorm_1 = RmsNorm(spec.hidden, spec.norm)
        self.pre_feedforward_layernorm_2 = RmsNorm(spec.hidden, spec.norm)
        self.post_feedforward_layernorm_2 = RmsNorm(spec.hidden, spec.norm)

    def before_experts(self, inputs: Tensor, context: Context) -> BeforeExperts:
        dense = self.post_feedforward_layernorm_1(self.mlp(self.pre_feedforward_layernorm(inputs), context))
        return BeforeExperts(self.router.route(inputs, context), self.pre_feedforward_layernorm_2(inputs), dense)

    def _after_experts(self, outputs: Tensor, tape: Tape) -> Tensor:
        return self.post_feedforward_layernorm_2.taped_forward(outputs, tape)

    def _after_experts_backward(self, grad: Tensor, tape: Tape) -> Tensor:
        return self.post_feedforward_layernorm_2.taped_backward(grad, tape)
