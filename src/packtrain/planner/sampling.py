"""The memory and time of sampling a step's completions, each at its longest."""

import math

from packtrain.data.workload import Sampling
from packtrain.models.cache_layout import most_pages
from packtrain.models.summary import Matmul
from packtrain.ops.attention.paged import PAGE
from packtrain.planner.task import Task

_MEMORY, _ARITHMETIC = 0.8, 0.5  # shares of the GPU's peaks
_KERNEL_SECONDS, _LAUNCH_SECONDS = 2.5e-6, 25e-6  # for each of a step's kernels, in a graph and outside one
_KERNELS_IN_A_BLOCK, _KERNELS_FOR_LORA, _KERNELS_FOR_ROUTING = 10, 5, 12


class SamplingCosts:
    """The sampler's costs on the rank with the most groups."""

    def __init__(self, task: Task, sampling: Sampling) -> None:
        self._task, self._sampling, summary, workload = task, sampling, task.summary, task.workload
        step = max(workload.steps, key=lambda some: sum(each.num_tokens for each in some))
        self._layout = summary.cache_layout(task.itemsize)
        groups = step[:: task.data_ranks]
        self._sequences = sum(len(each.segments) for each in groups)
        self._written = sum(each.num_scored for each in groups) / self._sequences
        self._prompt = sum(each.longest for each in groups) / len(groups) - self._written
        self._tokens = sum(each.num_tokens for each in groups) / self._sequences  # with a share of the prompt
        pages = sum(size * self._held_pages(window) for window, size in self._layout.page_bytes.items())
        self._sequence_bytes = max(pages + self._layout.slot_bytes, 1)

    def _held_pages(self, window: int | None) -> float:
        """For each sequence in one group, with one to grow into."""
        if window is None:
            return self._tokens / PAGE + 1
        shared = (self._tokens - self._written) * window / max(self._prompt, window)
        return min((shared + self._written) / PAGE, most_pages(round(self._prompt + self._written), window)) + 1

    def cache_sizes(self) -> list[int]:
        """Sizes of the KV cache to try: all that the sampler would take, and then halves down to one sequence."""
        workload, sampling = self._task.workload, self._sampling
        least = self._layout.least_bytes(max(workload.trained.largest, workload.evaluated.largest))
        wanted = self._sequence_bytes * min(self._sequences, sampling.most_sequences) + self._layout.slot_bytes
        sizes = [max(round(min(wanted, sampling.most_cache_bytes or wanted)), least)]
        while sizes[-1] > least:
            sizes.append(max(sizes[-1] // 2, least))
        return sizes

    def fixed_bytes(self) -> int:
        """The logits, and one sublayer's copy of its states."""
        for_each_sequence = 8 * self._task.summary.vocabulary + self._layout.largest_state_bytes
        return min(self._sequences, self._sampling.most_sequences) * for_each_sequence

    def seconds(self, cache_bytes: int, *, replays: bool) -> float:
        """The sampling time for each optimizer step."""
        task, summary, sampling = self._task, self._task.summary, self._sampling
        fitting = round((cache_bytes - self._layout.slot_bytes) / self._sequence_bytes)  # padding rows have a slot
        at_once = max(min(self._sequences, sampling.most_sequences, fitting), 1)
        matmuls = summary.matmuls.items()
        weights = sum(self._weight_bytes(each, at_once) * count for each, count in matmuls)
        cached = at_once * self._layout.step_bytes(self._prompt + self._written / 2)
        moved = weights + summary.table * task.itemsize + cached
        flops = task.peak_flops * _ARITHMETIC
        multiplied = summary.active - summary.per_layer_table
        on_gpu = max(moved / (1e9 * task.gpu.gigabytes_per_second * _MEMORY), 2 * at_once * multiplied / flops)
        kernels = (
            _KERNELS_IN_A_BLOCK * summary.blocks * (1 if summary.capabilities.exact_plan and task.has_fast_path else 5)
        )
        kernels += sum(_KERNELS_FOR_LORA * count for each, count in matmuls if each.rank)
        kernels += _KERNELS_FOR_ROUTING * summary.mixtures
        step = on_gpu + kernels * _KERNEL_SECONDS if replays else max(on_gpu, kernels * _LAUNCH_SECONDS)
        return step * self._written * math.ceil(self._sequences / at_once) / sampling.iterations

    def _weight_bytes(self, matmul: Matmul, sequences: int) -> float:
        """What a decoding step moves. It reads, and unpacks from 4 bits, only the experts that are chosen."""
        task = self._task
        if task.in_fp8(matmul) and matmul.is_trained:  # all of it is rounded for each step
            return matmul.size * (task.itemsize + 1 + matmul.share_used_by(sequences))
        unpacked = 2 * task.itemsize * task.in_four_bits(matmul)
        return matmul.size * matmul.share_used_by(sequences) * (task.stored_bytes(matmul) + unpacked)
