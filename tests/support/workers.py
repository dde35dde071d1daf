"""What the ranks of a test run. They live here because a spawned process imports them by name."""

import ctypes
import errno
import re
import threading
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import distributed

from packtrain import Engine, Objective
from packtrain.distributed import buckets
from packtrain.distributed import gathered_save as assembling
from packtrain.distributed.fsdp import local
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.distributed.sharding import sharding_of
from packtrain.engine.device import default_device
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.ops import backend
from packtrain.ops.head import Head
from packtrain.ops.logsumexp import VocabularyShard
from packtrain.ops.tiles import Logits
from packtrain.storage import tensor_files
from packtrain.storage.tensor_files import TensorFiles
from tests.support import published, sublayers


def split_vocabulary(rank, hidden, weight, targets):
    span = [slice(0, 250), slice(250, None)][rank]
    hidden, weight = hidden.clone().requires_grad_(), weight[span].clone().requires_grad_()
    head = Head(Logits(weight), VocabularyShard(span.start, distributed.group.WORLD))
    logprobs, entropy = head.logprobs(hidden, targets, entropy=True)
    (logprobs + 0.3 * entropy).sum().backward()
    return logprobs.detach(), entropy.detach(), hidden.grad, weight.grad


def _prefer_first(logprobs, scored):
    sums = scored.sequence_sums(logprobs).view(-1, 2)
    margins = 0.05 * (sums[:, 0] - sums[:, 1]) * (1 + scored.sequence_ids[::2])
    return {"loss": -torch.nn.functional.logsigmoid(margins).sum(), "margin": margins.sum()}


def train_and_save(model, options, steps, pairs, folder, ranks=None):
    """Some steps of cross-entropy and one of preferences. Writes the model and a checkpoint's files."""
    engine, metrics = Engine(model, ranks=ranks, **options), []
    for examples, objective in [
        *((each, CROSS_ENTROPY) for each in steps),
        (pairs, Objective(_prefer_first, lambda _: 1)),
    ]:
        engine.forward_backward(examples, objective)
        metrics.append(engine.step())
    logprobs = torch.cat(engine.logprobs(steps[0]))
    metrics.append(engine.evaluate(steps[0]))
    engine.save(folder)
    snapshot = engine.snapshot(with_optimizer=True)
    (folder / "checkpoint").mkdir(exist_ok=True)
    snapshot.write(folder / "checkpoint", snapshot.tensors, engine.ranks)
    before = [piece.values.clone() for piece in engine.optimizer.pieces()]
    for piece in engine.optimizer.pieces():
        piece.values.zero_()
    engine.optimizer.load(TensorFiles(folder / "checkpoint", "optimizer"), 1, "")
    assert all(torch.equal(piece.values, old) for piece, old in zip(engine.optimizer.pieces(), before, strict=True))
    return {"metrics": metrics, "logprobs": logprobs, "held": elements_owned(engine.model)}


def elements_owned(model):
    sharding = sharding_of(model)
    shares = {each: sharding and sharding.share(each) for each in model.parameters()}
    return sum((share.values if share else local(each)).numel() for each, share in shares.items())


def small_buckets(elements=1):
    """By default a tiny model gets one for each block."""
    return patch.object(buckets, "BUCKET_ELEMENTS", elements)


def train_in_layouts(rank, jobs, steps, pairs):
    """Returns the result of each job, which is a grid with a model, options and a folder."""
    mesh_of = cache(lambda mesh: Ranks(mesh, torch.device("cpu")))
    fp8, small_files = (
        patch.object(backend, "has_fp8", lambda _: True),
        patch.object(tensor_files, "SHARD_BYTES", 100_000),
    )
    with fp8, small_files, small_buckets():
        return [
            train_and_save(model, options, steps, pairs, folder, mesh_of(mesh)) for mesh, model, options, folder in jobs
        ]


def train_sharded(rank, jobs):
    """Each job is a base, a folder and options. The files are small, so that both ranks write some."""
    ranks = Ranks(MeshShape(shards=2), torch.device("cpu"))
    with patch.object(tensor_files, "SHARD_BYTES", 100_000):
        return [published.train_and_save(base, folder, ranks=ranks, **options) for base, folder, options in jobs]


def private_peak(rank, model, mesh, folder):
    """The most bytes of its own that this rank takes on while it loads a model in bf16 and saves it."""

    def own_bytes():
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def watch():
        while not done.wait(0.001):
            seen.append(own_bytes())

    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # a fixed threshold for mmap, so that freed tensors go back at once
    ranks = Ranks(mesh, torch.device("cpu"))
    Engine(model.with_name("small"), ranks=ranks, dtype="bfloat16").save(folder / "warm")  # imports everything
    seen, done, watcher = [own_bytes()], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    with patch.object(tensor_files, "SHARD_BYTES", 10**7), small_buckets():
        Engine(model, ranks=ranks, dtype="bfloat16").save(folder / "saved")
    done.set()
    watcher.join()
    return max(seen) - seen[0]


def save_with_a_full_disk(rank, model, folder):
    """Only the second rank's disk is full, and only at first."""
    engine = Engine(model, ranks=Ranks(MeshShape(shards=2), torch.device("cpu")))
    with patch.object(tensor_files, "SHARD_BYTES", 20_000):
        full = patch.object(assembling, "write_file", side_effect=OSError(errno.ENOSPC, "No space left"))
        with full if rank else nullcontext(), pytest.raises(OSError, match="No space left"):
            engine.save(folder)
        left = sorted(path.name for path in folder.glob("*"))
        distributed.barrier()
        engine.save(folder)
    return left


def train_sublayer(name, model, ranks, options, examples):
    """Three steps, and the log-probabilities after them. The large epsilon keeps noise from becoming an update."""
    with sublayers.as_llama(name), sublayers.all_experts_chosen() if torch.cuda.is_available() else nullcontext():
        engine = Engine(model, ranks=ranks, learning_rate=3e-3, adam_epsilon=1e-3, micro_batch_tokens=32, **options)
        metrics = []
        for _ in range(3):
            engine.forward_backward(examples)
            metrics.append(engine.step())
        return metrics, torch.cat(engine.logprobs(examples))


def train_sublayers(rank, jobs, examples):
    ranks_of = cache(lambda mesh: Ranks(mesh, default_device()))
    with small_buckets():
        return [train_sublayer(name, model, ranks_of(mesh), options, examples) for name, model, mesh, options in jobs]
