"""Attention in a prefill whose sequences begin with tokens that are in the KV cache.

Each sequence's pages are gathered end to end, and its new keys and values are written after the cached ones. An
ordinary forward kernel then has fewer queries than keys. Only one layer's copies are alive at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from packtrain.batch import sent
from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV, AttentionParams, Sizes, has_kernel
from packtrain.ops.attention.paged import PAGE, first_page, pages_for
from packtrain.ops.attention.reference import attend_to_path, rows_ahead
from packtrain.ops.attention.tree import Pass, forward_pass
from packtrain.ops.sinks import apply_sinks_


def pages_read(positions: range, window: int | None) -> range:
    """The part of its page table that is gathered for a sequence whose new tokens have these positions."""
    return range(first_page(positions.start + 1, window), pages_for(positions.stop))


class ContinuedAttention(NamedTuple):
    queries: list[int]  # how many each sequence has
    keys: list[range]  # each sequence's gathered rows, of which the last are its queries' own
    new_rows: Tensor  # [tokens] among the gathered rows
    work: Pass | None  # for tree attention's kernel; None for the reference
    bidirectional: tuple[range, ...]  # as in `Layout`

    @classmethod
    def plan(
        cls, positions: Sequence[range], sizes: Sizes, params: AttentionParams, bidirectional: tuple[range, ...] = ()
    ) -> Self:
        keys, first = [], 0
        for own in positions:
            pages = pages_read(own, params.window)
            keys.append(range(first, first + own.stop - pages.start * PAGE))
            first += len(pages) * PAGE
        queries = [len(own) for own in positions]
        rows = [np.arange(own.stop - count, own.stop) for own, count in zip(keys, queries, strict=True)]
        new_rows = sent(torch.from_numpy(np.concatenate(rows)), sizes.device)
        is_fused = has_kernel(sizes.head_dim) and backend.uses_triton(new_rows.new_empty(0, dtype=sizes.dtype))
        work = forward_pass(queries, keys, sizes, params, bidirectional) if is_fused else None
        return cls(queries, keys, new_rows, work, bidirectional)

    def gather(self, pages: Tensor, page_ids: Tensor, heads: QKV) -> QKV:
        """`page_ids` are the `pages_read` of all sequences. Those that hold no cached token may be any."""
        # torch copies such a view an element at a time, so wider elements are faster.
        wide = pages if pages.shape[-1] * pages.itemsize % 8 else pages.view(torch.int64)
        gathered = wide.permute(1, 0, 3, 2, 4).index_select(1, page_ids).view(pages.dtype).flatten(1, 2)
        for rows, new in zip(gathered, heads[1:], strict=True):  # [keys, num_kv_heads, head_dim]
            rows.index_copy_(0, self.new_rows, new)
        return QKV(heads.queries, *gathered)

    def forward(self, gathered: QKV, params: AttentionParams, sinks: Tensor | None) -> Tensor:
        if self.work is None:
            return self._reference(gathered, params, sinks)
        from packtrain.ops.triton.attention import attend

        outputs, logsumexp = attend(gathered, params, self.work)
        if sinks is not None:
            apply_sinks_(outputs, logsumexp, sinks)
        return outputs

    def _reference(self, gathered: QKV, params: AttentionParams, sinks: Tensor | None) -> Tensor:
        group = gathered.queries.shape[1] // gathered.keys.shape[1]
        outputs = []
        by_sequence = gathered.queries.split_with_sizes(self.queries)
        for queries, rows, ahead in zip(
            by_sequence, self.keys, rows_ahead(self.queries, self.bidirectional), strict=True
        ):
            keys, values = (each[rows.start : rows.stop].repeat_interleave(group, 1) for each in gathered[1:])
            outputs.append(attend_to_path(queries, keys, values, params, sinks, ahead))
        return torch.cat(outputs).contiguous()
