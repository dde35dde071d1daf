"""An encoder's attention over packed documents: a query sees all the keys of its own document, or those within reach.

On a GPU this is torch's variable-length flash attention, or on Hopper tree attention, whose smaller tiles waste less on
short documents.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, sent
from packtrain.ops import backend
from packtrain.ops.attention import planned_attention
from packtrain.ops.attention.contract import (
    LEAST_SEGMENTS,
    QKV,
    WIDEST_FLASH_HEAD,
    AttentionParams,
    Sizes,
    has_kernel,
    rounded_up,
)
from packtrain.ops.attention.tree import TreeAttention

_QUERY_BLOCK, _LEAST_BOUND, _WIDEST_TREE_HEAD = 1024, 512, 128


class Packing(NamedTuple):
    """Where the documents lie. They share no prefix, since that depends on what follows it."""

    offsets: Tensor  # cu_seqlens: [documents + 1] in int32
    tokens: int
    longest: int  # an upper bound
    tree: TreeAttention | None = None

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, *, rounds: bool = False) -> "Packing":
        """With `rounds` it adds empty documents and raises the bound, so that one CUDA graph serves many batches."""
        tokens, count, longest = sum(lengths), len(lengths), max(lengths)
        if rounds:
            count, longest = min(rounded_up(count, LEAST_SEGMENTS), tokens), rounded_up(longest, _LEAST_BOUND)
        offsets = np.cumsum([0, *lengths, *[0] * (count - len(lengths))], dtype=np.int32)
        return cls(sent(torch.from_numpy(offsets), device), tokens, longest)

    def with_tree(self, layout: Layout, like: Tensor) -> "Packing":
        """Its tables serve any number of ungrouped heads, up to that size."""
        if not backend.uses_hopper_kernels(like):
            return self
        sizes = Sizes(1, 1, _WIDEST_TREE_HEAD, like.dtype, like.device)
        return self._replace(tree=TreeAttention.plan(layout, sizes, AttentionParams(1.0), is_causal=False))


def has_fused_kernel(head_dim: int) -> bool:
    """Other heads take the reference, which reads the offsets on the host."""
    return has_kernel(head_dim) and head_dim <= WIDEST_FLASH_HEAD


def bidirectional_attention(heads: QKV, packing: Packing, scale: float, reach: int | None = None) -> Tensor:
    """The result has the queries' shape. With `reach`, a query sees that many keys on each side of its own."""
    queries = heads.queries
    head_dim, (offsets, _, longest, tree) = queries.shape[2], packing
    is_fused, is_plain = has_fused_kernel(head_dim), reach is None and queries.shape == heads.keys.shape
    if is_fused and is_plain and tree is not None and head_dim <= _WIDEST_TREE_HEAD:
        return planned_attention(heads, tree, AttentionParams(scale), None)
    if not (is_fused and backend.has_fast_path(queries.device, queries.dtype)):
        return reference_bidirectional(heads, packing, scale, reach)
    side = -1 if reach is None else reach
    results: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward.default(
        *(*heads, offsets, offsets, longest, longest),
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=side,
        window_size_right=side,
    )
    return results[0]


def reference_bidirectional(heads: QKV, packing: Packing, scale: float, reach: int | None = None) -> Tensor:
    """A document at a time."""
    lengths = [each for each in packing.offsets.diff().tolist() if each]
    documents = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in heads), strict=True)
    return torch.cat([_attend(QKV(*document), scale, reach)[0].transpose(0, 1) for document in documents])


def _attend(heads: QKV, scale: float, reach: int | None) -> Tensor:
    """Here each is [1, heads, tokens, head_dim]."""
    queries, keys, values = heads
    length = queries.shape[2]
    if reach is None or length <= reach + 1:
        return functional.scaled_dot_product_attention(*heads, scale=scale, enable_gqa=True)
    positions = torch.arange(length, device=queries.device)
    blocks = []
    for first in range(0, length, _QUERY_BLOCK):
        own, seen = slice(first, first + _QUERY_BLOCK), slice(max(first - reach, 0), first + _QUERY_BLOCK + reach)
        visible = (positions[own, None] - positions[seen]).abs() <= reach
        block = queries[:, :, own], keys[:, :, seen], values[:, :, seen]
        blocks.append(functional.scaled_dot_product_attention(*block, visible, scale=scale, enable_gqa=True))
    return torch.cat(blocks, 2)
