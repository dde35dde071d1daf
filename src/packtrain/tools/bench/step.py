"""Whole optimizer steps through the engine: packing, transfer, forward, backward, clipping and AdamW."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from packtrain.batch import Example
from packtrain.config.base import Options
from packtrain.config.engine import EngineOptions, LoraOptions
from packtrain.config.parsing import narrowed, parse
from packtrain.data.workload import BatchWorkload, Workload
from packtrain.distributed.mesh import Ranks
from packtrain.engine.device import compute_dtype, default_device
from packtrain.engine.engine import Engine
from packtrain.engine.micro_batches import Packed
from packtrain.errors import UsageError, first_line
from packtrain.layers.four_bit import require_bitsandbytes
from packtrain.models.hf.weights import random_decoder
from packtrain.models.peft.adapter import Adapter
from packtrain.planner.gpu_memory import empty_cache
from packtrain.tools.bench.options import STRATEGIES
from packtrain.tools.bench.timing import time_steps
from packtrain.tools.bench.workloads import Benchmark
from packtrain.trainer.autoconfig import AutoConfigurator
from packtrain.trainer.method import LossBatch

logger = logging.getLogger(__name__)


def random_engine(
    workload: Benchmark, *, ranks: Ranks | None = None, parsed: Options | None = None, **options: Any
) -> Engine:
    """An engine with random weights. `options` are those of `Engine`, and override a command's `parsed` ones."""
    lora: dict[str, Any] = {"lora_r": workload.lora_r}
    if workload.lora_r is not None:
        lora["lora_target_modules"] = list(workload.lora_targets)
    options |= lora
    chosen = narrowed(parsed, EngineOptions, **options) if parsed else parse(EngineOptions, options)
    device = default_device()
    like = torch.empty(0, device=device, dtype=compute_dtype(chosen.dtype, device))
    if chosen.load_in_4bit:
        if workload.lora_r is None:
            raise UsageError("--load-in-4bit needs a workload with LoRA. Add --workload lora8b.")
        require_bitsandbytes()
    model = random_decoder(workload.config(), like, four_bit=bool(chosen.load_in_4bit), defer=True)
    model.use_router_loss(chosen.router_aux_loss_coef or 0)
    workload.spread_tokens(model.embed_tokens.weight)
    if workload.lora_r is not None:
        Adapter.new(model, "random weights", LoraOptions(**lora), like)
    return Engine(model, ranks=ranks, parsed=chosen)


class Steps:
    """Takes the step on the loss batch of a given number. Like the training loop, it prefetches the next one."""

    def __init__(self, engine: Engine, loss_batches: Sequence[LossBatch]) -> None:
        self._engine, self._loss_batches = engine, loss_batches
        self._ahead: dict[int, Packed] = {}
        self.metrics: dict[str, float] = {}  # the last step's

    def __call__(self, number: int) -> None:
        examples, objective, *_ = self._loss_batches[number]
        self._engine.forward_backward(self._ahead.pop(number, examples), objective)
        self.metrics = self._engine.step(meanwhile=partial(self._pack, (number + 1) % len(self._loss_batches)))
        if "skipped" in self.metrics:
            raise RuntimeError("A benchmark step was not finite, so its time would mean nothing.")

    def _pack(self, number: int) -> None:
        self._ahead = {number: self._engine.pack(*self._loss_batches[number][:2])}
        self._engine.anticipate(self._ahead[number])


def time_engine(engine: Engine, batches: Sequence[Sequence[Example]], passes: int = 2) -> dict[str, Any]:
    """Times steps on `batches`, with the memory settings that a run on them would choose."""
    autoconfig = AutoConfigurator(engine, partial(Workload.of_steps, batches))
    estimate = autoconfig.choose()
    counts = [BatchWorkload.of(batch) for batch in batches]
    # A micro-batch larger than any before drops the CUDA graphs, so some are captured again in the first timed pass.
    sizes_vary = (
        counts[0].tokens > engine.memory_config.micro_batch_tokens and counts[0].segments != counts[-1].segments
    )
    steps = Steps(engine, list(map(LossBatch, batches)))
    result = time_steps(steps, range(len(batches)), engine.device, max(passes, 1 + sizes_vary))
    seconds = len(batches) * result["milliseconds"] / 1000
    return result | {
        "tokens_per_second": sum(each.tokens for each in counts) / seconds,
        "share_of_peak": autoconfig.planner.task.mfu(counts, seconds),
        "trained_parameters": sum(each.numel() for each in engine.model.parameters() if each.requires_grad),
        **{key: value for key, value in steps.metrics.items() if key == "expert_imbalance"},
        "planned_bytes": estimate and estimate.peak_bytes,
        "planned_milliseconds": estimate and 1000 * estimate.step_seconds,
        **engine.memory_config._asdict(),
    }


def bench_step(workload: Benchmark, *, equal: bool, **options: Any) -> dict[str, Any]:
    """Times the workload on a new `random_engine`, once any earlier engine's memory is freed."""
    empty_cache(default_device())
    return time_engine(random_engine(workload, **options), workload.batches(equal=equal), workload.passes)


def bench_strategy(workload: Benchmark, name: str, **options: Any) -> dict[str, Any]:
    """What `bench_step` returns under one of `STRATEGIES`, or why it was `skipped`."""
    if name in ("no-graphs", "fp8") and default_device().type != "cuda":
        return {"skipped": "needs a GPU"}
    if name == "4bit" and workload.lora_r is None:
        return {"skipped": "needs a workload with LoRA"}
    logger.info("Timing %s.", name)
    try:
        return bench_step(workload, **options | STRATEGIES[name])
    except torch.OutOfMemoryError:
        return {"skipped": "out of memory"}
    except UsageError as error:  # such as a GPU without FP8
        return {"skipped": first_line(error)}


def compared(results: dict[str, dict[str, Any]], price_per_hour: float | None) -> dict[str, dict[str, Any]]:
    """Adds to each result its cost, and its throughput relative to the first that was timed."""
    speeds = {name: result["tokens_per_second"] for name, result in results.items() if "skipped" not in result}
    for name, speed in speeds.items():
        results[name]["relative_throughput"] = speed / next(iter(speeds.values()))
        results[name]["dollars_per_million_tokens"] = price_per_hour and price_per_hour / 3600 * 1e6 / speed
    return results
