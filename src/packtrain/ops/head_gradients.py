"""The head's gradients, from exponentials that were stored or are recomputed a span of the vocabulary at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.accumulate import Accumulator, add_matmul
from packtrain.ops.head_plan import Plan, spans, sums_in_own_type
from packtrain.ops.logsumexp import Softmax, tiles_for
from packtrain.ops.rows import scale_rows
from packtrain.ops.tiles import RowTerms

if TYPE_CHECKING:
    from packtrain.ops.head import Head

Blocks = Iterator[tuple[slice, Tensor]]  # spans of columns, each with exponentials that the next span overwrites
Exponentials = Callable[[Tensor | None], Blocks]  # of the tokens with these ascending ids, or with None of all


class Gradients:
    """The gradients of the hidden states, the weight and the bias, gathered block by block."""

    def __init__(self, head: "Head", hidden: Tensor, plan: Plan, hidden_dtype: torch.dtype | None = None) -> None:
        self._hidden, self._logits, self._shard, self._plan = hidden, head.logits, head.shard, plan
        weight, bias = head.logits.weight, head.logits.bias
        self.hidden = torch.empty_like(hidden, dtype=hidden_dtype) if hidden.requires_grad else None
        self.weight: Tensor | None = None  # stays None if the accumulator takes it
        self._sum = head.accumulator if weight.requires_grad else None
        if weight.requires_grad and self._sum is None:
            self.weight = weight.new_empty(weight.shape, dtype=weight_sum_dtype(hidden, plan))
            self._sum = Accumulator(self.weight, is_stale=True)
        if self._sum is not None and self._sum.is_stale and not len(hidden):  # the first rows would overwrite it
            self._sum.grad_sum.zero_()
        needs_bias = bias is not None and bias.requires_grad
        self.bias = weight.new_zeros(len(weight), dtype=backend.wide_dtype(hidden)) if needs_bias else None

    def add_stored(self, rows: slice, out: Tensor, row_scale: Tensor) -> None:
        """Backpropagates the logits' gradient `row_scale[:, None] * out` for `rows`. Spans must come in order."""
        self._add(rows, partial(_stored, out), row_scale)

    def add_recomputed(
        self, targets: Tensor, softmax: Softmax, grad_logprobs: Tensor, grad_entropy: Tensor | None = None
    ) -> None:
        """Backpropagates all rows, recomputing their exponentials from the `softmax` statistics."""
        scratch, targets = self._plan.scratch(self._hidden), self._shard.own_numbers(targets)
        terms, row_scale = softmax.gradient_terms(grad_logprobs, grad_entropy)
        for rows in spans(len(targets), self._plan.rows):
            exponentials = partial(self._recomputed, self._hidden[rows], targets[rows], terms.of_rows(rows), scratch)
            self._add(rows, exponentials, row_scale[rows])

    def _recomputed(
        self, hidden: Tensor, targets: Tensor, terms: RowTerms, scratch: Tensor, tokens: Tensor | None
    ) -> Blocks:
        """Treats given `tokens` as a vocabulary of their own, since the host does not know which spans hold them."""
        if tokens is not None:
            places = torch.searchsorted(tokens, targets).clamp_(max=len(tokens) - 1)
            targets = torch.where(tokens[places] == targets, places, -1)
        for span in spans(len(self._logits.weight if tokens is None else tokens), scratch.shape[1]):
            logits = self._logits.of_tokens(span if tokens is None else tokens[span])
            out = scratch[: len(hidden), : len(logits.weight)]
            tiles_for(hidden).recompute(hidden, targets, span.start, terms, logits, out)
            del logits  # the budget has room for one copy of the tokens' weights
            yield span, out

    def _add(self, rows: slice, exponentials: Exponentials, row_scale: Tensor) -> None:
        hidden, weight_sum = self._hidden[rows], self._sum
        hidden_sum = None if self.hidden is None else row_scale.new_empty(hidden.shape)
        scaled = hidden if weight_sum is None else scale_rows(hidden, row_scale, torch.empty_like(hidden))
        for tokens, out in exponentials(None):
            if hidden_sum is not None:
                add_matmul(hidden_sum, out, self._logits.weight[tokens], overwrite=tokens.start == 0)
            if weight_sum is not None and weight_sum.rows is None:
                overwrite = weight_sum.is_stale and rows.start == 0
                add_matmul(weight_sum.grad_sum[tokens], out.T, scaled, overwrite=overwrite)
            if self.bias is not None:
                add_matmul(self.bias[tokens][None], row_scale[None].to(out.dtype), out)
        if weight_sum is not None and weight_sum.rows is not None and len(weight_sum.rows):
            for places, out in exponentials(weight_sum.rows):
                add_matmul(weight_sum.grad_sum[places], out.T, scaled)
        if self.hidden is not None and hidden_sum is not None:
            scale_rows(self._shard.sum_(hidden_sum), row_scale, self.hidden[rows])


def _stored(out: Tensor, tokens: Tensor | None) -> Blocks:
    if tokens is not None:
        aligned = functional.pad(tokens, (0, -len(tokens) % 8))  # which keeps the matmul on its fast kernels
        out = out.index_select(1, aligned)[:, : len(tokens)]
    yield slice(0, None), out


def weight_sum_dtype(hidden: Tensor, plan: Plan) -> torch.dtype:
    return hidden.dtype if sums_in_own_type(len(hidden), plan) else backend.wide_dtype(hidden)
