"""Lets all ranks stop at the same point when some run out of memory, so that they can repeat the work or save."""

from collections.abc import Iterator
from contextlib import contextmanager

from packtrain.batch import Batch
from packtrain.distributed.mesh import Ranks, Shortage
from packtrain.engine.micro_batches import Packed
from packtrain.errors import first_line
from packtrain.models.trainable import TrainableModel
from packtrain.planner.oom_report import is_out_of_memory


def communicates_in_blocks(model: TrainableModel, ranks: Ranks) -> bool:
    """Whether a rank cannot make a pass's collectives without computing it. Nor can it then replay CUDA graphs."""
    is_under_fsdp = ranks.shards.device_mesh is not None and not model.capabilities.model_parallel
    return is_under_fsdp or ranks.tensor.size > 1 or ranks.stages.size > 1


@contextmanager
def as_shortage(ranks: Ranks) -> Iterator[None]:
    """Has an enclosing `Ranks.together` raise it on all ranks if this one runs out. The body must owe no collective."""
    try:
        yield
    except RuntimeError as error:
        if ranks.size > 1 and is_out_of_memory(error):
            raise Shortage(first_line(error)) from error
        raise


@contextmanager
def passes_over(packed: Packed, model: TrainableModel, ranks: Ranks, *, trains: bool) -> Iterator[Iterator[Batch]]:
    """Yields the micro-batches, for one pass each. A rank that runs out of memory skips through the rest."""
    left = packed.size

    def batches() -> Iterator[Batch]:
        nonlocal left
        for batch in packed.take():
            yield batch
            model.exchange.end_pass()
            left -= 1

    if communicates_in_blocks(model, ranks):
        yield packed.take()
        return
    try:
        with as_shortage(ranks):
            yield batches()
    except Shortage:
        for _ in range(left):
            model.exchange.skip_pass(trains=trains)
        ranks.any(True)
        raise
    if ranks.any(False):
        raise Shortage("Another rank ran out of memory.")
