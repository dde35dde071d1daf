"""A socket in the file system that only its owner can use."""

import os
import socket
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from packtrain.errors import UsageError

_LONGEST_PATH = 107  # bytes, in `sockaddr_un`
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

_open: WeakSet[socket.socket] = WeakSet()


def _close_in_child() -> None:
    """Closes a forked worker's copies of the sockets, which would hide its parent's death from the other side."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)


def socket_path(given: str | os.PathLike[str]) -> Path:
    if sys.platform != "linux":
        raise UsageError("Weights can be shared only on Linux. Load a checkpoint instead.")
    path = Path(given).expanduser().absolute()
    if len(os.fsencode(path)) > _LONGEST_PATH or "\0" in str(path):
        raise UsageError(f"{path} cannot name a socket. Choose a path of at most {_LONGEST_PATH} bytes.")
    return path


def check_free(path: Path) -> None:
    """Refuses a path that cannot take the socket. A socket that nobody serves is free: a killed run left it."""
    place = f"--share-weights {path}"
    try:
        if not path.parent.is_dir():
            raise UsageError(f"{place}: there is no folder {path.parent}. Create it, or choose another path.")
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise UsageError(f"{place}: you cannot write to {path.parent}. Choose another folder.")
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise UsageError(f"{place} exists, and is not a socket. Choose another path.")
        with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):  # its queue is full
            probe.setblocking(False)
            probe.connect(str(path))
    except (FileNotFoundError, ConnectionRefusedError):
        return
    except OSError as error:
        raise UsageError(f"{place}: {error.strerror}. Choose another path.") from error
    raise UsageError(f"{place} is being served by a running job. Stop that, or choose another path.")


def listen(path: Path) -> socket.socket:
    check_free(path)
    _open.add(listener := socket.socket(socket.AF_UNIX))
    try:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            os.fchmod(listener.fileno(), 0o600)  # Linux creates the file with this mode; the umask is all threads'
        listener.bind(str(path))
        path.chmod(0o600)  # for sandboxes that do not; nobody can connect yet
        listener.listen()
    except OSError as error:
        listener.close()
        raise UsageError(f"--share-weights {path}: {error.strerror}. Choose a path on a local disk.") from error
    return listener


def accept(listener: socket.socket) -> socket.socket:
    connection, _ = listener.accept()
    _open.add(connection)
    return connection


def connect(path: Path) -> socket.socket | None:
    """Returns None if nobody serves the path."""
    _open.add(connection := socket.socket(socket.AF_UNIX))
    connection.settimeout(None)  # whatever the process's default: a step may take any time
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise UsageError(f"{path}: {error.strerror}. Give the socket of a trainer that you started.") from error
    if not is_own(connection):
        connection.close()
        raise UsageError(f"{path} is served by another user. Give the socket of a trainer that you started.")
    return connection


def is_own(connection: socket.socket) -> bool:
    """Whether the other side runs as this user. The file's mode does not keep out root."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def hang_up(connection: socket.socket) -> None:
    """Shuts the socket down. Unlike closing, that wakes a thread that is blocked on it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
