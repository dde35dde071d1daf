"""Reads the GPU's free, reserved and peak memory."""

import gc
from typing import NamedTuple

import torch

from packtrain.ops.graph_pool import pool_bytes


class Held(NamedTuple):
    reserved: int
    allocated: int


def segments_of(device: torch.device) -> tuple[Held, Held]:
    """What torch's allocator holds in CUDA graph pools, and what it holds for everything else."""
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == _index(device)]

    def held(*, in_pools: bool) -> Held:
        chosen = [each for each in segments if (tuple(each["segment_pool_id"]) != (0, 0)) == in_pools]
        return Held(sum(each["total_size"] for each in chosen), sum(each["allocated_size"] for each in chosen))

    return held(in_pools=True), held(in_pools=False)


def usable_bytes(device: torch.device) -> int | None:
    """The most that this process could hold on the GPU now, with what it holds already. None for the CPU."""
    if device.type != "cuda":
        return None
    return min(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device), capacity(device))


def allocatable_bytes(device: torch.device) -> int:
    """What this process could still allocate on a GPU."""
    return (usable_bytes(device) or 0) - torch.cuda.memory_allocated(device) - pool_bytes()


def capacity(device: torch.device) -> int:
    """The GPU's size, or the limit that was set on torch's allocator."""
    return int(torch.cuda.get_per_process_memory_fraction(_index(device)) * torch.cuda.mem_get_info(device)[1])


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> dict[str, int | None]:
    """The peaks since the last reset. Reset after capturing CUDA graphs, or their temporaries count twice."""
    if device.type != "cuda":
        return {"peak_allocated_bytes": None, "peak_reserved_bytes": None}
    # The allocator sees a graph's temporaries as free, though every replay uses them and nothing else can.
    pools, _ = segments_of(device)
    held_by_graphs = pools.reserved - pools.allocated
    allocated, reserved = torch.cuda.max_memory_allocated() + held_by_graphs, torch.cuda.max_memory_reserved()
    return {"peak_allocated_bytes": min(allocated, reserved), "peak_reserved_bytes": reserved}


def empty_cache(device: torch.device) -> None:
    """Frees what a dropped engine held, so that it does not count against the next one."""
    gc.collect()
    gc.collect()  # the first one's finalisers can let go of further cycles
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
