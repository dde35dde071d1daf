"""The memory and time of sampling a step's completions, each at its longest."""

import math

from packtrain.data.demand import Sampling
from packtrain.kernels.attention.paged import PAGE
from packtrain.memory.task import Task

_MEMORY, _ARITHMETIC = 0.8, 0.5  # shares of the card's peaks
_KERNEL_SECONDS, _LAUNCH_SECONDS = 2.5e-6, 25e-6  # for each of a step's kernels, in a graph and outside one
_KERNELS_IN_A_BLOCK, _KERNELS_FOR_LORA = 10, 5


class SamplingCosts:
    """For the rank with the most groups."""

    def __init__(self, task: Task, sampling: Sampling) -> None:
        self._task, self._sampling, outline, demand = task, sampling, task.outline, task.demand
        shape, step = outline.shape, max(demand.steps, key=lambda some: sum(each.num_tokens for each in some))
        self._token_bytes = 2 * outline.blocks * task.itemsize
        self._token_bytes *= shape.key_heads * shape.head_dim if shape else outline.hidden
        groups = step[:: task.data_ranks]
        self._sequences = sum(len(each.runs) for each in groups)
        self._written = sum(each.num_scored for each in groups) / self._sequences
        self._prompt = sum(each.longest for each in groups) / len(groups) - self._written
        self._sequence_bytes = self._token_bytes * (sum(each.num_tokens for each in groups) / self._sequences + PAGE)

    def cache_sizes(self) -> list[int]:
        """From all that the sampler would take, by halves, down to one sequence."""
        demand, sampling = self._task.demand, self._sampling
        least = self._token_bytes * (max(demand.trained.largest, demand.evaluated.largest) + PAGE)
        wanted = self._sequence_bytes * min(self._sequences, sampling.most_sequences)
        sizes = [max(round(min(wanted, sampling.most_cache_bytes or wanted)), least)]
        while sizes[-1] > least:
            sizes.append(max(sizes[-1] // 2, least))
        return sizes

    def logits_bytes(self) -> int:
        return 8 * min(self._sequences, self._sampling.most_sequences) * self._task.outline.vocabulary

    def seconds(self, cache_bytes: int, *, replays: bool) -> float:
        """For each optimizer step."""
        task, outline, sampling = self._task, self._task.outline, self._sampling
        at_once = max(min(self._sequences, sampling.most_sequences, round(cache_bytes / self._sequence_bytes)), 1)
        layers = outline.layers.items()
        # Weights in 4 bits are unpacked for each step, and trained ones rounded to FP8.
        unpacked = 2 * task.itemsize * outline.is_four_bit + 2 * (task.fp8 and not outline.is_adapter)
        weights = sum(each.size * count * (task.stored_bytes(each) + unpacked) for each, count in layers)
        moved = (
            weights + outline.table * task.itemsize + at_once * self._token_bytes * (self._prompt + self._written / 2)
        )
        flops = task.peak_flops * _ARITHMETIC
        on_card = max(moved / (1e9 * task.gpu.gigabytes_per_second * _MEMORY), 2 * at_once * outline.parameters / flops)
        kernels = _KERNELS_IN_A_BLOCK * outline.blocks * (1 if outline.shape and task.is_tuned else 5)
        kernels += sum(_KERNELS_FOR_LORA * count for each, count in layers if each.rank)
        step = on_card + kernels * _KERNEL_SECONDS if replays else max(on_card, kernels * _LAUNCH_SECONDS)
        return step * self._written * math.ceil(self._sequences / at_once) / sampling.iterations
