"""Activation offloading: the blocks' inputs wait in pinned host memory from the forward pass to the backward pass.

Copies run on a stream of their own, beside one block's computation:

    forward     compute   | block 0  | block 1  | block 2  |        backward          | block 2 | block 1 | block 0 |
                copy      | send 0   | send 1   | send 2   |                  fetch 2 | fetch 1 | fetch 0 |

The two streams wait for each other at each bar, and the host waits for neither. So a tensor that is freed after its
block needs no `record_stream`, which would keep its memory from being reused while the host runs ahead of the GPU. On
the CPU the same code makes plain copies.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

# torch rounds pinned allocations up to powers of two, so an input is cut into chunks of such a size.
CHUNK_BYTES = 32 << 20


def pinned_bytes(size: int) -> int:
    """The host memory that an input of so many bytes takes."""
    return size + -size % CHUNK_BYTES


class OnHost(NamedTuple):
    chunks: list[Tensor]
    shape: torch.Size
    dtype: torch.dtype


Waiting = list[OnHost | Tensor]  # a micro-batch's inputs in the blocks' order. The last may be back on the device.


class HostMemory:
    """A model's pinned chunks, which serve step after step.

    All copies are on one stream, so a chunk is free as soon as its last read is queued. torch's own cache would wait
    until that has run, and meanwhile pin a second set for the next micro-batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams: Any = torch.get_device_module(device)
        self._copy_stream = self._streams.Stream(device) if device.type == "cuda" else self._streams.Stream()
        self._free: list[Tensor] = []

    @contextmanager
    def sending(self, inputs: Tensor, waiting: Waiting) -> Iterator[None]:
        """Copies a block's `inputs` to the host, beside the work inside."""
        pieces = _pieces(inputs)
        chunks = [self._free.pop() if self._free else self._new_chunk() for _ in pieces]
        waiting.append(OnHost(chunks, inputs.shape, inputs.dtype))
        with self._copying([chunk[: len(piece)] for chunk, piece in zip(chunks, pieces, strict=True)], pieces):
            yield

    @contextmanager
    def fetching(self, waiting: Waiting) -> Iterator[Tensor]:
        """Gives the last of the inputs, and prefetches the one before it beside the work inside."""
        with self._prefetching(waiting):  # only the last block's is still on the host
            inputs = waiting.pop()
        assert isinstance(inputs, Tensor)
        with self._prefetching(waiting):
            yield inputs

    @contextmanager
    def _prefetching(self, waiting: Waiting) -> Iterator[None]:
        if not (waiting and isinstance(last := waiting[-1], OnHost)):
            yield
            return
        waiting[-1] = inputs = torch.empty(last.shape, dtype=last.dtype, device=self._device)
        pieces = _pieces(inputs)
        with self._copying(pieces, [chunk[: len(piece)] for chunk, piece in zip(last.chunks, pieces, strict=True)]):
            self._free += last.chunks
            yield

    @contextmanager
    def _copying(self, targets: list[Tensor], sources: list[Tensor]) -> Iterator[None]:
        compute_stream = self._streams.current_stream(self._device)
        self._copy_stream.wait_stream(compute_stream)
        try:
            with self._streams.stream(self._copy_stream):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
            yield
        finally:  # after an OOM too, or a copy could land in memory that has been given to another tensor
            compute_stream.wait_stream(self._copy_stream)

    def _new_chunk(self) -> Tensor:
        return torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")


def _pieces(inputs: Tensor) -> list[Tensor]:
    return list(inputs.detach().view(-1).view(torch.uint8).split(CHUNK_BYTES))
