"""Whole optimizer steps through the engine: packing, transfer, forward, backward, clipping and AdamW."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from packtrain.batch import Example
from packtrain.bench.timing import time_steps
from packtrain.bench.workloads import Workload
from packtrain.config.engine import LoraOptions
from packtrain.data.demand import Demand, Work
from packtrain.errors import UsageError
from packtrain.memory.readings import release_memory
from packtrain.models.adapters.adapter import Adapter
from packtrain.models.four_bit import require_bitsandbytes
from packtrain.models.weights import random_decoder
from packtrain.train.engine import Engine, Lesson, Packed
from packtrain.train.fitting import Fitting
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
    return Engine(model, dtype=dtype, lora_r=workload.lora_r, **options)


class Steps:
    """Takes a lesson's step by its number. As in the training loop, the next is packed while the card ends it."""

    def __init__(self, engine: Engine, lessons: Sequence[Lesson]) -> None:
        self._engine, self._lessons = engine, lessons
        self._ahead: dict[int, Packed] = {}

    def __call__(self, number: int) -> None:
        examples, objective = self._lessons[number]
        self._engine.forward_backward(self._ahead.pop(number, examples), objective)
        if "skipped" in self._engine.step(meanwhile=partial(self._pack, (number + 1) % len(self._lessons))):
            raise RuntimeError("A benchmark step was not finite, so its time would mean nothing.")

    def _pack(self, number: int) -> None:
        self._ahead = {number: self._engine.pack(self._lessons[number], ahead=True)}


def time_engine(engine: Engine, batches: Sequence[Sequence[Example]], passes: int = 2) -> dict[str, Any]:
    """With the setup that a run on these batches would choose."""
    fitting = Fitting(engine, partial(Demand.of_steps, batches))
    estimate, works = fitting.choose(), [Work.of(batch) for batch in batches]
    # A micro-batch larger than any before drops the CUDA graphs, so some are captured again in the first timed pass.
    sizes_vary = works[0].tokens > engine.setup.micro_batch_tokens and works[0].runs != works[-1].runs
    steps = Steps(engine, list(map(Lesson, batches)))
    result = time_steps(steps, range(len(batches)), engine.device, max(passes, 1 + sizes_vary))
    seconds = len(batches) * result["milliseconds"] / 1000
    return result | {
        "tokens_per_second": sum(work.tokens for work in works) / seconds,
        "share_of_peak": fitting.planner.task.share_of_peak(works, seconds),
        "planned_bytes": estimate and estimate.peak_bytes,
        "planned_milliseconds": estimate and 1000 * estimate.step_seconds,
        **engine.setup._asdict(),
    }


def bench_step(workload: Workload, *, equal: bool, **options: Any) -> dict[str, Any]:
    """With an engine of its own, made once any earlier one is gone from the card."""
    release_memory(default_device())
    return time_engine(random_engine(workload, **options), workload.batches(equal=equal), workload.passes)
