"""Traces a step of Llama-3.1-70B on 64 ranks, with fake tensors and a fake process group, on any CPU.

Sizes and collectives are the real ones. Temporaries are those of the kernels' torch twins. The optimizer's state is
allocated, but its kernel, which allocates and sends nothing, does not run. A pipeline's schedule cannot be traced.
"""

import argparse
import json
import multiprocessing
import weakref
from collections import Counter
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401 (gives collectives their fake forms)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtrain.bench.step import random_engine
from packtrain.bench.workloads import WORKLOADS
from packtrain.parallel.ranks import Grid, Ranks
from packtrain.parallel.sharding import local

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
LAYOUTS = {"full": Grid(shards=64), "hybrid": Grid(replicas=2, shards=32), "tensor": Grid(shards=8, tensor=8)}
# For each, how often a ring sends the largest of its tensors, but for the share that a rank keeps.
COLLECTIVES = {"allgather": 1, "reduce_scatter": 1, "allreduce": 2}


class Watch(TorchDispatchMode):
    """Follows the bytes that are alive, and those that this rank sends."""

    def __init__(self, tensors):
        super().__init__()
        self._sizes, self.alive, self.peak, self.sent, self.calls = {}, 0, 0, Counter(), Counter()
        for tensor in tensors:
            self.note(tensor.untyped_storage())

    def note(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.alive += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.alive)

    def _forget(self, key):
        self.alive -= self._sizes.pop(key)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self.note(local(result).untyped_storage())
        if function.namespace == "c10d":
            kind, leaves = next(kind for kind in COLLECTIVES if kind in str(function)), tree_leaves(arguments)
            group = next(each for each in leaves if isinstance(each, torch.ScriptObject))
            size = distributed.ProcessGroup.unbox(group).size()
            sizes = [each.nbytes for each in leaves if isinstance(each, torch.Tensor)]
            whole = sizes[0] * size if str(function) == "c10d.allgather_.default" else max(sizes)
            self.sent[kind] += COLLECTIVES[kind] * whole * (size - 1) // size
            self.calls[kind] += 1
        return results


def trace(workload, grid, rank, **options):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=grid.size)
    ranks, resize = Ranks(grid, torch.device("cpu")), torch.UntypedStorage.resize_
    examples = replace(workload, tokens=workload.tokens * ranks.data.size, steps=1).batches(equal=True)[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = random_engine(workload, dtype="bfloat16", ranks=ranks, **options)
        weights = [local(each) for each in engine.model.parameters()]
        watch = Watch([*weights, engine.gradients.flat, *(piece.values for piece in engine.optimizer.pieces())])
        state = watch.alive
        # FSDP2 frees and restores gathered weights by resizing their storage, which is no operation.
        with watch, patch.object(torch.UntypedStorage, "resize_", lambda *given: watch.note(resize(*given))):
            engine.forward_backward(examples)
            ranks.sum_(engine.gradients.finish())
    distributed.destroy_process_group()
    report = {"parameters": sum(each.numel() for each in weights), "state_bytes": state, "peak_bytes": watch.peak}
    return report | {"sent_bytes": dict(watch.sent), "collectives": dict(watch.calls)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add("--ranks", nargs="+", type=int, choices=range(64), metavar="RANK", default=[0, 63], help="(default: 0 and 63)")
    add("--blocks", type=int, default=LLAMA_70B["num_hidden_layers"], help="fewer are traced sooner")
    options = parser.parse_args()
    shape = WORKLOADS["lora8b"].shape | LLAMA_70B | {"num_hidden_layers": options.blocks}
    workload = replace(WORKLOADS["lora8b"], shape=shape, lora_r=None, tokens=4096, equal_length=4096)
    settings = {"recompute": "blocks", "micro_batch_tokens": 4096, "head_scratch_mib": 1536}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # DTensor remembers a rank's mesh
        for layout, rank in product(options.layouts, options.ranks):
            report = pool.apply(trace, (workload, LAYOUTS[layout], rank), settings)
            print(json.dumps({"layout": layout, "rank": rank, **report}), flush=True)


if __name__ == "__main__":
    main()
