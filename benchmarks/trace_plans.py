"""Compares the planner's peak with a trace of `planning.py`'s jobs, on any CPU and at their full size.

As in `simulate.py`, a step takes an H100's path on fake tensors. Its CUDA graphs are captured into the pool of
`allocator.py`, and replay nothing. cuBLAS's workspace is not seen. With `--cudnn`, attention makes its copies for
cuDNN, and allocates the workspace that the header of cuDNN's front end states.
"""

import argparse
import json
import multiprocessing
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from allocator import Allocator
from planning import SETS, benchmark_of, loss_batches_of
from simulate import take_an_h100s_path
from torch._subclasses import FakeTensorMode

from packtrain.config.engine import EngineOptions
from packtrain.data.workload import Workload
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.offload import HostMemory
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.ops import backend, nf4
from packtrain.ops.attention import cudnn
from packtrain.ops.graph_pool import Pool
from packtrain.planner.gpus import GPUS
from packtrain.planner.search import CONTEXT_BYTES, Planner
from packtrain.planner.task import Task
from packtrain.tools.bench.step import random_engine

GPU = GPUS["h100"]


def planned(job, benchmark, options, loss_batches):
    parsed = EngineOptions(lora_r=benchmark.lora_r, lora_target_modules=list(benchmark.lora_targets), **options)
    summary = ModelSummary.of(ModelSpec(benchmark.config()), parsed)
    workload = Workload.of_steps([each.examples for each in loss_batches], per_token=job.method == "sft")
    task = Task(summary, workload, GPU, MeshShape(), 2, parsed.fp8, parsed.master_weights)
    return Planner(task, parsed).best(2**30 * job.gib if job.gib else GPU.bytes - CONTEXT_BYTES)


def capture_into(allocator):
    @contextmanager
    def capturing(pool):
        with torch.no_grad(), allocator.capturing(pool):
            yield SimpleNamespace(replay=lambda: None)

    Pool.capturing, Pool.counted = capturing, lambda _: nullcontext()


def quantise_one_expert_for_all():
    """Thousands of fake ones would take minutes."""
    quantised = nf4.quantised
    quantised(torch.ones(1, 8, 8))  # bitsandbytes computes a table once, from real values

    def repeated(stack):
        one = quantised(stack[:1])
        own = (name for name in one._fields if not name.endswith("levels"))
        return one._replace(**{name: getattr(one, name).repeat_interleave(len(stack), 0) for name in own})

    nf4.quantised = repeated


def leave_out_host_memory(allocator):
    new_chunk = HostMemory._new_chunk

    def uncounted(memory):
        with allocator.on_host():
            return new_chunk(memory)

    HostMemory._new_chunk = uncounted


def stand_in_for_cudnn():
    def graph(is_backward, size):
        return is_backward * size, None

    def dense(device, scale, layouts):
        shapes = {name: shape for name, shape, _ in layouts}
        return graph("dO" in shapes, shapes["q"].numel() * (4 + 4 * (shapes["q"] != shapes["k"])))

    def ragged(problem):
        rows = problem.tokens + 2 * problem.keys * (problem.heads > problem.num_kv_heads)
        return graph(problem.is_backward, 4 * rows * problem.heads * problem.head_dim)

    cudnn._opened, cudnn._built_for_one, cudnn._built = lambda device: (None, None), dense, ragged
    cudnn._run = lambda size, *_: torch.empty(size, dtype=torch.uint8)


def trace(job, blocks, with_cudnn):
    benchmark, options = benchmark_of(job, steps=1, blocks=blocks)
    loss_batches, allocator = list(loss_batches_of(job, benchmark)), Allocator()
    estimate = planned(job, benchmark, options, loss_batches)
    capture_into(allocator)
    leave_out_host_memory(allocator)
    if with_cudnn:
        stand_in_for_cudnn()
    backend.has_fp8 = lambda device: True
    if options.get("load_in_4bit"):
        quantise_one_expert_for_all()
    with FakeTensorMode(allow_non_fake_inputs=True), allocator:
        engine = random_engine(benchmark, dtype="bfloat16", **options)
        engine.prepare()
        take_an_h100s_path()
        engine.use(estimate.memory_config)
        engine._is_warm = True  # there is nothing to compile
        state, allocator.peak = allocator.allocated, 0
        engine.forward_backward(*loss_batches[0][:2])
    traced = {"state_bytes": state, "pool_bytes": allocator.pool_bytes, "peak_bytes": allocator.peak}
    traced |= {"host_bytes": allocator.host_bytes}
    plan = {"planned_bytes": estimate.peak_bytes - estimate.parts["workspaces"], "parts": estimate.parts}
    return job._asdict() | estimate.memory_config._asdict() | traced | plan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--blocks", type=int, help="fewer are traced sooner")
    parser.add_argument("--cudnn", action="store_true", help="as if it were installed")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # a trace changes its process
        for job in (job for name in options.sets for job in SETS[name]):
            print(json.dumps(pool.apply(trace, (job, options.blocks, options.cudnn))), flush=True)


if __name__ == "__main__":
    main()
