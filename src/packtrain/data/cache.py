"""The cache of tokenised data. An entry gets its name only when it is whole, and one job at a time builds it."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from packtrain.config.env_file import load_env_file
from packtrain.data.images.tables import have_changed
from packtrain.data.store import TABLES, Store
from packtrain.errors import UsageError
from packtrain.storage.checksums import checksum_of
from packtrain.storage.files import read_json, refusing_os_errors, write_json
from packtrain.storage.writing import new_folder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

Summary = dict[str, Any]
Build = Callable[[Mapping[str, BinaryIO]], Summary]  # fills the store's tables


def cache_folder(given: str | None) -> Path:
    load_env_file()
    if chosen := given or os.environ.get("PACKTRAIN_CACHE"):
        return Path(chosen).expanduser()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "packtrain")
    if os.access(next(folder for folder in (usual, *usual.parents) if os.path.exists(folder)), os.W_OK):  # noqa: PTH110
        return usual
    return Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    logger.warning("The home folder is read-only, so tokenised data is not kept. Set --cache-dir to keep it.")
    return tempfile.TemporaryDirectory(prefix="packtrain-")


def using_cache(folder: Path) -> AbstractContextManager[None]:
    return refusing_os_errors(f"The cache in {folder} cannot be used", "Free some space, or set --cache-dir.")


def cached(folder: Path, identity: str | None, build: Build) -> tuple[Store, Summary]:
    """Opens the store that `identity` names, building it first if need be. With no identity it is temporary."""
    folder = folder / "tokens"
    with using_cache(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if identity is None:
            with _tables(lambda _: tempfile.TemporaryFile(dir=folder)) as files:
                summary = build(files)
                return Store(files, list(summary["dropped"])), summary
        entry = folder / hashlib.sha256(os.fsencode(identity) + code_identity()).hexdigest()[:32]
        if found := _if_current(entry):
            return found
        with _build_lock(entry):
            if not (found := _if_current(entry)):  # another job may have built it meanwhile
                _build_entry(entry, build)
                found = _opened(entry)
        assert found is not None
        return found


@cache
def code_identity() -> bytes:
    """A hash of the code that makes the tokens. Any change starts new entries, so none needs migrating."""
    digest = hashlib.sha256(repr([version(name) for name in ("transformers", "tokenizers", "jinja2")]).encode())
    data = Path(__file__).parent
    for source in [*sorted(data.rglob("*.py")), data.parent / "batch.py"]:  # which finds the prefixes that are stored
        digest.update(source.read_bytes())
    return digest.digest()


@contextmanager
def _tables(opener: Callable[[str], Any]) -> Iterator[dict[str, BinaryIO]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(opener(name)) for name in TABLES}


def _build_lock(entry: Path) -> AbstractContextManager[object]:
    lock = FileLock(entry.with_suffix(".lock"))
    with suppress(Timeout):
        return lock.acquire(timeout=0)
    logger.info("Waiting for another job, which is tokenising the same data.")
    return lock.acquire()


def _build_entry(entry: Path, build: Build) -> None:
    if entry.exists():
        logger.info("The cache's copy of this data is damaged or its images have changed, so it is tokenised again.")
    shutil.rmtree(entry, ignore_errors=True)
    with new_folder(entry) as staging:
        with _tables(lambda name: (staging / name).open("wb")) as files:
            summary = build(files)
        record = {"format_version": FORMAT_VERSION, "checksum": _checksum(staging, summary), "summary": summary}
        write_json(staging / "entry.json", record)


def _if_current(entry: Path) -> tuple[Store, Summary] | None:
    """The key covers the data's own files. Which images its rows name, only the entry knows."""
    found = _opened(entry)
    with suppress(FileNotFoundError):  # another job is replacing it
        return found if found and not have_changed(entry / "image_files") else None
    return None


def _opened(entry: Path) -> tuple[Store, Summary] | None:
    """Opens an entry, or gives None if it is missing or damaged. Its checksums cost far less than tokenising."""
    try:
        record = read_json(entry / "entry.json", newest_format=FORMAT_VERSION)
        if record["checksum"] != _checksum(entry, record["summary"]):
            return None
        with _tables(lambda name: (entry / name).open("rb")) as files:
            return Store(files, list(record["summary"]["dropped"])), record["summary"]
    except (UsageError, FileNotFoundError, KeyError):
        return None


def _checksum(entry: Path, summary: Summary) -> str:
    tables = [checksum_of(entry / name).xxh3 for name in TABLES]
    return hashlib.sha256(json.dumps([tables, summary]).encode()).hexdigest()
