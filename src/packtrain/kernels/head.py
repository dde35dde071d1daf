"""The output head: hidden states to log-probabilities and their gradients, a chunk of rows at a time.

The route decides how many products of the vocabulary's size a row costs:

1. no gradient;
2. a frozen head, since each row's hidden-state gradient can be kept and scaled later;
3. `token_loss`, where a row's weight in the loss is known in the forward pass;
4. anything else, which forms the logits again in the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from packtrain.kernels.accumulate import Accumulator, add_product
from packtrain.kernels.backend import wide_dtype
from packtrain.kernels.logsumexp import Softmax, VocabularyShard, softmax, tiles_for, tilt_for
from packtrain.kernels.rows import scale_rows
from packtrain.kernels.tiles import Logits

GPU_SCRATCH_BYTES = 1536 << 20
CPU_SCRATCH_BYTES = 256 << 20
_FROZEN_SCRATCH_BYTES = 640 << 20  # large chunks pay by adding to the weight's gradient less often
_ROW_MULTIPLE = 128

ChunkLoss = Callable[[Tensor, slice], Tensor]  # the log-probabilities of a span of rows -> their summed loss


@dataclass(frozen=True)
class Head:
    logits: Logits
    shard: VocabularyShard = field(default_factory=VocabularyShard)
    scratch_bytes: int | None = None

    def logprobs(self, hidden: Tensor, targets: Tensor, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """hidden [rows, hidden], targets [rows] -> log-probabilities and, if asked for, entropies, in fp32."""
        head, hidden, targets = self._packed(), _packed(hidden), targets.contiguous()
        weight, bias = head.logits.weight, head.logits.bias
        frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        keep_gradient = frozen and hidden.requires_grad and torch.is_grad_enabled()
        results: tuple[Tensor, Tensor | None] = _Logprobs.apply(
            hidden, weight, bias, targets, head, entropy, keep_gradient
        )
        return results

    def token_loss(
        self, hidden: Tensor, targets: Tensor, loss: ChunkLoss, accumulator: Accumulator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns a loss that is a sum over rows, and the detached log-probabilities.

        The weight's gradient goes into `accumulator` at once if there is one, so then the loss must not be scaled.
        """
        weight, bias = self.logits.weight, self.logits.bias
        if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (hidden, weight, bias))):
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

    def chunk_rows(self, hidden: Tensor, *, store: bool) -> int:
        """The size that gives the fewest chunks within the scratch budget, and about equal ones."""
        rows, width = hidden.shape
        row_bytes = tiles_for(hidden).scratch_bytes_per_row(len(self.logits.weight)) + 12 * width
        row_bytes += self._scratch_width * hidden.element_size() if store else 0
        budget = GPU_SCRATCH_BYTES if hidden.is_cuda else CPU_SCRATCH_BYTES
        if not self.logits.weight.requires_grad:
            budget = min(budget, _FROZEN_SCRATCH_BYTES)
        most = max((self.scratch_bytes or budget) // row_bytes, 1)
        multiple = _ROW_MULTIPLE if most >= _ROW_MULTIPLE else 1
        count = max(-(-rows // (most - most % multiple)), 1)
        return max(-(-rows // (count * multiple)), 1) * multiple

    def chunks(self, hidden: Tensor, *, store: bool) -> Iterator[tuple[slice, Tensor]]:
        """Spans of rows, each with a [rows, vocabulary] scratch that is empty unless `store`."""
        rows, size = len(hidden), self.chunk_rows(hidden, store=store)
        scratch = hidden.new_empty(min(size, rows), self._scratch_width if store else 0)
        for first in range(0, rows, size):
            yield slice(first, first + size), scratch[: rows - first, : len(self.logits.weight)]

    @property
    def _scratch_width(self) -> int:
        return -(-len(self.logits.weight) // 64) * 64  # aligned rows keep the products on their fast kernels

    def softmax(self, hidden: Tensor, targets: Tensor, **options: Any) -> Softmax:
        return softmax(hidden, targets, self.logits, self.shard, **options)


def _packed(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, as the kernels read it."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


@contextmanager
def _as_given(hidden: Tensor) -> Iterator[None]:
    """Keeps the caller's autocast off the fp32 sums, and launches on the tensors' own card."""
    with torch.autocast(hidden.device.type, enabled=False), torch.cuda.device_of(hidden):
        yield


class _Gradients:
    """The gradients of the hidden states, the weight and the bias, gathered chunk by chunk."""

    def __init__(
        self, head: Head, hidden: Tensor, needs: tuple[bool, ...], accumulator: Accumulator | None = None
    ) -> None:
        self._head, self._hidden = head, hidden
        weight, wide = head.logits.weight, wide_dtype(hidden)
        self.hidden = torch.empty_like(hidden) if needs[0] else None
        self.weight = accumulator.total if accumulator and needs[1] else None
        self._rows = accumulator.rows if accumulator else None
        self._weight_is_unset = needs[1] and accumulator is None
        if self._weight_is_unset:
            # Two terms cannot drift, and summing them in the weight's own type saves a large buffer and a pass over it.
            dtype = weight.dtype if len(hidden) <= 2 * head.chunk_rows(hidden, store=True) else wide
            allocate = weight.new_empty if len(hidden) else weight.new_zeros  # a first product overwrites it
            self.weight = allocate(weight.shape, dtype=dtype)
        self.bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None

    def add(self, span: slice, out: Tensor, row_scale: Tensor) -> None:
        """Takes the gradient of the logits of `span`, which is `row_scale[:, None] * out`."""
        hidden = self._hidden[span]
        if self.hidden is not None:
            _hidden_gradient(self._head, out, row_scale, self.hidden[span])
        if self.weight is not None:
            scaled = scale_rows(hidden, row_scale, torch.empty_like(hidden))
            add_product(self.weight, _columns(out, self._rows).T, scaled, overwrite=self._weight_is_unset)
            self._weight_is_unset = False
        if self.bias is not None:
            add_product(self.bias[None], row_scale[None].to(out.dtype), out)


def _columns(out: Tensor, numbers: Tensor | None) -> Tensor:
    if numbers is None:
        return out
    aligned = functional.pad(numbers, (0, -len(numbers) % 8))  # which keeps the product on its fast kernels
    return out.index_select(1, aligned)[:, : len(numbers)]


def _hidden_gradient(head: Head, out: Tensor, row_scale: Tensor, result: Tensor) -> None:
    gradient = row_scale.new_empty(len(out), head.logits.weight.shape[1])
    add_product(gradient, out, head.logits.weight, overwrite=True)
    scale_rows(head.shard.sum_(gradient), row_scale, result)


def _loss_and_gradients(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    loss: ChunkLoss,
    needs: tuple[bool, ...],
    accumulator: Accumulator | None,
) -> tuple[Tensor, Tensor, _Gradients]:
    logprobs = hidden.new_empty(len(hidden), dtype=wide_dtype(hidden))
    total = logprobs.new_zeros(())
    gradients = _Gradients(head, hidden, needs, accumulator)
    with _as_given(hidden):
        for span, out in head.chunks(hidden, store=True):
            chunk = head.softmax(hidden[span], targets[span], out=out)
            logprobs[span] = chunk.logprobs
            with torch.enable_grad():
                chunk_loss = loss(chunk.logprobs.requires_grad_(), span)
            (row_weights,) = torch.autograd.grad(chunk_loss, chunk.logprobs)
            gradients.add(span, out, chunk.row_scale * row_weights)
            total += chunk_loss
    return total, logprobs, gradients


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
        matrices = gradients.hidden, gradients.weight if ctx.arguments[2] is None else None
        scaled = (None if each is None else scale_rows(each, grad, each) for each in matrices)
        return *scaled, None if gradients.bias is None else gradients.bias * grad, None, None, None, None


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        with_entropy: bool,
        keep_gradient: bool,
    ) -> tuple[Tensor, Tensor | None]:
        logprobs = hidden.new_empty(len(hidden), dtype=wide_dtype(hidden))
        entropy = torch.empty_like(logprobs) if with_entropy else None
        kept = torch.empty_like(hidden, dtype=logprobs.dtype) if keep_gradient else None
        with _as_given(hidden):
            for span, out in head.chunks(hidden, store=keep_gradient):
                chunk = head.softmax(
                    hidden[span], targets[span], out=out if keep_gradient else None, entropy=with_entropy
                )
                logprobs[span] = chunk.logprobs
                if entropy is not None and chunk.entropy is not None:
                    entropy[span] = chunk.entropy
                if kept is not None:
                    _hidden_gradient(head, out, chunk.row_scale, kept[span])
        ctx.head = head
        ctx.set_materialize_grads(False)
        # The weight and the bias are saved as well so that autograd notices if they change before the backward pass.
        ctx.save_for_backward(hidden, targets, logprobs, entropy, kept, weight, bias)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, logprobs, entropy, kept, *_ = ctx.saved_tensors
        if grad_logprobs is None:
            grad_logprobs = torch.zeros_like(logprobs)
        if kept is not None and grad_entropy is None:
            return scale_rows(kept, grad_logprobs.contiguous(), torch.empty_like(hidden)), *[None] * 6
        gradients = _Gradients(ctx.head, hidden, ctx.needs_input_grad)
        with _as_given(hidden):
            for span, out in ctx.head.chunks(hidden, store=True):
                tilt = None
                if grad_entropy is not None:
                    tilt = tilt_for(logprobs[span], entropy[span], grad_logprobs[span], grad_entropy[span])
                scale = ctx.head.softmax(hidden[span], targets[span], out=out, tilt=tilt).row_scale
                gradients.add(span, out, scale * grad_logprobs[span] if tilt is None else scale)
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None, None
