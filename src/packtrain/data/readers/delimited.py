"""CSV and TSV. The separator and the header are found from the first lines, and every cell stays text."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from packtrain.data.readers.streams import Text, is_undecodable, undecodable
from packtrain.data.readers.tables import SEPARATORS, Header, Record, find_header, is_filled
from packtrain.data.rows import MOST_ROW_SIZE, TOO_LARGE, Hints, RowError
from packtrain.errors import UsageError

logger = logging.getLogger(__name__)

_NO_SEPARATOR = "\ud800"  # decoding never gives it

_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
# A file with this many ordinary cells of several lines, for each row in doubt, was written by a program that quotes.
_CELLS_FOR_EACH_DOUBT = 10


class Layout(NamedTuple):
    separator: str
    spaced: bool  # a space follows each separator
    header: Header
    regular: bool  # nearly all rows are as wide as the header


def find_layout(head: str, hints: Hints) -> Layout:
    """Takes the reading of `head` with the most known names in a header, and then the most rows of that width."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_SIZE))

    def judged(separator: str, *, spaced: bool = False, quoting: int = 0) -> tuple[tuple[float, ...], Layout]:
        records, well_formed = _sample(head, {"delimiter": separator, "skipinitialspace": spaced, "quoting": quoting})
        header = find_header(records, hints)
        rows = records[header.title_rows + 1 :]
        regular = sum(len(row) == len(header.cells) for row in rows) / max(len(rows), 1)
        score = header.known, len(header.cells) > 1, well_formed, regular
        return score, Layout(separator, spaced, header, regular > 0.9)

    readings = [judged(separator) for separator in SEPARATORS]
    readings.append(judged("\t", quoting=csv.QUOTE_NONE))
    readings += [judged(separator, spaced=True) for separator in SEPARATORS]
    _, layout = max(readings, key=lambda pair: pair[0])
    if len(layout.header.cells) <= 1:  # then separators in the cells are text, quoted or not
        return judged(_NO_SEPARATOR)[1]
    if all(name.startswith(" ") for name in layout.header.cells[1:]):
        return judged(layout.separator, spaced=True)[1]
    return layout


def _sample(head: str, dialect: dict[str, Any]) -> tuple[list[list[str]], bool]:
    """The first records, and whether their quotes are in order. The last line may be cut anywhere."""
    records = []
    with suppress(csv.Error):
        records = list(islice(filter(is_filled, csv.reader(io.StringIO(head), **dialect)), 200))
    try:
        list(islice(csv.reader(io.StringIO(head), strict=True, **dialect), 200))
    except csv.Error as error:
        return records, "end of data" in str(error)
    return records, True


class _Lines:
    """Feeds csv.reader, and keeps count of the record that it is reading."""

    def __init__(self, file: io.TextIOWrapper, name: str) -> None:
        self._file = file
        self._name = name
        self.number = self.first = self.size = 0
        self.last = ""

    @property
    def place(self) -> str:
        return f"{self._name}, line {self.first}"

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MOST_ROW_SIZE + 1):
            self.number += 1
            if not self.size:
                if line == "\n":
                    continue
                self.first = self.number
                line = line.removeprefix("\ufeff")
            self.size += len(line)
            if self.size > MOST_ROW_SIZE:
                raise UsageError(f"{self.place}: {TOO_LARGE}, or close its quote.")
            self.last = line
            yield line


