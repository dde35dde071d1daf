"""Whether a job runs on a GPU. On a machine that has one, a job never falls back to the CPU silently."""

import logging
import os
from functools import cache
from pathlib import Path

import torch

from packtrain.errors import UsageError, first_line

logger = logging.getLogger(__name__)

DRIVER = Path("/dev/nvidiactl")

_HAS_NONE = ("no NVIDIA driver", "No CUDA GPUs are available", "no CUDA-capable device is detected")


def uses_gpu() -> bool:
    """Whether torch can use a GPU. Raises if a CUDA build cannot use the one here, as with too old a driver."""
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if torch.version.cuda is None:
        if DRIVER.exists():
            _warn_of_cpu_build()
        return False
    try:
        torch.cuda.init()  # which raises the reason that `is_available` swallows
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _HAS_NONE):
            raise UsageError(
                f"torch is built for CUDA {torch.version.cuda}, and cannot use the GPU here: {first_line(error)}. "
                "Update the driver, or install a torch for the CUDA version that nvidia-smi shows. To run on the CPU, "
                "set CUDA_VISIBLE_DEVICES to nothing."
            ) from None
    return False


@cache
def _warn_of_cpu_build() -> None:
    logger.warning("There is an NVIDIA GPU, but this torch is built for the CPU. Install a CUDA build to use it.")
