"""CSV and TSV. The separator and the header are found from the first lines, and every cell stays text."""

import csv
import io
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from packtrain.data.reading.streams import is_undecodable, undecodable
from packtrain.data.rows import MOST_ROW_SIZE, TOO_LARGE, Row, RowError, Rows, column_key
from packtrain.errors import UsageError

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udcfe"  # decoding never gives it
_MOST_TITLE_ROWS = 20


class Layout(NamedTuple):
    dialect: dict[str, Any]  # for csv.reader
    header: list[str]
    title_rows: int  # above the header, not counting blank ones
    known: int  # how many of the header's names mean something
    regular: bool  # nearly all rows are as wide as the header

    @property
    def is_plainly_headed(self) -> bool:
        """A row of data may hold a known name too, but hardly beside nothing but names."""
        return self.known > 1 or (self.known == 1 and all(cell.strip().isidentifier() for cell in self.header if cell))


def find_layout(head: str, known: Collection[str]) -> Layout:
    """Takes the reading of `head` with the most known names in a header, and then the most rows of that width."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_SIZE))

    def judged(dialect: dict[str, Any]) -> tuple[tuple[int, bool, bool, float, bool], Layout]:
        records, well_formed = _sample(head, dialect)
        title_rows = _find_header(records, known)
        header, *rows = records[title_rows:] or [[]]
        regular = sum(len(row) == len(header) for row in rows) / max(len(rows), 1)
        layout = Layout(dialect, header, title_rows, _count_known(header, known), regular > 0.9)
        swallows_rows = any(
            "\n" in cell and dialect["delimiter"] == "\t" and "\t" in cell for row in rows for cell in row
        )
        return (layout.known, len(header) > 1, well_formed, regular, not swallows_rows), layout

    dialects: list[dict[str, Any]] = [{"delimiter": separator} for separator in _SEPARATORS]
    dialects.append({"delimiter": "\t", "quoting": csv.QUOTE_NONE})  # in many TSV files, quotes are plain text
    dialects += [{"delimiter": separator, "skipinitialspace": True} for separator in _SEPARATORS]
    _, layout = max(map(judged, dialects), key=lambda pair: pair[0])
    if len(layout.header) <= 1:  # then separators in the cells are text, quoted or not
        return judged({"delimiter": _NO_SEPARATOR})[1]
    if all(name.startswith(" ") for name in layout.header[1:]):
        return judged(layout.dialect | {"skipinitialspace": True})[1]
    return layout


def _sample(head: str, dialect: dict[str, Any]) -> tuple[list[list[str]], bool]:
    """The first records, and whether their quotes are in order. The last line may be cut anywhere."""
    records = []
    with suppress(csv.Error):
        records = list(islice(filter(_is_filled, csv.reader(io.StringIO(head), **dialect)), 200))
    try:
        list(islice(csv.reader(io.StringIO(head), strict=True, **dialect), 200))
    except csv.Error as error:
        return records, "end of data" in str(error)
    return records, True


def _is_filled(cells: list[str]) -> bool:
    return bool(cells[0].strip(f"{_SEPARATORS} \ufeff")) if len(cells) == 1 else bool("".join(cells).strip())


def _count_known(cells: Iterable[str], known: Collection[str]) -> int:
    return len({column_key(cell) for cell in cells if column_key(cell) in known})


def _find_header(records: list[list[str]], known: Collection[str]) -> int:
    """The first row with known names that is wider than those above it, or has nothing but such names."""
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in records[:_MOST_TITLE_ROWS]]
    counts = [_count_known(cells, known) for cells in records[:_MOST_TITLE_ROWS]]
    for index, (count, width) in enumerate(zip(counts, widths, strict=True)):
        is_title = any(later > count and wider > width for later, wider in zip(counts, widths, strict=True))
        if count and not is_title and (count == width or max(widths[:index], default=0) < width):
            return index
    return 0


class _Lines:
    """Feeds csv.reader, and keeps count of the record that it is reading."""

    def __init__(self, file: io.TextIOWrapper, name: str) -> None:
        self._file, self._name = file, name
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
                self.first, line = self.number, line.removeprefix("\ufeff")
            self.size += len(line)
            if self.size > MOST_ROW_SIZE:
                raise UsageError(f"{self.place}: {TOO_LARGE}, or close its quote.")
            self.last = line
            yield line


def read_table(file: io.TextIOWrapper, name: str, layout: Layout, known: Collection[str], *, headed: bool) -> Rows:
    """Without a header, and where it has gaps, a column's name is its position."""
    names = [cell.strip() if headed and cell.strip() else str(at) for at, cell in enumerate(layout.header, 1)]
    keys = [column_key(each) for each in names]
    if twice := next((key for key in keys if key in known and keys.count(key) > 1), None):
        raise UsageError(f"{name}: the header has the column {twice!r} twice. Rename one.")
    names = [each if keys.index(keys[at]) == at else f"{each} ({at + 1})" for at, each in enumerate(names)]

    lines, titles = _Lines(file, name), layout.title_rows if headed else 0
    if not headed:
        logger.info("%s is read as having no header.", name)
    for cells in _records(lines, layout):
        if isinstance(cells, list) and not _is_filled(cells):
            continue
        if titles:
            titles -= 1
            logger.info("%s is above the header, and is not a row.", lines.place)
        elif isinstance(cells, RowError):
            yield cells
        elif headed and cells == layout.header:
            headed = len(cells) > 1  # joined files repeat their header, but a single cell may be any word
        elif any(map(is_undecodable, cells)):
            yield RowError(undecodable(lines.place, file.encoding))
        elif "".join(cells[len(names) :]).strip():
            yield RowError(
                f"{lines.place}: the row has {len(cells)} cells, and the first has {len(names)}. Put quotes around "
                f"cells that hold {layout.dialect['delimiter']!r}, and remove any title above the header."
            )
        else:
            yield Row(dict(zip(names, cells, strict=False)), lines.place, lines.size)


def _records(lines: _Lines, layout: Layout) -> Iterator[list[str] | RowError]:
    records = csv.reader(lines, strict=True, **layout.dialect)
    while True:
        lines.size = 0
        try:
            yield next(records)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'{lines.place}: a quote is out of place ({error}). Quote the cell, and write " as "" inside it.'
            if lines.number > lines.first:  # it has swallowed other rows
                raise UsageError(problem) from None
            cells = lines.last.removesuffix("\n").split("\t")
            yield (
                cells if layout.dialect["delimiter"] == "\t" and len(cells) == len(layout.header) else RowError(problem)
            )
