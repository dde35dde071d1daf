"""The launcher's side of `--nproc`: it starts torchrun, hands each rank the job, and turns their ends into one result.

Each rank holds a line to the launcher and exits when that closes, so none outlives it. torchrun and the ranks have
sessions of their own, so a terminal's signals reach the ranks only through the launcher, once each.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, NamedTuple, Self

import torch

from packtrain.data.workers import usable_cores
from packtrain.errors import Interrupted, TrainingError
from packtrain.parallel.restarts import LAUNCHERS_NOTES, Note, Restart
from packtrain.terminal import restore_cursor

Metrics = dict[str, float | None]

_SECONDS_TO_OBEY = 2  # a second Ctrl-C; a rank that waits in a collective does not notice it


class _Rank(NamedTuple):
    number: int
    pid: int


def run_ranks(method: str, given: bytes, size: int) -> Metrics:
    """`given` are the pickled options. They may hold secrets, so they reach neither a command line nor a file."""
    notes: list[Note] = []
    while True:
        try:
            return _attempt(method, given, size, notes)
        except Restart as restart:
            notes.append(restart.note)


def _attempt(method: str, given: bytes, size: int, notes: list[Note]) -> Metrics:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="packtrain-")))  # only its owner's
        listener = stack.enter_context(_listening(folder))
        job = _Job((method, logging.getLogger("packtrain").getEffectiveLevel(), given), size)
        stack.enter_context(_handling_signals(job.pass_on))
        output = stack.enter_context(_Output(folder))
        agent = subprocess.Popen(
            [sys.executable, "-m", "packtrain.parallel.agent", str(size), folder, str(os.getpid())],
            stdout=output.descriptor,
            stderr=output.descriptor,
            env=_environment(size) | {LAUNCHERS_NOTES: json.dumps(notes)},
            start_new_session=True,
        )
        try:
            has_ended = False
            while not (has_ended or job.is_over):
                has_ended = agent.poll() is not None  # then one more round hears what the ranks sent last
                job.listen(listener)
                output.relay()
        finally:
            listener.close()
            job.hang_up()
            agent.wait()
        exits = folder / "exits.json"
        return job.result(dict(json.loads(exits.read_text())) if exits.exists() else {}, agent.returncode)


def _environment(size: int) -> dict[str, str]:
    threads = max(min(torch.get_num_threads(), usable_cores()) // size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), "NCCL_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    imports = {"PYTHONPATH": os.pathsep.join(each or "." for each in sys.path), "PYTHONSAFEPATH": "1"}  # as here
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}  # torchrun's options
    return defaults | inherited | imports | {"GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def _listening(folder: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(folder / "socket"))
        except OSError as error:
            raise TrainingError(f"No socket can be made in {folder.parent}: {error}. Set TMPDIR to /tmp.") from None
        listener.listen()
        yield listener


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


class _Output:
    """The ranks write to our standard error. A notebook's is no file, so there they write to one that is copied."""

    def __init__(self, folder: Path) -> None:
        self.descriptor = 2
        self._file: IO[str] | None = None
        if sys.stderr is not sys.__stderr__:
            self.descriptor = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            self._file = (folder / "output").open(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self.relay()
            self._file.close()
            os.close(self.descriptor)

    def relay(self) -> None:
        if self._file and (text := self._file.read()):
            print(text, end="", file=sys.stderr, flush=True)


class _Job:
    def __init__(self, order: tuple[str, int, bytes], size: int) -> None:
        self._order, self._size = order, size
        self._lines: dict[Connection, _Rank] = {}
        self._started: set[int] = set()
        self._metrics: dict[int, Metrics] = {}
        self._failure: BaseException | None = None
        self._lost: list[int] = []  # the ranks that went without a word
        self._signal: int | None = None
        self._deadline = float("inf")

    @property
    def is_over(self) -> bool:
        return self._failure is not None or bool(self._lost) or self._is_overdue

    @property
    def _is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def pass_on(self, number: int, _: object) -> None:
        if len(self._started) < self._size:  # they have nothing to save
            self._deadline = 0
        elif self._signal is not None and number == signal.SIGINT:
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_OBEY)
        self._signal = number
        for rank in self._lines.values():
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def listen(self, listener: socket.socket) -> None:
        for ready in wait([listener, *self._lines], timeout=0.1):
            if isinstance(ready, Connection):
                self._hear(ready)
            else:
                line = Connection(listener.accept()[0].detach())
                with suppress(OSError, EOFError):  # torchrun reports a rank that dies this early
                    rank = self._lines[line] = _Rank(*line.recv())
                    self._started.add(rank.number)
                    line.send(self._order)

    def _hear(self, line: Connection) -> None:
        rank = self._lines[line].number
        try:
            outcome = line.recv()
        except (OSError, EOFError):
            if rank not in self._metrics:
                self._lost.append(rank)
            del self._lines[line]
            line.close()
            return
        if isinstance(outcome, BaseException):
            self._failure = outcome
        else:
            self._metrics[rank] = outcome

    def hang_up(self) -> None:
        while self._lines:
            line, rank = self._lines.popitem()
            with line, suppress(ProcessLookupError):
                if rank.number not in self._metrics:  # one that is stuck would not notice the line
                    os.kill(rank.pid, signal.SIGKILL)

    def result(self, exits: dict[int, int], agent_status: int) -> Metrics:
        """`exits` has the status of each rank that failed, the earliest first; a signal's is negative."""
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
