"""Triton compiles a kernel at its first launch, one after another. This compiles many at once."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
from triton import knobs

_MOST_THREADS = 16
_one_at_a_time = threading.Lock()  # the hook is the whole process's


@contextmanager
def compiled_together(device: torch.device) -> Iterator[None]:
    """This thread's launches of kernels not yet loaded do nothing inside, so nothing computed there has a meaning."""
    wanted: dict[tuple[Any, str], str] = {}
    thread = threading.get_ident()

    def note(*, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if is_ours := threading.get_ident() == thread:
            wanted[fn.jit_function, key] = compile["specialization_data"]
        return is_ours

    def load(kernel: Any, specialisation: str) -> None:
        with suppress(Exception), torch.cuda.device(device):  # the real launch meets any error again
            _ = kernel.preload(specialisation).run  # which builds its launcher

    with _one_at_a_time, knobs.runtime.scope(), torch.autograd.set_multithreading_enabled(False):
        knobs.runtime.jit_cache_hook = note
        yield
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        for (kernel, _), specialisation in wanted.items():
            pool.submit(load, kernel, specialisation)
