"""The same steps under several settings of the engine."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from packtrain.bench.options import STRATEGIES
from packtrain.bench.step import bench_step
from packtrain.bench.workloads import Workload
from packtrain.errors import UsageError, first_line
from packtrain.train.placement import default_device

logger = logging.getLogger(__name__)

_ONLY_ON_A_GPU = ("no-graphs", "fp8")


def bench_strategies(workload: Workload, names: Sequence[str], **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name with what `bench_step` returns, or with why it was `skipped`."""
    for name in names:
        if name in _ONLY_ON_A_GPU and default_device().type != "cuda":
            result = {"skipped": "needs a GPU"}
        elif name == "4bit" and workload.lora_r is None:
            result = {"skipped": "needs a workload with LoRA"}
        else:
            logger.info("Timing %s.", name)
            try:
                result = bench_step(workload, **options | STRATEGIES[name])
            except torch.OutOfMemoryError:
                result = {"skipped": "out of memory"}
            except UsageError as error:  # such as a card without FP8
                result = {"skipped": first_line(error)}
        yield name, result


def compared(results: dict[str, dict[str, Any]], price_per_hour: float | None) -> dict[str, dict[str, Any]]:
    """Adds the throughput relative to the first that was timed, and the cost."""
    speeds = {name: result["tokens_per_second"] for name, result in results.items() if "skipped" not in result}
    return results | {
        name: {
            **results[name],
            "relative_throughput": speed / next(iter(speeds.values())),
            "dollars_per_million_tokens": price_per_hour and price_per_hour / 3600 * 1e6 / speed,
        }
        for name, speed in speeds.items()
    }
