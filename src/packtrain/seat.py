"""What torchrun tells a process about its place in the job."""

import os
from typing import NamedTuple

from packtrain.errors import UsageError, quoted


class Seat(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    node_size: int = 1


def is_under_torchrun() -> bool:
    """Schedulers also set RANK and WORLD_SIZE, to count nodes, for a command that has yet to start its ranks."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def seat() -> Seat:
    if not is_under_torchrun():
        return Seat()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    values = [os.environ.get(name, os.environ["WORLD_SIZE"]) for name in names]
    for name, value in zip(names, values, strict=True):
        if not value.isdecimal():
            raise UsageError(f"The variable {name} is {quoted(value)}, which is not a count. Leave it to torchrun.")
    return Seat(*map(int, values))
