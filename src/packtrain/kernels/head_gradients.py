"""The head's gradients, from exponentials that were stored or are formed again a span of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels.accumulate import Accumulator, add_product
from packtrain.kernels.backend import wide_dtype
from packtrain.kernels.head_plan import Plan, spans, sums_in_own_type
from packtrain.kernels.logsumexp import Softmax, VocabularyShard, tiles_for
from packtrain.kernels.rows import scale_rows
from packtrain.kernels.tiles import Logits, RowTerms

Blocks = Iterator[tuple[slice, Tensor]]  # spans of columns, each with exponentials that hold until the next is taken


@dataclass(frozen=True)
class _Stored:
    out: Tensor  # [rows, vocabulary]

    def of_all_tokens(self) -> Blocks:
        yield slice(0, None), self.out

    def of_tokens(self, numbers: Tensor) -> Blocks:
        aligned = functional.pad(numbers, (0, -len(numbers) % 8))  # which keeps the product on its fast kernels
        yield slice(0, None), self.out.index_select(1, aligned)[:, : len(numbers)]


@dataclass(frozen=True)
class _Recomputed:
    hidden: Tensor
    targets: Tensor  # numbered within the shard
    terms: RowTerms
    logits: Logits
    scratch: Tensor  # [at least the rows, a span's columns]

    def of_all_tokens(self) -> Blocks:
        for span in spans(len(self.logits.weight), self.scratch.shape[1]):
            yield span, self._form(self.logits.of_tokens(span), self.targets, span.start)

    def of_tokens(self, numbers: Tensor) -> Blocks:
        """As a small vocabulary of their own, since the host does not know in which spans they lie."""
        places = torch.searchsorted(numbers, self.targets).clamp_(max=len(numbers) - 1)
        targets = torch.where(numbers[places] == self.targets, places, -1)
        for span in spans(len(numbers), self.scratch.shape[1]):
            yield span, self._form(self.logits.of_tokens(numbers[span]), targets, span.start)

    def _form(self, logits: Logits, targets: Tensor, first_token: int) -> Tensor:
        out = self.scratch[: len(self.hidden), : len(logits.weight)]
        tiles_for(self.hidden).recompute(self.hidden, targets, first_token, self.terms, logits, out)
        return out


class Gradients:
    """The gradients of the hidden states, the weight and the bias, gathered block by block."""

    def __init__(
        self,
        hidden: Tensor,
        logits: Logits,
        shard: VocabularyShard,
        plan: Plan,
        needs: tuple[bool, ...],
        accumulator: Accumulator | None,
        hidden_dtype: torch.dtype | None = None,
    ) -> None:
        self._hidden, self._logits, self._shard, self._plan = hidden, logits, shard, plan
        weight, (needs_hidden, needs_weight, needs_bias) = logits.weight, needs[:3]
        self.hidden = torch.empty_like(hidden, dtype=hidden_dtype) if needs_hidden else None
        self.weight: Tensor | None = None  # stays None if the accumulator takes it
        self._sum = accumulator if needs_weight else None
        if needs_weight and accumulator is None:
            self.weight = weight.new_empty(weight.shape, dtype=weight_sum_dtype(hidden, plan))
            self._sum = Accumulator(self.weight, is_stale=True)
        if self._sum is not None and self._sum.is_stale and not len(hidden):  # the first rows would overwrite it
            self._sum.total.zero_()
        self.bias = weight.new_zeros(len(weight), dtype=wide_dtype(hidden)) if needs_bias else None

    def add_stored(self, rows: slice, out: Tensor, row_scale: Tensor) -> None:
        """Takes the gradient of the logits of `rows`, which is `row_scale[:, None] * out`. Rows come in order."""
        self._add(rows, _Stored(out), row_scale)

    def add_recomputed(
        self, targets: Tensor, softmax: Softmax, grad_logprobs: Tensor, grad_entropy: Tensor | None = None
    ) -> None:
        """Takes all the rows, given their statistics."""
        scratch, targets = self._plan.scratch(self._hidden), self._shard.own_numbers(targets)
        terms, row_scale = softmax.gradient_terms(grad_logprobs, grad_entropy)
        for rows in spans(len(targets), self._plan.rows):
            exponentials = _Recomputed(self._hidden[rows], targets[rows], terms.of_rows(rows), self._logits, scratch)
            self._add(rows, exponentials, row_scale[rows])

    def _add(self, rows: slice, exponentials: _Stored | _Recomputed, row_scale: Tensor) -> None:
        hidden, weight_sum = self._hidden[rows], self._sum
        hidden_sum = None if self.hidden is None else row_scale.new_empty(hidden.shape)
        scaled = hidden if weight_sum is None else scale_rows(hidden, row_scale, torch.empty_like(hidden))
        for tokens, out in exponentials.of_all_tokens():
            if hidden_sum is not None:
                add_product(hidden_sum, out, self._logits.weight[tokens], overwrite=tokens.start == 0)
            if weight_sum is not None and weight_sum.rows is None:
                add_product(weight_sum.total[tokens], out.T, scaled, overwrite=weight_sum.is_stale and rows.start == 0)
            if self.bias is not None:
                add_product(self.bias[tokens][None], row_scale[None].to(out.dtype), out)
        if weight_sum is not None and weight_sum.rows is not None and len(weight_sum.rows):
            for places, out in exponentials.of_tokens(weight_sum.rows):
                add_product(weight_sum.total[places], out.T, scaled)
        if self.hidden is not None and hidden_sum is not None:
            scale_rows(self._shard.sum_(hidden_sum), row_scale, self.hidden[rows])


def weight_sum_dtype(hidden: Tensor, plan: Plan) -> torch.dtype:
    return hidden.dtype if sums_in_own_type(len(hidden), plan) else wide_dtype(hidden)
