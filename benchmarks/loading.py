"""Measures the GPU memory that loading takes beside that of a step, on a few layers of `planning.py`'s capped jobs.

Each model is written to a temporary folder in its published precision, with random weights, and read from there.
"""

import argparse
import json
import tempfile
from pathlib import Path

from planning import CAPPED, benchmark_of, loss_batches_of
from random_model import save_with_random_weights
from shrunk import shrunk

from packtrain import Engine
from packtrain.engine.device import default_device
from packtrain.planner.gpu_memory import empty_cache, peak_memory, reset_peak_memory
from packtrain.tools.bench.step import time_engine
from packtrain.tools.bench.timing import seconds


def measure(job, options):
    device, (benchmark, settings) = default_device(), benchmark_of(job, steps=1, blocks=options.blocks)
    benchmark = shrunk(benchmark) if options.tiny else benchmark
    with tempfile.TemporaryDirectory() as folder:
        save_with_random_weights(Path(folder), benchmark.config())
        files = sum(each.stat().st_size for each in Path(folder).iterdir())
        empty_cache(device)
        reset_peak_memory(device)
        engine = Engine(folder, lora_r=benchmark.lora_r, **settings)
        elapsed = seconds(lambda: engine.model, device)
    loading = {"seconds": elapsed, **peak_memory(device)}
    step = time_engine(engine, [each.examples for each in loss_batches_of(job, benchmark)], passes=1)
    return {"model": job.model, **job.options, "file_bytes": files, "loading": loading, "step": step}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script on a CPU")
    options = parser.parse_args()
    for job in CAPPED:
        print(json.dumps(measure(job, options)), flush=True)


if __name__ == "__main__":
    main()
