"""Triton compiles a kernel at its first launch, one after another. This compiles many at once."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
import triton
from triton import knobs

_MOST_THREADS = 16
_one_at_a_time = threading.Lock()  # Triton's hook is global to the process


@contextmanager
def compiled_together(device: torch.device) -> Iterator[None]:
    """Records the new kernels that this thread launches inside, and compiles them in parallel on leaving.

    Those launches do nothing, so results computed inside are garbage. A compile error is left to the real launch.
    """
    wanted: dict[tuple[Any, str], str] = {}
    thread = threading.get_ident()

    def note(*, key: str, fn: Any, **details: Any) -> bool:
        if is_ours := threading.get_ident() == thread:
            wanted[fn.jit_function, key] = details["compile"]["specialization_data"]
        return is_ours

    with _one_at_a_time, knobs.runtime.scope(), torch.autograd.set_multithreading_enabled(False):
        knobs.runtime.jit_cache_hook = note
        yield
    pool = ThreadPoolExecutor(_MOST_THREADS)
    with torch.cuda.device(device), pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for (kernel, _), specialisation in wanted.items():
            if (started := kernel.preload(specialisation)) is not None:
                started.future.add_done_callback(_build_launcher)


def _build_launcher(compiled: Future[Any]) -> None:
    """Only fills the disk cache. Launchers share a module name, so threads that load them may get each other's."""
    with suppress(Exception):
        triton.runtime.driver.active.launcher_cls(compiled.result().src, compiled.result().metadata)
