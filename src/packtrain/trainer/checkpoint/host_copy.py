"""Host memory that holds a checkpoint's tensors while they are written, so that training may change the originals."""

import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.distributed.mesh import Ranks
from packtrain.rank_info import this_machine

_ALIGNMENT = 256
_SHARE_OF_MEMORY = 0.6  # the rest is for the data, and for the tensors that a writer assembles
_CGROUP = Path("/sys/fs/cgroup")


class HostCopy:
    def __init__(self, like: Sequence[Tensor], device: torch.device, ranks: Ranks) -> None:
        """All ranks make theirs together. Pinning takes seconds, so it happens in a thread, long before a save."""
        self._device = device
        self._buffers: list[Tensor] = []
        self._metas = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in like]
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
        return len(self._buffers) == len(self._metas)

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies the tensors into the buffers, which the next call overwrites."""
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
            self._buffers = [_carved(block, start, each) for start, each in zip(starts, self._metas, strict=True)]


def _pin(block: NDArray[np.uint8], pages: mmap.mmap, device: torch.device) -> None:
    """Page-locks the block. If the driver refuses, copies are only slower.

    The pages are touched first. torch's pinned allocator faults them in under the driver's lock, which stalls training.
    """
    with suppress(OSError):
        pages.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages at once
        pages.madvise(mmap.MADV_HUGEPAGE)
    block[:: mmap.PAGESIZE] = 0
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        if runtime.cudaHostRegister(block.ctypes.data, block.nbytes, 0) == runtime.cudaError.success:
            # The finalizer holds the pages, so that they outlast their registration.
            unpin = weakref.finalize(block, _unpin, block.ctypes.data, pages, device)
            unpin.atexit = False


def _unpin(address: int, _: mmap.mmap, device: torch.device) -> None:
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        runtime.cudaHostUnregister(address)


def _carved(block: NDArray[np.uint8], start: int, meta: Tensor) -> Tensor:
    """A tensor in the block, with a storage of its own, since transformers takes tensors that share one for tied."""
    own = torch.from_numpy(block[start : start + max(meta.nbytes, _ALIGNMENT)])
    return own.view(meta.dtype)[: meta.numel()].view(meta.shape)


def memory_beside_copies(size: int) -> int:
    """`available_memory`, less the `size` bytes of this machine's host copies if they will be made."""
    available = available_memory()
    return available - size if size <= _SHARE_OF_MEMORY * available else available


def available_memory() -> int:
    """The free host memory in bytes, within the limits of a container or a Slurm job. The page cache is free."""
    least = int(psutil.virtual_memory().available)
    for group, limit, used in _memory_groups():
        with suppress(OSError, ValueError, KeyError):  # a group without a limit says "max"
            least = min(least, int((group / limit).read_text()) - _figures(group / "memory.stat")[used])
    return least


def _memory_groups() -> list[tuple[Path, str, str]]:
    """This process's control groups and their parents, each with the names of its limit and of what it uses."""
    groups = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if names := {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}.get(controller):
                path = Path(own.lstrip("/"))
                groups += [(_CGROUP / controller / each, *names) for each in (path, *path.parents)]
    return groups


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
