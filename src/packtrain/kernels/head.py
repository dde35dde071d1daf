"""The output head: hidden states to log-probabilities and their gradients, within a budget of scratch memory.

The route decides how many products of the vocabulary's size a row costs:

1. no gradient;
2. a frozen head, since each row's hidden-state gradient can be kept and scaled later;
3. `token_loss`, where a row's weight in the loss is known in the forward pass, or so few rows that all their
   exponentials can be kept for the backward pass;
4. anything else, which takes only the statistics at first and then forms the exponentials again.

A small budget can make that last way the fastest for any head; see `head_plan.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from packtrain.kernels.accumulate import Accumulator
from packtrain.kernels.backend import wide_dtype
from packtrain.kernels.head_gradients import Gradients
from packtrain.kernels.head_plan import Plan, Sizes, cheapest_plan, spans
from packtrain.kernels.logsumexp import Softmax, VocabularyShard, softmax, tiles_for
from packtrain.kernels.rows import scale_rows
from packtrain.kernels.tiles import Logits

GPU_SCRATCH_BYTES = 1536 << 20
CPU_SCRATCH_BYTES = 256 << 20
_FROZEN_SCRATCH_BYTES = 352 << 20  # large chunks pay by adding to the weight's gradient less often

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

    def logprobs(
        self, hidden: Tensor, targets: Tensor, accumulator: Accumulator | None = None, *, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """hidden [rows, hidden], targets [rows] -> log-probabilities and, if asked for, entropies, in fp32.

        The backward pass puts the weight's gradient into `accumulator` if there is one.
        """
        head, hidden, targets = self._packed(), _packed(hidden), targets.contiguous()
        if not head._is_differentiated(hidden):
            with _as_given(hidden):
                statistics = _statistics(head, hidden, targets, entropy)
            return statistics.logprobs, statistics.entropy
        results: tuple[Tensor, Tensor | None] = _Logprobs.apply(
            hidden, head.logits.weight, head.logits.bias, targets, head, accumulator, entropy
        )
        return results

    def token_loss(
        self, hidden: Tensor, targets: Tensor, loss: ChunkLoss, accumulator: Accumulator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns a loss that is a sum over rows, and the detached log-probabilities.

        The weight's gradient goes into `accumulator` at once if there is one, so then the loss must not be scaled.
        """
        if not self._is_differentiated(hidden):
            logprobs, _ = self.logprobs(hidden, targets)
            return loss(logprobs, slice(None)), logprobs
        head = self._packed()
        results: tuple[Tensor, Tensor] = _TokenLoss.apply(
            _packed(hidden), head.logits.weight, head.logits.bias, targets.contiguous(), head, loss, accumulator
        )
        return results

    def _packed(self) -> "Head":
        bias = None if self.logits.bias is None else _packed(self.logits.bias)
        return replace(self, logits=replace(self.logits, weight=_packed(self.logits.weight), bias=bias))

    def _is_differentiated(self, hidden: Tensor) -> bool:
        return torch.is_grad_enabled() and (hidden.requires_grad or self.logits.are_trained)

    def budget(self, hidden: Tensor) -> int:
        return self.scratch_bytes or usual_scratch_bytes(on_gpu=hidden.is_cuda)

    @property
    def width(self) -> int:
        """That of a block which spans the whole vocabulary."""
        return self.shard.largest or len(self.logits.weight)

    def sizes(self, hidden: Tensor, accumulator: Accumulator | None = None) -> Sizes:
        trained = len(accumulator.total) if accumulator and not self.shard.largest else self.width
        trained *= self.logits.weight.requires_grad
        return Sizes(len(hidden), hidden.shape[1], self.width, trained, hidden.element_size(), tiles_for(hidden))

    def plan_for(
        self, hidden: Tensor, accumulator: Accumulator | None = None, *, held: int = 0, have_statistics: bool = False
    ) -> Plan:
        """`held` bytes of the budget are taken already."""
        if self.plan is not None:
            return Plan(self.plan.rows, min(self.plan.columns, self.width))
        budget = self.budget(hidden) - held
        if self.scratch_bytes is None and not self.logits.weight.requires_grad:
            budget = min(budget, _FROZEN_SCRATCH_BYTES)
        return cheapest_plan(self.sizes(hidden, accumulator), budget, have_statistics=have_statistics)


