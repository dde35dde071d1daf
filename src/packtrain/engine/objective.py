"""Objectives and their totals. An objective sees scored log-probabilities, never logits, the model or other ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from packtrain.batch import Batch, Example, Scored
from packtrain.distributed.mesh import Ranks
from packtrain.engine.device import start_copy
from packtrain.errors import UsageError


def _without_teacher(batch: Batch) -> Batch:
    return batch


@dataclass(frozen=True)
class Objective:
    """What a step minimises: `loss` summed over micro-batches and ranks, over `count` summed over examples.

    `loss(logprobs, scored)` returns a sum, or a dict of sums with the key "loss" whose others become metrics.
    `per_token` promises that it is a sum of one term for each entry. It may then be called on any span of entries,
    which saves a matmul in the head and lets a large tree be split. Otherwise it sees whole examples. The logits
    are divided by `temperature`.
    """

    loss: Callable[[Tensor, Scored], Tensor | Mapping[str, Tensor]]
    count: Callable[[Example], float]
    per_token: bool = False
    temperature: float = 1.0
    # Runs a teacher on each micro-batch. `loss` must be per token, and gets divergences in place of log-probabilities.
    with_teacher: Callable[[Batch], Batch] = _without_teacher
    # By name, the metrics that are no sums: each is the least or the greatest over all micro-batches.
    extrema: Mapping[str, Literal["min", "max"]] = field(default_factory=dict)
    # From a step's means, further metrics such as F1. With it, sums may also be vectors, which only it reads.
    derive: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] | None = None

    @property
    def has_teacher(self) -> bool:
        return self.with_teacher is not _without_teacher

    @property
    def splits_examples(self) -> bool:
        """Whether an example's sequences may go into different micro-batches."""
        return self.per_token

    def sums(self, logprobs: Tensor, scored: Scored) -> Mapping[str, Tensor]:
        result = self.loss(logprobs, scored)
        if isinstance(result, Tensor):
            result = {"loss": result}
        sums = {name: torch.as_tensor(value, device=logprobs.device) for name, value in result.items()}
        if "loss" not in sums or any(value.ndim for value in ([sums["loss"]] if self.derive else sums.values())):
            raise UsageError('An objective must return one sum, or a dict of sums with the key "loss". Add .sum().')
        return sums


def _negative_log_likelihood(logprobs: Tensor, scored: Scored) -> Tensor:
    if logprobs.ndim > 1:
        raise UsageError("A classifier has no next-token loss. Give an objective that reads its logits.")
    return -(logprobs * scored.weights).sum()


CROSS_ENTROPY = Objective(_negative_log_likelihood, count=lambda example: example.num_scored, per_token=True)


class Totals:
    """An objective's sums over micro-batches, which stay on the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sums: dict[str, Tensor] = {}  # on this rank
        self._peaks: dict[str, Tensor] = {}  # likewise the maxima, and the negatives of the minima
        self._signs: dict[str, int] = {}
        self._derive: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] | None = None
        self.count = 0.0  # over all ranks

    def add(self, sums: Mapping[str, Tensor], objective: Objective) -> None:
        self._derive = objective.derive
        for name, value in sums.items():
            wide = value.detach().double()
            if name in objective.extrema:
                self._signs[name] = sign = 1 if objective.extrema[name] == "max" else -1
                self._peaks[name] = (sign * wide).maximum(self._peaks.get(name, sign * wide))
            else:
                self._sums[name] = self._sums[name] + wide if name in self._sums else wide

    def all_reduce(self, ranks: Ranks, **shares: Tensor) -> dict[str, Tensor]:
        """Adds up the objective's sums over the ranks, and `shares` with them. The result always has a loss."""
        names = [*dict.fromkeys(["loss", *self._sums])]
        if ranks.stages.size > 1:  # only the last stage has run the objective
            names = max(ranks.gather(names), key=len)
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        own = {name: self._sums.get(name, zero) for name in names}
        own = (own if ranks.reports else {name: torch.zeros_like(each) for name, each in own.items()}) | shares
        flat = ranks.sum_(torch.cat([each.flatten() for each in own.values()]))
        parts = zip(own.items(), flat.split([each.numel() for each in own.values()]), strict=True)
        totals = {name: part.view_as(each) for (name, each), part in parts}
        if self._peaks:  # each rank fills its own row, so that a sum gathers them
            by_rank = zero.new_zeros(ranks.size, len(self._peaks))
            by_rank[ranks.rank] = torch.stack([*self._peaks.values()])
            peaks = zip(self._peaks, ranks.sum_(by_rank).amax(0), strict=True)
            totals |= {name: self._signs[name] * peak for name, peak in peaks}
        return totals

    def start_reading(self, sums: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Callable[[], dict[str, float]]:
        """Starts copying to the host. Returns the function that waits, and divides the `sums` by the count."""
        if self._derive:
            others = {**self._derive({name: each / (self.count or 1) for name, each in sums.items()}), **others}
            sums = {name: each for name, each in sums.items() if not each.ndim}
        divisors = dict.fromkeys(sums, self.count or 1) | dict.fromkeys([*self._peaks, *others], 1)
        wait = start_copy(torch.stack(list({**sums, **others}.values())))
        return lambda: {name: value / divisors[name] for name, value in zip(divisors, wait()[0].tolist(), strict=True)}
