"""Time a training step and the loss on this machine, with random weights."""

import json
from typing import Any

from packtrain.bench.options import BenchOptions
from packtrain.config import EngineOptions
from packtrain.parsing import parse, subset

OPTIONS = BenchOptions


def run(given: dict[str, Any]) -> None:
    options = parse(OPTIONS, given)
    report = _measure(options)
    print(json.dumps(report) if options.json_output else _table(report))


def _measure(options: BenchOptions) -> dict[str, Any]:
    from packtrain.bench.loss import LossProblem
    from packtrain.bench.step import bench_step
    from packtrain.bench.workloads import WORKLOADS
    from packtrain.train.placement import compute_dtype, default_device, device_name, dtype_name

    device = default_device()
    dtype = compute_dtype(options.dtype, device)
    name = options.workload if options.workload != "auto" else "notebook" if device.type == "cuda" else "tiny"
    workload = WORKLOADS[name]
    report: dict[str, Any] = {"workload": name, "tokens": workload.tokens}
    report |= {"device": device_name(device), "dtype": dtype_name(dtype)}
    if options.only != "loss":
        report["step"] = bench_step(workload, equal=options.equal_rows, **subset(options, EngineOptions))
    if options.only != "step":
        sizes = workload.tokens, workload.shape["hidden_size"], workload.shape["vocab_size"]
        report["loss"] = LossProblem(*sizes, device, dtype).measure()
    return report


def _table(report: dict[str, Any]) -> str:
    def memory(size: int | None, what: str) -> str:
        return f", {size / 2**30:.2f} GiB {what}" if size else ""

    lines = ["{workload}: {tokens:,} tokens a step in {dtype} on the {device}".format_map(report)]
    if step := report.get("step"):
        lines.append(
            f"step {step['milliseconds']:9.1f} ms   {step['tokens_per_second']:,.0f} tokens/s"
            f"{memory(step['peak_allocated_bytes'], 'at the peak')}, first step {step['first_step_seconds']:.1f} s"
        )
    if loss := report.get("loss"):
        lines.append(
            f"loss {loss['milliseconds']:9.1f} ms   {loss['ratio']:.2f} times its three bare products"
            f"{memory(loss['scratch_bytes'], 'of scratch')}"
        )
    return "\n".join(lines)
