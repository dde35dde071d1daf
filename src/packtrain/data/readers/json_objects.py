"""A JSON file that is one object. It may be a row, hold its rows under a key, or be a table as pandas writes it."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from packtrain.data.formats import names
from packtrain.data.readers.locations import choose_section, refuse_section
from packtrain.data.readers.tables import column_names
from packtrain.data.rows import Hints, Row, RowError, Rows, checked_row, column_key
from packtrain.errors import UsageError, quoted
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "train", "validation", "test"}
_SETTINGS = {*names.SYSTEMS, "tools", "functions", "chat_template_kwargs"}  # they make no row on their own
_OF_A_ROW_OR_THE_FILE = names.NAMES - _SETTINGS - {"instruction", "enable_thinking", "reasoning_effort"}
_WITHIN_A_ROW = {"role", "content", "from", "value", "parts", "base64"}  # keys of a turn, or of a packed array


def rows_in(whole: Row, name: str, section: str | None, hints: Hints) -> Rows:
    fields = whole.fields
    if lists := _lists_of_rows(fields, hints):
        key = choose_section(name, "splits", lists, section)
        values = fields[key]
        beside = {each: value for each, value in fields.items() if each not in lists}
        if isinstance(values[0], list):
            values = list(_named(values, beside.pop("columns", None), name, hints))
    else:
        refuse_section(name, section)
        values = _table_in(fields, name, hints)
        beside = {}
    if not values:
        yield whole

    shared = {key: value for key, value in beside.items() if column_key(key) in hints.known and _is_set(value)}
    if unclear := [key for key in shared if column_key(key) in _OF_A_ROW_OR_THE_FILE]:
        raise UsageError(
            f"{name}: {quoted(unclear[0])} beside the rows could be part of each row, or describe the file. Move it "
            "into the rows, or remove it."
        )
    if unread := [quoted(key) for key in beside if column_key(key) not in hints.known]:
        logger.info("%s: ignored beside the rows: %s.", name, ", ".join(unread[:20]))
    for number, value in enumerate(values, 1):
        place = f"{name}, row {number}"
        row = value if isinstance(value, RowError) else checked_row(value, place, whole.size // len(values))
        yield _with_shared(row, shared) if shared and isinstance(row, Row) else row


def _lists_of_rows(fields: Mapping[str, Any], hints: Hints) -> list[str]:
    """The keys that hold rows. If one does, every other list of objects may too, unless it is a known column."""
    lists = {key: value[0] for key, value in fields.items() if value and isinstance(value, list)}
    wrappers = [key for key in lists if key.lower() in _WRAPPERS and isinstance(lists[key], dict | list)]
    if "columns" not in lists and hints.known_among(fields.keys() - wrappers) - _SETTINGS:
        wrappers = [key for key in wrappers if isinstance(lists[key], dict)]  # a row may have a matrix as its "data"
    objects = [key for key in lists if isinstance(lists[key], dict) and key not in wrappers]
    if hints.known_among(objects) - _SETTINGS:  # the turns of a chat
        return wrappers if len(wrappers) > 1 else []
    others = [key for key in objects if column_key(key) not in hints.known and key != "columns"]
    if wrappers:
        return wrappers + others
    if hints.known_among(fields) - _SETTINGS:
        return []
    columns = [hints.known_among(lists[key]) for key in others]
    return others if any(len(each) > 1 or each & {*names.CHATS} for each in columns) else []


def _named(rows: list[Any], columns: object, name: str, hints: Hints) -> Iterator[dict[str, Any] | RowError]:
    """Names the cells of rows that are lists, as in pandas' orient="split"."""
    if not isinstance(columns, list):
        raise UsageError(f'{name}: its rows are lists. Name their cells, as in "columns": ["question", "answer"].')
    header = [each.get("name", "") if isinstance(each, dict) else each for each in columns]
    keys = column_names(list(map(str, header)), name, hints.known)
    for number, cells in enumerate(rows, 1):
        if isinstance(cells, list) and len(cells) == len(keys):
            yield dict(zip(keys, cells, strict=True))
        else:
            wanted = counted(len(keys), "cell")
            yield RowError(f"{name}, row {number}: {quoted(cells)} is not a list of {wanted}. Correct it.")


def _table_in(fields: Mapping[str, Any], name: str, hints: Hints) -> list[Any]:
    """The rows of a table by column or by index, or none if the object is no table."""
    values = list(fields.values())
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        texts = [column_key(key) for key, value in fields.items() if all(isinstance(each, str) for each in value)]
        if len(texts) > 1 or texts == ["text"]:
            return [dict(zip(fields, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not all(value and isinstance(value, dict) for value in values):
        return []
    inner = list(dict.fromkeys(key for value in values for key in value))
    orient = _orient_of(fields, inner, name, hints)
    if orient == "columns":
        return [{key: column.get(index) for key, column in fields.items()} for index in inner]
    return values if orient == "index" else []


def _orient_of(fields: Mapping[str, Any], inner: list[str], name: str, hints: Hints) -> str | None:
    """For an object of objects: "columns" if its keys name columns, "index" if they name rows, None if it is a row."""
    outer_counts = all(map(str.isdecimal, fields))
    inner_counts = all(map(str.isdecimal, inner))
    if outer_counts != inner_counts:
        return "columns" if inner_counts else "index"
    if known := hints.known_among(fields):
        is_square = all(len(value) == len(inner) for value in fields.values())
        has_paths = any(path.partition(".")[0] in known for path in hints.known if "." in path)
        is_row = has_paths or hints.known_among(inner) or _WITHIN_A_ROW.intersection(inner)
        return "columns" if is_square and not is_row else None
    if hints.known_among(inner):
        return "index"
    raise UsageError(
        f"{name}: its keys, such as {quoted(next(iter(fields)))}, could name columns or rows. Save it as a list of "
        'rows, as pandas does with orient="records".'
    )


def _is_set(value: object) -> bool:
    return value not in (None, "", [], {})


def _with_shared(row: Row, shared: Mapping[str, Any]) -> Row | RowError:
    """Adds the fields that stand beside the rows."""
    fields = dict(row.fields)
    own = {column_key(key): key for key in fields}
    for key, value in shared.items():
        spellings = names.SYSTEMS if column_key(key) in names.SYSTEMS else (column_key(key),)
        key = next((own[each] for each in spellings if each in own), key)
        if _is_set(fields.get(key)) and fields[key] != value:
            return RowError(f"{row.place}: {key} differs from the one beside the rows. Remove one of the two.")
        fields[key] = value
    return row._replace(fields=fields)
