"""Handles the signals that ask a job to stop: Ctrl-C, SIGTERM and a closed terminal."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

save_listeners: list[Callable[[bool], object]] = []  # told whether a checkpoint is being written in the background


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def saving_in_background() -> Iterator[None]:
    """Keeps the launcher of `--nproc` from ending this rank at a second Ctrl-C."""

    def tell(is_saving: bool) -> None:
        for listener in save_listeners:
            with suppress(OSError):  # the launcher has gone
                listener(is_saving)

    tell(True)
    try:
        yield
    finally:
        tell(False)


class StopRequest(ExitStack):
    """While entered, turns a stop signal into a request that the training loop honours between steps."""

    def __init__(self, *, announce: bool) -> None:
        super().__init__()
        self._announce = announce
        self.signal_number: int | None = None

    def __enter__(self) -> Self:
        self.enter_context(handling_stop_signals(self._handle))
        return self

    def _handle(self, number: int, _: object) -> None:
        if self.signal_number is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        if self._announce:
            with suppress(OSError):  # not `print`: the signal may have arrived inside one
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
