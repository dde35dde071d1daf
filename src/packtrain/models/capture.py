"""Capturing CUDA graphs, and counting their memory.

The allocator counts a graph's temporaries as taken while it is captured and as free afterwards, though every replay
uses them and nothing else can.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from packtrain.models.collector import uncollected


class Pool:
    """The memory of some graphs that never run at once."""

    def __init__(self) -> None:
        self._handle: Any = None
        self.size = 0
        _pools.add(self)

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, it neither waits for the card nor empties the allocator's cache."""
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
        with torch.no_grad(), torch.cuda.stream(stream), uncollected():  # collecting a graph would end the capture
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
        """Goes around captures, until their temporaries are freed."""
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
    """The most that was allocated, with each pool counted once. It resets torch's own peak while it lives."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._most = device, 0
        _peaks.add(self)

    def note(self) -> None:
        stats: Any = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated, reserved = (stats[kind]["all"]["peak"] for kind in ("allocated_bytes", "reserved_bytes"))
        self._most = max(self._most, min(allocated + pool_bytes(), reserved))
        torch.cuda.reset_peak_memory_stats(self.device)

    def take(self) -> int:
        """Since it was last taken."""
        self.note()
        most, self._most = self._most, 0
        return most


_pools: WeakSet[Pool] = WeakSet()
_peaks: WeakSet[Peak] = WeakSet()


def pool_bytes() -> int:
    return sum(pool.size for pool in _pools)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """cuBLAS takes its workspaces on a stream's first products, and they must not come from a pool."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.zeros(64, 64, dtype=torch.bfloat16, device=device)
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream
