"""Common GPUs, by their vendors' specifications."""

import difflib
import re
from typing import NamedTuple

import torch

from packtrain.errors import UsageError, quoted


class Gpu(NamedTuple):
    name: str
    mib: int
    teraflops: float  # dense bf16 with fp32 accumulation
    fp32_teraflops: float
    gigabytes_per_second: float  # memory bandwidth
    link_gigabytes_per_second: float  # NVLink or PCIe, in each direction
    capability: tuple[int, int]
    is_listed: bool = True  # an unlisted GPU's speeds are guesses, which serve only to rank settings

    @property
    def bytes(self) -> int:
        return self.mib << 20

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


# The first pattern that matches whole words of the driver's name for the GPU applies.
_BY_PATTERN = {
    "H100 PCIe": Gpu("h100-pcie", 81_559, 756, 51, 2000, 50, (9, 0)),
    "H100 NVL": Gpu("h100-nvl", 95_830, 835, 60, 3900, 50, (9, 0)),
    "H200 NVL": Gpu("h200-nvl", 143_771, 835, 60, 4800, 50, (9, 0)),
    "H100": Gpu("h100", 81_559, 989, 67, 3350, 450, (9, 0)),
    "H200": Gpu("h200", 143_771, 989, 67, 4800, 450, (9, 0)),
    "GH200": Gpu("gh200", 97_871, 989, 67, 4000, 50, (9, 0)),
    "B200": Gpu("b200", 183_359, 2250, 75, 8000, 900, (10, 0)),
    "A100.*40GB": Gpu("a100-40gb", 40_960, 312, 19.5, 1555, 300, (8, 0)),
    "A100": Gpu("a100", 81_920, 312, 19.5, 2039, 300, (8, 0)),
    "L40S": Gpu("l40s", 46_068, 362, 91, 864, 25, (8, 9)),
    "L4": Gpu("l4", 23_034, 121, 30, 300, 25, (8, 9)),
    "A40": Gpu("a40", 46_068, 150, 37, 696, 25, (8, 6)),
    "A10G": Gpu("a10g", 23_028, 70, 35, 600, 25, (8, 6)),
    "A10": Gpu("a10", 23_028, 125, 31, 600, 25, (8, 6)),
    "RTX A6000": Gpu("rtx-a6000", 49_140, 155, 39, 768, 25, (8, 6)),
    "RTX 5090(?! Laptop| D)": Gpu("rtx-5090", 32_607, 210, 105, 1792, 50, (12, 0)),
    "RTX 4090(?! Laptop| D)": Gpu("rtx-4090", 24_564, 165, 83, 1008, 25, (8, 9)),
    "RTX 3090(?! Ti)": Gpu("rtx-3090", 24_576, 71, 36, 936, 25, (8, 6)),
    "T4": Gpu("t4", 15_360, 8.1, 8.1, 320, 12, (7, 5)),
}
GPUS = {gpu.name: gpu for gpu in _BY_PATTERN.values()}
UNLISTED = Gpu("an unlisted GPU", 0, 150, 30, 900, 25, (8, 9), is_listed=False)


def gpu_called(driver_name: str) -> Gpu:
    is_a_slice = "MIG" in driver_name
    found = (gpu for pattern, gpu in _BY_PATTERN.items() if re.search(rf"\b{pattern}\b", driver_name))
    return UNLISTED if is_a_slice else next(found, UNLISTED)


def gpu_at(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return UNLISTED
    found = torch.cuda.get_device_properties(device)
    size, capability = found.total_memory >> 20, (found.major, found.minor)
    return gpu_called(found.name)._replace(name=found.name, mib=size, capability=capability)


def listed_gpu(typed: str) -> Gpu:
    def plain(name: str) -> str:
        return re.sub("[^a-z0-9]|nvidia|geforce|rtx|80gb", "", name.lower())

    if gpu := next((gpu for name, gpu in GPUS.items() if plain(name) == plain(typed)), None):
        return gpu
    if typed.startswith(("NVIDIA ", "Tesla ")) and (gpu := gpu_called(typed)).is_listed:  # as nvidia-smi has it
        return gpu
    nearest = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(typed.lower(), GPUS, n=1))
    raise UsageError(
        f"--gpu {quoted(typed)} is not listed. {nearest}Choose among {', '.join(GPUS)}, or give --gpu-memory-gib."
    )
