"""Decides between a Triton kernel and its twin."""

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

_twins_only = ContextVar("twins_only", default=False)


@dataclass(frozen=True)
class Card:
    generation: int  # the major compute capability: 8 for Ampere and Ada, 9 for Hopper
    multiprocessors: int


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.multi_processor_count)


def why_untuned(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "needs an NVIDIA card"
    if card(device).generation < 8:
        return "needs a card from Ampere on"
    return None if dtype == torch.bfloat16 else "needs --dtype bfloat16"


@cache
def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the GPU kernels apply: bf16 on an NVIDIA card from Ampere on."""
    return why_untuned(device, dtype) is None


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
    return is_tuned(tensor.device, tensor.dtype) and _triton_can_build() and not _twins_only.get()


@contextmanager
def twins_only() -> Iterator[None]:
    """For timing them on a card. It holds in this thread, so not in autograd's."""
    token = _twins_only.set(True)
    try:
        yield
    finally:
        _twins_only.reset(token)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The type of statistics and sums: fp32, or fp64 for fp64 input."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))
