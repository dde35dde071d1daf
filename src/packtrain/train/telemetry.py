"""What a step asked of the machine: memory, arithmetic, and time in which the device had no data."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from packtrain.data.demand import Work
from packtrain.models.capture import Peak
from packtrain.train.fitting import Fitting


class Telemetry:
    def __init__(self, fitting: Fitting) -> None:
        self._fitting, self._engine, self._device = fitting, fitting.engine, fitting.engine.device
        self._waits: list[Callable[[], float]] = []
        self._ended: list[Callable[[], float]] = []  # the waits of the step whose gradients are summed
        self._works: list[Work] = []
        self._retries = 0.0
        if self._device.type == "cuda":
            self._peak = Peak(self._device)
            self._retries = self._card_memory()["memory/retries"]

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """On a card's own clock, so that only the time after its queue has run empty counts."""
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

    def begin_attempt(self) -> None:
        self._works = []

    def count(self, work: Work) -> None:
        self._works.append(work)

    def end_gradients(self) -> None:
        """Any later wait is for the next step's data."""
        self._ended, self._waits = self._waits, []

    def metrics(self, step_seconds: float) -> dict[str, float]:
        """Once the step's results are read. Each is the highest of any rank."""
        own = self._card_memory() if self._device.type == "cuda" else {"memory/peak_bytes": _resident_peak()}
        if "memory/retries" in own:
            own["memory/retries"] -= self._retries
        own["data_wait_seconds"] = sum(wait() for wait in self._ended)
        ranks = self._engine.ranks.gather(own)
        return {name: max(each[name] for each in ranks) for name in own} | self._share_of_peak(step_seconds)

    def _card_memory(self) -> dict[str, float]:
        stats: Any = torch.cuda.memory_stats_as_nested_dict(self._device)
        return {
            "memory/allocated_bytes": stats["allocated_bytes"]["all"]["current"],
            "memory/active_bytes": stats["active_bytes"]["all"]["current"],
            "memory/reserved_bytes": stats["reserved_bytes"]["all"]["current"],
            "memory/peak_bytes": self._peak.take(),
            "memory/retries": stats["num_alloc_retries"],
        }

    def _share_of_peak(self, step_seconds: float) -> dict[str, float]:
        if self._device.type != "cuda":
            return {}
        share = self._fitting.planner.task.share_of_peak(self._works, step_seconds)
        return {} if share is None else {"share_of_peak": share}


def _resident_peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
