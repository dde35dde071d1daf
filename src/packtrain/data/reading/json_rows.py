"""JSON and JSON Lines, read alike and a block at a time: a file is any series of objects and arrays of objects."""

import io
import json
import re
from typing import Any, Self

from packtrain.data.reading.streams import is_undecodable, undecodable
from packtrain.data.rows import (
    MOST_NESTING,
    MOST_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    RowError,
    Rows,
    checked_row,
    not_an_object,
)
from packtrain.errors import UsageError, quoted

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
            raise ValueError(f"the key {quoted(key)} stands twice")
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
        if value is not None and not isinstance(value, dict):
            raise not_an_object(value, place)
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
                        problem = f"{TOO_LARGE}, as in JSONL"
                    elif self._read_more():
                        continue
            except RecursionError:
                problem = TOO_DEEP
            except ValueError as error:
                problem = f"{error}. Correct or remove that row"
            raise RowError(f"{place}: {problem}.")

    def skip_row(self) -> bool:
        """Moves past a broken row, by its indentation. False if that could pass over other rows too."""
        _, newline, before = self._text[max(self._at - 64, 0) : self._at].rpartition("\n")
        if (before.strip() or not newline) and "{" in self._text[self._at :].partition("\n")[0]:
            return False
        indentation = len(before) - len(before.lstrip()) if newline else 0
        end = re.compile(rf"\n[ \t]{{0,{indentation}}}(?:\}},?(?=.|\n)|(?=[^\s}}]))")
        while not (found := end.search(self._text, self._at)):
            self._move(max(self._at, len(self._text) - 70))
            if not self._read_more():
                break
        self._move(found.end() if found else len(self._text))
        return True


def read_json_rows(file: io.TextIOWrapper, name: str) -> Rows:
    cursor, in_array = _Cursor(file, name), False
    while cursor.peek():
        if cursor.take("]" if in_array else "["):
            in_array = not in_array and cursor.peek() in ("{", "]", "n", "")  # a log's line may begin with one too
            continue
        try:
            row = cursor.row()
        except RowError as error:
            if not cursor.skip_row():
                raise UsageError(str(error)) from None
            yield error
            cursor.take(",")
            continue
        if isinstance(row, Row) and cursor.number == 1 and not in_array and not cursor.peek():
            yield from _unwrapped(row, name)
        elif row is not None:
            yield row
        if not cursor.take(",") and in_array and cursor.peek() != "]":
            break
    if in_array:
        raise UsageError(f"{cursor.place}: expected ',' or ']' after row {cursor.number}. Was the file cut short?")


def _unwrapped(row: Row, name: str) -> Rows:
    """A file of one object may hold its rows under a key such as "data", or by column as pandas writes them."""
    fields, values = row.fields, list[Any]()
    lists = [key for key, value in fields.items() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if len(lists) == 1 and lists[0].lower() in _WRAPPERS:
        values = fields[lists[0]]
    elif "train" in lists:
        raise UsageError(f"{name} holds several splits. Save each as a file of its own.")
    elif all(value and isinstance(value, dict) and all(map(str.isdecimal, value)) for value in fields.values()):
        indices = dict.fromkeys(index for column in fields.values() for index in column)
        values = [{key: column.get(index) for key, column in fields.items()} for index in indices]
    if not values:
        yield row
    for number, value in enumerate(values, 1):
        yield checked_row(value, f"{name}, row {number}", row.size // len(values))
