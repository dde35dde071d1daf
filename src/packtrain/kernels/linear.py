"""The matrix product and the embedding lookup, with gradients that use a weight's accumulator.

A product is written after its autograd node has saved its tensors. Recomputing a block stops at the last tensor that
is saved, so the block's last product is not made twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels.accumulate import WeightGradient, accumulator_of, add_product


class Rebuild(NamedTuple):
    """How to make a product's input again, from tensors that the backward pass keeps anyway."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, rebuild: Rebuild | None = None) -> Tensor:
    """[tokens, in] -> [tokens, out]. With `rebuild`, `inputs` is not kept for the backward pass."""
    outputs: Tensor = _Linear.apply(inputs, weight, bias, rebuild)
    with torch.no_grad():
        if bias is None:
            torch.mm(inputs, weight.T, out=outputs)
        else:
            torch.addmm(bias, inputs, weight.T, out=outputs)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, rebuild: Rebuild | None) -> Tensor:
        ctx.rebuild, kept = rebuild or (None, (inputs,))
        ctx.accumulator = accumulator_of(weight)
        ctx.save_for_backward(weight, *(kept if weight.requires_grad else ()))
        return inputs.new_empty(len(inputs), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *kept = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_weight = None
        if needs_weight:
            inputs = ctx.rebuild(*kept) if ctx.rebuild else kept[0]
            if ctx.accumulator is None:
                grad_weight = grad.T @ inputs
            else:
                add_product(ctx.accumulator.total, grad.T, inputs)
        return grad @ weight if needs_inputs else None, grad_weight, grad.sum(0) if needs_bias else None, None


def embed(tokens: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    """[tokens] -> [tokens, hidden]. As in `nn.Embedding`, looking up `padding_id` gives its row no gradient."""
    hidden: Tensor = _Embed.apply(tokens, weight, padding_id)
    return hidden


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.gradient, ctx.padding_id = WeightGradient(weight), padding_id
        ctx.save_for_backward(tokens, weight)
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        if ctx.padding_id is not None:
            grad = grad.masked_fill((tokens == ctx.padding_id)[:, None], 0)
        total, accumulator = ctx.gradient.begin(weight), ctx.gradient.accumulator
        if accumulator is not None and (rows := accumulator.rows) is not None:
            places = torch.searchsorted(rows, tokens).clamp_(max=len(rows) - 1)
            tokens, grad = places, grad.masked_fill((rows[places] != tokens)[:, None], 0)
        total.index_add_(0, tokens, grad.to(total.dtype))
        return None, ctx.gradient.for_autograd(total), None
