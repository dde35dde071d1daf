"""Memory that runs short on some ranks of a job, however they are started, and as often as they are."""

import os
from typing import NamedTuple

import torch

from packtrain import Engine
from packtrain.layers.block import Block
from packtrain.trainer.prefetch import Prefetcher
from tests.support import warm


class Shortage(NamedTuple):
    """From `step` on, a micro-batch of more than `tokens` does not fit. A reference pass comes at step 0."""

    step: int
    tokens: int
    during: str = "forward"  # or "backward", or "evaluation"
    ranks: tuple[int, ...] = (1,)


def arrange(monkeypatch, folder, shortages):
    """For the processes that start from now on."""
    planting = f"from tests.support.shortages import Shortage, plant; plant({list(shortages)})"
    warm.at_start(monkeypatch, folder, f"import os\nif 'RANK' in os.environ: {planting}")


def plant(shortages):
    own, now = [each for each in shortages if int(os.environ["RANK"]) in each.ranks], {"step": 0, "pass": "forward"}

    def check(during, stream):
        if any(each.during == during and now["step"] >= each.step and len(stream) > each.tokens for each in own):
            # Only torch's allocator raises the type that is meant for it.
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED") if during == "backward" else torch.OutOfMemoryError

    _before(Prefetcher, "take_step", lambda number, *_: now.update({"step": number, "pass": "forward"}))
    _before(Engine, "evaluate", lambda *_: now.update({"pass": "evaluation"}))
    _before(Block, "taped_forward", lambda stream, *_: check(now["pass"], stream))
    _before(Block, "taped_backward", lambda grad, *_: check("backward", grad))


def _before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(self, *arguments, **options):
        action(*arguments)
        return original(self, *arguments, **options)

    setattr(owner, name, wrapper)
