"""Losses. An objective sees log-probabilities and the scored entries, never logits, the model or other ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from packtrain.batch import Example, Scored
from packtrain.errors import UsageError


@dataclass(frozen=True)
class Objective:
    """What a step minimises: `loss` summed over micro-batches and ranks, over `count` summed over examples.

    `loss(logprobs, scored)` returns a sum, or a dict of sums with the key "loss" whose others become metrics.
    `per_token` promises that it is a sum of one term for each entry. It may then be called on any span of entries,
    which saves a product in the head and lets a large tree be split. Otherwise it sees whole examples. The logits
    are divided by `temperature`.
    """

    loss: Callable[[Tensor, Scored], Tensor | Mapping[str, Tensor]]
    count: Callable[[Example], float]
    per_token: bool = False
    temperature: float = 1.0

    def sums(self, logprobs: Tensor, scored: Scored) -> Mapping[str, Tensor]:
        result = self.loss(logprobs, scored)
        if isinstance(result, Tensor):
            result = {"loss": result}
        sums = {name: torch.as_tensor(value, device=logprobs.device) for name, value in result.items()}
        if "loss" not in sums or any(value.ndim for value in sums.values()):
            raise UsageError('An objective must return one sum, or a dict of sums with the key "loss". Add .sum().')
        return sums
