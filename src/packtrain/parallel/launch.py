"""What a training command does about several processes before it trains."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from packtrain.config import TrainingOptions
from packtrain.errors import UsageError
from packtrain.parallel.ranks import Ranks


def launch_if_asked(method: str, given: Mapping[str, Any], settings: TrainingOptions) -> dict[str, float | None] | None:
    """Runs the job in new processes and returns its last step's metrics. None if this process is to train."""
    if settings.nproc == 1 or "WORLD_SIZE" in os.environ:
        return None
    raise UsageError(f"Start {method} under torchrun to use several processes.")


@contextmanager
def first_on_each_node(ranks: Ranks) -> Iterator[None]:
    """A node's first rank runs the body before its others, which then find what it left in the cache."""
    if int(os.environ.get("LOCAL_RANK", "0")) > 0:
        with ranks.together():
            pass
        with ranks.together():
            yield
    else:
        with ranks.together():
            yield
        with ranks.together():
            pass
