"""The fused head: hidden states to log-probabilities and their gradients, without ever holding the full logits.

It works on blocks of exp(logit - shift) that fit a scratch budget. Up to a factor for each row, such a block is also
the logits' gradient (see `logsumexp.py`). When that factor is known decides the cost, in matmuls with the weight:

1. without a gradient;
2. for a frozen head, since each row's hidden-state gradient can be kept and scaled in the backward pass;
3. for `token_loss`, where a row's weight in the loss is known in the forward pass, or if one block holds all rows;
4. otherwise: the forward pass keeps only the softmax statistics, and the backward pass recomputes the blocks.

Under a small budget, recomputing can be the fastest way for any head; see `head_plan.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from packtrain.ops.accumulate import Accumulator
from packtrain.ops.backend import wide_dtype
from packtrain.ops.head_gradients import Gradients
from packtrain.ops.head_plan import Plan, Sizes, cheapest_plan, spans
from packtrain.ops.logsumexp import Softmax, VocabularyShard, softmax, tiles_for
from packtrain.ops.rows import scale_rows
from packtrain.ops.tiles import Logits

GPU_SCRATCH_BYTES = 1536 << 20
CPU_SCRATCH_BYTES = 256 << 20
_FROZEN_SCRATCH_BYTES = 352 << 20  # larger chunks only save passes over the weight's gradient

ChunkLoss = Callable[[Tensor, slice], Tensor]  # the log-probabilities of a span of rows -> their summed loss


def usual_scratch_bytes(*, on_gpu: bool, is_trained: bool = True) -> int:
    most = GPU_SCRATCH_BYTES if on_gpu else CPU_SCRATCH_BYTES
    return most if is_trained else min(most, _FROZEN_SCRATCH_BYTES)


@dataclass(frozen=True)
class Head:
    logits: Logits
    shard: VocabularyShard = field(default_factory=VocabularyShard)
    scratch_bytes: int | None = None  # beyond the inputs, their gradients and the sum of the weight's gradient
    plan: Plan | None = None  # overrides the choice of blocks, and so the budget
    accumulator: Accumulator | None = None  # takes the weight's gradient, in place of autograd

    def logprobs(self, hidden: Tensor, targets: Tensor, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """hidden [rows, hidden], targets [rows] -> log-probabilities and, if asked for, entropies, in fp32."""
        head, hidden, targets = self._contiguous(), _contiguous(hidden), targets.contiguous()
        if not head.needs_grad(hidden):
            with _no_autocast(hidden):
                statistics = _statistics(head, hidden, targets, entropy)
            return statistics.logprobs, statistics.entropy
        results: tuple[Tensor, Tensor | None] = _Logprobs.apply(
            hidden, head.logits.weight, head.logits.bias, targets, head, entropy
        )
        return results

    def token_loss(self, hidden: Tensor, targets: Tensor, loss: ChunkLoss) -> tuple[Tensor, Tensor]:
        """Returns a loss that is a sum over rows, and the detached log-probabilities.

        With an `accumulator`, the forward pass already adds the weight's gradient, so the loss must not be scaled.
        """
        if not self.needs_grad(hidden):
            logprobs, _ = self.logprobs(hidden, targets)
            return loss(logprobs, slice(None)), logprobs
        head = self._contiguous()
        compute = partial(_loss_and_gradients, head, targets=targets.contiguous(), loss=loss)
        return summed_in_forward(compute, _contiguous(hidden), head.logits)

    def _contiguous(self) -> "Head":
        bias = None if self.logits.bias is None else _contiguous(self.logits.bias)
        return replace(self, logits=replace(self.logits, weight=_contiguous(self.logits.weight), bias=bias))

    def needs_grad(self, hidden: Tensor) -> bool:
        return torch.is_grad_enabled() and (hidden.requires_grad or self.logits.are_trained)

    def budget(self, hidden: Tensor) -> int:
        return self.scratch_bytes or usual_scratch_bytes(on_gpu=hidden.is_cuda)

    @property
    def width(self) -> int:
        """The columns of a block that spans the whole vocabulary."""
        return self.shard.largest or len(self.logits.weight)

    def sizes(self, hidden: Tensor) -> Sizes:
        trained = len(self.accumulator.grad_sum) if self.accumulator and not self.shard.largest else self.width
        trained *= self.logits.weight.requires_grad
        return Sizes(len(hidden), hidden.shape[1], self.width, trained, hidden.element_size(), tiles_for(hidden))

    def plan_for(self, hidden: Tensor, *, held: int = 0, have_statistics: bool = False) -> Plan:
        """Chooses the blocks' shape. `held` bytes of the budget are already in use."""
        if self.plan is not None:
            return Plan(self.plan.rows, min(self.plan.columns, self.width))
        budget = self.budget(hidden) - held
        if self.scratch_bytes is None and not self.logits.weight.requires_grad:
            budget = min(budget, _FROZEN_SCRATCH_BYTES)
        return cheapest_plan(self.sizes(hidden), budget, have_statistics=have_statistics)


