"""JSON Lines files that a job may still be appending to."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from packtrain.errors import UsageError

Entry = TypeVar("Entry")


def read_lines(path: Path, check: Callable[[Any], Entry], notices: list[str]) -> Iterator[Entry]:
    """Leaves out the lines that are not JSON or for which `check` raises ValueError, and tells `notices` of them."""
    damaged: list[int] = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield check(parsed(line))
                except (ValueError, RecursionError):
                    if not line.strip():
                        continue
                    if not line.endswith(b"\n"):
                        notices.append(f"{path.name} ends inside line {number:,}. Report again once it is written.")
                        break  # its other half may arrive meanwhile, and would look like a line
                    damaged.append(number)
    except FileNotFoundError:
        return
    except OSError as error:
        raise unreadable(path, error) from error
    if damaged:
        more = f", like {len(damaged) - 1:,} more" if damaged[1:] else ""
        notices.append(
            f"{path.name}, line {damaged[0]:,} is damaged and left out{more}. Mend the file, or restore it from a copy."
        )


def unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"{path} cannot be read: {error.strerror}. Mend that, or leave this run out.")


def parsed(line: bytes) -> Any:
    try:
        return from_json(line)  # several times as fast
    except ValueError:  # it refuses the lone surrogates that Python writes for a file name that is not UTF-8
        return json.loads(line)
