"""Runs a function on several ranks on this machine: over gloo, or over NCCL with all of them on one GPU."""

import os
from datetime import timedelta

import torch
from torch import distributed

from packtrain.wording import naming_flags
from tests.support import warm


def sharing_a_gpu(rank):
    """NCCL refuses two ranks on one GPU of a host. With these it sees a host for each, and talks over loopback."""
    return {
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


def spawn(function, size, folder, *arguments, on_gpu=False):
    """Returns what `function(rank, *arguments)` gave on each rank."""
    job = function, size, folder, arguments, dict(os.environ), on_gpu
    method = "spawn" if on_gpu else warm.context().get_start_method()
    torch.multiprocessing.start_processes(_run, job, nprocs=size, start_method=method)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(size)]


def _run(rank, function, size, folder, arguments, environment, on_gpu):
    warm.take_on(environment | sharing_a_gpu(rank))
    store, backend = f"file://{folder}/rendezvous", "nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, store, timeout=timedelta(seconds=90), rank=rank, world_size=size)
    with naming_flags():  # as in the test's own process
        torch.save(function(rank, *arguments), folder / f"rank-{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
