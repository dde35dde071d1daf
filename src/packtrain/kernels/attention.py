"""Causal attention over packed runs.

A run's queries see the keys on its path from the root, aligned at the bottom right. Once each path's keys are
gathered that is ordinary variable-length attention; with nothing shared, the keys are used where they lie.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout
from packtrain.kernels import backend

_TWIN_QUERY_BLOCK = 1024


class Scoring(NamedTuple):
    """A score is `scale * query @ key`, squashed to within `softcap` if there is one."""

    scale: float
    window: int | None = None  # a query sees only this many keys, its own included
    softcap: float | None = None


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """queries [tokens, heads, head_dim], keys and values [tokens, key_heads, head_dim] -> the queries' shape.

    `sinks` [heads] are the scores of one more key, which every query sees and whose value is zero.
    """
    head_dim, (scale, window, softcap) = queries.shape[-1], scoring
    kernel: Any = None
    if head_dim % 8 == 0 and head_dim <= 256 and values.shape == keys.shape:
        if softcap is None and backend.is_tuned(queries.device, queries.dtype):
            kernel = _TorchFlash(layout, scoring)
        elif softcap is not None and backend.uses_triton(queries):
            from packtrain.kernels.triton.attention import CappedAttention

            kernel = CappedAttention(layout, window, scale, softcap)
    if kernel is None:
        return attention_twin(queries, keys, values, layout, scoring, sinks)
    outputs: Tensor = _FlashAttention.apply(queries, keys, values, sinks, layout, kernel)
    return outputs


def _on_paths(keys: Tensor, layout: Layout) -> Tensor:
    return keys if layout.key_rows is None else keys.index_select(0, layout.key_rows)


def _summed_over_paths(grad: Tensor, layout: Layout, tokens: int) -> Tensor:
    if layout.key_rows is None:
        return grad
    total = grad.new_zeros((tokens, *grad.shape[1:]), dtype=torch.float32)
    return total.index_add_(0, layout.key_rows, grad.float()).to(grad.dtype)


class _TorchFlash:
    """The operators under torch's `varlen_attn`, which would keep the gathered keys for the backward pass."""

    def __init__(self, layout: Layout, scoring: Scoring) -> None:
        longest_run = max(layout.longest_run, 2)  # 1 would select a decoding path, which is not for training
        self._arguments = layout.query_offsets, layout.key_offsets, longest_run, layout.longest_path, 0.0, True
        left = -1 if scoring.window is None else scoring.window - 1
        self._options = {"scale": scoring.scale, "window_size_left": left, "window_size_right": 0}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        results = torch.ops.aten._flash_attention_forward.default(*inputs, *self._arguments, False, **self._options)
        self._dropout_state = results[2:4]
        return results[0], results[1].T

    def backward(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        grads: tuple[Tensor, ...] = torch.ops.aten._flash_attention_backward.default(
            grad, *saved[:-1], saved[-1].T.contiguous(), *self._arguments, *self._dropout_state, **self._options
        )
        return grads


class _FlashAttention(torch.autograd.Function):
    """A kernel returns the outputs and each softmax's log-sum-exp [tokens, heads], and takes both back."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, layout: Layout, kernel: Any
    ) -> Tensor:
        results: tuple[Tensor, Tensor] = kernel.forward(queries, _on_paths(keys, layout), _on_paths(values, layout))
        outputs, logsumexp = results
        if sinks is not None:  # they only enlarge the softmax's divisor, so the kernel's backward pass still holds
            outputs.mul_(torch.sigmoid(logsumexp - sinks)[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks.float())
        ctx.layout, ctx.kernel = layout, kernel
        ctx.save_for_backward(queries, keys, values, sinks, outputs, logsumexp)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, outputs, logsumexp = ctx.saved_tensors
        inputs = queries, _on_paths(keys, ctx.layout), _on_paths(values, ctx.layout)
        grad_queries, *grads = ctx.kernel.backward(grad, *inputs, outputs, logsumexp)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks - logsumexp).exp() * (grad.float() * outputs).sum(-1)).sum(0)
        grads = [_summed_over_paths(each, ctx.layout, len(keys)) for each in grads]
        return grad_queries, *grads, grad_sinks, None, None


def attention_twin(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    group = queries.shape[1] // keys.shape[1]
    key_counts = [run.keys for run in layout.runs]
    runs = zip(
        queries.split([run.length for run in layout.runs]),
        _on_paths(keys, layout).repeat_interleave(group, 1).split(key_counts),
        _on_paths(values, layout).repeat_interleave(group, 1).split(key_counts),
        strict=True,
    )
    return torch.cat([_attend_to_path(*run, scoring, sinks) for run in runs if len(run[0])])


def _attend_to_path(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, sinks: Tensor | None) -> Tensor:
    start, reach = len(keys) - len(queries), scoring.window or len(keys)
    is_plain = scoring.softcap is None and sinks is None
    if is_plain and start == 0 and len(keys) <= reach:
        return _attend(queries, keys, values, None, scoring.scale)
    positions = torch.arange(len(keys), device=keys.device)
    blocks = []
    for first in range(start, len(keys), _TWIN_QUERY_BLOCK):
        stop = min(first + _TWIN_QUERY_BLOCK, len(keys))
        seen = slice(max(first - reach + 1, 0), stop)
        distance = positions[first:stop, None] - positions[seen]
        block = queries[first - start : stop - start], keys[seen], values[seen], (distance >= 0) & (distance < reach)
        blocks.append(_attend(*block, scoring.scale) if is_plain else _attend_in_steps(*block, scoring, sinks))
    return torch.cat(blocks)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    outputs = functional.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, scale=scale
    )
    return outputs[0].transpose(0, 1)


def _attend_in_steps(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    scores = torch.einsum("qhd,khd->hqk", backend.widen(queries), backend.widen(keys)) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)].to(values.dtype), values)
