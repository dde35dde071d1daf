"""Examines each part in turn. A part is imported only then, so that a broken library spoils no other."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted
from packtrain.errors import first_line
from packtrain.version import __version__, installed_versions

Findings = dict[str, Any]
_PACKAGES = (
    *("torch", "triton", "transformers", "tokenizers", "huggingface-hub", "datasets", "safetensors", "numpy"),
    *("nvidia-cudnn-frontend", "nvidia-ml-py", "bitsandbytes", "boto3", "s3fs", "tensorboard", "wandb"),
    *("starlette", "uvicorn"),
)


def examine() -> Iterator[tuple[str, Findings]]:
    """Yields each part's key in the report, and its findings."""

    def part(module: str) -> Findings:
        return attempt(lambda: import_module(f"packtrain.tools.doctor.{module}").examine())

    yield "versions", attempt(_versions)
    caches = part("caches")
    yield "caches", caches
    with _no_new_caches(triton=caches.get("triton", {}).get("path")):
        yield "cards", part("gpus")  # first, while this process holds none of their memory
        yield "kernels", part("kernels")
        yield "self_test", part("self_test")


@contextmanager
def _no_new_caches(triton: str | None) -> Iterator[None]:
    """Points each compiler cache that does not exist yet at a temporary folder. The others are used, as in training."""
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


def attempt(examine: Callable[[], Findings]) -> Findings:
    """What `examine` finds, or its error."""
    try:
        return examine()
    except Exception as error:
        cause = error.__cause__ or error  # transformers hides a failed import behind an error of its own
        return {"error": redacted(f"{type(cause).__name__}: {first_line(cause)}")}


def has_error(findings: object) -> bool:
    if isinstance(findings, dict):
        return "error" in findings or any(map(has_error, findings.values()))
    return isinstance(findings, list) and any(map(has_error, findings))


def _versions() -> Findings:
    """From the packages' metadata, so that none of them is imported."""
    own = {"packtrain": __version__, "python": platform.python_version(), "system": platform.platform()}
    return own | installed_versions(*_PACKAGES)
