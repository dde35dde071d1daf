"""Hides secrets: the values of secret variables, access tokens, and the password, query and fragment of a URL.

`redacted` is applied where text leaves packtrain: in its errors, in `terminal.say`, and in a run's records. Prompts,
completions and options that are no locations get `without_secrets`, which leaves a URL's query alone.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_ENDINGS = ("KEY", "KEY_ID", "SECRET", "TOKEN", "PASSWORD", "PASSWD", "_PASS", "_PAT", "CONNECTION_STRING")
_ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )[\w.~+/=-]{16,}")
# A URL ends at a space, a quote, an angle bracket or non-ASCII punctuation. An apostrophe within a word is no quote.
_IN_URL = r"(?:[\w!#-&(-/:;=?@\[-^{-~]|'(?=\w))"
_URL = re.compile(rf"(?P<reward>\bregex:\S*)|(https?)?://{_IN_URL}+", re.IGNORECASE)
_PLAIN_LOGIN = re.compile(r"://[\w.%+~-]*:(?!\d+[,;)])[\w!$-&(-.:;=@^~]+@", re.ASCII)  # a port is no password
_BEFORE_PASSWORD = r"://[^/@:?#\[]*:(?!:|\d+[/?#])"  # not a port, nor the :: between chained URLs
_USER_AND_PASSWORD = re.compile(rf"{_BEFORE_PASSWORD}.*@|://[^/?#]+@", re.DOTALL)

_from_files: set[str] = set()
_folders: set[str] = set()


def hide_secrets_of(variables: Mapping[str, str | None]) -> None:
    """Also hides the secrets among these variables, which come from a file and are not in the environment."""
    _from_files.update(_secrets_among(variables))


def public_name(location: str) -> str:
    """A path or a URL without its secrets. Unlike a URL within a sentence, it may hold spaces."""
    return redacted(_public_url(location) if "://" in location else location)


def keep_visible(folder: str) -> None:
    """Never hides a part of the run folder's name, even if `RUN_KEY` holds it, since printed commands need it."""
    _folders.add(_public_url(folder) if "://" in folder else folder)


def without_secrets(text: str) -> str:
    """Hides only what is surely secret: the values of secret variables, access tokens, and a URL's password."""
    text = _without_values(text)
    if "://" in text:
        text = _PLAIN_LOGIN.sub(f"://{HIDDEN}@", text)
    return _ACCESS_TOKEN.sub(HIDDEN, text) if "hf_" in text or "Bearer " in text else text


def redacted(text: str) -> str:
    """Also hides the parts of a URL that may be secret: its user, its query and its fragment."""
    if "://" in text:
        text = _URL.sub(_public_url_in_text, _without_values(text))  # values first, since a URL may end within one
    return without_secrets(text)


def redacted_json(value: Any, hide: Callable[[str], str] = redacted) -> Any:
    """Redacts every string in a value that is about to be stored as JSON, keys included."""
    if isinstance(value, Mapping):
        return {redacted_json(key, hide): redacted_json(each, hide) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_json(each, hide) for each in value]
    return value if value is None or isinstance(value, int | float) else hide(str(value))


def _without_values(text: str) -> str:
    for secret in sorted(_from_files | _secrets_among(os.environ), key=len, reverse=True):  # one may hold another
        if not any(secret in folder for folder in _folders):
            text = text.replace(secret, HIDDEN)
    return text


def _secrets_among(variables: Mapping[str, str | None]) -> set[str]:
    values = ((variables[name] or "").strip() for name in variables if name.upper().endswith(_SECRET_ENDINGS))
    return set(filter(_looks_secret, values))


def _looks_secret(value: str) -> bool:
    """Not a short word, which may be a bucket's name, nor `EOS_TOKEN=<|im_end|>`, nor the path of a key's file."""
    if re.fullmatch(r"<.*>", value) or (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
        return False
    return len(value) >= 16 or (len(value) >= 8 and not value.isalpha() and not value.isdecimal())


def _public_url_in_text(found: re.Match[str]) -> str:
    if found["reward"]:  # a pattern, in which ? is no query
        return found[0]
    url = found[0].rstrip("'\".,:;)")  # these belong to the sentence
    return _public_url(url) + found[0][len(url) :]


def _public_url(url: str) -> str:
    password = re.search(_BEFORE_PASSWORD, re.split(r"[?#]", url, maxsplit=1)[0] + "/")
    start = max(url.find("@", password.end()), 0) if password else 0  # a password may hold ? or #
    address, suffix = url, ""
    if mark := re.compile(r"[?#](?=.)").search(url, start):
        is_web = re.search(r"https?://", url[: mark.start()], re.IGNORECASE)
        if is_web or "=" in url[mark.end() :]:  # in a store's key, ? is a wildcard and # a letter
            address, suffix = url[: mark.end()], HIDDEN
    end = address.rfind("@") + 1
    return _USER_AND_PASSWORD.sub(f"://{HIDDEN}@", address[:end]) + address[end:] + suffix
