"""Chooses the micro-batch, the recomputation and the head's scratch for the memory that there is."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

from packtrain.config.engine import EngineOptions, Recompute
from packtrain.memory.footprint import Parts, footprint
from packtrain.memory.pace import Pace
from packtrain.memory.sampling import SamplingCosts
from packtrain.memory.task import Setup, Task

Choice = TypeVar("Choice")

CONTEXT_BYTES = 640 << 20  # what CUDA takes of a card before anything is allocated
_COMMUNICATOR_BYTES = 512 << 20  # what NCCL takes for each group of ranks, at its first collective
_SLACK, _SLACK_BYTES = 1.05, 256 << 20  # for fragmentation, and for kernels and graphs that are loaded later
_NEAR_ENOUGH, _WORTH_A_HINT = 1.03, 1.25
_TIME_WEIGHT = 5  # 1% of a step's time is worth so many percent of its memory

# Just over half of a round step leaves no crumbs for a third micro-batch.
_MICRO_BATCHES = (256, 512, 1024, 1536, 2048, 2304, 3072, 4096, 4352, 6144, 8192, 12_288, 16_384, 24_576, 32_768)
_FRUGAL_TOKENS = 4352  # at most, for someone who asks to recompute blocks, and so for memory before speed
_SCRATCH_MIB = (64, 128, 256, 352, 512, 768, 1536)
_LEVELS: tuple[Recompute, ...] = ("cheap", "nothing", "blocks")


class Estimate(NamedTuple):
    setup: Setup
    parts: Parts
    needed_bytes: int  # the peak and a margin
    step_seconds: float
    sampling_seconds: float = 0  # of those

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def cost(self) -> float:
        return self.step_seconds**_TIME_WEIGHT * self.peak_bytes


class Planner:
    """Of the three settings it varies only those that `options` leave open, unless it is told to `override` them."""

    def __init__(self, task: Task, options: EngineOptions) -> None:
        self.task, self._options, self.pace = task, options, Pace(task)
        self._sampling = task.demand.sampling and SamplingCosts(task, task.demand.sampling)
        self._caches = self._sampling.cache_sizes() if self._sampling else [0]

    def estimate(self, setup: Setup) -> Estimate:
        """With all the cache that a sampler would take."""
        return self._for_each_cache(setup)[0]

    def least_needed_bytes(self) -> int:
        """Whatever the options say."""
        setups = (Setup(_MICRO_BATCHES[0], level, _SCRATCH_MIB[0], self._options.cuda_graphs) for level in _LEVELS)
        return min(self._needed_bytes(self._footprint(setup, self._caches[-1])) for setup in setups)

    def best(self, room: float, *, override: bool = False) -> Estimate:
        """The cheapest of those that are about the fastest to fit. If none fits, it is the smallest of all."""
        choices = self._all if override else self._allowed
        least = min(each.needed_bytes for each in choices)
        fitting = [each for each in choices if each.needed_bytes <= max(room, least)]
        fastest = min(each.step_seconds for each in fitting)
        near = (each for each in fitting if each.step_seconds <= _NEAR_ENOUGH * fastest)
        return min(near, key=lambda each: (each.cost, -each.setup.micro_batch_tokens))

    def hint(self, chosen: Estimate, room: float) -> str | None:
        """FSDP2 costs the host more than a small model's blocks cost the card."""
        grid = self.task.grid
        if grid.shards == 1:
            return None
        whole = self.task._replace(grid=grid._replace(replicas=self.task.data_ranks, shards=1))
        other = Planner(whole, self._options).best(room)
        gain = chosen.step_seconds / other.step_seconds
        is_better = other.needed_bytes <= room and gain >= _WORTH_A_HINT
        return (
            f"With --sharding replicated it would fit too, and be about {gain:.1f} times as fast."
            if is_better
            else None
        )

    def _needed_bytes(self, parts: Parts) -> int:
        communicators = sum(size > 1 for size in self.task.grid)
        return round(sum(parts.values()) * _SLACK) + _SLACK_BYTES + communicators * _COMMUNICATOR_BYTES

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
        sizes = (
            each for each in _MICRO_BATCHES if each <= min(enough, _FRUGAL_TOKENS if level == "blocks" else enough)
        )
        choices = product(_or_all(tokens, sizes), _or_all(level, _LEVELS), _or_all(scratch, _SCRATCH_MIB))
        return [each for choice in choices for each in self._for_each_cache(Setup(*choice, self._options.cuda_graphs))]

    def _for_each_cache(self, setup: Setup) -> list[Estimate]:
        """A sampler takes what the rest leaves it, so its cache is no setting."""
        training, found = self.pace.step_seconds(setup), []
        for cache in self._caches:
            parts = self._footprint(setup, cache)
            sampling = self._sampling.seconds(cache, replays=self.task.replays(setup)) if self._sampling else 0
            found.append(Estimate(setup, parts, self._needed_bytes(parts), training + sampling, sampling))
        return found

    def _footprint(self, setup: Setup, cache: int) -> Parts:
        return footprint(self.task, setup, cache + self._sampling.logits_bytes() if self._sampling else 0)


def _or_all(given: Choice | None, choices: Iterable[Choice]) -> Sequence[Choice]:
    return list(choices) if given is None else [given]
