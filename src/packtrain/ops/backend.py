"""Decides between a Triton kernel and its reference implementation."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_reference_only = ContextVar("reference_only", default=False)


@dataclass(frozen=True)
class GpuProperties:
    generation: int  # the major compute capability: 8 for Ampere and Ada, 9 for Hopper
    multiprocessors: int


@cache
def gpu_properties(device: torch.device) -> GpuProperties:
    properties = torch.cuda.get_device_properties(device)
    return GpuProperties(properties.major, properties.multi_processor_count)


def why_no_fast_path(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "needs an NVIDIA GPU"
    if gpu_properties(device).generation < 8:
        return "needs a GPU from Ampere on"
    return None if dtype == torch.bfloat16 else "needs --dtype bfloat16"


@cache
def has_fast_path(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the GPU kernels apply: bf16 on an NVIDIA GPU from Ampere on."""
    return why_no_fast_path(device, dtype) is None


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def why_triton_cannot_build() -> str | None:
    if find_spec("triton") is None:
        return "is not installed: a CUDA build of torch brings it"
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return "needs a C compiler: install gcc, or set CC"
    return None


@cache
def _triton_can_build() -> bool:
    found = why_triton_cannot_build() is None
    if not found:
        logger.warning("The GPU kernels need Triton and a C compiler (gcc). Without them training is slower.")
    return found


def uses_triton(tensor: Tensor) -> bool:
    return has_fast_path(tensor.device, tensor.dtype) and _triton_can_build() and not _reference_only.get()


def uses_hopper_kernels(tensor: Tensor) -> bool:
    return uses_triton(tensor) and gpu_properties(tensor.device).generation == 9


@contextmanager
def reference_only() -> Iterator[None]:
    """Turns the Triton kernels off, to time the references on a GPU. It does not reach autograd's own thread."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of statistics and sums: fp32, or fp64 for fp64 input."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))
