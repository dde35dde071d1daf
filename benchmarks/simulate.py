"""Traces a sharded step with fake tensors and a fake process group, on any CPU, and gives the planner's peak beside it.

The code takes an H100's path with its kernel launches left out, so tensors and collectives are the real ones. The
optimizer's state is allocated, but its kernel, which allocates nothing, is not launched. A pipeline's schedule cannot
be traced, nor can sampling: a GRPO job holds a reference model, and between its steps the largest KV cache that it can
fill, and trains on groups of completions at their longest.
"""

import argparse
import json
import multiprocessing
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import torch
import triton
from torch import distributed
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401 (gives collectives their fake forms)
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtrain.config.parsing import parse
from packtrain.data.workload import Sampling, Workload, blank_group
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.distributed.pieces import held_by
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.methods.rl.loss import Sizes, policy_objective
from packtrain.methods.rl.options import GrpoOptions
from packtrain.ops import backend
from packtrain.planner.sampling import SamplingCosts
from packtrain.tools.bench import shapes
from packtrain.tools.bench.step import random_engine
from packtrain.tools.bench.workloads import WORKLOADS
from packtrain.trainer.autoconfig import AutoConfigurator

_8B, _SMALL = WORKLOADS["lora8b"], WORKLOADS["notebook"]
_WIDER = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
_70B = replace(_8B, shape=_8B.shape | _WIDER, lora_r=None)
_30B_A3B = replace(WORKLOADS["moe"], shape=shapes.QWEN3_30B_A3B)
JOBS = {
    "70b": (_70B, MeshShape(shards=64), "blocks"),
    "70b-hybrid": (_70B, MeshShape(replicas=2, shards=32), "blocks"),
    "70b-tensor": (_70B, MeshShape(shards=8, tensor=8), "blocks"),
    "70b-lora": (replace(_70B, lora_r=16), MeshShape(shards=8), "blocks"),
    "8b": (replace(_8B, lora_r=None), MeshShape(shards=8), "cheap"),
    "8b-lora": (_8B, MeshShape(shards=2), "cheap"),
    "0.6b": (_SMALL, MeshShape(shards=4), "cheap"),
    "8b-zero2": (replace(_8B, lora_r=None), MeshShape(zero2=8), "cheap"),
    "8b-grpo": (replace(_8B, lora_r=None), MeshShape(zero2=8), "cheap"),
    "30b-a3b": (replace(_30B_A3B, lora_r=None), MeshShape(shards=8), "blocks"),
    "30b-a3b-lora": (_30B_A3B, MeshShape(shards=4), "blocks"),
}
TOKENS = 4096  # for each data-parallel rank
GROUPS, COMPLETIONS, PROMPT, LENGTH = 4, 8, 512, 4096  # for GRPO: each rank's groups, and the size of each
# For each, how often a ring sends the largest of its tensors, but for the share that a rank keeps.
COLLECTIVES = {"allgather": 1, "reduce_scatter": 1, "allreduce": 2}


class Tracker(MemTracker):
    def __enter__(self):
        """Without the hooks on modules. They only label memory, and fail where a tape runs autograd."""
        super().__enter__()
        self._mod_tracker.__exit__()
        return self

    def forget_peak(self):
        """That of making random weights, which are whole at first."""
        self._peak_mem.clear()


