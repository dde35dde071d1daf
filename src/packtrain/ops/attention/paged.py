"""Attention of one new token for each sequence, over keys and values that lie in pages."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV, AttentionParams, has_kernel
from packtrain.ops.attention.reference import softmax_with_sinks

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def first_page(length: int, window: int | None) -> int:
    """The first page that a sequence of this length still reads. Its next step takes its last token."""
    return 0 if window is None else max(length - window, 0) // PAGE


class Paged(NamedTuple):
    """One block's plan. The Triton kernel finds the pages through `shift`, so a CUDA graph outlives them."""

    pages: Tensor  # [pages, 2, num_kv_heads, PAGE, head_dim]: keys, then values; what no token fills is finite
    anchor: Tensor  # any tensor of their type that stays in place
    shift: Tensor  # [] int64: the elements from there to them
    table: Tensor  # [sequences, at least the most pages of any]
    positions: Tensor  # [sequences] of the new tokens

    def forward(self, heads: QKV, params: AttentionParams, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Attends, and writes the new keys and values to the KV cache. The second result is a placeholder."""
        if backend.uses_triton(self.anchor) and has_kernel(heads.keys.shape[2]):
            from packtrain.ops.triton.paged import attend

            return attend(self, heads, params, sinks), self.anchor
        store(self.pages, heads, self.table.gather(1, self.positions[:, None] // PAGE)[:, 0], self.positions)
        return self._reference(heads.queries, params, sinks), self.anchor

    def _reference(self, queries: Tensor, params: AttentionParams, sinks: Tensor | None) -> Tensor:
        table = self.table[:, : int(self.positions.max()) // PAGE + 1]
        held = self.pages.permute(1, 2, 0, 3, 4).index_select(2, table.flatten())
        keys, values = held.unflatten(2, table.shape).flatten(3, 4).transpose(1, 2)  # [sequences, heads, keys, dim]
        distance = (self.positions[:, None] - torch.arange(keys.shape[2], device=keys.device))[:, None, None]
        visible = (distance >= 0) & (distance < (params.window or keys.shape[2]))
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        if params.softcap is None and sinks is None:
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=params.scale)
        else:
            scores = backend.widen(grouped) @ backend.widen(keys).mT * params.scale
            if params.softcap is not None:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            sinks = None if sinks is None else sinks.view(keys.shape[1], -1, 1)
            shares = softmax_with_sinks(scores.masked_fill(~visible, -torch.inf), sinks)
            mixed = shares.to(values.dtype) @ values
        return mixed.flatten(1, 2).contiguous()


def store(pages: Tensor, heads: QKV, numbers: Tensor, positions: Tensor) -> None:
    """Writes each token's key and value to the KV cache. `numbers` are the tokens' pages."""
    pages[numbers, :, :, positions % PAGE] = torch.stack(heads[1:], 1)
