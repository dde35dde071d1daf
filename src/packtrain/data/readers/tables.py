"""From lines of cells to rows with named columns. CSV files and workbooks share this."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from packtrain.data.rows import Hints, Row, RowError, Rows, column_key
from packtrain.errors import UsageError
from packtrain.wording import counted

logger = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_ROWS = 20  # the header is one of the first rows that are not blank


class Record(NamedTuple):
    cells: list[str]
    place: str
    size: int


class Header(NamedTuple):
    cells: list[str]
    title_rows: int  # above the header, not counting blank ones
    known: int  # how many of its names mean something

    @property
    def is_plain(self) -> bool:
        """Whether this is surely a header: it has two known names, or one beside nothing but identifiers."""
        return self.known > 1 or (self.known == 1 and all(cell.strip().isidentifier() for cell in self.cells if cell))


def is_filled(cells: list[str]) -> bool:
    return bool(cells[0].strip(f"{SEPARATORS} \ufeff")) if len(cells) == 1 else bool("".join(cells).strip())


def find_header(records: list[list[str]], hints: Hints) -> Header:
    """The first row with known names that is wider than those above it, or has nothing but such names."""
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in records[:HEADER_ROWS]]
    counts = [len(hints.known_among(cells)) for cells in records[:HEADER_ROWS]]
    for index, (count, width) in enumerate(zip(counts, widths, strict=True)):
        is_title = any(later > count and wider > width for later, wider in zip(counts, widths, strict=True))
        if count and not is_title and (count == width or max(widths[:index], default=0) < width):
            return Header(records[index], index, count)
    return Header(records[0], 0, counts[0]) if records else Header([], 0, 0)


def column_names(header: Sequence[str], name: str, known: Collection[str]) -> list[str]:
    """A distinct name for each column. A blank one is its position, and a known one must not stand twice."""
    names = []
    seen = set()
    for position, cell in enumerate(header, 1):
        column = cell if cell.strip() else str(position)
        key = column_key(column)
        if key in seen and key in known:
            raise UsageError(f"{name}: the header has the column {key!r} twice. Rename one.")
        names.append(f"{column} ({position})" if key in seen else column)
        seen.add(key)
    return names


def read_table(records: Iterable[Record | RowError], name: str, header: Header, hints: Hints) -> Rows:
    """Yields the rows below the title and header. Without a header, a column's name is its position."""
    is_headed = header.is_plain or not hints.positions
    names = column_names([cell.strip() if is_headed else "" for cell in header.cells], name, hints.known)
    filled = (each for each in records if isinstance(each, RowError) or is_filled(each.cells))
    if is_headed:
        for number, record in zip(range(header.title_rows + 1), filled, strict=False):
            if number < header.title_rows:
                place = record.place if isinstance(record, Record) else name
                logger.info("%s is above the header, and is not a row.", place)
            elif isinstance(record, RowError):
                raise UsageError(str(record))
    else:
        logger.info("%s is read as having no header.", name)

    # Files that were joined repeat their header. A single cell may be any word, so one column has no repeats.
    keys = list(map(column_key, header.cells)) if is_headed and len(names) > 1 else []
    for record in filled:
        if isinstance(record, RowError):
            yield record
        elif _repeats_header(record, keys):
            continue
        elif "".join(record.cells[len(names) :]).strip():
            yield RowError(
                f"{record.place}: the row has {counted(len(record.cells), 'cell')}, and the first has {len(names)}. "
                "Put quotes around cells that hold the separator, and remove any title above the header."
            )
        else:
            yield Row(dict(zip(names, record.cells, strict=False)), record.place, record.size)


def _repeats_header(record: Record, keys: list[str]) -> bool:
    if len(record.cells) != len(keys) or column_key(record.cells[0]) not in keys:
        return False
    found = list(map(column_key, record.cells))
    if found != keys and sorted(found) == sorted(keys):
        raise UsageError(f"{record.place} repeats the header in another order. Save each table as a file of its own.")
    return found == keys
