"""Excel and OpenDocument workbooks. A sheet is a table with the cells that its CSV would have."""

import logging
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice, repeat
from typing import Any, BinaryIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, PasswordError, SheetTypeEnum, SheetVisibleEnum

from packtrain.data.readers.locations import choose_section
from packtrain.data.readers.tables import HEADER_ROWS, Header, Record, find_header, is_filled, read_table
from packtrain.data.rows import Hints, Row, RowError, Rows, check_expansion, checked_row, column_key
from packtrain.errors import UsageError, first_line, quoted

logger = logging.getLogger(__name__)

# calamine holds every cell of a sheet's rectangle, also the empty ones. A larger file may span more.
FREE_CELLS = 2**22
CELLS_FOR_EACH_BYTE = 16

_AS_CSV = "save the sheet as CSV"
_WORKBOOK = "xl/workbook.xml"
_WORKBOOK_PARTS = {_WORKBOOK, "xl/workbook.bin", "content.xml"}

# Digits with an optional percent sign, between literal texts such as a currency: 0%, 0.00, 00000 or "$"#,##0.00
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^\]]*\]|_.|[$€£¥ ])*'
_SIMPLE_FORMAT = re.compile(rf"({_LITERAL})(#,##)?(0+)(?:\.(0+))?(%?)({_LITERAL})(;.*)?")
_MARKUP = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|_.')

_LINKS, _STRINGS, _STYLES = "xl/_rels/workbook.xml.rels", "xl/sharedStrings.xml", "xl/styles.xml"
# Of the formats that a file names only by number, those that are the same in every country
_BUILT_IN_FORMATS = {"1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00", "9": "0%", "10": "0.00%"}

_ByCell = dict[int, dict[int, str]]  # by row and column, from 0


@dataclass
class _Survey:
    """What calamine does not tell of an .xlsx sheet: its size in memory, number formats and uncomputed formulas."""

    rows: int = 0
    columns: int = 0
    shared_text: int = 0  # characters; the file stores a repeated text once, and calamine once for each cell
    uncomputed: _ByCell = field(default_factory=dict)
    number_formats: _ByCell = field(default_factory=dict)


class _NoValue(str):
    """A cell that shows an error such as #N/A, or a formula that was never computed."""


def read_workbook(file: BinaryIO, name: str, size: int, sheet: str | None, hints: Hints) -> Rows:
    try:
        book = _Workbook(file, name, size)
        title = book.choose(sheet, hints)
        records = book.records(title)
        header = book.header(title, hints)
    except (UsageError, KeyboardInterrupt, SystemExit):
        raise
    except PasswordError:
        raise UsageError(f"{name} is encrypted. Save a copy without a password.") from None
    except BaseException as error:  # a panic in calamine's Rust code is no Exception
        raise UsageError(
            f"{name} cannot be read as a workbook: {first_line(error)}. If it is damaged, copy it again. If it has a "
            "password, save a copy without one. Otherwise save the sheet as CSV."
        ) from None
    for row in read_table(records, name, header, hints):
        yield _checked(row, hints) if isinstance(row, Row) else row


def _checked(row: Row, hints: Hints) -> Row | RowError:
    """Refuses a cell with no value in a column that may be trained on. In any other column it is text."""
    for position, (column, cell) in enumerate(row.fields.items(), 1):
        if isinstance(cell, _NoValue) and (column_key(column) in hints.known or str(position) in hints.positions):
            if cell.startswith("="):
                return RowError(
                    f"{row.place}: {column} is the formula {quoted(cell)}, and the file holds no result for it. Open "
                    "and save the workbook in Excel or LibreOffice, or store the cell as text."
                )
            return RowError(f"{row.place}: {column} holds the error {cell}. Correct that cell, or store it as text.")
    return checked_row({column: str(cell) for column, cell in row.fields.items()}, row.place, row.size)


