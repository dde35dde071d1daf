"""Files that appear whole or not at all, and the reading of small ones."""

import codecs
import io
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from packtrain.errors import UsageError, first_line

_BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # before UTF-16, whose mark begins one of these
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


@contextmanager
def refusing_os_errors(problem: str, remedy: str) -> Iterator[None]:
    """Turns an `OSError` into a `UsageError`. They are not chained, since the original's text may hold a secret."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{problem}: {first_line(error)}. {remedy}") from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    for each in [*path.rglob("*"), path]:
        sync(each)


def files_under(path: Path) -> list[Path]:
    """A folder's files at any depth, or the file itself."""
    return sorted(each for each in [*path.rglob("*"), path] if each.is_file())


def partial_path(path: Path) -> Path:
    """Where `path` lies while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def unused_name(name: str, taken: Collection[str]) -> str:
    """The first of `name`, `name.2`, `name.3` and so on that is not taken."""
    return next(each for each in chain([name], (f"{name}.{number}" for number in count(2))) if each not in taken)


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def encoding_of(start: bytes, stated: str | None = None) -> str:
    """The encoding of the byte-order mark, or else the stated one, or else UTF-8."""
    return next((name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), stated or "utf-8")


def read_option_file(option: str, name: str, most_bytes: int) -> str:
    """The text of the file or pipe that an option names. All line ends become newlines."""
    try:
        with Path(name).expanduser().open("rb") as file:
            raw = file.read(most_bytes + 1)
        if len(raw) > most_bytes:
            raise UsageError(f"{option} {name} is larger than the limit of {most_bytes >> 20} MiB. Check the path.")
        text = io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw)).read()
    except OSError as error:
        raise UsageError(f"{name}: {error.strerror}. Check the path given to {option}.") from error
    except UnicodeError as error:
        raise UsageError(f"{option} {name}: {first_line(error)}. Save it as UTF-8 text.") from error
    if "\0" in text:
        raise UsageError(f"{option} {name} holds NUL bytes. Save it as UTF-8 text.")
    return text


def read_json(path: Path, *, newest_format: int | None = None) -> dict[str, Any]:
    """Reads a JSON object. For a file of our own, `newest_format` is the highest version that this code knows."""
    return load_json(path.read_bytes, str(path), newest_format=newest_format)


def has_json_key(path: Path, key: str) -> bool:
    try:
        return key in read_json(path)
    except UsageError:
        return False


def load_json(read: Callable[[], bytes], place: str, *, newest_format: int | None = None) -> dict[str, Any]:
    try:
        value = json.loads(read())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{place} cannot be read: {first_line(error)}. Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{place} does not hold a JSON object. Restore it from a copy.")
    if newest_format is not None:
        check_format(value, place, newest_format)
    return value


def check_format(record: Mapping[str, Any], place: str, newest: int) -> None:
    if (version := record.get("format_version")) not in range(1, newest + 1):
        raise UsageError(
            f"{place} has format version {version!r}, and this packtrain reads up to {newest}. "
            "Upgrade packtrain, or choose another folder if packtrain did not write this one."
        )


def remove_folder(path: Path) -> None:
    """Removes a folder, or a link to one. It is renamed first, so that a kill never leaves half of it in place."""
    if path.is_symlink():
        path.unlink()
        return
    doomed = partial_path(path)
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))
