"""An objective's sums, which stay on the device until they are read."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from packtrain.parallel.sharding import Ranks
from packtrain.train.placement import start_copy


class Totals:
    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # on this rank
        self.count = 0.0  # over all ranks

    def add(self, sums: Mapping[str, Tensor]) -> None:
        for name, value in sums.items():
            wide = value.detach().double()
            self._sums[name] = self._sums[name] + wide if name in self._sums else wide

    def over(self, ranks: Ranks) -> dict[str, Tensor]:
        """The sums of all ranks. There is always a loss."""
        values = ranks.sum_(torch.stack(list(self._sums.values()))) if self._sums else torch.zeros(0).double()
        return {"loss": values.new_zeros(())} | dict(zip(self._sums, values, strict=True))

    def start_reading(self, sums: Mapping[str, Tensor]) -> Callable[[], dict[str, float]]:
        """Returns the function that waits for their means."""
        wait = start_copy(torch.stack(list(sums.values())))
        return lambda: {name: value / (self.count or 1) for name, value in zip(sums, wait()[0].tolist(), strict=True)}
