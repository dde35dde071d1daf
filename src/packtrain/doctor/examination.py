"""Examines each part in turn. A part is imported only then, so that a broken library spoils no other."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from packtrain.doctor.findings import Findings, attempt


def examine() -> Iterator[tuple[str, Findings]]:
    def part(name: str) -> tuple[str, Findings]:
        return name, attempt(lambda: import_module(f"packtrain.doctor.{name}").examine())

    yield part("versions")
    yield (caches := part("caches"))
    with _no_new_caches(triton=caches[1].get("triton", {}).get("path")):
        # The cards come first, while this process holds none of their memory.
        yield from map(part, ("cards", "kernels", "self_test"))


@contextmanager
def _no_new_caches(triton: str | None) -> Iterator[None]:
    """Compilers make their folders on first use. One that exists is used, as it would be in training."""
    usual = {
        "TRITON_CACHE_DIR": triton,
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        "PYTORCH_KERNEL_CACHE_PATH": None,
        "TORCHINDUCTOR_CACHE_DIR": None,
    }
    before = {name: os.environ.get(name) for name in usual}
    missing = [name for name in usual if not _is_folder(before[name] or usual[name])]
    with tempfile.TemporaryDirectory(prefix="packtrain-") as scratch:
        os.environ.update(dict.fromkeys(missing, scratch))
        try:
            yield
        finally:
            for name in missing:
                del os.environ[name]
            os.environ.update({name: value for name, value in before.items() if value is not None})


def _is_folder(path: str | None) -> bool:
    return path is not None and os.path.isdir(Path(path).expanduser())  # noqa: PTH112  # pathlib's may raise
