"""Show where a step's time goes on this machine."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from packtrain.console.terminal import emit
from packtrain.errors import UsageError
from packtrain.tools.bench.options import HEADING, ProfileOptions

_TITLES = {"products": "matmuls"}  # of the kinds of kernel whose JSON key is another word


def run(options: ProfileOptions) -> None:
    if options.trace and (Path(options.trace).is_dir() or not Path(options.trace).parent.is_dir()):
        raise UsageError(f"--trace cannot write {options.trace}. Give a file's name, in a folder that exists.")
    from packtrain.engine.device import default_device, device_name, dtype_name
    from packtrain.tools.bench.profile import capture_steps, profile_steps
    from packtrain.tools.bench.step import random_engine, time_engine
    from packtrain.tools.bench.workloads import chosen_workload

    device = default_device()
    if options.nsys and device.type != "cuda":
        raise UsageError("--nsys needs a CUDA GPU. Leave it out to profile the CPU.")
    name, workload = chosen_workload(options.workload, options.model, on_gpu=device.type == "cuda")
    engine = random_engine(workload, parsed=options)
    batches = replace(workload, steps=options.steps).batches(equal=options.equal_rows)
    report: dict[str, Any] = {"workload": name, "tokens": workload.tokens}
    report |= {"device": device_name(device), "dtype": dtype_name(engine.dtype)}
    report |= time_engine(engine, batches)  # first, since a profiler slows the host
    if options.nsys:
        capture_steps(engine, batches)
    else:
        report |= profile_steps(engine, batches, top=options.top, trace=options.trace)
    emit(report if options.json_output else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield HEADING.format_map(report)
    mfu, memory = report["share_of_peak"], report["peak_allocated_bytes"]
    facts = [f"{report['milliseconds']:.1f} ms a step", f"{report['tokens_per_second']:,.0f} tokens/s"]
    facts += [f"{mfu:.1%} MFU"] if mfu else []
    facts += [f"{memory / 2**30:.2f} GiB allocated"] if memory else []
    yield ", ".join(facts)
    if "kinds" not in report:  # Nsight Systems did the recording
        return
    whole = report["profiled_milliseconds"]
    counts = "{kernels:,.0f} kernels from {launches:,.0f} launches" if memory else "{kernels:,.0f} operators"
    yield f"\nUnder the profiler, {whole:.1f} ms a step: {counts.format_map(report)}"
    for kind, time in report["kinds"].items():
        if time:  # most models lack some kinds
            yield f"  {_TITLES.get(kind, kind):<14}{time:9.2f} ms {time / whole:6.1%}"
    if not report["kernels"]:
        yield "No kernel was recorded. Another profiler may be attached, or the machine may forbid tracing."
    if report["top"]:
        yield f"\n{'ms':>9}{'calls':>7}  {'kind':<15}name"
    for each in report["top"]:
        kind = _TITLES.get(each["kind"], each["kind"])
        yield f"{each['milliseconds']:9.2f}{each['calls']:7.0f}  {kind:<15}{each['name']:.87}"
