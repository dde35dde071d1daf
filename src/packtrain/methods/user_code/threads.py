"""Runs the user's functions with time limits. Their errors become values, since even `exit()` must not end a run."""

import asyncio
import inspect
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from packtrain.errors import TimedOut

_SECONDS_TO_END = 5
_WAKE_UP = signal.SIGVTALRM  # SIGALRM is left to the user's code, which often has its own alarms
# What `signal`, asyncio and SQLite say to code that was written for the main thread.
_WRONG_THREAD = (
    "signal only works in main thread",
    "no current event loop in thread",
    "only be used in that same thread",
)


class Worker:
    """Runs functions in order on one thread. That is a daemon, so a function that hangs cannot block the exit."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[tuple[Callable[[], object], Future[object]] | None]()
        self.is_started = False

    def submit(self, function: Callable[[], object]) -> Future[object]:
        if not self.is_started:
            self.is_started = True
            threading.Thread(target=self._run, name="packtrain worker", daemon=True).start()
        self._jobs.put((function, future := Future[object]()))
        return future

    def close(self) -> None:
        """The thread ends after the functions that it already has."""
        self._jobs.put(None)

    def _run(self) -> None:
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_result(error)


def in_a_thread(function: Callable[[], object]) -> Future[object]:
    worker = Worker()
    future = worker.submit(function)
    worker.close()
    return future


class BackgroundLoop:
    """Runs all async functions. It outlives a step, so clients stay connected, and it works in a notebook too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def started(self, returned: object) -> object:
        """What a function returned, or if that is awaitable, a future of its outcome."""

        async def outcome(work: Awaitable[object]) -> object:
            try:
                return await work
            except BaseException as error:
                return error

        if not inspect.isawaitable(returned):
            return returned
        with self._lock:
            self._running = self._running or _new_loop()
            return asyncio.run_coroutine_threadsafe(outcome(returned), self._running[0])

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running:
            loop, thread = running
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_SECONDS_TO_END)


class _Job(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.is_over = threading.Event()  # it has finished, or nothing waits for it any more
        self.add_done_callback(lambda _: self.is_over.set())

    def cancel(self) -> bool:
        self.is_over.set()
        return super().cancel()


class _DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. It has as many places as the usual one, whose threads would block the exit.

    A function that has run out of time gives up its place, or a few that hang would block all later ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self._places = threading.Semaphore(min(32, (os.cpu_count() or 1) + 4))

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        def run() -> None:
            try:
                job.set_result(function(*arguments, **keywords))
            except BaseException as error:
                job.set_exception(error)

        def hold_a_place() -> None:
            with self._places:
                if job.set_running_or_notify_cancel():
                    in_a_thread(run)
                    job.is_over.wait()

        job = _Job()
        in_a_thread(hold_a_place)
        return job


def _new_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> None:
        with runner:  # it cancels what is left
            loop.run_forever()

    thread = threading.Thread(target=run, name="packtrain event loop", daemon=True)
    thread.start()
    return loop, thread


class Pending:
    """A call that has begun. `result` is its outcome, or a future of that, or of another future."""

    def __init__(self, result: object, seconds: float) -> None:
        self._result = result
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def outcome(self) -> object:
        """Waits for the value or the error, which is `TimedOut` once the time is up."""
        while isinstance(future := self._result, Future):
            try:
                self._result = future.result(max(self._deadline - time.monotonic(), 0))
            except (TimeoutError, CancelledError):
                future.cancel()
                self._result = TimedOut(self._seconds)
        return self._result

    def cancel(self) -> None:
        if isinstance(self._result, Future):
            self._result.cancel()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def asks_for_main_thread(outcome: object) -> bool:
    """Whether a call failed for being on another thread. A tool may also catch that error, and return it."""
    said = outcome.get("error") if isinstance(outcome, dict) else outcome
    if isinstance(said, BaseException):
        said = "".join(traceback.format_exception(said, limit=0))  # with its causes
    return isinstance(said, str) and any(sign in said for sign in _WRONG_THREAD)


def call_here(function: Callable[[], object], seconds: float) -> object:
    """The function's value or error. It runs on the main thread if this is that one, where a signal can interrupt it.

    Many graders work only there, since they set alarms of their own.
    """
    if not is_main_thread():
        return Pending(in_a_thread(function), seconds).outcome()
    is_running = True
    is_done = threading.Event()
    deadline = time.monotonic() + seconds

    def interrupt(*_: object) -> None:
        if is_running and time.monotonic() >= deadline:
            raise TimedOut(seconds)

    def watch(thread: int) -> None:
        wait = seconds
        while not is_done.wait(wait):
            signal.pthread_kill(thread, _WAKE_UP)
            wait = 1  # a bare `except` may swallow it

    previous = signal.signal(_WAKE_UP, interrupt)
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    try:
        try:
            watcher.start()
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)  # a regular expression keeps the GIL from the watcher
            return function()
        finally:
            is_running = False
    except (Exception, SystemExit, TimedOut) as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        is_done.set()
        watcher.join()
        signal.signal(_WAKE_UP, previous)
