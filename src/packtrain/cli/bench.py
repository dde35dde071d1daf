"""Time steps, the loss, the kernels and generation on this machine."""

from collections.abc import Iterator
from typing import Any

from packtrain.console.terminal import emit
from packtrain.tools.bench.options import HEADING, SCRATCH_BUDGETS_MIB, STRATEGIES, BenchOptions

# A column is a result's key, its heading, its unit and its format.
_SPEED = ("tokens_per_second", "tokens/s", 1, "{:,.0f}")
_COST = ("dollars_per_million_tokens", "$/M tokens", 1, "{:.4f}")
_STEP_COLUMNS = [
    ("relative_throughput", "throughput", 1, "{:.2f}x"),
    ("milliseconds", "ms", 1, "{:.1f}"),
    _SPEED,
    ("peak_allocated_bytes", "peak GiB", 2**30, "{:.2f}"),
    ("share_of_peak", "MFU", 1, "{:.1%}"),
    _COST,
    ("first_step_seconds", "first step", 1, "{:.1f} s"),
]
_LOSS_COLUMNS = [
    ("milliseconds", "ms", 1, "{:.1f}"),
    ("ratio", "of three bare matmuls", 1, "{:.2f}x"),
    ("scratch_bytes", "scratch MiB", 2**20, "{:,.0f}"),
]
_KERNEL_COLUMNS = [
    ("microseconds", "microseconds", 1, "{:,.0f}"),
    ("twin_microseconds", "reference's microseconds", 1, "{:,.0f}"),
    ("speedup", "speed", 1, "{:.2f}x"),
    ("teraflops", "TFLOP/s", 1, "{:,.0f}"),
    ("torch_teraflops", "torch._grouped_mm's", 1, "{:,.0f}"),
]
_GENERATION_COLUMNS = [
    ("milliseconds", "ms a step", 1, "{:.2f}"),
    _SPEED,
    ("decoding_milliseconds", "ms without the prefill", 1, "{:.2f}"),
    ("decoding_share_of_bandwidth", "of the bandwidth limit", 1, "{:.1%}"),
    _COST,
]
_TABLES = {
    "steps": ("strategy", _STEP_COLUMNS),
    "loss": ("the loss alone", _LOSS_COLUMNS),
    "kernels": ("kernel", _KERNEL_COLUMNS),
    "generation": ("sampler, sequences", _GENERATION_COLUMNS),
}


def run(options: BenchOptions) -> None:
    import torch

    from packtrain.engine.device import compute_dtype, default_device, device_name, dtype_name
    from packtrain.planner.gpu_memory import empty_cache
    from packtrain.tools.bench.generation import bench_generation
    from packtrain.tools.bench.kernels import bench_kernels
    from packtrain.tools.bench.loss import LossProblem
    from packtrain.tools.bench.step import bench_step, bench_strategy, compared
    from packtrain.tools.bench.workloads import chosen_workload

    device = default_device()
    dtype = compute_dtype(options.dtype, device)
    name, workload = chosen_workload(options.workload, options.model, on_gpu=device.type == "cuda")
    report: dict[str, Any] = {"workload": name, "tokens": workload.tokens}
    report |= {"device": device_name(device), "dtype": dtype_name(dtype)}
    if options.only in (None, "step"):
        settings: dict[str, Any] = {"equal": options.equal_rows, "parsed": options}
        if options.strategy_flags:
            results = {"as given": bench_step(workload, **settings)}
        else:
            results = {each: bench_strategy(workload, each, **settings) for each in options.strategies or STRATEGIES}
        report["steps"] = compared(results, options.price_per_hour)
    if options.only in (None, "kernels"):
        empty_cache(device)
        like = torch.empty(0, device=device, dtype=dtype)
        report["kernels"] = bench_kernels(workload, like, equal=options.equal_rows)
    if options.only in (None, "loss"):
        empty_cache(device)
        text = workload.config().get_text_config()
        problem = LossProblem(workload.tokens, text.hidden_size, text.vocab_size, device, dtype)
        budgets = [options.head_scratch_mib] if options.head_scratch_mib else SCRATCH_BUDGETS_MIB
        report["loss"] = {f"within {each} MiB": problem.measure(scratch_bytes=each << 20) for each in budgets}
    if options.only in (None, "generation"):
        empty_cache(device)
        report["generation"] = bench_generation(workload, options.price_per_hour, peers=options.peers, parsed=options)
    emit(report if options.json_output else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    """A table for each part of the report, without the columns that this machine has no figure for."""

    def cell(text: str, heading: str) -> str:
        return text.rjust(max(len(heading), 7) + 2)

    yield HEADING.format_map(report)
    for part, (title, columns) in _TABLES.items():
        if part not in report:
            continue
        rows = report[part]
        shown = [column for column in columns if any(row.get(column[0]) is not None for row in rows.values())]
        width = max(20, *map(len, rows))
        yield "\n" + title.ljust(width) + "".join(cell(heading, heading) for _, heading, _, _ in shown)
        for name, row in rows.items():
            cells = (
                cell(form.format(row[key] / unit) if key in row else "", heading) for key, heading, unit, form in shown
            )
            yield name.ljust(width) + (f"  {row['skipped']}" if "skipped" in row else "".join(cells).rstrip())
