"""A mixture of experts' router, which chooses each token's experts and weighs them. Families differ only in data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from packtrain.layers.context import Context
from packtrain.layers.linear import UnroundedLinear


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = True  # a token's weights add up to 1, before `scale`
    scale: float = 1.0
    bias: bool = False  # of the logits
    choice_bias: bool = False  # a stored constant that moves the choice, and not the weights
    groups: int = 1  # of neighbouring experts
    top_groups: int = 1  # in which a token may choose: those whose two best experts score highest
    name: str = "gate"
    is_linear_module: bool = False  # in transformers, which decides how an adapter names it


class Routing(NamedTuple):
    chosen: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k] in fp32
    scores: Tensor  # [tokens, experts] in fp32


class Router(UnroundedLinear):
    e_score_correction_bias: Tensor

    def __init__(self, hidden: int, spec: RouterSpec) -> None:
        super().__init__(hidden, [spec.experts], [spec.name], bias=spec.bias)
        self.spec = spec
        if spec.choice_bias:  # its values differ by less than bf16 resolves
            self.e_score_correction_bias = nn.Buffer(torch.empty(spec.experts, dtype=torch.float32))

    def route(self, inputs: Tensor, context: Context) -> Routing:
        """Runs under autograd. It is deterministic, so a recomputed block chooses the same experts again."""
        spec, logits = self.spec, self(inputs, context)
        scores = logits.softmax(1) if spec.scores == "softmax" else logits.sigmoid()
        chosen = self._choose(scores.detach())
        weights = scores.gather(1, chosen)
        if spec.normalises:
            total = weights.sum(1, keepdim=True)
            weights = weights / (total + 1e-20 if spec.scores == "sigmoid" else total)  # all sigmoids may underflow
        return Routing(chosen, weights if spec.scale == 1 else weights * spec.scale, scores)

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if spec.choice_bias:
            scores = scores + self.e_score_correction_bias
        if spec.top_groups < spec.groups:
            grouped = scores.unflatten(1, (spec.groups, -1))
            merits = grouped.topk(2).values.sum(2)
            is_closed = torch.ones_like(merits, dtype=torch.bool).scatter_(1, merits.topk(spec.top_groups).indices, 0)
            scores = grouped.masked_fill(is_closed[:, :, None], -torch.inf).flatten(1)
        return scores.topk(spec.top_k, sorted=False).indices
