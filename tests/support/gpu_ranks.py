"""What two NCCL ranks that share a GPU run. They start once, and in the end the second is killed."""

import os
import signal
from functools import cache

import pytest
import torch

from packtrain import Engine, sft
from packtrain.distributed.mesh import Ranks
from packtrain.engine.device import default_device
from packtrain.layers.heads import LanguageModelHead
from tests.support import sublayers, tiny, workers
from tests.support.faults import on_call

# The ranks get micro-batches of different shapes and numbers, so they capture their graphs at different times.
STEPS = [
    [*tiny.documents([300, 77, 40]), tiny.tree(90, [40, 1, 130])],
    tiny.documents([17], seed=1),
    tiny.documents([500, 200, 180, 150, 30], seed=2),
]
# The large epsilon keeps rounding noise in a near-zero gradient from becoming a whole update.
OPTIONS = {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "micro_batch_tokens": 320}


def train(model, options, ranks=None):
    with sublayers.all_experts_chosen(), workers.small_buckets():
        engine, metrics = Engine(model, ranks=ranks, **OPTIONS, **options), []
        for examples in STEPS:
            engine.forward_backward(examples)
            metrics.append(engine.step())
        logprobs = torch.cat(engine.logprobs(STEPS[0]))
    return {"metrics": metrics, "logprobs": logprobs, "graphs": len(engine.model.graphs or ())}


def ask_for_too_much(*_):
    torch.empty(1 << 45, dtype=torch.uint8, device=default_device())


def run(rank, folder, cases, job, layouts):
    ranks_of = cache(lambda mesh: Ranks(mesh, default_device()))
    results = {name: train(model, options, ranks_of(mesh)) for name, (model, options, mesh) in cases.items()}
    torch.save(results, folder / f"layouts-{rank}.pt")
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    for layout in layouts:
        with pytest.MonkeyPatch.context() as patch, workers.small_buckets():
            on_call(patch, LanguageModelHead, "forward", [4] * rank, ask_for_too_much)
            sft(**job, sharding=layout, output_dir=folder / f"short {layout}")
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Engine, "forward_backward", [4] * rank, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        sft(**job, sharding="zero2", save_steps=1, ddp_timeout=20, output_dir=folder / "killed")
