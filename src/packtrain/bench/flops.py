"""The arithmetic that a step cannot avoid, as a share of what the card can do. Recomputation does not count."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from packtrain.batch import Example, Run
from packtrain.models.decoder import Decoder
from packtrain.train.engine import Engine
from packtrain.train.placement import device_name

# NVIDIA's dense bf16 figures with fp32 sums. The first name that the card's contains as whole words applies.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "RTX 4090(?! Laptop| D)": 165,
}


def peak_flops(card: str) -> float | None:
    return next((1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if re.search(rf"\b{name}\b", card)), None)


def model_flops(model: Decoder, examples: Sequence[Example]) -> int:
    """Forward and backward. A trained weight is in three products, and a frozen one in two."""
    trained = {
        name: parameter[rows].numel() for name, parameter, rows in model.base_slices() if parameter.requires_grad
    }
    adapters = sum(parameter[rows].numel() for name, parameter, rows in model.named_slices() if ".lora_" in name)

    def multiplications(module: str, weights: int) -> int:
        return 2 * weights + trained.get(f"{module}.weight", 0)

    shape, runs = model.shape, [run for example in examples for run in example.runs]
    sizes = {name: site.inputs * (site.columns.stop - site.columns.start) for name, site in model.sites().items()}
    blocks = (3 * adapters + sum(map(multiplications, sizes, sizes.values()))) * sum(run.length for run in runs)
    head = multiplications(model.head_name, model.vocabulary * shape.hidden) * sum(e.num_scored for e in examples)
    pairs = sum(_attended(run, window) for window in shape.windows for run in runs)
    attention = 6 * shape.heads * shape.head_dim * pairs  # two products forward and four backward
    return 2 * (blocks + head + attention)


def _attended(run: Run, window: int | None) -> int:
    """The pairs of a query and a key that it sees."""
    return int(np.arange(run.start + 1, run.start + run.length + 1).clip(0, window).sum())


def share_of_peak(engine: Engine, batches: Sequence[Sequence[Example]], step_milliseconds: float) -> float | None:
    """Of the bf16 peak, also with FP8."""
    peak, model = peak_flops(device_name(engine.device)), engine.model
    if peak is None or engine.dtype != torch.bfloat16 or not isinstance(model, Decoder):
        return None
    return sum(model_flops(model, batch) for batch in batches) / len(batches) / (peak * step_milliseconds / 1000)
