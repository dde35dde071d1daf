"""Starts the ranks of `--nproc`, once it is clear that each of them can read the job's inputs."""

import logging
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from packtrain.config.base import CODE_OPTIONS, flag, listed
from packtrain.config.training import TrainingOptions
from packtrain.data.readers.inputs import inputs_in, is_pipe
from packtrain.distributed.mesh import Ranks
from packtrain.errors import TrainingError, UsageError, first_line, quoted
from packtrain.launch.failures import rank_name
from packtrain.launch.joining import check_gpu_count, mesh_for
from packtrain.launch.supervising import Metrics, run_ranks
from packtrain.rank_info import is_under_torchrun, rank_info

logger = logging.getLogger(__name__)


def launch_if_asked(method: str, given: Mapping[str, Any], settings: TrainingOptions) -> Metrics | None:
    """Runs the job in new processes and returns its last step's metrics. None if this process is to train."""
    if is_under_torchrun():
        here = rank_info()
        if "nproc" in given and settings.nproc != here.node_size and here.rank == 0:
            logger.warning("--nproc %d is ignored, since torchrun started %d.", settings.nproc, here.node_size)
        if here.size > 1:
            _refuse_pipes(settings)
        return None
    if settings.nproc == 1:
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise UsageError(
                "WORLD_SIZE says that this is one of several processes, but torchrun did not start it. Start it with "
                f"`torchrun -m packtrain {method}`, or unset WORLD_SIZE to train alone."
            )
        return None
    check_gpu_count(
        settings.nproc, f"--nproc {settings.nproc}" + ("" if "nproc" in given else ", as the run stores it,")
    )
    mesh_for(settings, settings.nproc, settings.nproc)
    _refuse_pipes(settings)
    return run_ranks(method, _pickled(given), settings.nproc)


def _refuse_pipes(settings: TrainingOptions) -> None:
    for key in ("data", "eval_data", "chat_template", "add_tokens"):
        for each in inputs_in(getattr(settings, key)):
            if is_pipe(each):
                raise UsageError(f"{flag(key)} {each} is a pipe, and every rank must read it. Write it to a file.")


def _pickled(given: Mapping[str, Any]) -> bytes:
    remedy = "Give a list of plain dicts, a datasets.Dataset or a file"
    for key in ("data", "eval_data"):
        if any(isinstance(each, Iterator) for each in inputs_in(given.get(key))):
            raise UsageError(f"{key} is an iterator, which gives its rows once, and every rank must read it. {remedy}.")
    for key in (*CODE_OPTIONS, "callback"):
        for code in listed(given.get(key) or ()):
            if not isinstance(code, str) and not _can_be_imported(code):
                by_name = "" if key == "callback" else "give it as file.py:name, "
                raise UsageError(
                    f"The processes of nproc cannot import the {key} {quoted(code)}. Put it in a module of its own, "
                    f"{by_name}or start this script with torchrun."
                )
    try:
        return pickle.dumps(dict(given))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(f"The data cannot be sent to the processes of nproc: {first_line(error)}. {remedy}.") from None


def _can_be_imported(function: object) -> bool:
    try:
        return b"__main__" not in pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


@contextmanager
def first_on_each_node(ranks: Ranks) -> Iterator[None]:
    """A node's first rank runs the body before its others, which then find what it left in the cache.

    The body may take days, and must not involve other ranks. An expected error of any rank is raised on all.
    """
    if ranks.size == 1:
        yield
        return
    goes_first = rank_info().local_rank == 0
    if not goes_first:
        _end_turn(ranks, took_it=False)
    try:
        yield
    except (OSError, UsageError, TrainingError) as error:
        _end_turn(ranks, took_it=True, error=error)
    _end_turn(ranks, took_it=True)
    if goes_first:
        _end_turn(ranks, took_it=False)


def _end_turn(ranks: Ranks, *, took_it: bool, error: Exception | None = None) -> None:
    """A barrier that raises the first error of any rank. It names that rank, unless all in the turn had the error."""
    kind = next((kind for kind in (UsageError, TrainingError, OSError) if isinstance(error, kind)), None)
    turns = [each for each in ranks.gather((rank_name(), kind, str(error)) if took_it else None) if each]
    for name, failed_with, message in turns:
        if failed_with:
            is_common = all(other[1:] == (failed_with, message) for other in turns)
            raise failed_with(message if is_common else f"{name}: {message}") from error
