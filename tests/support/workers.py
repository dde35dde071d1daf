"""What the ranks of a test run. They live here because a spawned process imports them by name."""

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from packtrain import Engine
from packtrain.kernels.head import Head
from packtrain.kernels.logsumexp import VocabularyShard
from packtrain.kernels.tiles import Logits
from packtrain.train.engine import Lesson


def split_vocabulary(rank, hidden, weight, targets):
    span = [slice(0, 250), slice(250, None)][rank]
    hidden, weight = hidden.clone().requires_grad_(), weight[span].clone().requires_grad_()
    head = Head(Logits(weight), VocabularyShard(span.start, distributed.group.WORLD))
    logprobs, entropy = head.logprobs(hidden, targets, entropy=True)
    (logprobs + 0.3 * entropy).sum().backward()
    return logprobs.detach(), entropy.detach(), hidden.grad, weight.grad


def take_steps(engine, steps, folder):
    metrics = []
    for examples in steps:
        engine.forward_backward(examples)
        metrics.append(engine.step())
    engine.save(folder)
    return {
        "metrics": metrics,
        "logprobs": torch.cat(engine.logprobs(steps[0])),
        "eval": engine.evaluate([Lesson(steps[0])]),
    }


def sharded_steps(rank, jobs, steps):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    results = []
    for model, folder, options in jobs:
        engine = Engine(model, mesh=mesh, **options)
        results.append(take_steps(engine, steps, folder))
        results[-1]["held"] = sum(segment.weights.numel() for segment in engine.gradients.segments)
    return results
