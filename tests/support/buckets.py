"""Scenes that must end alike on one rank and on several that shard by buckets. Each takes a folder and the ranks."""

import math
from contextlib import suppress
from functools import cache
from itertools import count

import pytest
import torch

from packtrain import Engine, Objective
from packtrain.distributed.mesh import Ranks, Shortage
from packtrain.distributed.pieces import held_by
from packtrain.engine import micro_batches
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.layers.block import Block
from packtrain.layers.embedding import Embedding
from packtrain.layers.heads import LanguageModelHead
from tests.support import encoders, offloading, tiny, workers
from tests.support.recordings import record_graphs
from tests.support.sublayers import all_experts_chosen

# The large epsilon keeps rounding noise in a near-zero gradient from becoming a whole update.
OPTIONS = {"dtype": "float32", "learning_rate": 3e-3, "adam_epsilon": 1e-4, "micro_batch_tokens": 32}
UNEVEN = tiny.documents([30, 29, 20, 5])  # two micro-batches on each of two ranks


def steps(engine, examples=UNEVEN, objective=CROSS_ENTROPY, times=2):
    metrics = []
    for _ in range(times):
        engine.forward_backward(examples, objective)
        metrics.append(engine.step())
    return metrics


def rounded_stochastically(folder, ranks):
    """One example leaves the other ranks' gradients at zero, so the sums have the same bits."""
    engine = Engine(folder / "untied", ranks=ranks, dtype="bfloat16", learning_rate=1e-4, max_grad_norm=0)
    steps(engine, tiny.documents([25]), times=3)
    return [tuple(each) for each in (*(held.piece for held in held_by(engine.model)), *engine.optimizer.pieces())]


def clipped_and_skipped(folder, ranks):
    def not_finite_on_one_rank(logprobs, scored):
        return -logprobs.sum() * (math.nan if 0 in scored.sequence_ids else 1)

    engine = Engine(folder / "tied", ranks=ranks, **OPTIONS, max_grad_norm=1e-3)
    before = steps(engine)
    [skipped] = steps(engine, objective=Objective(not_finite_on_one_rank, lambda _: 1), times=1)
    assert skipped["skipped"]
    return before + steps(engine)


def loss_that_leads_nowhere(folder, ranks):
    """In one rank's first micro-batch, so that its buckets still hold other gradients."""

    def loss(logprobs, scored):
        return torch.ones((), requires_grad=True) if 0 in scored.sequence_ids else -logprobs.sum()

    engines = (Engine(folder / name, ranks=ranks, **OPTIONS) for name in ("tied", "untied"))
    return [
        each for engine in engines for each in steps(engine) + steps(engine, objective=Objective(loss, lambda _: 1))
    ]


def classifiers(folder, ranks):
    texts = encoders.texts([30, 29, 20, 5], seed=0)
    engines = (Engine(folder / name, ranks=ranks, **OPTIONS) for name in ("classifier", "encoder"))
    return [each for engine in engines for each in steps(engine, texts, encoders.SQUARES)]


def four_bits(folder, ranks):
    return steps(Engine(folder / "wide", ranks=ranks, **OPTIONS, lora_r=4, load_in_4bit=True), times=3)


def offloaded(folder, ranks):
    """The ranks' micro-batches have different numbers of tiles."""
    with offloading.small_tiles():
        return steps(
            Engine(folder / "untied", ranks=ranks, **OPTIONS, recompute="offload"), tiny.documents([70, 9, 30])
        )


def graphs_on_one_rank(folder, ranks):
    """The other launches its kernels, and they must still make the same collectives."""
    metrics, trees = [], [tiny.tree(9, [4, 11], seed=seed) for seed in range(4)]
    for name, options in (("untied", {"recompute": "blocks"}), ("mixture", {}), ("tied", {"lora_r": 4})):
        engine = Engine(folder / name, ranks=ranks, **OPTIONS, **options)
        engine.prepare()
        with pytest.MonkeyPatch.context() as patch, all_experts_chosen():  # a recording fixes the groups' sizes
            record_graphs(patch)
            if is_graphed := ranks is not None and ranks.is_first:
                engine.model.replay(engine.model._stages_with_sums)
                engine.model.token_multiple = 1
            engine.forward_backward(trees)  # a recording computes, unlike a capture
            engine.gradients.clear()
            engine.step(learning_rate=0)
            metrics += [*steps(engine, trees), engine.evaluate(trees)]
        assert not is_graphed or len(engine.model.graphs) > 1
    return metrics


_PLACES = [
    (micro_batches, "collate"),
    (Embedding, "forward"),
    (Block, "taped_forward"),
    (LanguageModelHead, "forward"),
    (Block, "taped_backward"),
]


def out_of_memory_anywhere(folder, ranks):
    """The last rank fails at each of its calls in turn. All learn of it, and the attempt that gets through counts."""
    metrics = []
    for name in ("tied", "untied"):
        engine = Engine(folder / name, ranks=ranks, **OPTIONS)
        for work in (lambda: steps(engine, times=1)[0], lambda: engine.evaluate(UNEVEN)):  # noqa: B023
            metrics.append(work() if ranks is None else _after_all_failures(work, ranks))
        metrics += steps(engine, times=1)
    return metrics


def _after_all_failures(work, ranks):
    for failing in range(2, 100):  # the first call collates ahead, and is simply made again
        calls = count(1)

        def failing_once(original, failing=failing, calls=calls):
            def wrapper(*arguments, **options):
                if next(calls) == failing and ranks.rank == ranks.size - 1:
                    raise torch.OutOfMemoryError
                return original(*arguments, **options)

            return wrapper

        with pytest.MonkeyPatch.context() as patch, suppress(Shortage):
            for owner, name in _PLACES:
                patch.setattr(owner, name, failing_once(getattr(owner, name)))
            result = work()
            assert failing > 10
            return result
    raise AssertionError("no attempt got through")


def play(rank, folder, cases):
    ranks_of = cache(lambda mesh: Ranks(mesh, torch.device("cpu")))
    with workers.small_buckets():
        return [scene(folder, ranks_of(mesh)) for scene, mesh in cases]
