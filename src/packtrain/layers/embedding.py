"""The token embedding, whose vocabulary may be split over tensor ranks."""

import torch
from torch import Tensor, nn

from packtrain.ops.embedding import embed
from packtrain.ops.logsumexp import VocabularyShard


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, hidden: int, padding_id: int | None, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, hidden))
        self.padding_id, self.scale, self.shard = padding_id, scale, VocabularyShard()

    def forward(self, tokens: Tensor) -> Tensor:
        rows = embed(tokens, self.weight, self.padding_id) if self.shard.group is None else self._from_all_ranks(tokens)
        return rows if self.scale == 1 else rows * torch.tensor(self.scale, dtype=rows.dtype)  # Gemma rounds it too

    def _from_all_ranks(self, tokens: Tensor) -> Tensor:
        numbers = self.shard.own_numbers(tokens)
        held = numbers.clamp(0, len(self.weight) - 1)
        padding_id = None if self.padding_id is None else self.padding_id - self.shard.offset
        own = embed(held, self.weight, padding_id).masked_fill((held != numbers)[:, None], 0)
        return own + (self.shard.sum_(own.detach().clone()) - own.detach())  # each rank has the whole gradient
