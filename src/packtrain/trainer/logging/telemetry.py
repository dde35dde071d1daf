"""A step's peak memory, its MFU, and the time that the device waited for data."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from packtrain.data.workload import BatchWorkload
from packtrain.ops.graph_pool import Peak
from packtrain.trainer.autoconfig import AutoConfigurator


class Telemetry:
    def __init__(self, autoconfig: AutoConfigurator) -> None:
        self._autoconfig = autoconfig
        self._device = autoconfig.engine.device
        self._waits: list[Callable[[], float]] = []
        self._ended: list[Callable[[], float]] = []  # the waits of the step whose gradients are summed
        self._retries = 0.0  # the allocator's, before the run
        if self._device.type == "cuda":
            self._peak = Peak(self._device)
            self._retries = self._gpu_memory()["memory/retries"]

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Times the body. On a GPU it uses CUDA events, so only the time with an empty stream counts."""
        if self._device.type != "cuda":
            started = time.perf_counter()
            yield
            elapsed = time.perf_counter() - started
            self._waits.append(lambda: elapsed)
            return
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._waits.append(lambda: start.elapsed_time(end) / 1000)

    def end_gradients(self, workload: BatchWorkload) -> None:
        """Marks the end of the step's backward passes. Any later wait is for the next step's data."""
        self._workload = workload
        self._ended, self._waits = self._waits, []

    def metrics(self, step_seconds: float) -> dict[str, float]:
        """Each metric is the highest of any rank. Call it after the step's results have reached the host."""
        on_gpu = self._device.type == "cuda"
        own = self._gpu_memory() if on_gpu else {"memory/peak_bytes": _resident_peak()}
        own["data_wait_seconds"] = sum(wait() for wait in self._ended)
        ranks = self._autoconfig.engine.ranks.gather(own)
        highest = {name: max(each[name] for each in ranks) for name in own}
        mfu = self._autoconfig.planner.task.mfu([self._workload], step_seconds) if on_gpu else None
        return highest if mfu is None else highest | {"share_of_peak": mfu}

    def _gpu_memory(self) -> dict[str, float]:
        stats: Any = torch.cuda.memory_stats_as_nested_dict(self._device)
        return {
            "memory/allocated_bytes": stats["allocated_bytes"]["all"]["current"],
            "memory/active_bytes": stats["active_bytes"]["all"]["current"],
            "memory/reserved_bytes": stats["reserved_bytes"]["all"]["current"],
            "memory/peak_bytes": self._peak.take(),
            "memory/retries": stats["num_alloc_retries"] - self._retries,
        }


def _resident_peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
