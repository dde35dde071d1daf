"""Chooses the micro-batch, the recomputation and the head's scratch for the memory that there is."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

from packtrain.config import EngineOptions, Recompute
from packtrain.memory.footprint import Parts, footprint
from packtrain.memory.pace import Pace
from packtrain.memory.task import Setup, Task

Choice = TypeVar("Choice")

CONTEXT_BYTES = 640 << 20  # what CUDA takes of a card before anything is allocated
_SLACK, _SLACK_BYTES = 1.03, 256 << 20  # for fragmentation, and for kernels and graphs that are loaded later
_NEAR_ENOUGH = 1.03

# Just over half of a round step leaves no crumbs for a third micro-batch.
_MICRO_BATCHES = (256, 512, 1024, 1536, 2048, 2304, 3072, 4096, 4352, 6144, 8192, 12_288, 16_384, 24_576, 32_768)
_SCRATCH_MIB = (64, 128, 256, 352, 512, 768, 1536, 3072)
_LEVELS: tuple[Recompute, ...] = ("cheap", "nothing", "blocks")


class Estimate(NamedTuple):
    setup: Setup
    parts: Parts
    step_seconds: float

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def needed_bytes(self) -> int:
        return _with_slack(self.peak_bytes)


def _with_slack(peak_bytes: int) -> int:
    return round(peak_bytes * _SLACK) + _SLACK_BYTES


class Planner:
    """Of the three settings it varies only those that `options` leave open, unless it is told to `override` them."""

    def __init__(self, task: Task, options: EngineOptions) -> None:
        self.task, self._options, self.pace = task, options, Pace(task)

    def estimate(self, setup: Setup) -> Estimate:
        return Estimate(setup, footprint(self.task, setup), self.pace.step_seconds(setup))

    def least_needed_bytes(self) -> int:
        """Whatever the options say."""
        setups = (Setup(_MICRO_BATCHES[0], level, _SCRATCH_MIB[0], self._options.cuda_graphs) for level in _LEVELS)
        return _with_slack(min(sum(footprint(self.task, setup).values()) for setup in setups))

    def best(self, room: float, *, override: bool = False) -> Estimate:
        """The smallest of those that are about the fastest to fit. If none fits, that is the smallest of all."""
        choices = self._all if override else self._allowed
        least = min(each.needed_bytes for each in choices)
        fitting = [each for each in choices if each.needed_bytes <= max(room, least)]
        fastest = min(each.step_seconds for each in fitting)
        near = (each for each in fitting if each.step_seconds <= _NEAR_ENOUGH * fastest)
        return min(near, key=lambda each: (each.peak_bytes, each.step_seconds, -each.setup.micro_batch_tokens))

    @cached_property
    def _allowed(self) -> list[Estimate]:
        options = self._options
        return self._estimates(options.micro_batch_tokens, options.recomputed, options.head_scratch_mib)

    @cached_property
    def _all(self) -> list[Estimate]:
        return self._estimates(None, None, None)

    def _estimates(self, tokens: int | None, level: Recompute | None, scratch: int | None) -> list[Estimate]:
        demand = self.task.demand
        enough = next((each for each in _MICRO_BATCHES if each >= demand.trained.total), _MICRO_BATCHES[-1])
        sizes = (each for each in _MICRO_BATCHES if each <= enough)
        choices = product(_or_all(tokens, sizes), _or_all(level, _LEVELS), _or_all(scratch, _SCRATCH_MIB))
        return [self.estimate(Setup(*choice, self._options.cuda_graphs)) for choice in choices]


def _or_all(given: Choice | None, choices: Iterable[Choice]) -> Sequence[Choice]:
    return list(choices) if given is None else [given]
