"""The launcher's side of `--nproc`: it starts torchrun, hands each rank the job, and turns their exits into one result.

Each rank holds a socket to the launcher and exits when that closes, so no rank outlives the launcher. torchrun and the
ranks have sessions of their own, so a terminal's signals reach the ranks only through the launcher, once each.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import torch

from packtrain.console.terminal import restore_cursor
from packtrain.data.workers import usable_cores
from packtrain.errors import Interrupted, TrainingError
from packtrain.launch.restarts import LAUNCHERS_NOTES, Note, Restart
from packtrain.launch.signals import handling_stop_signals

Metrics = dict[str, float | None]

_SECONDS_TO_OBEY = 2  # after a second Ctrl-C, which a rank that waits in a collective does not notice


class _Rank(NamedTuple):
    number: int
    pid: int


def run_ranks(method: str, given: bytes, size: int) -> Metrics:
    """Trains on `size` ranks. The pickled options, `given`, may hold secrets, so they travel only by socket."""
    notes: list[Note] = []
    while True:
        try:
            return _attempt(method, given, size, notes)
        except Restart as restart:
            notes.append(restart.note)


def _attempt(method: str, given: bytes, size: int, notes: list[Note]) -> Metrics:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="packtrain-")))  # with mode 0700
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(str(folder / "socket"))
        except OSError as error:
            raise TrainingError(f"No socket can be made in {folder.parent}: {error}. Set TMPDIR to /tmp.") from None
        listener.listen()
        job = _Job((method, logging.getLogger("packtrain").getEffectiveLevel(), given), size)
        stack.enter_context(handling_stop_signals(job.forward_signal))
        output, relay_output = stack.enter_context(_rank_output(folder))
        agent = subprocess.Popen(
            [sys.executable, "-m", "packtrain.launch.agent", str(size), folder, str(os.getpid())],
            stdout=output,
            stderr=output,
            env=_environment(size) | {LAUNCHERS_NOTES: json.dumps(notes)},
            start_new_session=True,
        )
        try:
            has_ended = False
            while not (has_ended or job.is_over):
                has_ended = agent.poll() is not None  # one more round then receives what the ranks sent last
                job.listen(listener)
                relay_output()
        finally:
            listener.close()
            job.disconnect()
            agent.wait()
        exits = folder / "exits.json"
        return job.result(dict(json.loads(exits.read_text())) if exits.exists() else {}, agent.returncode)


def _environment(size: int) -> dict[str, str]:
    threads = max(min(torch.get_num_threads(), usable_cores()) // size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), "NCCL_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    imports = {"PYTHONPATH": os.pathsep.join(each or "." for each in sys.path), "PYTHONSAFEPATH": "1"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}  # torchrun's options
    return defaults | inherited | imports | {"GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def _rank_output(folder: Path) -> Iterator[tuple[int, Callable[[], object]]]:
    """Yields the descriptor that the ranks write to, and a function that relays their text to our standard error.

    A notebook's standard error has no descriptor, so there the text goes through a file.
    """
    if sys.stderr is sys.__stderr__:
        yield 2, lambda: None
        return
    with (folder / "output").open("a") as written, (folder / "output").open(errors="replace") as unread:

        def relay() -> None:
            if text := unread.read():
                print(text, end="", file=sys.stderr, flush=True)

        try:
            yield written.fileno(), relay
        finally:
            relay()


class _Job:
    """The ranks of one attempt. Each is sent `order` (method, log level, options), and returns metrics or an error."""

    def __init__(self, order: tuple[str, int, bytes], size: int) -> None:
        self._order = order
        self._size = size
        self._connections: dict[Connection, _Rank] = {}
        self._started: set[int] = set()
        self._metrics: dict[int, Metrics] = {}
        self._failure: BaseException | None = None
        self._lost: list[int] = []  # the ranks that disconnected without a result
        self._signal: int | None = None
        self._deadline = float("inf")
        self._saving: set[int] = set()  # the ranks that are writing a checkpoint in the background
        self._interrupts = 0  # the Ctrl-Cs after the first signal

    @property
    def is_over(self) -> bool:
        return self._failure is not None or bool(self._lost) or self._is_overdue

    @property
    def _is_overdue(self) -> bool:
        waits_for_save = bool(self._saving) and self._interrupts == 1  # as one process does, until one more Ctrl-C
        return time.monotonic() > self._deadline and not waits_for_save

    def forward_signal(self, number: int, _: object) -> None:
        if len(self._started) < self._size:  # they have nothing to save
            self._deadline = 0
        elif self._signal is not None and number == signal.SIGINT:
            self._interrupts += 1
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_OBEY)
        self._signal = number
        for rank in self._connections.values():
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def listen(self, listener: socket.socket) -> None:
        for ready in wait([listener, *self._connections], timeout=0.1):
            if isinstance(ready, Connection):
                self._receive(ready)
            else:
                connection = Connection(listener.accept()[0].detach())
                with suppress(OSError, EOFError):  # torchrun reports a rank that dies this early
                    rank = self._connections[connection] = _Rank(*connection.recv())
                    self._started.add(rank.number)
                    connection.send(self._order)

    def _receive(self, connection: Connection) -> None:
        rank = self._connections[connection].number
        try:
            outcome = connection.recv()
        except (OSError, EOFError):
            if rank not in self._metrics:
                self._lost.append(rank)
            del self._connections[connection]
            connection.close()
            return
        if outcome is True:
            self._saving.add(rank)
        elif outcome is False:
            self._saving.discard(rank)
            if self._interrupts == 1:  # time to say which step is saved
                self._deadline = time.monotonic() + _SECONDS_TO_OBEY
        elif isinstance(outcome, BaseException):
            self._failure = outcome
        else:
            self._metrics[rank] = outcome

    def disconnect(self) -> None:
        while self._connections:
            connection, rank = self._connections.popitem()
            with connection, suppress(ProcessLookupError):
                if rank.number not in self._metrics:  # one that is stuck would not notice the closed socket
                    os.kill(rank.pid, signal.SIGKILL)

    def result(self, exits: dict[int, int], agent_status: int) -> Metrics:
        """Rank 0's metrics, or the job's error. `exits` has the failed ranks' exit codes, the earliest first."""
        if len(self._metrics) == self._size:
            return self._metrics[0]
        restore_cursor()
        suspects = [rank for rank in list(exits)[:1] if rank not in self._started] or self._lost
        killed = [rank for rank in suspects if exits.get(rank, 0) < 0]
        if isinstance(self._failure, Restart) and self._signal is not None:
            raise Interrupted("Nothing more was saved.", self._signal)
        if self._failure is not None and not killed:
            raise self._failure
        if self._signal is not None and (self._is_overdue or any(exits[rank] == -self._signal for rank in killed)):
            raise Interrupted("Nothing more was saved.", self._signal)
        resume = "Add --resume to continue from the last checkpoint."
        if killed:
            number = -exits[killed[0]]
            name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
            hint = ", which is how the system ends a process when memory runs out" if name == "SIGKILL" else ""
            raise TrainingError(f"Rank {killed[0]} was killed by {name}{hint}. {resume}")
        if suspects:
            raise TrainingError(f"Rank {suspects[0]} ended early, with status {exits.get(suspects[0], 0)}. {resume}")
        raise TrainingError(f"torchrun ended before its ranks, with status {agent_status}. {resume}")