class _Workbook:
    def __init__(self, file: BinaryIO, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self._archive = self._checked_archive(file) if file.read(2) == b"PK" else None  # an .xls is no zip
        self._loaded: dict[str, tuple[CalamineSheet, _Survey]] = {}  # the last sheet that has cells
        file.seek(0)
        self._book = CalamineWorkbook.from_filelike(file)

    def choose(self, asked: str | None, hints: Hints) -> str:
        """The sheet that was asked for, or else the only visible one that is not empty."""
        sheets = [each for each in self._book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if asked is not None:
            return choose_section(self._name, "sheets", [each.name for each in sheets], asked)
        if hidden := [each.name for each in sheets if each.visible != SheetVisibleEnum.Visible]:
            logger.info("%s has hidden sheets, which are read only by name: %s.", self._name, ", ".join(hidden))
        headers = {each.name: self.header(each.name, hints) for each in sheets if each.name not in hidden}
        filled = [title for title, header in headers.items() if header.cells]
        filled.sort(key=lambda title: -headers[title].known)  # a refusal suggests the first
        return choose_section(self._name, "sheets", filled or [sheets[0].name], None)

    def header(self, title: str, hints: Hints) -> Header:
        return find_header([record.cells for record in islice(self.records(title), HEADER_ROWS)], hints)

    def records(self, title: str) -> Iterator[Record]:
        """The rows that are not blank, from column A on."""
        sheet, survey = self._load(title)
        formulas = survey.uncomputed
        last_row, last_column = sheet.end or (-1, -1)
        height = max([last_row, *formulas]) + 1
        width = max([last_column, *chain.from_iterable(formulas.values())]) + 1
        margin = [""] * sheet.start[1] if sheet.start else []
        rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True) if sheet.start else iter(())
        for index, values in zip(range(height), chain(rows, repeat([])), strict=False):
            if index not in formulas and values.count("") == len(values):
                continue
            formats = survey.number_formats.get(index, {})
            cells = [
                _NoValue(value.value) if isinstance(value, CellError) else _cell_text(value, formats.get(column))
                for column, value in enumerate([*margin, *values])
            ]
            cells += [""] * (width - len(cells))
            for column, formula in formulas.get(index, {}).items():
                cells[column] = _NoValue(formula)
            if is_filled(cells):
                yield Record(cells, f"{self._name}:{title}, row {index + 1}", sum(map(len, cells)))

    def _load(self, title: str) -> tuple[CalamineSheet, _Survey]:
        if title in self._loaded:
            return self._loaded[title]
        survey = _Survey()
        if self._archive and _WORKBOOK in self._archive.namelist():
            survey = _survey_of(self._archive, title)
            self._check_extent(title, survey.rows, survey.columns)
            check_expansion(self._name, self._size, survey.shared_text, _AS_CSV)
        sheet = self._book.get_sheet_by_name(title, load_merged_cells=False)
        if sheet.end:
            self._check_extent(title, sheet.end[0] + 1, sheet.end[1] + 1)
            self._loaded = {title: (sheet, survey)}
        return sheet, survey

    def _checked_archive(self, file: BinaryIO) -> ZipFile:
        archive = ZipFile(file)
        if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
            raise UsageError(f"{self._name} is a zip archive, and no workbook. Unpack it, and give the folder.")
        check_expansion(self._name, self._size, sum(member.file_size for member in archive.infolist()), _AS_CSV)
        if damaged := archive.testzip():  # which also finds a part that is larger than it says
            raise BadZipFile(f"its part {damaged} fails the checksum")
        return archive

    def _check_extent(self, title: str, rows: int, columns: int) -> None:
        if rows * columns > max(FREE_CELLS, CELLS_FOR_EACH_BYTE * self._size):
            raise UsageError(
                f"{self._name}:{title} reaches to row {rows:,} and column {columns:,}, and is nearly empty. The limit "
                f"for such a sheet is {FREE_CELLS:,} cells. Delete the cells that lie far from the table."
            )


def _cell_text(value: object, number_format: str | None = None) -> str:
    """A cell as its CSV has it. Dates and times are in ISO 8601, as Excel's spelling depends on the computer."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        digits = repr(value).removesuffix(".0") if value.is_integer() else f"{value:.15g}"  # Excel's precision
        if value and not 1e-10 < abs(value) < 1e20:
            return digits
        return _formatted(Decimal(digits), number_format or "") or f"{Decimal(digits):f}"
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _formatted(number: Decimal, number_format: str) -> str | None:
    """Applies a simple number format, or gives None for any other. A negative number gets a minus sign."""
    if not (found := _SIMPLE_FORMAT.fullmatch(number_format)):
        return None
    before, thousands, whole, decimals, percent, after, _ = found.groups("")
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{abs(number) * (100 if percent else 1):{',' if thousands else ''}.{len(decimals)}f}".zfill(width)
    before, after = (_MARKUP.sub(r"\1\2\3", literal) for literal in (before, after))
    return f"{'-' if number < 0 else ''}{before}{digits}{percent}{after}"


def _survey_of(archive: ZipFile, title: str) -> _Survey:
    workbook = ElementTree.fromstring(archive.read(_WORKBOOK))
    # A library that cannot compute formulas stores nothing or 0, and asks Excel to compute them on opening.
    is_stale = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    strings = _elements(archive, _STRINGS, "si") if _STRINGS in archive.namelist() else ()
    lengths = [sum(map(len, each.itertext())) for each in strings]
    formats = _number_formats(archive)

    found = _Survey()
    for row, column, cell in _cells(archive, _part_of(archive, workbook, title)):
        parts = {child.tag.rpartition("}")[2]: child.text or "" for child in cell}
        value = parts.get("v")
        is_empty_text = value == "" and cell.get("t") == "str"
        if "f" in parts and "is" not in parts and not is_empty_text and (not value or (is_stale and value == "0")):
            found.uncomputed.setdefault(row - 1, {})[column - 1] = f"={parts['f']}"
        elif value and cell.get("t") == "s":
            found.shared_text += lengths[int(value)]
        elif number_format := formats.get(cell.get("s", "")):
            found.number_formats.setdefault(row - 1, {})[column - 1] = number_format
        found.rows = max(found.rows, row)
        found.columns = max(found.columns, column)
    return found


def _number_formats(archive: ZipFile) -> dict[str, str | None]:
    """The number format of each cell style, by the style's number."""
    if _STYLES not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read(_STYLES))
    own = {each.get("numFmtId", ""): each.get("formatCode") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    codes = _BUILT_IN_FORMATS | own
    cell_styles = styles.iterfind("{*}cellXfs/{*}xf")
    return {str(number): codes.get(style.get("numFmtId", "0")) for number, style in enumerate(cell_styles)}


def _part_of(archive: ZipFile, workbook: Element, title: str) -> str:
    sheet = next(each for each in workbook.iterfind("{*}sheets/{*}sheet") if each.get("name") == title)
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    target = next(
        each.attrib["Target"] for each in ElementTree.fromstring(archive.read(_LINKS)) if each.get("Id") == link
    )
    return posixpath.normpath(posixpath.join("/xl", target)).removeprefix("/")


def _cells(archive: ZipFile, part: str) -> Iterator[tuple[int, int, Element]]:
    """The cells that have content, with their row and column from 1. One with no address follows the one before."""
    row = 0
    for element in _elements(archive, part, "row"):
        row = int(element.get("r", row + 1))
        column = 0
        for cell in element:
            column = _column_number(cell.get("r", "")) or column + 1
            if len(cell):
                yield row, column, cell


def _column_number(address: str) -> int:
    number = 0
    for letter in address.rstrip("0123456789").upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def _elements(archive: ZipFile, part: str, tag: str) -> Iterator[Element]:
    with archive.open(part) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.rpartition("}")[2] == tag:
                yield element
                element.clear()
