"""Readings of the card's memory."""

import gc

import torch


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> dict[str, int | None]:
    """Since the last reset, which should follow the capture of CUDA graphs, or their temporaries count twice."""
    if device.type != "cuda":
        return {"peak_allocated_bytes": None, "peak_reserved_bytes": None}
    # The allocator sees a graph's temporaries as free, though every replay uses them and nothing else can.
    pools = (segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0))
    held_by_graphs = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    allocated, reserved = torch.cuda.max_memory_allocated() + held_by_graphs, torch.cuda.max_memory_reserved()
    return {"peak_allocated_bytes": min(allocated, reserved), "peak_reserved_bytes": reserved}


def release_memory(device: torch.device) -> None:
    """Gives back what a dropped engine held, so that it does not count against the next."""
    gc.collect()
    gc.collect()  # the first one's finalisers can let go of further cycles
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
