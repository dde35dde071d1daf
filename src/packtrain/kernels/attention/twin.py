"""Attention in plain torch, a run at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, Run
from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads, Scoring

_QUERY_BLOCK = 1024


class Twin(NamedTuple):
    """As a kernel. It has no log-sum-exp, and runs the forward pass again for the backward one."""

    runs: tuple[Run, ...]

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        return attention_twin(*heads, Layout(self.runs), scoring).contiguous(), heads.queries.new_empty(0)

    def backward(
        self, heads: Heads, scoring: Scoring, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: Heads
    ) -> Tensor:
        with torch.enable_grad():
            leaves = Heads(*(each.detach().requires_grad_() for each in heads))
            found = torch.autograd.grad(attention_twin(*leaves, Layout(self.runs), scoring), leaves, grad)
        for target, values in zip(grads, found, strict=True):
            target.copy_(values)
        return grads.queries


def attention_twin(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    group = queries.shape[1] // keys.shape[1]
    if layout.key_rows is not None:
        keys, values = (each.index_select(0, layout.key_rows.to(each.device)) for each in (keys, values))
    key_counts = [run.keys for run in layout.runs]
    runs = zip(
        queries.split([run.length for run in layout.runs]),
        keys.repeat_interleave(group, 1).split(key_counts),
        values.repeat_interleave(group, 1).split(key_counts),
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
    for first in range(start, len(keys), _QUERY_BLOCK):
        stop = min(first + _QUERY_BLOCK, len(keys))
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
