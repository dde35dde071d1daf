"""JSON and JSON Lines, read alike and a block at a time: a file is any series of objects and arrays of objects."""

import io
import json
import re
from typing import Any, Self

from packtrain.data.reading.streams import is_undecodable, undecodable
from packtrain.data.rows import MOST_NESTING, MOST_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row, RowError, Rows, checked_row
from packtrain.errors import UsageError

_BLOCK = 2**18
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have byte-order marks in the middle
_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "train"}


class _Decimal(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    written: str

    @classmethod
    def parse(cls, written: str) -> Self:
        number = cls(written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] != value:
            raise ValueError(f"the key {key!r:.60} stands twice")
    return fields


class _Cursor:
    def __init__(self, file: io.TextIOWrapper, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line, self.number = "\n", 1, 1, 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_Decimal.parse)

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is not parsed over and over. Keeps a row's indentation."""
        more, kept = self._file.read(max(_BLOCK, len(self._text) - self._at)), min(self._at, 64)
        self._text, self._at = self._text[self._at - kept :] + more, kept
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._move(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self) -> Row | RowError | None:
        """None is a blank row. Raises `RowError` if the row's end is not known."""
        self.peek()
        self.number += 1
        place = self.place if self.number == self._line else f"{self.place} (row {self.number})"
        value, end = self._value(place)
        written = self._text[self._at : end]
        self._move(end)
        if is_undecodable(written):
            return RowError(undecodable(place, self._file.encoding))
        if value is None or value == {}:
            return None
        return checked_row(
            value, place, len(written), may_be_deep=written.count("{") + written.count("[") > MOST_NESTING
        )

    def _value(self, place: str) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                problem = f"not valid JSON ({error.msg.removesuffix(' at')} on line {line}). Correct or remove it"
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated string"):
                    if len(self._text) - self._at > MOST_ROW_SIZE:
                        problem = TOO_LARGE
                    elif self._read_more():
                        continue
            except RecursionError:
                problem = TOO_DEEP
            except ValueError as error:
                problem = f"{error}. Correct or remove that row"
            raise RowError(f"{place}: {problem}.")

    def indentation(self) -> str | None:
        """What precedes the cursor on its line, if that is only white space."""
        _, newline, before = self._text[max(self._at - 64, 0) : self._at].rpartition("\n")
        return before if newline and not before.strip() else None

    def skip_row(self, indentation: str, *, in_array: bool) -> None:
        """Moves to the next line that is indented alike and, in an array, opens an object."""
        opening = re.compile(f"\n{indentation}(?={'[{]' if in_array or indentation else r'[^] }]'})")
        while not (found := opening.search(self._text, self._at)):
            self._move(max(self._at, len(self._text) - 66))
            if not self._read_more():
                return self._move(len(self._text))
        return self._move(found.end())


def read_json_rows(file: io.TextIOWrapper, name: str) -> Rows:
    cursor, in_array = _Cursor(file, name), False
    while cursor.peek():
        if cursor.take("]" if in_array else "["):
            in_array = not in_array
            continue
        try:
            row = cursor.row()
        except RowError as error:
            if (indentation := cursor.indentation()) is None:
                raise UsageError(str(error)) from None  # nothing tells where the next row starts
            yield error
            cursor.skip_row(indentation, in_array=in_array)
            in_array = in_array and bool(cursor.peek())
            continue
        if isinstance(row, Row) and cursor.number == 1 and not cursor.peek() and not in_array:
            yield from _unwrapped(row, name)
        elif row is not None:
            yield row
        if not cursor.take(",") and in_array and cursor.peek() != "]":
            break
    if in_array:
        raise UsageError(f"{cursor.place}: expected ',' or ']' after row {cursor.number}. Was the file cut short?")


def _unwrapped(row: Row, name: str) -> Rows:
    """A file of one object may hold its rows under a key such as "data"."""
    lists = {key: value for key, value in row.fields.items() if value and isinstance(value, list)}
    key, rows = next(iter(lists.items()), ("", []))
    if len(lists) != 1 or key.lower() not in _WRAPPERS or not isinstance(rows[0], dict):
        yield row
        return
    for index, value in enumerate(rows):
        yield checked_row(value, f"{name}, {key}[{index}]", row.size // len(rows))
