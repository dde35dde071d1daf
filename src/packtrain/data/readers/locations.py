"""Files on any fsspec filesystem. Remote ones are fetched once, into the cache.

Local folders are listed here, since fsspec neither follows links nor fails on a folder that it cannot read.
"""

import errno
import fnmatch
import hashlib
import logging
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from packtrain.config.env_file import load_env_file
from packtrain.credentials import public_name, redacted
from packtrain.errors import UsageError, first_line
from packtrain.storage.files import partial_path, sync
from packtrain.storage.s3_settings import is_on_s3, s3_settings

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 3.0, 9.0)  # on other stores
SILENT_SECONDS = 60.0  # of an HTTP server, after which the request has failed

# Each filesystem has its own names for what changes with a file. "created" is a local file's ctime.
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id", "mtime", "created", "ino")
_URL_CHARACTERS = re.compile(r"(?a)(?:[\w\-.~:/?#\[\]@!$&'()*+,;=]|%[0-9a-fA-F]{2})+")
_Result = TypeVar("_Result")


def is_url(location: str) -> bool:
    return "://" in location


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _http_settings(url: str) -> dict[str, Any]:
    """Overrides aiohttp's defaults, which end a download after 5 minutes, ignore proxies and requote signed URLs."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    return {
        "encoded": "%" in url and _URL_CHARACTERS.fullmatch(url) is not None,
        "client_kwargs": {"timeout": timeout, "trust_env": True, "requote_redirect_url": False},
    }


@dataclass(frozen=True)
class File:
    location: "Location"
    path: str  # within the filesystem
    size: int
    version: str | None  # None if nothing tells when it changes

    @property
    def name(self) -> str:
        return self.location.name_of(self.path)

    @cached_property
    def address(self) -> object:
        """A key that is equal for all spellings of a path, and for all links to a local file."""
        if not self.location.is_local:
            return self.location.endpoint, self.path
        with suppress(OSError):
            status = Path(self.path).stat()
            if status.st_nlink > 1:  # only then, since some mounts give all their files one number
                return status.st_dev, status.st_ino
        return os.path.realpath(self.path)

    @property
    def identity(self) -> str | None:
        """A key that changes with the file's content. It may hold secrets, so only its hash is ever written."""
        return self.version and f"{self.location.endpoint} {self.path} {self.size} {self.version}"

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Opens the file, after fetching it if it is remote."""
        try:
            with self.location.local_copy(self).open("rb") as opened:
                yield opened
        except OSError as error:
            raise UsageError(f"{self.name}: {error.strerror or 'not found'}. Check the path.") from None


class Location:
    """A path, a glob or a URL, as the user wrote it."""

    def __init__(self, written: str, cache: Path) -> None:
        self.name = public_name(written)
        self.cache = cache
        self.endpoint = ""
        self.filesystem: AbstractFileSystem = LocalFileSystem()
        self.path = os.path.abspath(written)  # noqa: PTH100 (links keep their names)
        self._written = written
        self._spooled: dict[str, Any] = {}  # temporary copies, by path
        self._is_http = written.startswith(("http://", "https://"))
        self._is_s3 = is_on_s3(written)
        if is_url(written):
            load_env_file()
            self.filesystem, self.path = self._request(lambda: url_to_fs(written, **self._settings()))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def _settings(self) -> dict[str, Any]:
        if not self._is_s3:
            self.endpoint = self.name.partition("://")[0]
            return {"skip_instance_cache": True} | (_http_settings(self._written) if self._is_http else {})
        endpoint, config = s3_settings()
        self.endpoint = f"s3 {redacted(endpoint or '')}"
        return {"skip_instance_cache": True, "config_kwargs": config, "endpoint_url": endpoint}

    def name_of(self, path: str) -> str:
        if path == self.path:
            return self.name
        if not self.is_local:
            return public_name(self.filesystem.unstrip_protocol(path))
        return path if Path(self._written).is_absolute() or is_url(self._written) else os.path.relpath(path)

    def info(self, path: str) -> Mapping[str, Any] | None:
        def ask() -> Mapping[str, Any] | None:
            try:
                return dict(self.filesystem.info(path))
            except FileNotFoundError as error:
                if not self._is_http or getattr(error.__cause__, "status", None) == 404:
                    return None
                raise error.__cause__ or error from None  # over HTTP, fsspec reports every failure as this

        return self._request(ask)

    def file(self, path: str) -> File | None:
        return self.as_file(path, found) if (found := self.info(path)) and found["type"] != "directory" else None

    def as_file(self, path: str, info: Mapping[str, Any]) -> File:
        version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
        is_stream = self.is_local and not Path(path).is_file()
        return File(self, path, info.get("size") or 0, None if is_stream else version or None)

    def matches(self) -> dict[str, Mapping[str, Any]]:
        """What the location names: itself if it exists, or else what it matches as a glob."""
        if found := self.info(self.path):
            return {self.path: found}
        if self._is_http or not any(mark in self.path for mark in "*?["):
            return {}
        if self.is_local:
            matched = self._request(lambda: self._described(_local_matches(Path(self.path))))
        else:
            matched = self._request(lambda: self.filesystem.glob(self.path, detail=True))
        return {path: info for path, info in sorted(matched.items()) if not path.endswith("/")}

    def is_vacant(self) -> bool:
        """Whether nothing or an empty folder is there. Object stores list a folder's marker as its content."""
        if not (found := self.info(self.path)):
            return True
        if found["type"] != "directory":
            return False
        listed = self._request(lambda: self.filesystem.ls(self.path, detail=False))
        return all(path.rstrip("/") == self.path.rstrip("/") for path in listed)

    def files_under(self, folder: str) -> list[File]:
        """The files at any depth. A hidden local folder is listed in place of its files."""
        if self.is_local:
            found = self._request(lambda: self._described(_entries_under(folder)))
        else:
            found = self._request(lambda: self.filesystem.find(folder, detail=True))
        return [self.as_file(path, info) for path, info in sorted(found.items()) if not path.endswith("/")]

    def _described(self, paths: Iterable[str]) -> dict[str, Any]:
        """Each path's info. A broken link counts as a file, so that reading it fails."""
        return {path: self.info(path) or {"type": "file"} for path in paths}

    def local_copy(self, file: File) -> Path:
        """The file itself if it is a regular local one, and otherwise its copy in the cache."""
        return Path(file.path) if self.is_local and file.version else self._request(lambda: self._fetch(file))

    def _fetch(self, file: File) -> Path:
        folder = self.cache / "downloads"
        with self.writing_to_cache():
            folder.mkdir(parents=True, exist_ok=True)
            if file.identity is None:  # a pipe can be read only once, and an unversioned URL may change
                if file.path not in self._spooled:
                    spooled = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
                    self._download(file, Path(spooled.name))
                    self._spooled[file.path] = spooled
                return Path(self._spooled[file.path].name)
            path = folder / hashlib.sha256(os.fsencode(file.identity)).hexdigest()[:32]
            with FileLock(path.with_suffix(".lock")):
                if not path.exists() or (file.size and path.stat().st_size != file.size):
                    logger.info("Fetching %s", file.name)
                    self._download(file, partial_path(path))
                    sync(partial_path(path))
                    partial_path(path).replace(path)
            return path

    @contextmanager
    def writing_to_cache(self) -> Iterator[None]:
        """Reports a full disk as the cache's fault, and not as this location's."""
        try:
            yield
        except OSError as error:
            if not is_full_disk(error):
                raise
            raise UsageError(
                f"{self.name}: the disk of the cache in {self.cache} is full. Free some space, or set --cache-dir."
            ) from None

    def _download(self, file: File, target: Path) -> None:
        if not self.is_local:
            self.filesystem.get_file(file.path, str(target))
            if file.size and (size := target.stat().st_size) != file.size:
                raise ConnectionError(f"{file.name} has {file.size} bytes, and {size} arrived")
            return
        # A pipe or a terminal is copied to its end. A device such as /dev/zero has none.
        with Path(file.path).open("rb") as source, target.open("wb") as copy:
            start = b"" if source.isatty() else source.read(2**16)
            if start and (Path(file.path).is_char_device() or not start.strip(b"\0")):
                raise UsageError(f"{file.name} is a device, or gives only NUL bytes. Give a file or a pipe of data.")
            copy.write(start)
            shutil.copyfileobj(source, copy)

    def upload(self, file: Path) -> None:
        self._request(lambda: self.filesystem.put_file(str(file), f"{self.path.rstrip('/')}/{file.name}"))

    def _request(self, call: Callable[[], _Result]) -> _Result:
        """Calls the filesystem, retries a failure that may pass, and turns a lasting one into a `UsageError`."""
        waits = [] if self.is_local or self._is_s3 else list(RETRY_SECONDS)  # on S3, botocore retries
        while True:
            try:
                return call()
            except (UsageError, FileNotFoundError):
                raise
            except ImportError as error:
                remedy = "Run `pip install 'packtrain[s3]'`" if self._is_s3 else first_line(error)
                raise UsageError(f"{self.name} needs a package that is not installed. {remedy}.") from None
            except Exception as error:  # each filesystem has its own types for a failed request
                if self._is_s3 and type(error).__name__ == "NoCredentialsError":  # a public bucket needs none
                    self.filesystem, _ = url_to_fs(self._written, anon=True, **self._settings())
                    continue
                is_refused = getattr(error, "status", None) in (400, 401, 403, 404)
                if not waits or is_refused or isinstance(error, PermissionError | ValueError):
                    remedy = "the address, the connection and the credentials" if is_url(self._written) else "the path"
                    # Not chained, since the original's text may hold a secret.
                    raise UsageError(f"{self.name}: {_reason(error)}. Check {remedy}.") from None
                logger.warning("%s: %s. Trying again in %g s.", self.name, _reason(error), waits[0])
                time.sleep(waits.pop(0))


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):  # fsspec's has no text
        return "the server did not answer in time"
    status = getattr(error, "status", None)  # aiohttp's text repeats the URL
    return f"HTTP status {status}" if status else first_line(Exception(str(error) or repr(error)))


