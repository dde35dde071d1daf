"""Host memory that holds a checkpoint's tensors while they are written, so that training may change the originals."""

import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.parallel.ranks import Ranks
from packtrain.train.machine import available_memory, this_machine

_ALIGNMENT = 256
_SHARE_OF_MEMORY = 0.6  # the rest is for the data, and for the tensors that a writer assembles


class HostCopy:
    def __init__(self, like: Sequence[Tensor], device: torch.device, ranks: Ranks) -> None:
        """All ranks make theirs together. Pinning takes seconds, so it happens in a thread, long before a save."""
        self._device, self._buffers = device, list[Tensor]()
        self._outlines = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in like]
        sizes = (max(-(-each.nbytes // _ALIGNMENT), 1) * _ALIGNMENT for each in like)
        *starts, total = accumulate(sizes, initial=0)
        machine = this_machine()
        needed = sum(size for its, size in ranks.gather((machine, total)) if its == machine)
        fits = all(ranks.gather(needed <= _SHARE_OF_MEMORY * available_memory()))
        self._allocation = threading.Thread(target=self._allocate if fits and like else None, args=(starts, total))
        self._allocation.start()

    def is_ready(self) -> bool:
        """Waits for the memory. False if the host has too little."""
        self._allocation.join()
        return len(self._buffers) == len(self._outlines)

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The copies hold until the next call."""
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor.detach(), non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return self._buffers

    def _allocate(self, starts: Sequence[int], total: int) -> None:
        with suppress(OSError):
            block = np.frombuffer(pages := mmap.mmap(-1, total, mmap.MAP_PRIVATE), np.uint8)
            if self._device.type == "cuda":
                with suppress(RuntimeError):
                    _pin(block, pages, self._device)
            self._buffers = [_carved(block, start, each) for start, each in zip(starts, self._outlines, strict=True)]


def _pin(block: NDArray[np.uint8], pages: mmap.mmap, device: torch.device) -> None:
    """If the driver refuses, copies are only slower.

    The pages are made first. torch's pinned allocator makes them under the driver's lock, which stalls training.
    """
    with suppress(OSError):
        pages.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages at once
        pages.madvise(mmap.MADV_HUGEPAGE)
    block[:: mmap.PAGESIZE] = 0
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        if runtime.cudaHostRegister(block.ctypes.data, block.nbytes, 0) == runtime.cudaError.success:
            # It holds the pages, so that they outlast their registration.
            unpin = weakref.finalize(block, _unpin, block.ctypes.data, pages, device)
            unpin.atexit = False


def _unpin(address: int, _: mmap.mmap, device: torch.device) -> None:
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        runtime.cudaHostUnregister(address)


def _carved(block: NDArray[np.uint8], start: int, outline: Tensor) -> Tensor:
    """With a storage of its own, since transformers takes tensors that share one for tied."""
    own = torch.from_numpy(block[start : start + max(outline.nbytes, _ALIGNMENT)])
    return own.view(outline.dtype)[: outline.numel()].view(outline.shape)
