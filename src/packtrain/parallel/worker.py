"""A rank under `--nproc`. A line to the launcher brings its job and takes its outcome. It ends with the line."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted
from packtrain.errors import UsageError, first_line
from packtrain.models.auto_classes import import_without_generation
from packtrain.seat import seat
from packtrain.terminal import logging_to_terminal, quiet_libraries


def _work(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts; Python's handler waits for collectives
    try:
        line = Client(str(folder / "socket"))
        line.send((seat().rank, os.getpid()))
        method, log_level, given = line.recv()
    except (OSError, EOFError):  # the launcher has gone
        raise SystemExit(1) from None
    threading.Thread(target=_end_with, args=(line,), daemon=True).start()
    quiet_libraries()
    from packtrain.parallel.failures import reported_once  # it imports torch, and the line is watched by now

    def report(error: BaseException) -> int:
        line.send(_portable(error))
        return 1

    with logging_to_terminal(log_level), reported_once(report):
        import_without_generation()
        metrics = getattr(import_module("packtrain"), method)(**_unpacked(given))
    line.send(metrics)


def _end_with(line: Connection) -> None:
    with suppress(OSError):
        line.poll(None)
    os._exit(1)


def _unpacked(given: bytes) -> dict[str, Any]:
    try:
        options: dict[str, Any] = pickle.loads(given)
    except (AttributeError, ImportError) as error:
        raise UsageError(
            f"The data needs code that the new processes of nproc cannot import: {first_line(error)}. Give a list of "
            "plain dicts, a datasets.Dataset or a file."
        ) from None
    return options


def _portable(error: BaseException) -> BaseException:
    """Pickling drops the traceback, and a library's own exception may not survive it."""
    frames = redacted("".join(traceback.format_exception(error)).rstrip())
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = [frames]
    return copy


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
