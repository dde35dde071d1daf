"""Names the parts of a step, for Nsight Systems and torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def phase(name: str) -> Iterator[None]:
    """An NVTX range once CUDA is in use, and an annotation while torch's profiler runs."""
    with (
        torch.cuda.nvtx.range(name) if torch.cuda.is_initialized() else nullcontext(),
        torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else nullcontext(),
    ):
        yield
