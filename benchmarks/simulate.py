"""Traces a sharded step with fake tensors and a fake process group, on any CPU, and gives the planner's peak beside it.

The code takes an H100's path with its kernel launches left out, so tensors and collectives are the real ones. The
optimizer's state is allocated, but its step, which allocates and sends nothing, is not taken. A pipeline's schedule
cannot be traced.
"""

import argparse
import json
import multiprocessing
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import triton
from torch import distributed
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401 (gives collectives their fake forms)
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtrain.data.workload import Workload
from packtrain.distributed.fsdp import local
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.ops import backend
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
    "30b-a3b": (replace(_30B_A3B, lora_r=None), MeshShape(shards=8), "blocks"),
    "30b-a3b-lora": (_30B_A3B, MeshShape(shards=4), "blocks"),
}
TOKENS = 4096  # for each data-parallel rank
# For each, how often a ring sends the largest of its tensors, but for the share that a rank keeps.
COLLECTIVES = {"allgather": 1, "reduce_scatter": 1, "allreduce": 2}


class Tracker(MemTracker):
    def __enter__(self):
        """Without the hooks on modules. They only label memory, and fail where a tape runs autograd."""
        super().__enter__()
        self._mod_tracker.__exit__()
        return self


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


def trace(job, rank, blocks):
    workload, mesh, recompute = JOBS[job]
    distributed.init_process_group("fake", store=FakeStore(), rank=rank % mesh.size, world_size=mesh.size)
    ranks, tracker, traffic = Ranks(mesh, device := torch.device("cpu")), Tracker(), Traffic()
    shape = workload.shape | ({"num_hidden_layers": blocks} if blocks else {})
    workload = replace(workload, shape=shape, tokens=TOKENS * ranks.data.size, steps=1)
    batches, memory_config = workload.batches(equal=True), {"recompute": recompute, "head_scratch_mib": 1536}
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = random_engine(workload, dtype="bfloat16", ranks=ranks, micro_batch_tokens=TOKENS, **memory_config)
        weights = [local(each) for each in engine.model.parameters()]
        tracker.track_external(*weights, engine.gradients.flat, *(each.values for each in engine.optimizer.pieces()))
        state = tracker.get_tracker_snapshot()[device]["Total"]
        take_an_h100s_path()
        with tracker, traffic:
            engine.forward_backward(batches[0])
            ranks.sum_(engine.gradients.finish())
    distributed.destroy_process_group()
    return {
        "parameters": sum(each.numel() for each in weights),
        "state_bytes": state,
        "peak_bytes": tracker.get_tracker_snapshot("peak")[device]["Total"],
        "planned_bytes": AutoConfigurator(engine, partial(Workload.of_steps, batches))
        .planner.estimate(engine.memory_config)
        .peak_bytes,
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
