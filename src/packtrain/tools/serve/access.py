"""Who may use the server: whoever has the key, or with no key the programs on this machine, but no web page."""

import hmac
import os
import socket
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from packtrain.errors import UsageError
from packtrain.tools.serve.errors import ApiError

KEY_VARIABLE = "PACKTRAIN_API_KEY"
_SHORTEST_KEY = 16  # from this length on, `credentials` hides any value
_BACKLOG = 2048


def key_for(host: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not ip_address(host).is_loopback:
        raise UsageError(
            f"Other machines could reach --host {host}, so it needs a key. Set {KEY_VARIABLE} in the environment or "
            "in .env, or leave out --host."
        )
    if key and (len(key) < _SHORTEST_KEY or not key.isascii()):
        raise UsageError(f"{KEY_VARIABLE} needs at least {_SHORTEST_KEY} characters, all ASCII. Choose another key.")
    return key or None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UsageError(f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no chunk waits
    return listener


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong. Give the server's own.", code="invalid_api_key")
        return
    # A page's requests carry its origin. If it points its own name at loopback, they carry that name as the host.
    host = headers.get("host", "")
    if not _names_loopback(host) or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise ApiError(403, f"The Host or Origin header is not this server's. To allow that, set {KEY_VARIABLE}.")


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