def read_records(text: Text, layout: Layout) -> Iterator[Record | RowError]:
    width = len(layout.header.cells)
    is_tsv = layout.separator == "\t"
    quotes_all = _quotes_every_cell(text.head, layout)
    is_unquoted = is_tsv and not quotes_all and _has_plain_quotes(text, layout)
    swallowed = _SwallowedRows(layout.separator, width, spaced=layout.spaced or is_tsv)

    lines = _Lines(text.open(), text.name)
    reader = csv.reader(
        lines,
        strict=True,
        delimiter=layout.separator,
        skipinitialspace=layout.spaced,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    while True:
        lines.size = 0
        try:
            cells = next(reader)
        except StopIteration:
            break
        except csv.Error as error:
            problem = f'{lines.place}: a quote is out of place ({error}). Quote the cell, and write " as "" inside it.'
            if lines.number > lines.first:  # it has swallowed other rows
                raise UsageError(problem) from None
            cells = lines.last.removesuffix("\n").split("\t")
            if not is_tsv or len(cells) != width:
                yield RowError(problem)
                continue
        if lines.number == lines.first:
            swallowed.add_line(cells, lines.last)
        elif not quotes_all:
            swallowed.add_lines(cells, lines.place, lines.number)
        if any(map(is_undecodable, cells)):
            yield RowError(undecodable(lines.place, text.encoding))
        else:
            yield Record(cells, lines.place, lines.size)
    swallowed.finish()


def _quotes_every_cell(head: str, layout: Layout) -> bool:
    """Whether the header has all its cells in quotes, as a program writes it that quotes all text."""
    gap = layout.separator + " " * layout.spaced
    written = gap.join('"' + cell.replace('"', '""') + '"' for cell in layout.header.cells)
    return f"\n{written}\n" in f"\n{head}\n"


def _has_plain_quotes(text: Text, layout: Layout) -> bool:
    """Whether a TSV file's quotes are plain text. It reads ahead, to the end of the file if need be."""
    file = text.open()
    lines = iter(lambda: file.readline(MOST_ROW_SIZE + 1), "")
    below_title = islice(filter(str.strip, lines), layout.header.title_rows, None)
    if is_plain := _are_plain_text(below_title, len(layout.header.cells)):
        logger.info("%s has quotes that enclose no cell, so all its quotes are read as text.", text.name)
    return is_plain


def _is_row(cells: list[str], widths: Collection[int]) -> bool:
    """Whether cells look like a row. One filled cell does not: code is indented with tabs, verse ends in commas."""
    return len(cells) in widths and sum(bool(cell.strip()) for cell in cells) > 1


def _are_plain_text(lines: Iterable[str], width: int) -> bool:
    """Whether a TSV file uses no quoting, as many do: a quote does not enclose its cell, and each line is a row."""
    has_stray_quote = False
    is_inside = False
    for line in lines:
        if not (is_inside or '"' in line) or not line.strip():
            continue
        cells = line.removesuffix("\n").split("\t")
        if len(cells) < width or "".join(cells[width:]).strip():
            return False
        if is_inside and not cells[0] and not _is_row(cells, [len(cells)]):
            return False
        for cell in cells:
            if not _QUOTED_CELL.fullmatch(cell):
                has_stray_quote |= cell.startswith('"')
            elif '"' in cell[1:-1]:  # only a program that quotes doubles them
                return False
        is_inside ^= line.count('"') % 2 == 1
    return has_stray_quote


class _SwallowedRows:
    """Refuses a file in which a stray quote seems to have joined several rows into one cell.

    A quote at the start of a cell runs to the next one, also over line ends. If it was meant as text, and a later cell
    happens to end with a quote (15"), the file is still valid CSV. Such a cell's lines look like rows of the table.
    """

    def __init__(self, separator: str, width: int, *, spaced: bool) -> None:
        """`spaced` says that the header has a space after each separator, as otherwise prose does."""
        self._separator = separator
        self._is_spaced = spaced
        self._spaced_lead = 1  # rows with a space after a separator, less those without; the header is no row
        self._width = width
        self._widths = {width}  # rows may leave out their last cells
        self._has_bare_quote = False
        self._ordinary_cells = 0
        self._rows_in_doubt = 0
        self._first_doubt = ""

    def add_line(self, cells: list[str], line: str) -> None:
        """Notes a record of one line."""
        self._widths.add(len(cells))
        self._spaced_lead += 1 if '"' not in line and f"{self._separator} " in line else -1
        self._has_bare_quote |= self._width == 1 and '"' in line[1:] and not line.startswith('"')

    def add_lines(self, cells: list[str], place: str, last_line: int) -> None:
        """Notes a record of several lines."""
        rows = self._rows_within(cells)
        if not rows:
            self._ordinary_cells += 1
            return
        problem = (
            f"{place}: a quote opens a cell that ends only on line {last_line}, and its lines look like rows. If the "
            'quote is text, quote that cell and write " as "" inside it. If it is one cell, save the table with every '
            "cell quoted, or as JSONL."
        )
        if len(cells) not in self._widths:
            raise UsageError(problem)
        self._rows_in_doubt += rows
        self._first_doubt = self._first_doubt or problem

    def finish(self) -> None:
        # With one column every line looks like a row, so only a quote in an unquoted cell casts doubt.
        if self._width == 1 and not self._has_bare_quote:
            return
        if self._ordinary_cells < _CELLS_FOR_EACH_DOUBT * self._rows_in_doubt:
            raise UsageError(self._first_doubt)

    def _rows_within(self, cells: list[str]) -> int:
        """How many more rows the record would be if its quotes were text, or 0 if most of its lines are no rows."""
        unquoted = self._separator.join(cell.lstrip(" ") if "\n" in cell else "x" * bool(cell) for cell in cells)
        gap = re.escape(self._separator) + ("" if self._is_spaced or self._spaced_lead > 0 else "(?! )")
        first, *rest = (re.split(gap, line) for line in unquoted.split("\n"))
        rest = [line for line in rest if "".join(line).strip()]
        if self._width == 1:
            return len(rest)
        rows = sum(_is_row(line, self._widths) for line in rest)
        others = sum(len(line) not in self._widths for line in rest)  # a row with blank cells says nothing either way
        opens_as_row = _is_row(first, self._widths) or (len(first) in self._widths and not first[0])
        return rows if opens_as_row and rows > others else 0
