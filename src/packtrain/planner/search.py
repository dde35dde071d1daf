"""Chooses the micro-batch, the recomputation and the head's scratch for the memory that there is."""

from functools import cached_property
from itertools import product
from typing import NamedTuple

from packtrain.config.engine import EngineOptions, Recompute
from packtrain.console.terminal import gib
from packtrain.planner.memory_model import Parts, footprint, host_bytes
from packtrain.planner.sampling import SamplingCosts
from packtrain.planner.step_time import StepTimeModel
from packtrain.planner.task import MemoryConfig, Task

CONTEXT_BYTES = 640 << 20  # what CUDA takes of a GPU before anything is allocated
_COMMUNICATOR_BYTES = 512 << 20  # what NCCL takes for each group of ranks, at its first collective
_SLACK, _SLACK_BYTES = 1.05, 256 << 20  # for fragmentation, and for kernels and graphs that are loaded later
_NEAR_ENOUGH, _WORTH_A_HINT = 1.03, 1.25
_WORTH_OFFLOADING = 1.25  # so many times the tokens, where trees that are cut repeat their trunks
_TIME_WEIGHT = 5  # 1% of a step's time is worth so many percent of its memory

# Sequences rarely pack exactly: an 8,192-token step needs three micro-batches at a limit of 4,096, and two at 4,352.
_MICRO_BATCHES = (256, 512, 1024, 1536, 2048, 2304, 3072, 4096, 4352, 6144, 8192, 12_288, 16_384, 24_576, 32_768)
_FRUGAL_TOKENS = 4352  # at most, for someone who asks to recompute blocks, and so for memory before speed
_TREE_MICRO_BATCHES = (49_152, 65_536, 98_304, 131_072, 196_608, 262_144)  # in which offloaded trees stay whole
_SCRATCH_MIB = (64, 128, 256, 352, 512, 768, 1536)
_LEVELS: tuple[Recompute, ...] = ("cheap", "nothing", "blocks")  # and `offload` where it is needed


class Estimate(NamedTuple):
    memory_config: MemoryConfig
    parts: Parts
    needed_bytes: int  # the peak and a margin
    step_seconds: float
    sampling_seconds: float = 0  # part of `step_seconds`

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def cost(self) -> float:
        return self.step_seconds**_TIME_WEIGHT * self.peak_bytes


