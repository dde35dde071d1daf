"""Facts about the machine that a process runs on."""

import os
import socket
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def this_machine() -> str:
    """Equal for processes that see the same process numbers. Containers and clones may share a host's name."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with suppress(OSError):
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    return True


def available_memory() -> int:
    """In bytes, within the limits of a container or a Slurm job. File caches count as free."""
    try:
        least = 1024 * _figures(Path("/proc/meminfo"))["MemAvailable:"]
    except (OSError, KeyError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    for group, limit, used in _memory_groups():
        with suppress(OSError, ValueError, KeyError):  # a group without a limit says "max"
            least = min(least, int((group / limit).read_text()) - _figures(group / "memory.stat")[used])
    return least


def _memory_groups() -> list[tuple[Path, str, str]]:
    """This process's control groups and their parents, each with the names of its limit and of what it uses."""
    groups = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if names := {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}.get(controller):
                path = Path(own.lstrip("/"))
                groups += [(_CGROUP / controller / each, *names) for each in (path, *path.parents)]
    return groups


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
