"""The OOM report: what held the GPU's memory at the moment when an allocation failed."""

import logging
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from packtrain.console.terminal import gib
from packtrain.planner.gpu_memory import capacity, segments_of, usable_bytes
from packtrain.planner.processes import processes_on

logger = logging.getLogger(__name__)

_HISTORY = 100_000  # allocations
_MOST_NAMED = 5
# Only torch's CUDA allocator raises OutOfMemoryError. The CPU's, cuBLAS, cuDNN and NCCL are known by their messages.
_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "Failed to CUDA calloc")

_watching: list["Observer"] = []


def is_out_of_memory(error: BaseException) -> bool:
    is_from_torch = type(error) in (RuntimeError, torch.AcceleratorError, torch.distributed.DistBackendError)
    return isinstance(error, torch.OutOfMemoryError) or (is_from_torch and any(s in str(error) for s in _SIGNS))


@cache
def _attach() -> None:
    """Attaches one OOM callback to torch's allocator for the whole process, since it cannot be detached."""

    def tell(_: int, request: int, *__: int) -> None:
        for observer in _watching:
            with suppress(Exception):  # it would replace the error that recovery looks for
                observer.look(request)

    torch._C._cuda_attach_out_of_memory_observer(tell)  # type: ignore[attr-defined, unused-ignore]


class Observer:
    """Reads the memory inside the failing allocation. Once the error is caught, much of that memory is free again."""

    def __init__(self, device: torch.device, *, keeps_history: bool) -> None:
        self._device, self._keeps_history = device, keeps_history and device.type == "cuda"
        self._seen: dict[str, Any] | None = None
        self._snapshot: Any = None
        if keeps_history and not self._keeps_history:
            logger.warning("--memory-snapshot records a GPU's memory, and this run has none.")

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._device.type == "cuda":
            torch.cuda.init()
            _attach()
        if self._keeps_history:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=_HISTORY)
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)
            if self._keeps_history:
                torch.cuda.memory._record_memory_history(None)

    def look(self, request: int | None) -> None:
        pools, others = segments_of(self._device)
        self._seen = {
            "request_bytes": request,
            "capacity_bytes": capacity(self._device),
            "free_bytes": max((usable_bytes(self._device) or 0) - pools.reserved - others.reserved, 0),
            "graphs": pools.reserved,
            "allocated": others.allocated,
            "fragmented_bytes": others.reserved - others.allocated,
        }
        self._snapshot = torch.cuda.memory._snapshot() if self._keeps_history else None

    def account(self, state: Mapping[str, int]) -> dict[str, Any]:
        """Breaks down the memory at the last OOM. `state` has the bytes of each part that lasts from step to step."""
        if self._device.type != "cuda":
            return {"parts": dict(state)}
        if self._seen is None:  # it was not torch's allocator that failed
            self.look(None)
        seen, self._seen = self._seen or {}, None
        rest = {
            "CUDA graphs": seen.pop("graphs"),
            "activations and scratch": seen.pop("allocated") - sum(state.values()),
        }
        parts = {name: size for name, size in {**state, **rest}.items() if size > 0}
        return seen | {"parts": parts, "other_processes": others_on(self._device)}

    def take_snapshot(self) -> bytes | None:
        """Returns any snapshot as a pickle, the one format that PyTorch's viewer reads. packtrain never loads it."""
        snapshot, self._snapshot = self._snapshot, None
        return None if snapshot is None else pickle.dumps(snapshot)


def format_report(account: Mapping[str, Any]) -> str:
    sentences = []
    if account.get("capacity_bytes"):
        asked = f"{gib(account['request_bytes'])} were asked for, and " if account["request_bytes"] else ""
        sentences.append(f"{asked}{gib(account['free_bytes'])} of {gib(account['capacity_bytes'])} were free.")
    parts = account["parts"] | {"fragments": account.get("fragmented_bytes")}
    if held := ", ".join(f"{name} {gib(size)}" for name, size in parts.items() if size):
        sentences.append(f"Held: {held}.")
    return " ".join([*sentences, *format_processes(account.get("other_processes"))])


def others_on(device: torch.device) -> list[dict[str, Any]] | None:
    """The other processes on the GPU. In a container this process may be among them, under its pid on the host."""
    processes = processes_on(device)
    return None if processes is None else [each._asdict() for each in processes if each.pid != os.getpid()]


def format_processes(processes: list[dict[str, Any]] | None) -> Iterator[str]:
    for each in (processes or [])[:_MOST_NAMED]:
        whose = ", ".join(filter(None, (each["name"], each["owner"])))
        size = gib(each["bytes"]) if each["bytes"] else "some of the GPU"
        yield f"Process {each['pid']}{f' ({whose})' if whose else ''} holds {size}."
