"""Records an engine's steps, with torch's profiler or for Nsight Systems, and sorts their time by kind of kernel."""

import json
import math
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from packtrain.batch import Example
from packtrain.engine.engine import Engine
from packtrain.errors import UsageError
from packtrain.ops.profiling import phase
from packtrain.tools.bench.step import Steps
from packtrain.trainer.method import LossBatch

Batches = Sequence[Sequence[Example]]
Event = Mapping[str, Any]  # times are in microseconds

MEASURED = "measured steps"  # the annotation around what counts
KINDS = ("products", "grouped matmuls", "attention", "delta rule", "convolution", "other kernels", "head", "optimizer")

_PHASES = {"batch", "forward", "head", "backward", "optimizer"}
_KIND_BY_NAME = {  # attention is first, since its kernels' names hold CUTLASS's types
    "attention": re.compile(r"flash|cudnn|sdpa|fmha|scaled_dot_product|^_attend|^_join_parts", re.IGNORECASE),
    "delta rule": re.compile(r"^_(invert_chunks|scan_state|pair_gradients|query_key_gradients|delta_step)"),
    "convolution": re.compile(r"^_(conv_|activate_backward)"),
    "grouped matmuls": re.compile(r"^_grouped_(matmul|weight_grad)"),
    "products": re.compile(
        r"nvjet|gemm|gemv|cutlass|xmma|splitk|^_matmul|^_low_rank|^aten::(b?mm|addmm|matmul|linear)", re.IGNORECASE
    ),
}


def profile_steps(engine: Engine, batches: Batches, *, top: int, trace: str | None) -> dict[str, Any]:
    """Records steps on `batches`, and returns their `breakdown` with only the `top` slowest kernels."""
    on_gpu = engine.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profiler:
        take_steps = _warmed_up(engine, batches)  # which bears the cost of the profiler's own start
        with torch.profiler.record_function(MEASURED):
            take_steps()
    with tempfile.TemporaryDirectory() as folder:
        recorded = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(recorded))
        events = json.loads(recorded.read_text(errors="replace"), strict=False)["traceEvents"]
        if trace is not None:
            try:
                shutil.copyfile(recorded, trace)
            except OSError as error:
                raise UsageError(f"{trace}: {error.strerror}. Give --trace another place.") from error
    parts = breakdown(events, len(batches), on_gpu=on_gpu)
    return parts | {"top": parts["top"][:top]}


def capture_steps(engine: Engine, batches: Batches) -> None:
    """Takes the steps in a capture range for Nsight Systems. Only one profiler at a time can trace the GPU."""
    take_steps = _warmed_up(engine, batches)
    with torch.cuda.profiler.profile():
        take_steps()


def _warmed_up(engine: Engine, batches: Batches) -> Callable[[], None]:
    """Takes the last step, which packs the first, and returns the function that takes them all."""
    step = Steps(engine, list(map(LossBatch, batches)))
    wait = torch.get_device_module(engine.device).synchronize

    def take_steps() -> None:
        for number in range(len(batches)):
            with phase("step"):
                step(number)
        wait()

    step(len(batches) - 1)
    wait()
    return take_steps


class _Kernel(NamedTuple):
    event: Event
    launch: Event  # the host's call


def breakdown(events: Iterable[Event], steps: int, *, on_gpu: bool) -> dict[str, Any]:
    """Sorts a Chrome trace's time by kind, as means for a step.

    Kernels that overlap each count in full, so the kinds can add up to more than the whole. On the CPU, torch's
    operators stand in for kernels.
    """
    by_category: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.get("ph") == "X":
            by_category[event.get("cat", "")].append(event)
    window = next(each for each in by_category["user_annotation"] if each["name"] == MEASURED)
    phases = [each for each in by_category["user_annotation"] if each["name"] in _PHASES]
    everything = _gpu_kernels(by_category) if on_gpu else _outermost_operators(by_category["cpu_op"])
    measured = [each for each in everything if _contains(window, each.launch)]

    def milliseconds(microseconds: float) -> float:
        return microseconds / 1000 / steps

    durations: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event, launch in measured:
        durations[_kind(event["name"], _phase(launch, phases)), event["name"]].append(event["dur"])
    by_kernel: list[dict[str, Any]] = [
        {"name": name, "kind": kind, "milliseconds": milliseconds(sum(times)), "calls": len(times) / steps}
        for (kind, name), times in durations.items()
    ]
    kinds = {kind: sum(each["milliseconds"] for each in by_kernel if each["kind"] == kind) for kind in KINDS}
    kernels = [each for each in measured if each.event["cat"] not in ("gpu_memcpy", "gpu_memset")]
    return {
        "profiled_milliseconds": milliseconds(window["dur"]),
        "kinds": kinds | {"idle": milliseconds(max(window["dur"] - _covered(each.event for each in measured), 0))},
        "kernels": len(kernels) / steps,
        "launches": len({id(each.launch) for each in kernels}) / steps,
        "top": sorted(by_kernel, key=lambda each: -each["milliseconds"]),
    }


def _gpu_kernels(by_category: Mapping[str, list[Event]]) -> Iterator[_Kernel]:
    """All the kernels of a graph's replay have the correlation id of that one call."""
    calls = (*by_category["cuda_runtime"], *by_category["cuda_driver"])
    launches = {call["args"]["correlation"]: call for call in calls if "correlation" in call.get("args", ())}
    for category in ("kernel", "gpu_memcpy", "gpu_memset"):
        for event in by_category[category]:
            yield _Kernel(event, launches.get(event.get("args", {}).get("correlation"), event))


def _outermost_operators(operators: Iterable[Event]) -> Iterator[_Kernel]:
    busy_until: dict[object, float] = {}
    for each in sorted(operators, key=lambda each: (each["ts"], -each["dur"])):
        if each["name"].startswith("aten::") and each["ts"] >= busy_until.get(each["tid"], -math.inf):
            busy_until[each["tid"]] = each["ts"] + each["dur"]
            yield _Kernel(each, each)


def _contains(span: Event, event: Event) -> bool:
    return bool(span["ts"] <= event["ts"] <= span["ts"] + span["dur"])


def _phase(launch: Event, phases: Sequence[Event]) -> str | None:
    """The innermost phase on the launching thread, or else on any, since autograd's thread has none of its own."""
    around = [each for each in phases if _contains(each, launch)]
    innermost = max(around, key=lambda each: (each["tid"] == launch["tid"], each["ts"], -each["dur"]), default=None)
    return innermost["name"] if innermost else None


def _kind(name: str, phase: str | None) -> str:
    """The blocks' kernels are replayed from graphs, so only their names tell them apart."""
    if phase in ("head", "optimizer"):
        return phase
    return next((kind for kind, pattern in _KIND_BY_NAME.items() if pattern.search(name)), "other kernels")


def _covered(events: Iterable[Event]) -> float:
    """The time during which any of the events runs."""
    total, reached = 0.0, -math.inf
    for start, stop in sorted((each["ts"], each["ts"] + each["dur"]) for each in events):
        total += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return total
