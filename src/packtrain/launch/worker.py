"""A rank under `--nproc`. It gets its job from the launcher's socket, answers there, and exits if that closes."""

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

from packtrain.console.terminal import logging_to_terminal, quiet_libraries
from packtrain.credentials import redacted
from packtrain.errors import UsageError, first_line
from packtrain.launch.signals import save_listeners
from packtrain.rank_info import rank_info
from packtrain.wording import naming_flags


def _work(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts; Python's handler waits for collectives
    try:
        launcher = Client(str(folder / "socket"))
        launcher.send((rank_info().rank, os.getpid()))
        method, log_level, given = launcher.recv()
    except (OSError, EOFError):  # the launcher has gone
        raise SystemExit(1) from None
    threading.Thread(target=_exit_when_closed, args=(launcher,), daemon=True).start()
    save_listeners.append(launcher.send)
    quiet_libraries()
    from packtrain.launch.failures import reported_once  # imports torch, so only once the socket is watched

    def report(error: BaseException) -> int:
        launcher.send(_portable(error))
        return 1

    with logging_to_terminal(log_level), naming_flags(), reported_once(report):  # the launcher words errors anew
        metrics = getattr(import_module("packtrain"), method)(**_unpickled(given))
    launcher.send(metrics)


def _exit_when_closed(launcher: Connection) -> None:
    with suppress(OSError):
        launcher.poll(None)
    os._exit(1)


def _unpickled(given: bytes) -> dict[str, Any]:
    try:
        options: dict[str, Any] = pickle.loads(given)
    except (AttributeError, ImportError) as error:
        raise UsageError(
            f"The data needs code that the new processes of nproc cannot import: {first_line(error)}. Give a list of "
            "plain dicts, a datasets.Dataset or a file."
        ) from None
    return options


def _portable(error: BaseException) -> BaseException:
    """A copy that can be pickled, with the traceback as a note. A library's own exception may become a RuntimeError."""
    frames = redacted("".join(traceback.format_exception(error)).rstrip())
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = [frames]
    return copy


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
