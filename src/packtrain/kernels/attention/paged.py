"""Attention of one new token for each sequence, over keys and values that lie in pages."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads, Scoring

PAGE = 16  # tokens


class Paged(NamedTuple):
    """One block's plan. The Triton kernel finds the pages through `shift`, so a CUDA graph outlives them."""

    pages: Tensor  # [pages, 2, key_heads, PAGE, head_dim]: keys, then values; what no token fills is finite
    anchor: Tensor  # any tensor of their type that stays in place
    shift: Tensor  # [] int64: the elements from there to them
    table: Tensor  # [sequences, at least the most pages of any]
    positions: Tensor  # [sequences] of the new tokens

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """It also stores the new keys and values. There is no log-sum-exp."""
        if takes_triton(self.anchor, heads.keys.shape[2]):
            from packtrain.kernels.triton.paged import attend

            return attend(self, heads, scoring), self.anchor
        store(self.pages, heads, self.table.gather(1, self.positions[:, None] // PAGE)[:, 0], self.positions)
        return self._twin(heads.queries, scoring), self.anchor

    def backward(self, *_: object, **__: object) -> Tensor:
        raise NotImplementedError("Decoding has no gradient.")

    def _twin(self, queries: Tensor, scoring: Scoring) -> Tensor:
        table = self.table[:, : int(self.positions.max()) // PAGE + 1]
        held = self.pages.permute(1, 2, 0, 3, 4).index_select(2, table.flatten())
        keys, values = held.unflatten(2, table.shape).flatten(3, 4).transpose(1, 2)  # [sequences, heads, keys, dim]
        distance = (self.positions[:, None] - torch.arange(keys.shape[2], device=keys.device))[:, None, None]
        visible = (distance >= 0) & (distance < (scoring.window or keys.shape[2]))
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        if scoring.softcap is None:
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=scoring.scale)
        else:
            scores = backend.widen(grouped) @ backend.widen(keys).mT * (scoring.scale / scoring.softcap)
            shares = (scores.tanh() * scoring.softcap).masked_fill(~visible, -torch.inf).softmax(-1)
            mixed = shares.to(values.dtype) @ values
        return mixed.flatten(1, 2).contiguous()


def takes_triton(like: Tensor, head_dim: int) -> bool:
    return backend.uses_triton(like) and head_dim % 8 == 0 and head_dim <= 256


def store(pages: Tensor, heads: Heads, numbers: Tensor, positions: Tensor) -> None:
    """Each token's key and value, into the page with its number."""
    pages[numbers, :, :, positions % PAGE] = torch.stack(heads[1:], 1)
