"""An objective's sums, which stay on the device until they are read."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from packtrain.parallel.ranks import Ranks
from packtrain.train.placement import start_copy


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