def _contiguous(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and 16-byte aligned, as the kernels need it."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


@contextmanager
def _no_autocast(hidden: Tensor) -> Iterator[None]:
    """Keeps the caller's autocast off the fp32 sums, and launches kernels on the GPU that holds `hidden`."""
    with torch.autocast(hidden.device.type, enabled=False), torch.cuda.device_of(hidden):
        yield


def _statistics(head: Head, hidden: Tensor, targets: Tensor, entropy: bool) -> Softmax:
    if not len(hidden):
        return Softmax.of_no_rows(hidden, entropy)
    blocks = spans(len(hidden), head.sizes(hidden).statistics_rows(head.budget(hidden)))
    return Softmax.join([softmax(hidden[rows], targets[rows], head.logits, head.shard, entropy) for rows in blocks])


def _stored_blocks(
    head: Head, hidden: Tensor, targets: Tensor, plan: Plan, entropy: bool
) -> Iterator[tuple[slice, Softmax, Tensor]]:
    """Yields each span of rows with its statistics and its exponentials, which the next span overwrites."""
    scratch = plan.scratch(hidden)
    for rows in spans(len(hidden), plan.rows):
        out = scratch[: rows.stop - rows.start, : len(head.logits.weight)]
        yield rows, softmax(hidden[rows], targets[rows], head.logits, head.shard, entropy, out), out


def _can_store(head: Head, hidden: Tensor, plan: Plan) -> bool:
    return len(hidden) > 0 and plan.columns == head.width


def loss_and_row_weights(loss: ChunkLoss, logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    logprobs = logprobs.detach().requires_grad_()
    with torch.enable_grad():
        value = loss(logprobs, rows)
    return value.detach(), torch.autograd.grad(value, logprobs)[0]


def _loss_and_gradients(
    head: Head, hidden: Tensor, targets: Tensor, loss: ChunkLoss
) -> tuple[Tensor, Tensor, Gradients]:
    plan = head.plan_for(hidden)
    gradients = Gradients(head, hidden, plan)
    with _no_autocast(hidden):
        if not _can_store(head, hidden, plan):
            statistics = _statistics(head, hidden, targets, entropy=False)
            total, row_weights = loss_and_row_weights(loss, statistics.logprobs, slice(0, len(hidden)))
            gradients.add_recomputed(targets, statistics, row_weights)
            return total, statistics.logprobs, gradients
        values, logprobs = [], []
        for rows, block, out in _stored_blocks(head, hidden, targets, plan, entropy=False):
            value, row_weights = loss_and_row_weights(loss, block.logprobs, rows)
            gradients.add_stored(rows, out, block.row_scale * row_weights)
            values.append(value)
            logprobs.append(block.logprobs)
        return torch.stack(values).sum(), torch.cat(logprobs), gradients


LossAndGradients = Callable[[Tensor], tuple[Tensor, Tensor, Gradients]]  # of the hidden states; also each row's value


def summed_in_forward(compute: LossAndGradients, hidden: Tensor, logits: Logits) -> tuple[Tensor, Tensor]:
    """The loss as an autograd node, and the rows' detached values."""
    results: tuple[Tensor, Tensor] = _TokenLoss.apply(hidden, logits.weight, logits.bias, compute)
    return results


class _TokenLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass. Backward scales them in place; a second backward recomputes them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, compute: LossAndGradients
    ) -> tuple[Tensor, Tensor]:
        ctx.compute = compute
        total, values, ctx.gradients = compute(hidden)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.mark_non_differentiable(values)
        return total, values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, _, _ = ctx.saved_tensors
        gradients = ctx.gradients or ctx.compute(hidden)[2]
        ctx.gradients = None

        def scaled(values: Tensor | None) -> Tensor | None:
            if values is None:
                return None
            return scale_rows(values, grad, values if values.dtype == hidden.dtype else hidden.new_empty(values.shape))

        grad_bias = None if gradients.bias is None else gradients.bias * grad
        return scaled(gradients.hidden), scaled(gradients.weight), grad_bias, None


def _statistics_and_hidden_gradient(
    head: Head, hidden: Tensor, targets: Tensor, entropy: bool
) -> tuple[Softmax, Tensor | None]:
    """For a frozen head: also returns each row's gradient of its own log-probability, or None if that does not fit."""
    wide = wide_dtype(hidden)
    held = hidden.numel() * wide.itemsize
    plan = head.plan_for(hidden, held=held)
    if held >= head.budget(hidden) or not _can_store(head, hidden, plan):
        return _statistics(head, hidden, targets, entropy), None
    gradients = Gradients(head, hidden, plan, hidden_dtype=wide)
    blocks = []
    for rows, block, out in _stored_blocks(head, hidden, targets, plan, entropy):
        gradients.add_stored(rows, out, block.row_scale)
        blocks.append(block)
    return Softmax.join(blocks), gradients.hidden


def _statistics_and_exponentials(
    head: Head, hidden: Tensor, targets: Tensor, entropy: bool
) -> tuple[Softmax, Tensor | None]:
    """For a trained head: also returns the exponentials, or None unless those of all rows fit."""
    plan = head.plan_for(hidden)
    if plan.rows < len(hidden) or not _can_store(head, hidden, plan):
        return _statistics(head, hidden, targets, entropy), None
    [(_, statistics, out)] = _stored_blocks(head, hidden, targets, plan, entropy)
    return statistics, out


class _Logprobs(torch.autograd.Function):
    """Log-probabilities and entropies. If the entropy has a gradient, backward always recomputes the exponentials."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        ctx.head, ctx.is_trained = head, head.logits.are_trained
        score = _statistics_and_exponentials if ctx.is_trained else _statistics_and_hidden_gradient
        # `kept` is not among the saved tensors, so that the backward pass can free it before it takes other scratch.
        with _no_autocast(hidden):
            statistics, ctx.kept = score(head, hidden, targets, entropy)
        ctx.set_materialize_grads(False)
        # The weight and the bias are saved as well so that autograd notices if they change before the backward pass.
        ctx.save_for_backward(hidden, targets, weight, bias, *statistics)
        return statistics.logprobs, statistics.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, _, _, *saved = ctx.saved_tensors
        head, statistics = ctx.head, Softmax(*saved)
        kept, ctx.kept = ctx.kept if grad_entropy is None else None, None
        if grad_logprobs is None:
            grad_logprobs = torch.zeros_like(statistics.logprobs)
        with _no_autocast(hidden):
            if kept is not None and not ctx.is_trained:
                return scale_rows(kept, grad_logprobs.contiguous(), torch.empty_like(hidden)), *[None] * 5
            gradients = Gradients(head, hidden, head.plan_for(hidden, have_statistics=kept is None))
            if kept is None:
                gradients.add_recomputed(targets, statistics, grad_logprobs, grad_entropy)
            else:
                gradients.add_stored(slice(0, len(hidden)), kept, statistics.row_scale * grad_logprobs)
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None
