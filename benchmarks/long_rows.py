"""Steps on one long row of Llama-3.1-8B with QLoRA of rank 32: the planned and the measured peak, and the time.

    python benchmarks/long_rows.py 32k 80k
    python benchmarks/long_rows.py 350k --blocks 2    # the same kernels and sizes, in a sixteenth of the time
    python benchmarks/long_rows.py 350k

`32k` times `--recompute offload` against `blocks`. The others leave the choice to the planner, on a GPU that is limited
to what CUDA leaves of 24 or 80 GB. A JSON line is printed for each plan and each step. A first step also compiles the
kernels and pins the host's memory.
"""

import argparse
import json
import multiprocessing
import resource
from functools import partial

import numpy as np
import torch
from planning import LONG, Job, benchmark_of, limit_card

from packtrain.data.workload import Workload
from packtrain.engine.device import default_device, device_name
from packtrain.layers.offload import CHUNK_BYTES
from packtrain.planner.gpu_memory import empty_cache, peak_memory, reset_peak_memory
from packtrain.planner.memory_model import host_bytes
from packtrain.tools.bench.step import Steps, random_engine
from packtrain.tools.bench.timing import seconds
from packtrain.trainer.autoconfig import AutoConfigurator
from packtrain.trainer.method import LossBatch

# A job, the levels to time, and the steps at each
CASES = {
    "32k": (LONG[0], ("blocks", "offload"), 4),
    "80k": (LONG[1], ("auto",), 2),
    "350k": (LONG[2], ("auto",), 1),
    "tiny": (Job("tiny", "sft", 9000, 100, {"lora_r": 4, "micro_batch_tokens": 9000}), ("blocks", "offload"), 2),
}


def report(**fields):
    print(json.dumps(fields), flush=True)


def measure(name, job, level, steps, options):
    """Returns the time of the fastest step."""
    device, (benchmark, settings) = default_device(), benchmark_of(job, steps, options.blocks)
    settings |= {"recompute": level} | ({"load_in_4bit": False} if options.bf16 else {})
    empty_cache(device)
    limit_card(device, 2**30 * (job.gib or np.inf))
    engine, batches = random_engine(benchmark, **settings), benchmark.batches(equal=True)
    empty_cache(device)
    autoconfig = AutoConfigurator(engine, partial(Workload.of_steps, batches))
    estimate = autoconfig.choose() or autoconfig.planner.estimate(engine.memory_config)
    task, case = autoconfig.planner.task, {"case": name, "recompute": engine.memory_config.recompute}
    report(
        **case | engine.memory_config._asdict(),
        device=device_name(device),
        tokens=job.tokens,
        planned_bytes=estimate.peak_bytes,
        planned_seconds=estimate.step_seconds,
        planned_host_bytes=host_bytes(task, engine.memory_config),
        host_room_bytes=round(task.host_room),
    )
    take, times = Steps(engine, list(map(LossBatch, batches))), []
    for step in range(steps):
        reset_peak_memory(device)
        times.append(seconds(partial(take, step), device))
        peaks = peak_memory(device)
        peak = peaks["peak_allocated_bytes"]
        report(
            **case | take.metrics | peaks,
            step=step + 1,
            seconds=times[-1],
            plan_over_peak=peak and estimate.peak_bytes / peak,
            peak_resident_bytes=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
    return min(times)


def measure_host(device):
    """How fast memory is pinned, which a first step pays for, and how fast it is copied to."""
    chunks, source = [], torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=device)
    pinning = seconds(lambda: chunks.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)), device, 32)
    copying = seconds(lambda: chunks[0].copy_(source, non_blocking=True), device, 32)
    report(pinned_bytes_per_second=round(CHUNK_BYTES / pinning), copied_bytes_per_second=round(CHUNK_BYTES / copying))


def run(name, options):
    job, levels, steps = CASES[name]
    if options.blocks:
        levels, steps = ["offload" if level == "auto" else level for level in levels], max(steps, 2)
    if (device := default_device()).type == "cuda":
        measure_host(device)
    times = {level: measure(name, job, level, steps, options) for level in levels}
    if "blocks" in times:
        report(case=name, offload_over_blocks=times["offload"] / times["blocks"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES, help="tiny is for a CPU")
    parser.add_argument("--blocks", type=int, help="only so many, which are then offloaded whether they need it or not")
    parser.add_argument("--bf16", action="store_true", help="LoRA on weights in bf16, which needs no bitsandbytes")
    options = parser.parse_args()
    *earlier, last = options.cases
    for name in earlier:  # memory stays pinned as long as its process, and the planner would count it as taken
        process = multiprocessing.get_context("spawn").Process(target=run, args=(name, options))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
    run(last, options)


if __name__ == "__main__":
    main()
