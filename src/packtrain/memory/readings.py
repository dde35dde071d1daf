"""Readings of the card's memory."""

import gc
from typing import NamedTuple

import torch

from packtrain.models.capture import pool_bytes


class Held(NamedTuple):
    reserved: int
    allocated: int


def segments_of(device: torch.device) -> tuple[Held, Held]:
    """What the allocator holds for CUDA graphs, and for everything else."""
    index, sums = _index(device), [[0, 0], [0, 0]]
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == index:
            its = sums[tuple(segment["segment_pool_id"]) == (0, 0)]
            its[0] += segment["total_size"]
            its[1] += segment["allocated_size"]
    return Held(*sums[0]), Held(*sums[1])


def allowance(device: torch.device) -> int | None:
    """The most that this process could hold on the card now, with what it holds already. None for the CPU."""
    if device.type != "cuda":
        return None
    return min(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device), capacity(device))


def unclaimed(device: torch.device) -> int:
    """What this process could still allocate on a card."""
    return (allowance(device) or 0) - torch.cuda.memory_allocated(device) - pool_bytes()


def capacity(device: torch.device) -> int:
    """The card's size, or the limit that was set on torch's allocator."""
    return int(torch.cuda.get_per_process_memory_fraction(_index(device)) * torch.cuda.mem_get_info(device)[1])


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> dict[str, int | None]:
    """Since the last reset, which should follow the capture of CUDA graphs, or their temporaries count twice."""
    if device.type != "cuda":
        return {"peak_allocated_bytes": None, "peak_reserved_bytes": None}
    # The allocator sees a graph's temporaries as free, though every replay uses them and nothing else can.
    pools, _ = segments_of(device)
    held_by_graphs = pools.reserved - pools.allocated
    allocated, reserved = torch.cuda.max_memory_allocated() + held_by_graphs, torch.cuda.max_memory_reserved()
    return {"peak_allocated_bytes": min(allocated, reserved), "peak_reserved_bytes": reserved}


def release_memory(device: torch.device) -> None:
    """Gives back what a dropped engine held, so that it does not count against the next."""
    gc.collect()
    gc.collect()  # the first one's finalisers can let go of further cycles
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
