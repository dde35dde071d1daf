"""A file's size and XXH3-128 digest, which show whether the file still holds what was written."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import xxhash
from pydantic import BaseModel, Field

from packtrain.errors import first_line
from packtrain.storage.files import files_under
from packtrain.wording import counted


class Checksum(BaseModel):
    size: int
    xxh3: str


# By a file's path within its folder. No path leads outside.
Checksums = dict[Annotated[str, Field(pattern=r"^[^./][^/]*(/[^./][^/]*)*$")], Checksum]


def checksum_of(*paths: Path) -> Checksum:
    """The checksum of a file, or of several as if they were one."""
    digest, size = xxhash.xxh3_128(), 0
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
            size += file.tell()
    return Checksum(size=size, xxh3=digest.hexdigest())


def checksums_under(folder: Path) -> Checksums:
    return {file.relative_to(folder).as_posix(): checksum_of(file) for file in files_under(folder)}


def first_fault(folder: Path, expected: Checksums, names: Iterable[str]) -> str | None:
    """What is wrong with the first of these files that is not as expected, or None."""
    for name in names:
        try:
            if (size := (folder / name).stat().st_size) != expected[name].size:
                return f"{name} has {counted(size, 'byte')} instead of {expected[name].size:,}"
            if checksum_of(folder / name) != expected[name]:
                return f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except PermissionError:  # says nothing about the file's content
            raise
        except OSError as error:
            return f"{name} cannot be read ({first_line(error)})"
    return None
