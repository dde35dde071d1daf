"""What all readers share: a row, its size limits, and the hints that the options give."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from packtrain.errors import UsageError, quoted

MOST_ROW_SIZE = 32 * 2**20  # characters of a text file, bytes of a binary one
MOST_NESTING = 100
# A compressed file may grow to this many times its size, and any file to the second figure.
MOST_EXPANSION = 300
FREE_EXPANSION = 256 * 2**20

TOO_LARGE = f"the row is larger than the limit of {MOST_ROW_SIZE >> 20} MiB. Split it into several rows"
IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|ppm|hei[cf])(\?|$)")  # of a file or a URL
TOO_DEEP = f"the row is nested deeper than the limit of {MOST_NESTING} levels. Flatten or remove it"


class Row(NamedTuple):
    fields: Mapping[str, Any]
    place: str
    size: int = 0  # as stored; it sizes the chunks of work


class RowError(UsageError):
    """A fault in one row, which --skip-bad-rows can skip. Readers yield it instead of that `Row`."""

    size = 0

    @property
    def place(self) -> str:
        return str(self).partition(": ")[0]

    def as_fatal(self) -> UsageError:
        return UsageError(f"{self} --skip-bad-rows skips and counts such rows.")


Rows = Iterator[Row | RowError]


class SpelledFloat(float):
    """A number that keeps its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, written: str) -> None:
        self._written = str(written)

    def __str__(self) -> str:
        return self._written


class ClassName(str):
    """A value of a `ClassLabel` column of `datasets`, which stores its number."""

    names: tuple[str, ...]  # of all the column's classes


def checked_row(value: object, place: str, size: int, *, may_be_deep: bool = True) -> Row | RowError:
    if size > MOST_ROW_SIZE:
        return RowError(f"{place}: {TOO_LARGE}.")
    if may_be_deep and is_too_deep(value):
        return RowError(f"{place}: {TOO_DEEP}.")
    if not isinstance(value, Mapping):
        return not_an_object(value, place)
    return Row(value if isinstance(value, dict) else dict(value), place, size)


def not_an_object(value: object, place: str) -> RowError:
    return RowError(f'{place}: a row must be an object such as {{"text": "..."}}, not {quoted(value)}.')


def is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MOST_NESTING + 1):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := list({id(child): child for child in children if type(child) in _NESTED}.values())):
            return False
    return True


_NESTED = frozenset((dict, list, tuple))


def check_expansion(name: str, stored: int, expanded: int, remedy: str = "give it uncompressed") -> None:
    if expanded > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise UsageError(
            f"{name} decompresses to more than {FREE_EXPANSION >> 20} MiB and {MOST_EXPANSION} times its size, which "
            f"is the limit. If it is real data, {remedy}."
        )


def column_key(name: object) -> str:
    """A column's name in canonical form: lower case, with underscores for spaces and hyphens."""
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


class Hints(NamedTuple):
    """What `--columns` and `--encoding` tell the readers."""

    known: Collection[str]  # the column names that a format or --columns gives a meaning
    positions: Collection[str]  # the columns that --columns gives by number, from "1"; they need no header
    encoding: str | None
    is_labelled: bool = False  # for a classifier: a `ClassLabel` column gives `ClassName`s, and rows are read twice
    rereads: bool = False  # the rows are read twice for another reason

    def known_among(self, names: Iterable[str]) -> set[str]:
        return {key for key in map(column_key, names) if key in self.known}
