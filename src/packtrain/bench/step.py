"""Whole optimizer steps through the engine: packing, transfer, forward, backward, clipping and AdamW."""

from typing import Any

import torch

from packtrain.batch import Example
from packtrain.bench.timing import time_steps
from packtrain.bench.workloads import Workload
from packtrain.config import LoraOptions
from packtrain.errors import UsageError
from packtrain.models.adapters.adapter import Adapter
from packtrain.models.four_bit import require_bitsandbytes
from packtrain.models.weights import random_decoder
from packtrain.train.engine import Engine
from packtrain.train.placement import compute_dtype, default_device


def bench_step(workload: Workload, *, equal: bool, dtype: str = "auto", **options: Any) -> dict[str, Any]:
    device = default_device()
    like, four_bit = (
        torch.empty(0, device=device, dtype=compute_dtype(dtype, device)),
        options.get("load_in_4bit", False),
    )
    if four_bit:
        if workload.lora_r is None:
            raise UsageError("--load-in-4bit needs a workload with LoRA. Add --workload lora8b.")
        require_bitsandbytes()
    model = random_decoder(workload.config(), like, four_bit=four_bit)
    if workload.lora_r is not None:
        Adapter.new(model, "random weights", LoraOptions(lora_r=workload.lora_r), like)
    engine = Engine(model, dtype=dtype, **options)

    def step(examples: list[Example]) -> None:
        engine.forward_backward(examples)
        if "skipped" in engine.step():
            raise RuntimeError("A benchmark step was not finite, so its time would mean nothing.")

    result = time_steps(step, workload.batches(equal=equal), device)
    speed = 1000 * workload.tokens / result["milliseconds"]
    return {**result, "tokens_per_second": speed, "micro_batch_tokens": engine.micro_batch_tokens}
