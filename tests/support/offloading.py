"""Offloading at the scale of the tiny models."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from packtrain import Engine
from packtrain.distributed.mesh import Ranks
from packtrain.engine.device import default_device
from packtrain.layers import offload, tiling


@contextmanager
def small_tiles(tokens=16):
    """The chunks end inside rows."""
    with patch.object(tiling, "TILE_TOKENS", tokens), patch.object(offload, "CHUNK_BYTES", 5000):
        yield


def train(folder, options, examples, ranks=None):
    engine, metrics = Engine(folder, ranks=ranks, **options), []
    for _ in range(3):
        engine.forward_backward(examples)
        metrics.append(engine.step())
    return metrics


def train_in_layouts(rank, jobs, examples):
    ranks_of = cache(lambda mesh: Ranks(mesh, default_device()))
    with small_tiles():
        return [
            train(folder, options | {"recompute": "offload"}, examples, ranks_of(mesh))
            for mesh, folder, options in jobs
        ]
