"""Whole runs on ranks that are started once, with what may go wrong in them."""

import os

import pytest
import torch

import packtrain
from packtrain.engine import policy
from packtrain.errors import TrainingError
from packtrain.layers.block import Block
from packtrain.methods.episodes.runner import EpisodeRunner
from packtrain.planner import layouts
from packtrain.trainer.prefetch import Prefetcher
from tests.support import workers
from tests.support.faults import on_call, raiser


def token_sums(completion_ids, **_):
    return [sum(ids) / 1e3 for ids in completion_ids]


def short_of_memory(where, step, *, for_good=False):
    """On the second rank, from the start of that step."""
    return _short_of_memory, where, step, for_good


def _short_of_memory(monkeypatch, rank, where, step, for_good):
    def plant(*_):
        calls = range(1, 10_000 if for_good else 2)
        on_call(monkeypatch, *_PLACES[where], calls, raiser(torch.OutOfMemoryError("planted")))

    if rank == 1:
        on_call(monkeypatch, Prefetcher, "take_step", [step], plant)


_PLACES = {
    "backward": (Block, "taped_backward"),
    "mismatched rows": (policy, "start_copy"),
    "sampling": (EpisodeRunner, "play"),
    "evaluation": (policy, "evaluated_sums"),
}


def stopped_in(step):
    return _stopped_in, step


def _stopped_in(monkeypatch, rank, step):
    on_call(monkeypatch, Prefetcher, "take_step", [step], raiser(TrainingError("Stopped.")))


def with_a_gpu_that_prefers(layout):
    return _with_a_gpu_that_prefers, layout


def _with_a_gpu_that_prefers(monkeypatch, rank, layout):
    """A tiny model would always be replicated."""
    choose = layouts.fastest_layout
    monkeypatch.setattr("packtrain.planner.gpu_memory.usable_bytes", lambda _: 1 << 40)
    monkeypatch.setattr(
        "packtrain.trainer.autoconfig.fastest_layout", lambda planners, room: choose({layout: planners[layout]}, room)
    )


def run(rank, cases):
    """Each case is a method, its options and a fault. Returns the message of each one that fails."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    failures = {}
    for name, (method, options, fault) in cases.items():
        with pytest.MonkeyPatch.context() as monkeypatch, workers.small_buckets():
            if fault:
                fault[0](monkeypatch, rank, *fault[1:])
            try:
                getattr(packtrain, method)(**options)
            except TrainingError as error:
                failures[name] = str(error)
    return failures
