"""Captures CUDA graphs, and counts their memory.

The allocator counts a graph's temporaries as allocated during capture and as free afterwards, though every replay
uses them and nothing else can.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch


class Pool:
    """A memory pool shared by CUDA graphs that never run at the same time."""

    def __init__(self) -> None:
        self._handle: Any = None
        self.size = 0
        _pools.add(self)

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Captures a graph. Unlike `torch.cuda.graph`, it neither synchronises nor empties the allocator's cache."""
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
        with torch.no_grad(), torch.cuda.stream(stream), _gc_paused():
            graph.capture_begin(self._handle, capture_error_mode="relaxed")  # kernels are compiled and loaded meanwhile
            try:
                yield graph
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Adds what the captures inside reserve to the pool's size. Leave it only once their temporaries are freed."""
        reserved, peaks = torch.cuda.memory_reserved(), list(_peaks)
        for peak in peaks:
            peak.note()
        try:
            yield
        finally:
            self.size += torch.cuda.memory_reserved() - reserved
            for peak in peaks:
                torch.cuda.reset_peak_memory_stats(peak.device)


class Peak:
    """Tracks peak allocated memory, with each pool counted once. It resets torch's peak statistics while it lives."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._most = device, 0
        _peaks.add(self)

    def note(self) -> None:
        stats: Any = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated, reserved = (stats[kind]["all"]["peak"] for kind in ("allocated_bytes", "reserved_bytes"))
        self._most = max(self._most, min(allocated + pool_bytes(), reserved))
        torch.cuda.reset_peak_memory_stats(self.device)

    def take(self) -> int:
        """Returns the peak since the last call."""
        self.note()
        most, self._most = self._most, 0
        return most


_pools: WeakSet[Pool] = WeakSet()
_peaks: WeakSet[Peak] = WeakSet()


def pool_bytes() -> int:
    return sum(pool.size for pool in _pools)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Collecting an old CUDA graph during a capture would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Returns a warmed-up stream: cuBLAS allocates workspaces on a stream's first matmuls, which no pool must hold."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.zeros(64, 64, dtype=torch.bfloat16, device=device)
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream
