"""CUDA's IPC handles, straight from the driver.

torch's own sharing is private, and counts each export as having exactly one reader that exits cleanly: any other
number leaks the memory, and a file in /dev/shm. Here the holds decide when the memory may be used.
"""

import ctypes
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import torch
from pydantic import Field
from torch import Tensor

from packtrain.engine.shared_weights.messages import Message
from packtrain.errors import UsageError

_LAZY_ENABLE_PEER_ACCESS = 1  # the only flag there is


class Block(Message):
    """One of the driver's allocations. torch's allocator may have put many tensors in it."""

    handle: str = Field(pattern="^[0-9a-f]{128}$")
    size: int


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} gave {name.value.decode() if name.value else status}")


def uuid_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def export(tensors: Iterable[Tensor], device: torch.device) -> tuple[list[Block], list[tuple[int, int]]]:
    """Returns the allocations, and each tensor's allocation and offset. Raises `OSError` if they have no handles."""
    blocks: list[Block] = []
    places = []
    numbers: dict[int, int] = {}  # by address
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # the weights have arrived, and the driver finds this thread's context
        for tensor in tensors:
            base, size, address = ctypes.c_uint64(), ctypes.c_size_t(), tensor.data_ptr()
            _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
            if base.value not in numbers:
                _call("cuIpcGetMemHandle", ctypes.byref(handle := _Handle()), base)
                numbers[base.value] = len(blocks)
                blocks.append(Block(handle=bytes(handle).hex(), size=size.value))
            places.append((numbers[base.value], address - base.value))
    return blocks, places


def mapped(blocks: Iterable[Block], uuid: str) -> list[Tensor]:
    """Maps each allocation as a tensor of bytes, and makes their GPU the current device."""
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if (device := next((gpu for gpu in gpus if uuid_of(gpu) == uuid), None)) is None:
        raise UsageError(f"The weights are on GPU-{uuid}, which this process does not see. Set CUDA_VISIBLE_DEVICES.")
    torch.cuda.set_device(device)
    torch.cuda.synchronize()  # creates the context
    try:
        return [torch.as_tensor(_Mapping(block, device), device=device) for block in blocks]
    except OSError as error:
        raise UsageError(
            f"The trainer's memory cannot be mapped: {error}. Check that it still runs, and attach from another "
            "process in the same container."
        ) from error


class _Mapping:
    """An open IPC handle, which is closed when the last tensor made from it is gone."""

    def __init__(self, block: Block, device: torch.device) -> None:
        address, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(block.handle))
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
        weakref.finalize(self, _unmap, address, device).atexit = False
        data = address.value, False
        self.__cuda_array_interface__ = {"shape": (block.size,), "typestr": "|u1", "data": data, "version": 2}


def _unmap(address: ctypes.c_uint64, device: torch.device) -> None:
    with suppress(OSError, RuntimeError), torch.cuda.device(device):  # the context may be broken
        torch.cuda.synchronize()
        _call("cuIpcCloseMemHandle", address)


class Milestone:
    """Like a CUDA event, but the GPU reports to host memory. Querying an event would break a graph capture."""

    def __init__(self, device: torch.device) -> None:
        self._number = 0
        self._on_gpu = torch.zeros(1, dtype=torch.int64, device=device)
        self._on_host = torch.zeros(1, dtype=torch.int64, pin_memory=True)
        self._reached = self._on_host.numpy()

    def record(self) -> None:
        self._number += 1
        self._on_host.copy_(self._on_gpu.fill_(self._number), non_blocking=True)

    def is_reached(self) -> bool:
        return bool(self._reached[0] == self._number)
