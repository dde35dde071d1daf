"""What held the card's memory at the moment when an allocation failed."""

import logging
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from packtrain.memory.processes import processes_on
from packtrain.memory.readings import allowance, capacity, segments_of
from packtrain.terminal import gib

logger = logging.getLogger(__name__)

_HISTORY = 100_000  # allocations
_MOST_NAMED = 5
# Only torch's allocator on a card raises the type that is meant for it.
_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "Failed to CUDA calloc")

_watching: list["Observer"] = []


def is_out_of_memory(error: BaseException) -> bool:
    is_from_torch = type(error) in (RuntimeError, torch.AcceleratorError, torch.distributed.DistBackendError)
    return isinstance(error, torch.OutOfMemoryError) or (is_from_torch and any(s in str(error) for s in _SIGNS))


@cache
def _attach() -> None:
    """Once, since an observer cannot be taken off again."""

    def tell(_: int, request: int, *__: int) -> None:
        for observer in _watching:
            with suppress(Exception):  # it would replace the error that recovery looks for
                observer.look(request)

    torch._C._cuda_attach_out_of_memory_observer(tell)  # type: ignore[attr-defined, unused-ignore]


class Observer:
    """By the time the error arrives, the stack has unwound and much of that memory is free."""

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
            "free_bytes": max((allowance(self._device) or 0) - pools.reserved - others.reserved, 0),
            "graphs": pools.reserved,
            "allocated": others.allocated,
            "fragmented_bytes": others.reserved - others.allocated,
        }
        self._snapshot = torch.cuda.memory._snapshot() if self._keeps_history else None

    def account(self, state: Mapping[str, int]) -> dict[str, Any]:
        """Of the last failure. `state` are the parts that last from step to step."""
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

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    def take_snapshot(self) -> bytes:
        """A pickle, the one format that PyTorch's viewer reads. packtrain never reads it back."""
        snapshot, self._snapshot = self._snapshot, None
        return pickle.dumps(snapshot)


def described(account: Mapping[str, Any]) -> str:
    sentences = []
    if account.get("capacity_bytes"):
        asked = f"{gib(account['request_bytes'])} were asked for, and " if account["request_bytes"] else ""
        sentences.append(f"{asked}{gib(account['free_bytes'])} of {gib(account['capacity_bytes'])} were free.")
    parts = account["parts"] | {"fragments": account.get("fragmented_bytes")}
    if held := ", ".join(f"{name} {gib(size)}" for name, size in parts.items() if size):
        sentences.append(f"Held: {held}.")
    return " ".join([*sentences, *neighbours(account.get("other_processes"))])


def others_on(device: torch.device) -> list[dict[str, Any]] | None:
    """In a container this process may be among them, under the host's number for it."""
    processes = processes_on(device)
    return None if processes is None else [each._asdict() for each in processes if each.pid != os.getpid()]


def neighbours(processes: list[dict[str, Any]] | None) -> Iterator[str]:
    for each in (processes or [])[:_MOST_NAMED]:
        whose = ", ".join(filter(None, (each["name"], each["owner"])))
        size = gib(each["bytes"]) if each["bytes"] else "some of the card"
        yield f"Process {each['pid']}{f' ({whose})' if whose else ''} holds {size}."
