"""Where the caches are, what they hold, and the room left on their disks."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from packtrain.tools.doctor.examination import Findings, attempt

_COUNTING_SECONDS = 0.5  # for each cache


def examine() -> Findings:
    places = {
        "packtrain": lambda: import_module("packtrain.data.cache").cache_folder(None),
        "huggingface": lambda: import_module("huggingface_hub.constants").HF_HUB_CACHE,
    }
    if find_spec("triton"):
        places["triton"] = lambda: import_module("triton").knobs.cache.dir
    return {name: attempt(partial(_cache, locate)) for name, locate in places.items()}


def _cache(locate: Callable[[], str | Path]) -> Findings:
    folder = Path(locate()).absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    size, is_whole = _size(folder)
    return {
        "path": str(folder),
        "exists": nearest == folder,
        "writable": nearest.is_dir() and os.access(nearest, os.W_OK),
        "bytes": size,
        "counted_all": is_whole,
        "free_bytes": shutil.disk_usage(nearest).free,
    }


def _size(folder: Path) -> tuple[int, bool]:
    """The bytes in a folder, and whether there was time to count them all. Symbolic links are left out."""
    deadline = time.monotonic() + _COUNTING_SECONDS
    total = 0
    waiting = [str(folder)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    return total, False
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                elif not entry.is_symlink():
                    total += entry.stat().st_size
    return total, True
