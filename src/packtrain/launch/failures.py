"""However many ranks fail, a job ends with one report, and at once.

The ranks choose who reports through torchrun's store, which works even while some are stuck in a collective. The first
rank to fail waits a moment to see whether all fail alike, and stays alive so that its exit does not fail the others.
"""

import hashlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from torch import OutOfMemoryError, distributed

from packtrain.console.terminal import restore_cursor, silence
from packtrain.errors import Interrupted, TrainingError, UsageError, first_line
from packtrain.launch.restarts import store_of_this_attempt
from packtrain.rank_info import rank_info

Report = Callable[[BaseException], int]  # tells the user, and returns the exit status

_ALL = -1
_POLL_SECONDS = 0.2
_SECONDS_TO_LEAVE = 3 * _POLL_SECONDS  # all ranks must see the status before the store goes
_SECONDS_TO_FAIL_ALIKE = 3
_SECONDS_TO_STOP = 30  # after a save, a rank may still be tidying up
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def rank_name() -> str:
    here = rank_info()
    return f"Rank {here.rank}" + (f" on {socket.gethostname()}" if here.node_size < here.size else "")


def _naming_this_rank(error: BaseException) -> BaseException:
    if isinstance(error, UsageError | TrainingError | OutOfMemoryError):
        error.args = (f"{rank_name()}: {error}",)
    else:
        error.add_note(f"{rank_name()} failed with this error.")
    return error


@contextmanager
def reported_once(report: Report) -> Iterator[None]:
    """If the body fails on any rank, one calls `report`, and all exit with its status. Only for our own processes."""
    ending = _Ending(report)
    watcher = threading.Thread(target=ending.watch, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        ending.fail(error)
    ending.is_done.set()
    watcher.join()


@contextmanager
def slow_to_miss_a_peer() -> Iterator[None]:
    """Delays the error of a lost peer. The ranks of an ending job exit one by one, which the last must not report."""
    try:
        yield
    except RuntimeError as error:
        if _is_lost_peer(error):
            time.sleep(2 * _SECONDS_TO_LEAVE)
        raise


class _Ending:
    """Ends this rank: by `fail` if it fails itself, or from the thread of `watch` once another has reported."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._rank_info = rank_info()
        self.is_done = threading.Event()
        self._leaving = threading.Lock()  # never released: of the two threads, one ends the process
        try:
            self._store = distributed.PrefixStore("ending", store_of_this_attempt())  # type: ignore[attr-defined]
        except ValueError as error:
            raise UsageError(f"{first_line(error)}. Start the ranks with torchrun.") from None

    def watch(self) -> None:
        try:
            while not self.is_done.wait(_POLL_SECONDS):
                if self._store.check(["status"]):
                    self._leave(int(self._store.get("status")))
        except RuntimeError:
            if not self.is_done.wait(_SECONDS_TO_FAIL_ALIKE):  # the store's host may only have finished first
                self._leave_alone(TrainingError(f"{rank_name()} lost contact with torchrun. Start the job again."))

    def fail(self, error: BaseException) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM):  # torchrun ends a node's ranks as soon as one has gone
            signal.signal(number, signal.SIG_IGN)
        if _is_lost_peer(error):
            error = TrainingError(
                "Another rank was killed, or its node cannot be reached; torchrun's log on that node says which. Add "
                "--resume to continue from the last checkpoint."
            )
        with suppress(RuntimeError):  # the store has gone with its node
            reporter = self._reporter(error)
            if reporter == self._rank_info.rank or (reporter == _ALL and self._rank_info.rank == 0):
                is_own = reporter != _ALL and not isinstance(error, KeyboardInterrupt)
                status = self._report(_naming_this_rank(error) if is_own else error)
                with suppress(RuntimeError):
                    self._store.set("status", str(status))
                self._leave(status)
            if _within(_SECONDS_TO_STOP, lambda: self._store.check(["status"])):
                self._leave(int(self._store.get("status")))
        self._leave_alone(error)

    def _reporter(self, error: BaseException) -> int | None:
        """The rank whose failure came first, or `_ALL`. None if that rank died before it could say."""
        store, size = self._store, self._rank_info.size
        alike = hashlib.sha256(repr(error).encode(errors="replace")).hexdigest()
        store.add(alike, 1)
        if store.add("failed", 1) == 1:
            patience = _SECONDS_TO_STOP if isinstance(error, Interrupted) else _SECONDS_TO_FAIL_ALIKE
            _within(patience, lambda: store.add("failed", 0) == size)
            store.set("reporter", str(_ALL if store.add(alike, 0) == size else self._rank_info.rank))
        return int(store.get("reporter")) if _within(2 * _SECONDS_TO_STOP, lambda: store.check(["reporter"])) else None

    def _leave(self, status: int) -> NoReturn:
        self._leaving.acquire()
        restore_cursor()
        silence(2)  # whatever else fails here now is a consequence
        time.sleep(_SECONDS_TO_LEAVE)
        os._exit(status)  # a normal exit would wait for threads and collectives

    def _leave_alone(self, error: BaseException) -> NoReturn:
        self._leaving.acquire()
        restore_cursor()
        os._exit(self._report(error))


def _is_lost_peer(error: BaseException) -> bool:
    is_from_torch = type(error) is RuntimeError or isinstance(error, distributed.DistError)
    return is_from_torch and any(sign in str(error) for sign in _LOST_PEER)


def _within(seconds: float, has_happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (answer := has_happened()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 4)
    return answer