def choose_section(name: str, kind: str, present: Sequence[str], asked: str | None) -> str:
    """Resolves `FILE:NAME`, a workbook's sheet or a JSON object's list of rows. A lone one needs no name."""
    matching = [each for each in present if asked is None or each.casefold() == asked.casefold()]
    if asked is not None and asked in present:
        return asked
    if len(matching) == 1:
        return matching[0]
    address, mark, query = name.partition("?") if is_url(name) else (name, "", "")
    example = shlex.quote(f"{address}:{present[0]}{mark}{query}")
    problem = f"holds several {kind}" if asked is None else f"has no {asked!r} among its {kind}"
    raise UsageError(f"{name} {problem}: {', '.join(present)}. Choose one, as in {example}")


def refuse_section(name: str, asked: str | None) -> None:
    if asked is not None:
        raise UsageError(f"{name} is a file, and has no splits. Leave out ':{asked}'.")


def _entries_under(folder: str) -> Iterator[str]:
    """The files at any depth. A hidden folder is listed in place of its files."""
    for parent, names in _walk(folder):
        yield from (str(Path(parent, name)) for name in names)


def _local_matches(pattern: Path) -> list[str]:
    """What an absolute glob matches. `**` stands for any folders that are not hidden."""
    if pattern.name == "**" or pattern.parts[-2:] == ("**", "*"):
        folders = _local_matches(pattern.parents[0 if pattern.name == "**" else 1])
        return [path for folder in folders if Path(folder).is_dir() for path in _entries_under(folder)]
    paths = [pattern.anchor]
    for part in pattern.parts[1:]:
        folders = [path for path in paths if Path(path).is_dir()]
        if part == "**":
            paths = [parent for folder in folders for parent, _ in _walk(folder)]
        elif "**" in part:
            raise ValueError("'**' must stand alone between slashes, as in data/**/*.jsonl")
        else:
            paths = [str(Path(folder, name)) for folder in folders for name in _names(folder, part)]
    return paths


def _names(folder: str, pattern: str) -> list[str]:
    if os.path.lexists(Path(folder, pattern)):
        return [pattern]
    if not any(mark in pattern for mark in "*?["):
        return []
    return fnmatch.filter([each.name for each in Path(folder).iterdir()], pattern)


def _walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder once, with its files and hidden folders. Links back to or above `root` are skipped."""

    def fail(error: OSError) -> None:
        raise error

    seen = set(Path(root).resolve().parents)
    for parent, folders, files in os.walk(root, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        hidden = [each for each in folders if each.startswith(".")]
        folders[:] = sorted(set(folders).difference(hidden))
        yield parent, files + hidden
