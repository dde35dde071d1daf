"""The device, the compute dtype, determinism, and asynchronous copies to the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.launch.devices import uses_gpu
from packtrain.ops.backend import gpu_properties


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu() else torch.device("cpu")


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and gpu_properties(device).generation >= 8
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16:
        raise UsageError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use --dtype float32.")
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and has_bfloat16) else torch.float32


def check_fp8(options: EngineOptions, gpu: str, *, has_fp8: bool, is_bfloat16: bool) -> None:
    """Refuses --fp8 for the reasons that are known before the weights are loaded."""
    if options.load_in_4bit:
        raise UsageError("--fp8 and --load-in-4bit are two forms of the same weights. Give only one.")
    if not has_fp8:
        raise UsageError(f"The {gpu} has no FP8, which needs an Ada or Hopper GPU. Leave out --fp8.")
    if not is_bfloat16:
        raise UsageError("--fp8 works beside bfloat16. Leave out --dtype.")


@contextmanager
def fixed_order(enabled: bool) -> Iterator[None]:
    """Makes torch's attention and index gradients deterministic. Our own kernels always are."""
    if not enabled or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def start_copy(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Starts copying tensors to the host. Returns the function that waits for that, and not for any later work."""
    copies = [each.to("cpu", non_blocking=True) for each in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait() -> list[Tensor]:
        if copied is not None:
            copied.synchronize()
        return copies

    return wait


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