class Planner:
    """Searches the settings that `options` leave open, or all three when told to `override` them."""

    def __init__(self, task: Task, options: EngineOptions) -> None:
        self.task, self._options, self.step_time = task, options, StepTimeModel(task)
        self._sampling = task.workload.sampling and SamplingCosts(task, task.workload.sampling)
        self._caches = self._sampling.cache_sizes() if self._sampling else [0]

    def estimate(self, memory_config: MemoryConfig) -> Estimate:
        """The estimate for these settings, with all the KV cache that a sampler would take."""
        return self._for_each_cache(memory_config)[0]

    def least_needed_bytes(self) -> int:
        """The memory needed with the most frugal settings, whatever the options say."""
        return self._least_needed_bytes("offload") if self._offloading_helps else self._least_without_offloading

    def can_offload(self, memory_config: MemoryConfig) -> bool:
        """Whether the model and the host's memory allow these settings with `--recompute offload`."""
        task, offloading = self.task, memory_config._replace(recompute="offload")
        return task.summary.capabilities.offload and host_bytes(task, offloading) <= task.host_room

    def host_shortage(self) -> str | None:
        """Says so if only the host's memory rules out offloading."""
        task, frugal = self.task, self._most_frugal("offload")
        if self._options.recomputed == "offload" and self._options.micro_batch_tokens:
            frugal = frugal._replace(micro_batch_tokens=self._options.micro_batch_tokens)
        if not task.summary.capabilities.offload or self.can_offload(frugal):
            return None
        return (
            f"--recompute offload would need {gib(host_bytes(task, frugal))} of the host's memory for each GPU, "
            f"and {gib(task.host_room)} can be spared."
        )

    def _most_frugal(self, level: Recompute) -> MemoryConfig:
        return MemoryConfig(_MICRO_BATCHES[0], level, _SCRATCH_MIB[0], self._options.cuda_graphs)

    def best(self, room: float, *, override: bool = False) -> Estimate:
        """The settings for so much room. Unasked, they offload only if nothing else fits, or to keep trees whole."""
        level = None if override else self._options.recomputed
        if level == "offload":
            return self._pick(self._allowed, room) if self._allowed else self.best(room, override=True)
        plain = self._pick(self._all if override else self._allowed, room)
        is_needed = self._least_without_offloading > room and self._offloading_helps
        if level is not None or not (is_needed or self._repeats_trunks(plain.memory_config)):
            return plain
        if not (choices := self._all_offloading if override else self._allowed_offloading):
            return plain
        offloading = self._pick(choices, room)
        is_faster = offloading.needed_bytes <= room and _NEAR_ENOUGH * offloading.step_seconds < plain.step_seconds
        return offloading if is_needed or is_faster else plain

    def _repeats_trunks(self, memory_config: MemoryConfig) -> bool:
        """Whether these settings cut trees so finely that offloading may pay."""
        if not self.task.workload.trees.forks:
            return False
        whole = memory_config._replace(micro_batch_tokens=_TREE_MICRO_BATCHES[-1], recompute="offload")
        return self.step_time.tokens(memory_config) >= _WORTH_OFFLOADING * self.step_time.tokens(whole)

    def _pick(self, choices: list[Estimate], room: float) -> Estimate:
        """Of the fitting settings near the fastest, the one with the lowest `cost`. If none fits, the smallest."""
        least = min(each.needed_bytes for each in choices)
        fitting = [each for each in choices if each.needed_bytes <= max(room, least)]
        fastest = min(each.step_seconds for each in fitting)
        near = (each for each in fitting if each.step_seconds <= _NEAR_ENOUGH * fastest)
        return min(near, key=lambda each: (each.cost, -each.memory_config.micro_batch_tokens))

    def hint(self, chosen: Estimate, room: float) -> str | None:
        """Suggests replicas to someone who asked for shards, where they would be much faster."""
        mesh = self.task.mesh
        if mesh.shards * mesh.zero2 == 1:
            return None
        whole = self.task._replace(mesh=mesh._replace(replicas=self.task.data_ranks, shards=1, zero2=1))
        other = Planner(whole, self._options).best(room)
        gain = chosen.step_seconds / other.step_seconds
        if other.needed_bytes > room or gain < _WORTH_A_HINT:
            return None
        return f"With --sharding replicated it would fit too, and be about {gain:.1f} times as fast."

    def _needed_bytes(self, parts: Parts) -> int:
        communicators = sum(size > 1 for size in self.task.mesh)
        return round(sum(parts.values()) * _SLACK) + _SLACK_BYTES + communicators * _COMMUNICATOR_BYTES

    def _least_needed_bytes(self, level: Recompute) -> int:
        return self._needed_bytes(self._footprint(self._most_frugal(level), self._caches[-1]))

    @cached_property
    def _least_without_offloading(self) -> int:
        return min(map(self._least_needed_bytes, _LEVELS))

    @cached_property
    def _offloading_helps(self) -> bool:
        """On short rows it would save less than the margin."""
        if not self.can_offload(self._most_frugal("offload")):
            return False
        return self._least_needed_bytes("offload") + _SLACK_BYTES <= self._least_without_offloading

    @cached_property
    def _allowed_offloading(self) -> list[Estimate]:
        return self._estimates(self._options.micro_batch_tokens, "offload", self._options.head_scratch_mib)

    @cached_property
    def _all_offloading(self) -> list[Estimate]:
        return self._estimates(None, "offload", None)

    @cached_property
    def _allowed(self) -> list[Estimate]:
        options = self._options
        return self._estimates(options.micro_batch_tokens, options.recomputed, options.head_scratch_mib)

    @cached_property
    def _all(self) -> list[Estimate]:
        return self._estimates(None, None, None)

    def _estimates(self, tokens: int | None, level: Recompute | None, scratch: int | None) -> list[Estimate]:
        workload = self.task.workload
        keeps_trees = level == "offload" and workload.per_token and workload.trees.forks > 0
        offered = (*_MICRO_BATCHES, *_TREE_MICRO_BATCHES * keeps_trees)
        enough = next((each for each in offered if each >= workload.trained.total), offered[-1])
        most = min(enough, _FRUGAL_TOKENS) if level == "blocks" else enough
        sizes = [tokens] if tokens else [each for each in offered if each <= most]
        choices = product(sizes, [level] if level else _LEVELS, [scratch] if scratch else _SCRATCH_MIB)
        memory_configs = (MemoryConfig(*choice, self._options.cuda_graphs) for choice in choices)
        possible = (each for each in memory_configs if not each.offloads or self.can_offload(each))
        return [estimate for each in possible for estimate in self._for_each_cache(each)]

    def _for_each_cache(self, memory_config: MemoryConfig) -> list[Estimate]:
        """An estimate for each size of the KV cache, which is no setting: a sampler takes the memory that is left."""
        training, found = self.step_time.step_seconds(memory_config), []
        for cache in self._caches:
            parts = self._footprint(memory_config, cache)
            replays = self.task.replays(memory_config._replace(recompute="blocks"))  # decoding never offloads
            sampling = self._sampling.seconds(cache, replays=replays) if self._sampling else 0
            found.append(Estimate(memory_config, parts, self._needed_bytes(parts), training + sampling, sampling))
        return found

    def _footprint(self, memory_config: MemoryConfig, cache: int) -> Parts:
        return footprint(self.task, memory_config, cache + self._sampling.fixed_bytes() if self._sampling else 0)
