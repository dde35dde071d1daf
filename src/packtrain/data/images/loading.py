"""An image's compressed bytes: from a file, a URL, or the row itself.

A row is not trusted. It gets only regular files within a size limit, whose bytes go nowhere unless they decode as an
image, and no error quotes them.
"""

import base64
import binascii
import os
import posixpath
import re
import stat
import string
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from packtrain.credentials import public_name, redacted
from packtrain.data.formats.documents import Image
from packtrain.data.readers.locations import SILENT_SECONDS, Location, is_url
from packtrain.errors import UsageError, first_line, quoted

MOST_IMAGE_BYTES = 64 * 2**20

Source = Path | bytes | memoryview  # an image's file, or its compressed bytes
Stamp = tuple[str, str]  # a file's path, and a key that changes with its content

_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")  # JPEG, PNG, GIF and WebP
_ON_A_DRIVE = re.compile(r"(?:file:///)?[A-Za-z]:[\\/]")
_LONGEST_PATH = 300  # characters that an error shows
_SCHEMES = ("http", "https", "s3", "gs", "hf")
_TOO_LARGE = f"is larger than the limit of {MOST_IMAGE_BYTES >> 20} MiB. Scale it down"


class ImageError(Exception):
    """The message continues "the image ...", and gives the remedy."""


def source_of(image: Image) -> Path | bytes:
    """The image's local file, or else its bytes."""
    value = image.value
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        from packtrain.data.images.viewing import as_png

        return as_png(value)
    if _is_inline(value):
        return _decoded(value)
    if not image.access.reads_files:
        raise ImageError("is a path or a URL, which a request may not name. Give it as a data URL")
    if _ON_A_DRIVE.match(value):
        raise ImageError("is on a Windows drive. Write its path from the data file's folder, or from --image-dir")
    if path := _path_of(image):
        if is_url(image.access.folder):
            raise ImageError("is on this machine, and a remote file names it. Add --image-dir, if you trust that file")
        if (folders := image.access.only_within) and not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            raise ImageError("is not part of the Hub dataset that names it. Give its images' folder as --image-dir")
        return path
    if not image.access.fetches:
        raise ImageError("is remote, and URLs in rows are fetched only on request. Add --fetch-images, or download it")
    return _fetched(_location_of(image))


def described(image: Image) -> str:
    """The image's field, and its path or URL if it has one."""
    if isinstance(image.value, str) and not _is_inline(image.value):
        return f"{image.name} {quoted(public_name(image.value))}"
    return image.name


def stamp_of(image: Image) -> Stamp | None:
    """None unless the image is a local file, which may be missing."""
    is_named = isinstance(image.value, str) and image.access.reads_files and not _is_inline(image.value)
    path = _path_of(image) if is_named else None
    return None if path is None else (str(path), version_of(str(path)))


def version_of(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (a corpus has millions)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def content_of(source: Source) -> bytes:
    content = _read(source) if isinstance(source, Path) else bytes(source)
    if len(content) > MOST_IMAGE_BYTES:
        raise ImageError(_TOO_LARGE)
    return content


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise ImageError("is not a regular file. Check the path")
        if status.st_size > MOST_IMAGE_BYTES:
            raise ImageError(_TOO_LARGE)
        with path.open("rb") as file:
            return file.read(status.st_size) if status.st_size else b""  # as the kernel's files state, which may block
    except FileNotFoundError:
        remedy = "A path starts from the data file's folder, or from --image-dir"
        raise ImageError(f"is missing: there is no {str(path)[:_LONGEST_PATH]!r}. {remedy}") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "no path has such characters"
        raise ImageError(f"cannot be read: {reason}. Check the path") from None


def _is_inline(value: str) -> bool:
    return value[:5].lower() == "data:" or _BARE_BASE64.fullmatch(value) is not None


def _decoded(value: str) -> bytes:
    """Decodes a data URL, or base64 alone."""
    header, _, payload = value.partition(",") if value[:5].lower() == "data:" else (";base64", "", value)
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    digits = "".join(unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64. Encode it again") from None


def _location_of(image: Image) -> str:
    written, folder = image.value, image.access.folder
    if written.startswith("file://"):
        return unquote(written.removeprefix("file://").removeprefix("localhost"))
    if is_url(written):
        return str(written)
    path = posixpath.join(folder, os.path.expanduser(written))  # noqa: PTH111
    if (written.isascii() and "\\" not in written) or os.path.lexists(path):
        return path
    slashed = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 (Windows writes backslashes)
    # macOS may store é as an e and an accent, and finds the file by either spelling. Linux compares bytes.
    spellings = slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    paths = [posixpath.join(folder, each) for each in spellings]
    return next(filter(os.path.lexists, paths), paths[0])


def _path_of(image: Image) -> Path | None:
    location = _location_of(image)
    return None if is_url(location) else Path(location).absolute()


def _fetched(url: str) -> bytes:
    scheme = url.partition("://")[0].lower()
    if scheme not in _SCHEMES or (not scheme.startswith("http") and "::" in url):  # fsspec chains filesystems with ::
        raise ImageError(f"is a URL of another kind than {', '.join(_SCHEMES)}. Download it")
    try:
        with _opener(scheme, urlsplit(url).netloc, os.getpid())(url) as stream:
            return bytes(stream.read(MOST_IMAGE_BYTES + 1))
    except Exception as error:  # each client has its own types for a failed request
        reason = redacted(str(error) if isinstance(error, UsageError) else first_line(error))
        raise ImageError(f"cannot be fetched: {reason.rstrip('.')}. Check the address and the connection") from None


@lru_cache(16)
def _opener(scheme: str, host: str, process: int) -> Callable[[str], Any]:
    """One for each `process`, since a store's connections do not survive a fork."""
    if not scheme.startswith("http"):
        return Location(f"{scheme}://{host}", Path()).filesystem.open  # type: ignore[no-any-return]
    from urllib.request import Request, urlopen

    headers = {"User-Agent": "packtrain"}  # many hosts refuse Python's own
    return lambda url: urlopen(Request(quote(url, string.punctuation), headers=headers), timeout=SILENT_SECONDS)
