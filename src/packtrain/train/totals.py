"""An objective's sums, which stay on the device until they are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from packtrain.batch import Batch, Example
from packtrain.models.causal import Outputs
from packtrain.objectives import Objective
from packtrain.parallel.ranks import Ranks
from packtrain.train.placement import start_copy


@dataclass
class Shares:
    """A sequence's part of the objective's count, which weighs what the model adds to that sequence's mean loss."""

    examples: list[Example]
    objective: Objective

    @cached_property
    def values(self) -> Tensor:
        shares: list[float] = []
        for example in self.examples:
            each = self.objective.count(example) / (example.num_scored or 1)
            shares += (each * int((sequence.weights != 0).sum()) for sequence in example.sequences)
        return torch.tensor(shares)


def sums_of(outputs: Outputs, batch: Batch, objective: Objective, shares: Shares) -> dict[str, Tensor]:
    sums = dict(objective.sums(outputs.logprobs, batch.scored))
    if outputs.fused_loss is not None:
        sums["loss"] = outputs.fused_loss
    if outputs.auxiliary is not None:
        sums["auxiliary_loss"] = outputs.auxiliary @ shares.values.to(outputs.auxiliary)[batch.scored.sequence_ids]
        sums["loss"] = sums["loss"] + sums["auxiliary_loss"]
    return sums


class Totals:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sums: dict[str, Tensor] = {}  # on this rank
        self.count = 0.0  # over all ranks

    def add(self, sums: Mapping[str, Tensor]) -> None:
        for name, value in sums.items():
            wide = value.detach().double()
            self._sums[name] = self._sums[name] + wide if name in self._sums else wide

    def over(self, ranks: Ranks, **shares: Tensor) -> dict[str, Tensor]:
        """The sums of all ranks, and those of `shares`, which every rank has a part of. There is always a loss."""
        names = [*dict.fromkeys(["loss", *self._sums])]
        if ranks.stages.size > 1:  # only the last has run the objective
            names = max(ranks.gather(names), key=len)
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        own = [self._sums.get(name, zero) if ranks.reports else zero for name in names]
        return dict(zip([*names, *shares], ranks.sum_(torch.stack([*own, *shares.values()])), strict=True))

    def start_reading(self, sums: Mapping[str, Tensor]) -> Callable[[], dict[str, float]]:
        """Returns the function that waits for their means."""
        wait = start_copy(torch.stack(list(sums.values())))
        return lambda: {name: value / (self.count or 1) for name, value in zip(sums, wait()[0].tolist(), strict=True)}
