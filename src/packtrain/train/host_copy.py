"""Host memory that holds a checkpoint's tensors while they are written, so that training may change the originals."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor

from packtrain.parallel.ranks import Ranks
from packtrain.train.machine import available_memory, this_machine

_BLOCK_BYTES = 1 << 28
_ALIGNMENT = 256
_SHARE_OF_MEMORY = 0.6  # the rest is for the data, and for the tensors that a writer assembles


class HostCopy:
    def __init__(self, like: Sequence[Tensor], device: torch.device, ranks: Ranks) -> None:
        """All ranks make theirs together. Pinning takes seconds, so it happens in a thread, long before a save."""
        self._device, self._buffers = device, list[Tensor]()
        self._outlines = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in like]
        blocks, places = _layout([each.nbytes for each in like])
        machine = this_machine()
        needed = sum(size for its, size in ranks.gather((machine, sum(blocks))) if its == machine)
        fits = all(ranks.gather(needed <= _SHARE_OF_MEMORY * available_memory()))
        self._allocation = threading.Thread(target=self._allocate if fits else None, args=(blocks, places))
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

    def _allocate(self, sizes: Sequence[int], places: Sequence[tuple[int, int]]) -> None:
        pinned = self._device.type == "cuda"
        with suppress(RuntimeError), torch.cuda.device(self._device) if pinned else nullcontext():
            blocks = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for size in sizes]
            self._buffers = [
                _carved(blocks[block], start, outline)
                for (block, start), outline in zip(places, self._outlines, strict=True)
            ]


def _layout(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The blocks' sizes, and each tensor's block and start. Torch rounds pinned memory up to a power of two."""
    padded = [max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT for size in sizes]
    blocks, filled, places, left = list[int](), list[int](), [(0, 0)] * len(sizes), sum(padded)
    for index, size in sorted(enumerate(padded), key=lambda each: -each[1]):
        block = next((each for each, room in enumerate(blocks) if filled[each] + size <= room), len(blocks))
        if block == len(blocks):
            blocks.append(1 << (max(size, min(left, _BLOCK_BYTES)) - 1).bit_length())
            filled.append(0)
        places[index] = block, filled[block]
        filled[block] += size
        left -= size
    return blocks, places


def _carved(block: Tensor, start: int, outline: Tensor) -> Tensor:
    """With a storage of its own, since transformers takes tensors that share one for tied."""
    own = torch.from_numpy(block.numpy()[start : start + max(outline.nbytes, _ALIGNMENT)])
    return own.view(outline.dtype)[: outline.numel()].view(outline.shape)
