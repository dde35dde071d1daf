"""Where a process runs: its rank and its node, as torchrun tells them, and its machine."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packtrain.errors import UsageError, quoted


class RankInfo(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    node_size: int = 1


def is_under_torchrun() -> bool:
    """Schedulers also set RANK and WORLD_SIZE, to count nodes, for a command that has yet to start its ranks."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def rank_info() -> RankInfo:
    if not is_under_torchrun():
        return RankInfo()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    values = [os.environ.get(name, os.environ["WORLD_SIZE"]) for name in names]
    for name, value in zip(names, values, strict=True):
        if not value.isdecimal():
            raise UsageError(f"The variable {name} is {quoted(value)}, which is not a count. Leave it to torchrun.")
    return RankInfo(*map(int, values))


def this_machine() -> str:
    """Identifies the host and the PID namespace. A hostname alone may be shared by containers and cloned VMs."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with suppress(OSError):
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)
