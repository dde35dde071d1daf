"""Clocks that wait for the device."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from packtrain.memory.readings import peak_memory, reset_peak_memory

Step = TypeVar("Step")


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def median_milliseconds(works: Sequence[Callable[[], object]], device: torch.device, calls: int = 5) -> list[float]:
    """Takes turns among `works`, so that all meet the same clock speed as the card warms up."""

    def repeat(work: Callable[[], object]) -> None:
        for _ in range(calls):
            work()

    rounds = [[seconds(partial(repeat, work), device) / calls for work in works] for _ in range(7)]
    return [1000 * statistics.median(times) for times in zip(*rounds[2:], strict=True)]


def lone_milliseconds(work: Callable[[], object], device: torch.device, calls: int = 7) -> float:
    """The median of some calls. On a card each is queued behind a long write, which empties the L2 cache as well."""
    work()
    if device.type != "cuda":
        return 1000 * statistics.median(seconds(work, device) for _ in range(calls))
    filler, times = torch.empty(1 << 30, dtype=torch.uint8, device=device), []
    for _ in range(calls):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        filler.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def time_steps(
    step: Callable[[Step], object], batches: Sequence[Step], device: torch.device, passes: int = 2
) -> dict[str, Any]:
    """One pass over `batches` to warm up, then the fastest of some timed passes. The memory is the last one's."""

    def take(some: Sequence[Step]) -> None:
        for batch in some:
            step(batch)

    first = seconds(lambda: take(batches[:1]), device)
    take(batches[1:])
    elapsed = math.inf
    for _ in range(passes):
        reset_peak_memory(device)
        elapsed = min(elapsed, seconds(lambda: take(batches), device))
    return {"milliseconds": 1000 * elapsed / len(batches), "first_step_seconds": first, **peak_memory(device)}
