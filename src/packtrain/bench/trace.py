"""Sorts the time in a Chrome trace from torch's profiler by kind of work."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Event = Mapping[str, Any]  # times are in microseconds

MEASURED = "measured steps"  # the annotation around what counts
KINDS = ("products", "attention", "other kernels", "head", "optimizer")

_PHASES = {"batch", "forward", "head", "backward", "optimizer"}
_KIND_BY_NAME = {  # attention is first, since its kernels' names hold CUTLASS's types
    "attention": re.compile(r"flash|cudnn|sdpa|fmha|scaled_dot_product|^_attend", re.IGNORECASE),
    "products": re.compile(
        r"nvjet|gemm|gemv|cutlass|xmma|splitk|^_product|^_low_rank|^aten::(b?mm|addmm|matmul|linear)", re.IGNORECASE
    ),
}


class _Work(NamedTuple):
    event: Event
    launch: Event  # the host's call


def breakdown(events: Iterable[Event], steps: int, *, on_gpu: bool) -> dict[str, Any]:
    """Means for a step. Kernels that overlap each count in full, so the kinds can add up to more than the whole.

    On the CPU, torch's operators stand in for kernels.
    """
    by_category: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.get("ph") == "X":
            by_category[event.get("cat", "")].append(event)
    window = next(each for each in by_category["user_annotation"] if each["name"] == MEASURED)
    phases = [each for each in by_category["user_annotation"] if each["name"] in _PHASES]
    everything = _device_work(by_category) if on_gpu else _outermost_operators(by_category["cpu_op"])
    work = [each for each in everything if _contains(window, each.launch)]

    def milliseconds(microseconds: float) -> float:
        return microseconds / 1000 / steps

    durations: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event, launch in work:
        durations[_kind(event["name"], _phase(launch, phases)), event["name"]].append(event["dur"])
    by_kernel: list[dict[str, Any]] = [
        {"name": name, "kind": kind, "milliseconds": milliseconds(sum(times)), "calls": len(times) / steps}
        for (kind, name), times in durations.items()
    ]
    kinds = {kind: sum(each["milliseconds"] for each in by_kernel if each["kind"] == kind) for kind in KINDS}
    kernels = [each for each in work if each.event["cat"] not in ("gpu_memcpy", "gpu_memset")]
    return {
        "profiled_milliseconds": milliseconds(window["dur"]),
        "kinds": kinds | {"idle": milliseconds(max(window["dur"] - _covered(each.event for each in work), 0))},
        "kernels": len(kernels) / steps,
        "launches": len({id(each.launch) for each in kernels}) / steps,
        "top": sorted(by_kernel, key=lambda each: -each["milliseconds"]),
    }


def _device_work(by_category: Mapping[str, list[Event]]) -> Iterator[_Work]:
    """All the kernels of a graph's replay have the correlation id of that one call."""
    calls = (*by_category["cuda_runtime"], *by_category["cuda_driver"])
    launches = {call["args"]["correlation"]: call for call in calls if "correlation" in call.get("args", ())}
    for category in ("kernel", "gpu_memcpy", "gpu_memset"):
        for event in by_category[category]:
            yield _Work(event, launches.get(event.get("args", {}).get("correlation"), event))


def _outermost_operators(operators: Iterable[Event]) -> Iterator[_Work]:
    busy_until: dict[object, float] = {}
    for each in sorted(operators, key=lambda each: (each["ts"], -each["dur"])):
        if each["name"].startswith("aten::") and each["ts"] >= busy_until.get(each["tid"], -math.inf):
            busy_until[each["tid"]] = each["ts"] + each["dur"]
            yield _Work(each, each)


def _contains(span: Event, event: Event) -> bool:
    return bool(span["ts"] <= event["ts"] <= span["ts"] + span["dur"])


def _phase(launch: Event, phases: Sequence[Event]) -> str | None:
    """The innermost on the launching thread, or else on any: autograd's thread works inside the caller's phase."""
    around = [each for each in phases if _contains(each, launch)]
    innermost = max(around, key=lambda each: (each["tid"] == launch["tid"], each["ts"], -each["dur"]), default=None)
    return innermost["name"] if innermost else None


def _kind(name: str, phase: str | None) -> str:
    """The blocks' kernels are replayed from graphs, so only their names tell them apart."""
    if phase in ("head", "optimizer"):
        return phase
    return next((kind for kind, pattern in _KIND_BY_NAME.items() if pattern.search(name)), "other kernels")


def _covered(events: Iterable[Event]) -> float:
    """The length of their union."""
    total, reached = 0.0, -math.inf
    for start, stop in sorted((each["ts"], each["ts"] + each["dur"]) for each in events):
        total, reached = total + max(stop - max(start, reached), 0), max(reached, stop)
    return total
