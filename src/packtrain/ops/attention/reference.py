"""The reference implementation of attention, in plain torch, a segment at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, Segment
from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV, AttentionParams

_QUERY_BLOCK = 1024


class ReferenceAttention(NamedTuple):
    """The reference as a `Kernel`. It returns no log-sum-exp, and its backward pass reruns the forward pass."""

    segments: tuple[Segment, ...]
    bidirectional: tuple[range, ...] = ()

    def forward(self, heads: QKV, params: AttentionParams, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        unused = heads.queries.new_zeros(heads.queries.shape[:2], dtype=torch.float32)  # for the planner to count
        layout = Layout(self.segments, bidirectional=self.bidirectional)
        return reference_attention(*heads, layout, params, sinks).contiguous(), unused

    def backward(
        self,
        heads: QKV,
        params: AttentionParams,
        outputs: Tensor,
        logsumexp: Tensor,
        grad: Tensor,
        grads: QKV,
        sinks: Tensor | None = None,
        sinks_grad_sum: Tensor | None = None,
    ) -> Tensor:
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in heads]
            if sinks is not None:
                sinks = backend.widen(sinks).detach().requires_grad_()
                leaves.append(sinks)
            again, _ = self.forward(QKV(*leaves[:3]), params, sinks)
            found = torch.autograd.grad(again, leaves, grad)
        for target, values in zip(grads, found[:3], strict=True):
            target.copy_(values)
        if sinks_grad_sum is not None:
            sinks_grad_sum += found[3]
        return grads.queries


def reference_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, params: AttentionParams, sinks: Tensor | None = None
) -> Tensor:
    group = queries.shape[1] // keys.shape[1]
    if layout.key_rows is not None:
        keys, values = (each.index_select(0, layout.key_rows.to(each.device)) for each in (keys, values))
    key_counts = [segment.keys for segment in layout.segments]
    lengths = [segment.length for segment in layout.segments]
    segments = zip(
        queries.split(lengths),
        keys.repeat_interleave(group, 1).split(key_counts),
        values.repeat_interleave(group, 1).split(key_counts),
        rows_ahead(lengths, layout.bidirectional),
        strict=True,
    )
    return torch.cat([attend_to_path(q, k, v, params, sinks, ahead) for q, k, v, ahead in segments if len(q)])


def rows_ahead(lengths: Sequence[int], bidirectional: Sequence[range]) -> list[Tensor | None]:
    """For each segment, how many later rows each of its queries sees, on the host. None if it is causal."""
    if not bidirectional:
        return [None] * len(lengths)
    ahead = torch.zeros(sum(lengths), dtype=torch.int64)
    for run in bidirectional:
        ahead[run.start : run.stop] = torch.arange(len(run)).flip(0)
    return [each if each.any() else None for each in ahead.split_with_sizes(lengths)]


def attend_to_path(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    params: AttentionParams,
    sinks: Tensor | None,
    ahead: Tensor | None = None,
) -> Tensor:
    """The queries are those of the last keys, and have as many heads. `ahead` is from `rows_ahead`."""
    start, reach = len(keys) - len(queries), params.window or len(keys)
    is_plain = params.softcap is None and sinks is None
    if is_plain and ahead is None and start == 0 and len(keys) <= reach:
        return _attend(queries, keys, values, None, params.scale)
    positions = torch.arange(len(keys), device=keys.device)
    blocks = []
    for first in range(start, len(keys), _QUERY_BLOCK):
        stop = min(first + _QUERY_BLOCK, len(keys))
        own = slice(first - start, stop - start)
        seen = slice(max(first - reach + 1, 0), stop if ahead is None else stop + int(ahead[own][-1]))
        distance = positions[first:stop, None] - positions[seen]
        least = 0 if ahead is None else -ahead[own, None].to(keys.device)
        block = queries[own], keys[seen], values[seen], (distance >= least) & (distance < reach)
        blocks.append(_attend(*block, params.scale) if is_plain else _attend_in_steps(*block, params, sinks))
    return torch.cat(blocks)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    outputs = functional.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, scale=scale
    )
    return outputs[0].transpose(0, 1)


def _attend_in_steps(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, params: AttentionParams, sinks: Tensor | None
) -> Tensor:
    scores = torch.einsum("qhd,khd->hqk", backend.widen(queries), backend.widen(keys)) * params.scale
    if params.softcap is not None:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    shares = softmax_with_sinks(scores, None if sinks is None else sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", shares.to(values.dtype), values)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the last dimension. `sinks` broadcast to one more column of the scores."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
