"""A function over a stream of tasks, on several cores, in order and in bounded memory.

Workers are forked. So they start at once, and a user's script needs no `if __name__ == "__main__"`.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from packtrain.errors import TrainingError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_function: Callable[[Any], Any]  # set in each worker


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(function: Callable[[_Task], _Result], tasks: Iterator[_Task], processes: int) -> Iterator[_Result]:
    """Yields `function(task)` for each task. The first runs in this process, so workers inherit its caches."""
    yield from map(function, islice(tasks, 1))
    first = list(islice(tasks, processes))
    if len(first) < 2 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from map(function, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[Future[_Result]] = deque()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_call, task))
            if len(pending) > 3 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise TrainingError(
            "A tokenising process was killed, most likely for memory. Lower --dataset-num-proc."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    gc.freeze()  # a collection would walk, and so copy, all of the parent's objects
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """Exits when the parent dies, so that a killed job's worker does not keep holding the cache's lock."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _call(task: Any) -> Any:
    return _function(task)
