"""Runs while Python starts, and passes a packtrain process's work to the fork server of `warm.py`, if one is serving.

The process stays as a stand-in: its starter can wait for it and signal it, and it ends as the fork does.
"""

import os
import pickle
import signal
import socket
import sys

SERVER = "PACKTRAIN_TEST_FORK_SERVER"
AGENT = "packtrain.launch.agent"
MODULES = ("packtrain", AGENT, "packtrain.launch.worker")


def start(prelude):
    """Runs the code `prelude` in whichever process does the work. Returns only if that is this one."""
    arguments = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
    if SERVER in os.environ and arguments[:1] == ["-m"] and arguments[1] in MODULES:
        if arguments[1] == AGENT:  # it takes any parent but the launcher for a sign that the launcher was killed
            prelude = f"import os; os.getppid = lambda: {os.getppid()}\n{prelude}"
        _exit_with(_status_of_fork(arguments[1:], prelude))
    exec(prelude, {})


def _status_of_fork(arguments, prelude):
    line = socket.socket(socket.AF_UNIX)
    line.connect(os.environ[SERVER])
    socket.send_fds(line, [b"\0"], [0, 1, 2])
    place = {"environment": dict(os.environ), "folder": os.getcwd(), "import_path": sys.path}  # noqa: PTH109
    line.sendall(pickle.dumps({"arguments": arguments, "prelude": prelude, **place}))
    line.recv(1)  # the server has read the command, and takes each further byte for a signal
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: line.send(bytes([number])))
    return int(line.recv(8))


def _exit_with(status):
    if status < 0:  # the fork was killed by this signal
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)