def _packed(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, as the kernels read it."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


@contextmanager
def _as_given(hidden: Tensor) -> Iterator[None]:
    """Keeps the caller's autocast off the fp32 sums, and launches on the tensors' own card."""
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
    """Spans of rows with their statistics and all their exponentials, which the next span overwrites."""
    scratch = plan.scratch(hidden)
    for rows in spans(len(hidden), plan.rows):
        out = scratch[: rows.stop - rows.start, : len(head.logits.weight)]
        yield rows, softmax(hidden[rows], targets[rows], head.logits, head.shard, entropy, out), out


def _can_store(head: Head, hidden: Tensor, plan: Plan) -> bool:
    return len(hidden) > 0 and plan.columns == head.width


def _loss_and_row_weights(loss: ChunkLoss, logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    logprobs = logprobs.detach().requires_grad_()
    with torch.enable_grad():
        value = loss(logprobs, rows)
    return value.detach(), torch.autograd.grad(value, logprobs)[0]


def _loss_and_gradients(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    loss: ChunkLoss,
    needs: tuple[bool, ...],
    accumulator: Accumulator | None,
) -> tuple[Tensor, Tensor, Gradients]:
    plan = head.plan_for(hidden, accumulator)
    gradients = Gradients(hidden, head.logits, head.shard, plan, needs, accumulator)
    with _as_given(hidden):
        if not _can_store(head, hidden, plan):
            statistics = _statistics(head, hidden, targets, entropy=False)
            total, row_weights = _loss_and_row_weights(loss, statistics.logprobs, slice(0, len(hidden)))
            gradients.add_recomputed(targets, statistics, row_weights)
            return total, statistics.logprobs, gradients
        values, logprobs = [], []
        for rows, block, out in _stored_blocks(head, hidden, targets, plan, entropy=False):
            value, row_weights = _loss_and_row_weights(loss, block.logprobs, rows)
            gradients.add_stored(rows, out, block.row_scale * row_weights)
            values.append(value)
            logprobs.append(block.logprobs)
        return torch.stack(values).sum(), torch.cat(logprobs), gradients


class _TokenLoss(torch.autograd.Function):
    """The backward pass scales the forward pass's gradients in place and gives them away; a second makes them anew."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        loss: ChunkLoss,
        accumulator: Accumulator | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.arguments = head, (loss, ctx.needs_input_grad, accumulator)
        total, logprobs, ctx.gradients = _loss_and_gradients(head, hidden, targets, *ctx.arguments)
        ctx.save_for_backward(hidden, targets, weight, bias)
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, _, _ = ctx.saved_tensors
        gradients = ctx.gradients or _loss_and_gradients(ctx.head, hidden, targets, *ctx.arguments)[2]
        ctx.gradients = None
        scaled = (
            None
            if each is None
            else scale_rows(each, grad, each if each.dtype == hidden.dtype else hidden.new_empty(each.shape))
            for each in (gradients.hidden, gradients.weight)
        )
        return *scaled, None if gradients.bias is None else gradients.bias * grad, None, None, None, None


def _statistics_and_hidden_gradient(
    head: Head, hidden: Tensor, targets: Tensor, entropy: bool
) -> tuple[Softmax, Tensor | None]:
    """For a frozen head. The gradient is that of each row's own log-probability; None if it is too costly to keep."""
    wide = wide_dtype(hidden)
    held = hidden.numel() * wide.itemsize
    plan = head.plan_for(hidden, held=held)
    if held >= head.budget(hidden) or not _can_store(head, hidden, plan):
        return _statistics(head, hidden, targets, entropy), None
    gradients, blocks = Gradients(hidden, head.logits, head.shard, plan, (True, False, False), None, wide), []
    for rows, block, out in _stored_blocks(head, hidden, targets, plan, entropy):
        gradients.add_stored(rows, out, block.row_scale)
        blocks.append(block)
    return Softmax.join(blocks), gradients.hidden


def _statistics_and_exponentials(
    head: Head, hidden: Tensor, targets: Tensor, accumulator: Accumulator | None, entropy: bool
) -> tuple[Softmax, Tensor | None]:
    """The exponentials are None unless those of all rows fit."""
    plan = head.plan_for(hidden, accumulator)
    if plan.rows < len(hidden) or not _can_store(head, hidden, plan):
        return _statistics(head, hidden, targets, entropy), None
    [(_, statistics, out)] = _stored_blocks(head, hidden, targets, plan, entropy)
    return statistics, out


class _Logprobs(torch.autograd.Function):
    """What the forward pass keeps serves only the log-probabilities' gradient, not the entropy's."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        accumulator: Accumulator | None,
        entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.is_trained = head.logits.are_trained
        # `kept` is not among the saved tensors, so that the backward pass can free it before it takes other scratch.
        with _as_given(hidden):
            if ctx.is_trained:
                statistics, ctx.kept = _statistics_and_exponentials(head, hidden, targets, accumulator, entropy)
            else:
                statistics, ctx.kept = _statistics_and_hidden_gradient(head, hidden, targets, entropy)
        ctx.head, ctx.accumulator = head, accumulator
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
        with _as_given(hidden):
            if kept is not None and not ctx.is_trained:
                return scale_rows(kept, grad_logprobs.contiguous(), torch.empty_like(hidden)), *[None] * 6
            plan = head.plan_for(hidden, ctx.accumulator, have_statistics=kept is None)
            gradients = Gradients(hidden, head.logits, head.shard, plan, ctx.needs_input_grad, ctx.accumulator)
            if kept is None:
                gradients.add_recomputed(targets, statistics, grad_logprobs, grad_entropy)
            else:
                gradients.add_stored(slice(0, len(hidden)), kept, statistics.row_scale * grad_logprobs)
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None, None
