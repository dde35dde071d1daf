"""The processes that hold a GPU's memory, as the driver reports them. Asking allocates nothing on the GPU."""

import pwd
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

_PROC = Path("/proc")
_HOST_NAMESPACE = "pid:[4026531836]"  # fixed in the kernel
_SMI_SECONDS = 5

_Usage = list[tuple[int, int | None]]  # pids and their bytes


class Process(NamedTuple):
    """A process on a GPU. In a container `pid` may be the host's, and the owner and name are then unknown."""

    pid: int
    owner: str | None
    name: str | None
    bytes: int | None


def processes_on(device: torch.device) -> list[Process] | None:
    """The processes on a GPU, the largest first, or None if they cannot be known. Never raises."""
    if device.type != "cuda":
        return None
    for ask in (_from_nvml, _from_nvidia_smi):
        for kind in ("GPU", "MIG"):  # torch leaves out the prefix
            with suppress(Exception):
                # The driver's numbers for the GPUs ignore CUDA_VISIBLE_DEVICES.
                usage = ask(f"{kind}-{torch.cuda.get_device_properties(device).uuid}")
                found = (Process(pid, *_owner_and_name(pid), size) for pid, size in usage)
                return sorted(found, key=lambda each: -(each.bytes or 0))
    return None


def _from_nvml(uuid: str) -> _Usage:
    import pynvml

    pynvml.nvmlInit()
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        found = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        with suppress(pynvml.NVMLError):  # graphics processes; one that also computes is in both lists
            computing = {each.pid for each in found}
            found += [
                each for each in pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle) if each.pid not in computing
            ]
        return [(each.pid, each.usedGpuMemory) for each in found]
    finally:
        pynvml.nvmlShutdown()  # NVML counts its users, so others keep it


def _from_nvidia_smi(uuid: str) -> _Usage:
    command = ["nvidia-smi", f"--id={uuid}", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_SMI_SECONDS)
    rows = (line.split(b",") for line in result.stdout.splitlines() if line.strip())
    return [(int(pid), int(mib) << 20 if mib.strip().isdigit() else None) for pid, mib in rows]


def _owner_and_name(pid: int) -> tuple[str | None, str | None]:
    folder = _PROC / str(pid)
    try:
        # In a container the number may be the host's, and belong to something else here.
        is_on_host = str((_PROC / "self/ns/pid").readlink()) == _HOST_NAMESPACE
        if not (is_on_host or b"/dev/nvidia" in (folder / "maps").read_bytes()):
            return None, None
        name, user = (folder / "comm").read_text(errors="replace").removesuffix("\n"), folder.stat().st_uid
    except OSError:
        return None, None
    try:
        return pwd.getpwuid(user).pw_name, name
    except KeyError:
        return str(user), name
