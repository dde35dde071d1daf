"""The embedding lookup, with a gradient that uses the weight's accumulator."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops.accumulate import Accumulator, accumulator_of
from packtrain.ops.backend import wide_dtype


def embed(tokens: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    """[tokens] -> [tokens, hidden]. As in `nn.Embedding`, looking up `padding_id` gives its row no gradient."""
    hidden: Tensor = _Embed.apply(tokens, weight, padding_id)
    return hidden


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.accumulator, ctx.padding_id = accumulator_of(weight), padding_id
        ctx.save_for_backward(tokens, weight)
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        if ctx.padding_id is not None:
            grad = grad.masked_fill((tokens == ctx.padding_id)[:, None], 0)
        grad_sum, rows, _ = ctx.accumulator or Accumulator(torch.zeros_like(weight, dtype=wide_dtype(weight)))
        if rows is not None and not len(rows):
            return None, None, None
        if rows is not None:
            slots = torch.searchsorted(rows, tokens).clamp_(max=len(rows) - 1)
            tokens, grad = slots, grad.masked_fill((rows[slots] != tokens)[:, None], 0)
        grad_sum.index_add_(0, tokens, grad.to(grad_sum.dtype))
        return None, None if ctx.accumulator else grad_sum.to(weight.dtype), None
