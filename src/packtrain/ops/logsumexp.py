"""The softmax over a vocabulary as a two-level log-sum-exp, without storing logits.

Level one runs in the epilogue of the matmul. For each tile of the vocabulary it sums `exp(logit - shift)`
over every column but the target's, and can store those exponentials. Level two merges the tiles, and then the
ranks if the vocabulary is split.

The shift is the target's own logit, known before the matmul. All tiles of a row thus share one scale, and the stored
exponentials are the logits' gradient up to a factor for each row, with no further pass over them. Only a tile that
would overflow takes its maximum instead, and only such rows are rescaled afterwards. Leaving the target out of the
sum gives `1 - p` without cancellation when its probability is near 1.

Once a row's statistics are known, any span of its exponentials can be recomputed under its final shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, distributed

from packtrain.ops import backend
from packtrain.ops.tiles import Logits, ReferenceTiles, RowTerms

if TYPE_CHECKING:
    from packtrain.ops.triton.tiles import TritonTiles


@dataclass(frozen=True)
class VocabularyShard:
    """Under tensor parallelism, this rank's weight holds only the tokens from `offset` on; `group` holds the rest."""

    offset: int = 0
    group: distributed.ProcessGroup | None = None
    largest: int | None = None  # the largest shard's size. All ranks plan for it, to chunk their rows alike

    def own_numbers(self, tokens: Tensor) -> Tensor:
        return tokens - self.offset if self.offset else tokens

    def sum_(self, values: Tensor) -> Tensor:
        if self.group is not None:
            distributed.all_reduce(values, group=self.group)
        return values


class Softmax(NamedTuple):
    """The statistics of some rows; each is [rows]. Below, `e` is `exp(logit - shift)`."""

    logprobs: Tensor
    row_scale: Tensor  # times a row of exponentials, the gradient with respect to `hidden @ weight.T + bias`
    anchors: Tensor  # the targets' logits
    shift: Tensor
    others: Tensor  # the sum of `e` without the target's
    slope: Tensor | None  # the softcap's derivative at the target
    moment: Tensor | None  # the sum of `e * log(e)` without the target's
    entropy: Tensor | None

    @staticmethod
    def of_no_rows(hidden: Tensor, entropy: bool) -> "Softmax":
        def empty() -> Tensor:
            return hidden.new_empty(0, dtype=backend.wide_dtype(hidden))

        return Softmax(empty(), empty(), empty(), empty(), empty(), None, empty(), empty() if entropy else None)

    @staticmethod
    def join(parts: Sequence["Softmax"]) -> "Softmax":
        if len(parts) == 1:
            return parts[0]
        return Softmax._make(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))

    def balance(self, total: Tensor) -> Tensor:
        """Minus the target's column, given the `total` of the others: a row's logit gradients sum to zero."""
        return total if self.slope is None else total * self.slope

    def gradient_terms(self, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> tuple[RowTerms, Tensor]:
        """Returns the terms to recompute the exponentials, and the row factors that make them the logits' gradient."""
        if grad_entropy is None:
            return RowTerms(self.shift, self.balance(self.others), None), self.row_scale * grad_logprobs
        assert self.entropy is not None
        assert self.moment is not None
        # Column j's gradient is `-p[j] * (level + grad_entropy * log(e[j]))`.
        level = grad_logprobs + grad_entropy * (self.logprobs + self.entropy + (self.shift - self.anchors))
        balance = self.balance(level * self.others + grad_entropy * self.moment)
        return RowTerms(self.shift, balance, torch.stack([level, grad_entropy], 1)), self.row_scale


def tiles_for(hidden: Tensor) -> "ReferenceTiles | TritonTiles":
    if backend.uses_triton(hidden):
        from packtrain.ops.triton.tiles import TritonTiles

        return TritonTiles.for_gpu(hidden)
    return ReferenceTiles()


def _dot_with_rows(hidden: Tensor, weight: Tensor, bias: Tensor | None, indices: Tensor) -> Tensor:
    """`hidden[i] @ weight[indices[i]] + bias[indices[i]]` in fp32, or 0 where the index is outside `weight`."""
    if backend.uses_triton(hidden):
        from packtrain.ops.triton import rows

        return rows.dot_with_rows(hidden, weight, bias, indices)
    clamped = indices.clamp(0, len(weight) - 1)
    dots = (backend.widen(hidden) * weight[clamped]).sum(1)
    return torch.where(clamped == indices, dots if bias is None else dots + bias[clamped], 0)


def softmax(
    hidden: Tensor, targets: Tensor, logits: Logits, shard: VocabularyShard, entropy: bool, out: Tensor | None = None
) -> Softmax:
    """hidden [rows, hidden], targets [rows]. Fills `out` [rows, vocabulary] with the log-probability's gradient."""
    tiles, targets = tiles_for(hidden), shard.own_numbers(targets)
    anchors, slope = logits.transform(shard.sum_(_dot_with_rows(hidden, logits.weight, logits.bias, targets)))
    partials = tiles.exponentiate(hidden, targets, anchors, logits, out, entropy)
    merged = tiles.merge(partials)
    if shard.group is not None:
        ranks = [torch.empty_like(merged) for _ in range(shard.group.size())]
        distributed.all_gather(ranks, merged, group=shard.group)
        merged = tiles.merge(torch.stack(ranks, 1))
    logprobs, row_scale, spread = tiles.normalise(merged, anchors, logits.temperature)
    result = Softmax(logprobs, row_scale, anchors, merged[0], merged[1], slope, merged[2] if entropy else None, spread)
    if out is not None:
        tiles.finish(out, partials[0], result.shift, anchors, targets, result.balance(result.others))
    return result
