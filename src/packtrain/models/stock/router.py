"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), for many sequences at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class RouterLoss(NamedTuple):
    coefficient: float
    top_k: int

    def __call__(self, logits: Sequence[Tensor], lengths: Tensor) -> Tensor:
        """Each layer's logits [tokens, experts], and the lengths of the sequences that they hold -> [sequences]."""
        shares = torch.stack(list(logits)).softmax(-1)  # [layers, tokens, experts]
        layers, tokens, experts = shares.shape
        chosen = torch.zeros_like(shares).scatter_(2, shares.topk(self.top_k, 2).indices, 1)
        owners = torch.repeat_interleave(lengths, output_size=tokens)
        counts = (layers * lengths).clamp(min=1)[:, None]

        def mean(values: Tensor) -> Tensor:
            sums = values.sum(0, dtype=torch.float32)
            return sums.new_zeros(len(lengths), experts).index_add(0, owners, sums) / counts

        return self.coefficient * experts * (mean(chosen) * mean(shares)).sum(1)
