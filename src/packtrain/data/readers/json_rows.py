"""JSON and JSON Lines, read alike and a block at a time: a file is any series of objects and arrays of objects."""

import io
import json
import re
from typing import Any

import numpy as np

from packtrain.data.readers.json_objects import rows_in
from packtrain.data.readers.locations import refuse_section
from packtrain.data.readers.streams import is_undecodable, undecodable
from packtrain.data.readers.tables import column_names, find_header
from packtrain.data.rows import (
    MOST_NESTING,
    MOST_ROW_SIZE,
    TOO_DEEP,
    Hints,
    Row,
    RowError,
    Rows,
    SpelledFloat,
    checked_row,
    not_an_object,
)
from packtrain.errors import UsageError, quoted
from packtrain.wording import counted

_BLOCK = 2**18
_LONG_ROW = 2**17  # characters; a longer row is measured before it is parsed
_MOST_CONTAINERS = 2**21  # lists and objects in a row; 3 characters make one, and it takes a hundred bytes
_TOO_LARGE = (
    f"the row is larger than the limit of {MOST_ROW_SIZE >> 20} MiB, or of {_MOST_CONTAINERS:,} lists and objects. "
    "Split it into several rows, as in JSONL"
)
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have byte-order marks in the middle

_STEPS = np.zeros(256, np.int8)  # how each character changes the depth
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_OTHERS = bytes(set(range(256)).difference(b'[]{}"'))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    for key, value in pairs:
        if fields[key] != value:
            raise ValueError(f"the key {quoted(key)} stands twice")
    return fields


class Extent:
    """Finds where a long JSON value ends without parsing it, as 32 MiB of `[],` would become a gigabyte of lists."""

    def __init__(self) -> None:
        self.containers = 0  # lists and objects so far
        self._depth = 0
        self._in_string = False
        self._backslash = b""  # one that ended the last block, and escapes the first character of the next

    def ends_in(self, block: str) -> bool:
        data = self._backslash + block.encode("ascii", "replace")
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._backslash = b"\\" if data.endswith(b"\\") else b""
        codes = np.frombuffer(data.translate(None, _OTHERS), np.uint8)
        if not len(codes):
            return False
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ self._in_string
        steps = _STEPS.take(codes) * ~in_string
        depths = steps.cumsum(dtype=np.int32) + self._depth
        self.containers += int(np.count_nonzero(steps > 0))
        self._depth = int(depths[-1])
        self._in_string = bool(in_string[-1])
        return bool(((depths <= 0) & ~in_string).any())


class _Cursor:
    def __init__(self, file: io.TextIOWrapper, name: str, hints: Hints) -> None:
        self._file = file
        self._name = name
        self._hints = hints
        self._columns: list[str] | None = None  # of rows that are lists
        self._text = "\n"  # the part of the file that is held
        self._at = 1
        self._line = 1
        self.number = 0  # of the current row
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=SpelledFloat)

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _read_more(self) -> bool:
        """Reads as much again as is held, so that a long row is not parsed over and over. False at the end."""
        more = self._file.read(max(_BLOCK, len(self._text) - self._at))
        kept = min(self._at, 64)
        self._text, self._at = self._text[self._at - kept :] + more, kept
        return bool(more)

    def _read_long_row(self) -> bool:
        """Reads on to the end of the row, or of the file. False if the row is over a limit."""
        extent = Extent()
        blocks = [self._text]
        size = len(self._text) - self._at
        has_ended = extent.ends_in(self._text[self._at :])
        is_too_large = False
        while not (has_ended or is_too_large) and (block := self._file.read(_BLOCK)):
            blocks.append(block)
            size += len(block)
            has_ended = extent.ends_in(block)
            is_too_large = size > MOST_ROW_SIZE or extent.containers > _MOST_CONTAINERS
        self._text = "".join(blocks)
        return has_ended or not is_too_large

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

    def row(self, *, in_array: bool) -> Row | RowError | None:
        """Reads the next row, or None for a blank one. Raises `RowError` if the row's end is not known."""
        self.peek()
        self.number += 1
        place = self.place if self.number == self._line else f"{self.place} (row {self.number})"
        value, end = self._value(place)
        if in_array and isinstance(value, list) and value and not isinstance(value[0], dict):
            value = self._named(value, place)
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

    def _named(self, cells: list[Any], place: str) -> dict[str, Any] | None:
        """Names the cells of a row that is a list, as in pandas' orient="values". Gives None for the header."""
        if self._columns is None:
            header = find_header([[cell if isinstance(cell, str) else "0" for cell in cells]], self._hints)
            is_header = self.number == 1 and header.is_plain
            self._columns = column_names(cells if is_header else [""] * len(cells), self._name, self._hints.known)
            if is_header:
                return None
        if len(cells) != len(self._columns):
            raise RowError(
                f"{place}: the row has {counted(len(cells), 'cell')}, and the first {len(self._columns)}. Correct it."
            )
        return dict(zip(self._columns, cells, strict=True))

    def _value(self, place: str) -> tuple[Any, int]:
        is_whole = False
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                problem = f"not valid JSON ({error.msg.removesuffix(' at')} on line {line}). Correct or remove it"
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated string")
                if is_cut and not is_whole:
                    if len(self._text) - self._at < _LONG_ROW:
                        is_whole = not self._read_more()
                        continue
                    if is_whole := self._read_long_row():
                        continue
                    problem = _TOO_LARGE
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


def read_json_rows(file: io.TextIOWrapper, name: str, section: str | None, hints: Hints) -> Rows:
    cursor = _Cursor(file, name, hints)
    in_array = False
    while cursor.peek():
        if cursor.take("]" if in_array else "["):
            in_array = not in_array and cursor.peek() in ("{", "[", "]", "n", "")  # a log's line may begin with one too
            continue
        try:
            row = cursor.row(in_array=in_array)
        except RowError as error:
            if not cursor.skip_row():
                raise UsageError(str(error)) from None
            yield error
            cursor.take(",")
            continue
        if isinstance(row, Row) and cursor.number == 1 and not in_array and not cursor.peek():
            yield from rows_in(row, name, section, hints)
        elif row is not None:
            refuse_section(name, section)
            yield row
        if not cursor.take(",") and in_array and cursor.peek() != "]":
            break
    if in_array:
        raise UsageError(f"{cursor.place}: expected ',' or ']' after row {cursor.number}. Was the file cut short?")
