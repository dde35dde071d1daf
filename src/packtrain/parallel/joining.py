"""From the options and torchrun's variables to this process's place among the ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from packtrain.config import TrainingOptions
from packtrain.errors import UsageError
from packtrain.parallel.ranks import Grid, Ranks


def grid_for(options: TrainingOptions, size: int, node_size: int) -> Grid:
    tensor, stages = options.tensor_parallel, options.pipeline_parallel
    if size % (tensor * stages):
        raise UsageError(
            f"--tensor-parallel {tensor} and --pipeline-parallel {stages} need a multiple of {tensor * stages} "
            f"processes, and there are {size}. Change them, or --nproc."
        )
    copies, sharding = size // (tensor * stages), options.sharding
    if sharding == "auto":
        sharding = "replicated" if options.load_in_4bit else "full"
    within_node = min(max(node_size // tensor, 1), copies)
    shards = {"full": copies, "replicated": 1, "hybrid": options.shard_size or within_node}[sharding]
    if copies % shards:
        raise UsageError(f"{copies} data-parallel processes cannot form groups of {shards}. Change --shard-size.")
    return Grid(copies // shards, stages, shards, tensor)


@contextmanager
def joined(options: TrainingOptions) -> Iterator[Ranks]:
    size = int(os.environ.get("WORLD_SIZE", "1"))
    grid = grid_for(options, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    if size == 1:
        yield Ranks()
        return
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks(grid, device)
    distributed.destroy_process_group()
