"""Whole optimizer steps through the engine: packing, transfer, forward, backward, clipping and AdamW."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from packtrain.batch import Example
from packtrain.bench.flops import share_of_peak
from packtrain.bench.memory import release_memory
from packtrain.bench.timing import time_steps
from packtrain.bench.workloads import Workload
from packtrain.config import LoraOptions
from packtrain.errors import UsageError
from packtrain.models.adapters.adapter import Adapter
from packtrain.models.four_bit import require_bitsandbytes
from packtrain.models.weights import random_decoder
from packtrain.train.engine import Engine, Lesson, Packed
from packtrain.train.placement import compute_dtype, default_device


def random_engine(workload: Workload, *, dtype: str = "auto", **options: Any) -> Engine:
    device, four_bit = default_device(), options.get("load_in_4bit", False)
    like = torch.empty(0, device=device, dtype=compute_dtype(dtype, device))
    if four_bit:
        if workload.lora_r is None:
            raise UsageError("--load-in-4bit needs a workload with LoRA. Add --workload lora8b.")
        require_bitsandbytes()
    model = random_decoder(workload.config(), like, four_bit=four_bit)
    if workload.lora_r is not None:
        Adapter.new(model, "random weights", LoraOptions(lora_r=workload.lora_r), like)
    return Engine(model, dtype=dtype, **options)


class Steps:
    """Takes a batch's step by its number. As in the training loop, the next batch is packed while the card ends it."""

    def __init__(self, engine: Engine, batches: Sequence[Sequence[Example]]) -> None:
        self._engine, self._batches = engine, batches
        self._ahead: dict[int, Packed] = {}

    def __call__(self, number: int) -> None:
        self._engine.forward_backward(self._ahead.pop(number, self._batches[number]))
        if "skipped" in self._engine.step(meanwhile=partial(self._pack, (number + 1) % len(self._batches))):
            raise RuntimeError("A benchmark step was not finite, so its time would mean nothing.")

    def _pack(self, number: int) -> None:
        self._ahead = {number: self._engine.pack(Lesson(self._batches[number]), ahead=True)}


def time_engine(engine: Engine, batches: Sequence[Sequence[Example]], passes: int = 2) -> dict[str, Any]:
    result = time_steps(Steps(engine, batches), range(len(batches)), engine.device, passes)
    tokens = sum(example.num_tokens for batch in batches for example in batch) / len(batches)
    return result | {
        "tokens_per_second": 1000 * tokens / result["milliseconds"],
        "share_of_peak": share_of_peak(engine, batches, result["milliseconds"]),
        "micro_batch_tokens": engine.micro_batch_tokens,
    }


def bench_step(workload: Workload, *, equal: bool, **options: Any) -> dict[str, Any]:
    """With an engine of its own, made once any earlier one is gone from the card."""
    release_memory(default_device())
    engine = random_engine(workload, **options)
    # A micro-batch larger than any before drops the CUDA graphs, so some are captured again in the first timed pass.
    sizes_vary = not equal and workload.median_length and workload.tokens > engine.micro_batch_tokens
    return time_engine(engine, workload.batches(equal=equal), max(workload.passes, 2 if sizes_vary else 1))
