"""What the launch tests run in other processes."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.errors import UsageError
from packtrain.launch.launch import first_on_each_node
from packtrain.trainer.checkpoint import saver


@dataclass
class FailingRows:
    rank: int

    def __iter__(self):
        if os.environ["RANK"] == str(self.rank):
            raise ZeroDivisionError
        yield {"text": "the red boat"}


def save_slowly():
    """For longer than the launcher waits for ranks that are stuck."""
    write = saver.write_checkpoint

    def after_a_while(*arguments):
        Path("saving").touch()
        time.sleep(5)
        write(*arguments)

    saver.write_checkpoint = after_a_while


def take_turns(rank, folder):
    """On a node of two ranks and a node of one: whether this rank found its node's work done, and its error."""
    node, local_rank = divmod(rank, 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(2 - node))
    ranks, work = Ranks(MeshShape(replicas=3), torch.device("cpu")), folder / f"node-{node}"
    with first_on_each_node(ranks):
        found = work.exists()
        time.sleep(1)
        work.touch()
    try:
        with first_on_each_node(ranks):
            if rank == 2:
                raise UsageError("no such data")
    except UsageError as error:
        return found, str(error)
