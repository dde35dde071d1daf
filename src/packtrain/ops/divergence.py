"""The divergence between a student's and a teacher's distributions of the next token, over the whole vocabulary.

With p the student's probabilities, q the teacher's and the mixture m = beta * q + (1 - beta) * p, it is the generalised
Jensen-Shannon divergence of Agarwal et al. (2024):

    beta = 0     KL(q || p), the forward KL
    beta = 1     KL(p || q), the reverse KL
    between      beta * KL(q || m) + (1 - beta) * KL(p || m)

Both models' logits exist only for one block of rows at a time, in fp32. A kernel turns them into each row's divergence
and the gradient of the student's logits, which is backpropagated before the next block overwrites it.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.head import ChunkLoss, Head, loss_and_row_weights, summed_in_forward
from packtrain.ops.head_gradients import Gradients
from packtrain.ops.head_plan import Plan, spans
from packtrain.ops.tiles import Logits

_ALIGNMENT = 64  # of a block's rows, in elements, which keeps the matmuls on their fast kernels


class Teacher(NamedTuple):
    """What a teacher makes of a batch's scored rows."""

    hidden: Tensor  # [rows, its own width]
    logits: Logits
    beta: float


def bytes_per_logit(*, is_fused: bool) -> int:
    """Two logits in fp32 and a gradient in bf16. The reference implementation also has autograd's temporaries."""
    return 10 if is_fused else 48


def divergence_loss(
    head: Head, hidden: Tensor, teacher: Teacher, loss: ChunkLoss | None
) -> tuple[Tensor | None, Tensor]:
    """Returns the sum that `loss` makes of the rows' divergences, if there is a gradient, and those, detached.

    Where one head has more rows of padding than the other, they are left out of its softmax.
    """
    hidden = hidden.contiguous()
    if not len(hidden):
        if head.accumulator is not None and head.accumulator.is_stale and head.needs_grad(hidden):
            head.accumulator.grad_sum.zero_()  # no row overwrites the last step's
        return None, backend.widen(hidden.sum(1))
    if loss is None or not head.needs_grad(hidden):
        with torch.no_grad():
            return None, torch.cat([values for _, values, _ in _blocks(head, hidden, teacher, needs_grad=False)])
    return summed_in_forward(partial(_loss_and_gradients, head, teacher=teacher, loss=loss), hidden, head.logits)


def _loss_and_gradients(
    head: Head, hidden: Tensor, teacher: Teacher, loss: ChunkLoss
) -> tuple[Tensor, Tensor, Gradients]:
    gradients = Gradients(head, hidden, Plan(_block_rows(head, hidden), head.width))
    totals, divergences = [], []
    for rows, values, grad in _blocks(head, hidden, teacher, needs_grad=True):
        assert grad is not None
        total, row_weights = loss_and_row_weights(loss, values, rows)
        gradients.add_stored(rows, grad, row_weights)
        totals.append(total)
        divergences.append(values)
    return torch.stack(totals).sum(), torch.cat(divergences), gradients


def _block_rows(head: Head, hidden: Tensor) -> int:
    most = max(head.budget(hidden) // (head.width * bytes_per_logit(is_fused=backend.uses_triton(hidden))), 1)
    return math.ceil(len(hidden) / math.ceil(len(hidden) / most))


def _blocks(
    head: Head, hidden: Tensor, teacher: Teacher, *, needs_grad: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Yields each span of rows with its divergences and their gradient in the raw logits, which the next overwrites."""
    height, common = _block_rows(head, hidden), slice(min(head.width, len(teacher.logits.weight)))
    both = (hidden, head.logits.of_tokens(common)), (teacher.hidden, teacher.logits.of_tokens(common))
    shape = height, head.width + -head.width % _ALIGNMENT
    scratch = hidden.new_empty(2, *shape, dtype=backend.wide_dtype(hidden))
    grads = hidden.new_empty(shape) if needs_grad else None
    if grads is not None:
        grads[:, common.stop :] = 0
    for rows in spans(len(hidden), height):
        count = rows.stop - rows.start
        raw = scratch[:, :count, common]
        for out, (states, logits) in zip(raw, both, strict=True):
            add_matmul(out, states[rows], logits.weight.T, overwrite=True)
            if logits.bias is not None:
                out += logits.bias
        grad = None if grads is None else grads[:count, : head.width]
        if backend.uses_triton(hidden):
            from packtrain.ops.triton.divergence import divergences

            yield rows, divergences(raw, head.logits, teacher, grad), grad
        else:
            yield rows, _reference(raw, head.logits, teacher, grad), grad


def _reference(raw: Tensor, student: Logits, teacher: Teacher, grad: Tensor | None) -> Tensor:
    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(1)

    leaf, beta = raw[0].detach().requires_grad_(grad is not None), teacher.beta
    with torch.enable_grad():
        ours, theirs = student.transform(leaf)[0].log_softmax(1), teacher.logits.transform(raw[1])[0].log_softmax(1)
        if beta in (0, 1):
            values = kl(ours, theirs) if beta else kl(theirs, ours)
        else:
            mixture = torch.logaddexp(theirs + math.log(beta), ours + math.log1p(-beta))
            values = beta * kl(theirs, mixture) + (1 - beta) * kl(ours, mixture)
        if grad is not None:
            grad[:, : leaf.shape[1]] = torch.autograd.grad(values.sum(), leaf)[0]
    return values.detach()