class Traffic(TorchDispatchMode):
    """The bytes that this rank sends."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls = Counter(), Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "c10d":
            kind, leaves = next(kind for kind in COLLECTIVES if kind in str(function)), tree_leaves(arguments)
            group = next(each for each in leaves if isinstance(each, torch.ScriptObject))
            size = distributed.ProcessGroup.unbox(group).size()
            sizes = [each.nbytes for each in leaves if isinstance(each, torch.Tensor)]
            whole = sizes[0] * size if str(function) == "c10d.allgather_.default" else max(sizes)
            self.sent[kind] += COLLECTIVES[kind] * whole * (size - 1) // size
            self.calls[kind] += 1
        return function(*arguments, **keywords or {})


def take_an_h100s_path():
    """For the rest of this process. Fake CUDA tensors would abort a CPU build of torch."""
    backend.has_fast_path = lambda device, dtype: dtype == torch.bfloat16
    backend.gpu_properties = lambda device: backend.GpuProperties(generation=9, multiprocessors=132)
    triton.JITFunction.run = lambda *arguments, **keywords: None
    FakeTensor.is_cuda = True


def grpo_step(ranks):
    """The examples, with the columns that a KL penalty and the sampler add, and their objective."""
    options = parse(GrpoOptions, {"model": "m", "data": "d", "output_dir": "o", "reward": "regex:a", "beta": 0.04})
    group = blank_group(PROMPT, LENGTH, COMPLETIONS)
    ones, zeros = np.ones(COMPLETIONS), np.zeros(group.num_scored, np.float32)
    group = group.with_sequence_columns(advantage=ones, length=ones, count=ones)
    examples = [group.with_token_columns(sampled=zeros, reference=zeros)] * GROUPS * ranks.size
    whole = Sizes(len(examples) * COMPLETIONS, len(examples) * group.num_scored)
    return examples, policy_objective(whole, options, is_on_policy=True)


def trace(job, rank, blocks):
    benchmark, mesh, recompute = JOBS[job]
    distributed.init_process_group("fake", store=FakeStore(), rank=rank % mesh.size, world_size=mesh.size)
    ranks, tracker, traffic = Ranks(mesh, device := torch.device("cpu")), Tracker(), Traffic()
    ranks.any = bool  # no other rank answers
    shape = benchmark.shape | ({"num_hidden_layers": blocks} if blocks else {})
    benchmark = replace(benchmark, shape=shape, tokens=TOKENS * ranks.data.size, steps=1)
    samples = job.endswith("grpo")
    examples, objective = grpo_step(ranks) if samples else (benchmark.batches(equal=True)[0], CROSS_ENTROPY)
    workload = Workload.of_steps([examples])
    if samples:
        workload = workload._replace(sampling=Sampling(256, None, 1, scores_reference=True, holds_reference=True))
    memory_config = {"recompute": recompute, "head_scratch_mib": 1536, "micro_batch_tokens": TOKENS}
    with FakeTensorMode(allow_non_fake_inputs=True), tracker:
        engine = random_engine(benchmark, dtype="bfloat16", ranks=ranks, cuda_graphs=False, **memory_config)
        engine.prepare()
        others = [random_engine(benchmark, dtype="bfloat16")] if samples else []
        state = tracker.get_tracker_snapshot()[device]["Total"]
        tracker.forget_peak()
        planner = AutoConfigurator(engine, lambda: workload).planner
        if samples:
            costs = SamplingCosts(planner.task, workload.sampling)
            torch.empty(costs.cache_sizes()[0] + costs.fixed_bytes(), dtype=torch.uint8)
        take_an_h100s_path()
        engine._is_warm = True
        with traffic:
            engine.forward_backward(examples, objective)
            ranks.sum_(engine.gradients.finish())
            engine.model.exchange.after_update()
        parameters = sum(each.piece.values.numel() for each in held_by(engine.model))
        del others
    distributed.destroy_process_group()
    estimate = planner.estimate(engine.memory_config)
    return {
        "parameters": parameters,
        "state_bytes": state,
        "peak_bytes": tracker.get_tracker_snapshot("peak")[device]["Total"],
        "planned_bytes": estimate.peak_bytes,
        "needed_bytes": estimate.needed_bytes,
        "sent_bytes": dict(traffic.sent),
        "collectives": dict(traffic.calls),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--ranks", nargs="+", type=int, default=[0, -1], help="(default: the first and the last)")
    add("--blocks", type=int, help="fewer are traced sooner")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # DTensor remembers a rank's mesh
        for job, rank in product(options.jobs, options.ranks):
            print(json.dumps({"job": job, "rank": rank, **pool.apply(trace, (job, rank, options.blocks))}), flush=True)


if __name__ == "__main__":
    main()
