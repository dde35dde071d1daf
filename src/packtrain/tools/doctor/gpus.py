"""The GPUs that torch sees and the processes on them, or why it sees none."""

import os
import subprocess
from functools import partial

import torch

from packtrain.errors import first_line
from packtrain.planner.processes import processes_on
from packtrain.tools.doctor.examination import Findings, attempt

_SMI_SECONDS = 5


def examine() -> Findings:
    driver, free = _from_driver()
    found = {"driver": driver, "cuda": torch.version.cuda}
    if not torch.cuda.is_available():
        return found | {"devices": [], "why_none": _why_none(has_driver=driver is not None)}
    indices = range(torch.cuda.device_count())
    return found | {"devices": [{"index": each} | attempt(partial(_gpu, each, free)) for each in indices]}


def _gpu(index: int, free: dict[str, int]) -> Findings:
    device = torch.device("cuda", index)
    properties = torch.cuda.get_device_properties(device)
    processes = processes_on(device)
    known = free.get(f"GPU-{properties.uuid}")
    return {
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "total_bytes": properties.total_memory,
        "processes": None if processes is None else [each._asdict() for each in processes],
        # Asking torch takes some hundred MiB of the GPU, which its job may need, and fails on a full one.
        **attempt(lambda: {"free_bytes": torch.cuda.mem_get_info(device)[0] if known is None else known}),
    }


def _from_driver() -> tuple[str | None, dict[str, int]]:
    """The driver's version, and each GPU's free bytes by UUID."""
    command = ["nvidia-smi", "--query-gpu=driver_version,uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SMI_SECONDS)
        rows = [line.split(", ") for line in result.stdout.splitlines()]
        return rows[0][0], {uuid: int(mib) << 20 for _, uuid, mib in rows if mib.isdecimal()}
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None, {}


def _why_none(*, has_driver: bool) -> str:
    if torch.version.cuda is None:
        return "this torch is built without CUDA" + ("; install a CUDA build" if has_driver else "")
    try:
        torch.cuda.init()
        reason = "torch finds no GPU"
    except RuntimeError as error:
        reason = first_line(error)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return reason if visible is None else f"{reason}; CUDA_VISIBLE_DEVICES is {visible!r}"
