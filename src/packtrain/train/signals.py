"""Turns Ctrl-C, SIGTERM and a closed terminal into a request that the loop honours between steps."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Self


class StopRequest:
    def __init__(self, *, announce: bool) -> None:
        self._announce = announce
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        if self.signal_number is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        if self._announce:
            with suppress(OSError):  # not `print`: the signal may have arrived inside one
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
