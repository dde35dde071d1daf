"""Clocks that wait for the device."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from packtrain.planner.gpu_memory import peak_memory, reset_peak_memory

Step = TypeVar("Step")
Calls = Iterator[tuple[str, Callable[[], object]]]  # by name; each is timed before the next is made


def seconds(function: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of a call, when that many are queued back to back."""
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - started) / calls


def median_milliseconds(functions: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each function's median time. They take turns, so that all meet the same clock speed as the GPU warms up."""
    rounds = [[seconds(function, device, calls=5) for function in functions] for _ in range(7)]
    return [1000 * statistics.median(times) for times in zip(*rounds[2:], strict=True)]


def lone_milliseconds(function: Callable[[], object], device: torch.device, calls: int = 7) -> float:
    """The median of some calls. On a GPU each is queued behind a long write, which empties the L2 cache as well."""
    function()
    if device.type != "cuda":
        return 1000 * statistics.median(seconds(function, device) for _ in range(calls))
    padding, times = torch.empty(1 << 30, dtype=torch.uint8, device=device), []
    for _ in range(calls):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        padding.zero_()
        start.record()
        function()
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
