"""A row's label as text, spelled the same whether it came from CSV, JSON or Parquet."""

import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal

import numpy as np

from packtrain.data.formats.fields import Fields
from packtrain.errors import quoted

Label = str | tuple[str, ...]

_WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:\.0*)?", re.ASCII)  # pandas writes 1.0 beside a gap, and numpy 1.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)  # 007 is a name
_ITEM = re.compile(rf"""'([^'\\]*)'|"([^"\\]*)"|({_NUMBER.pattern}|True|False)""")  # as Python and numpy print one
_SEPARATOR = re.compile(r"[,;|]")


def label_in(fields: Fields, column: str) -> Label | None:
    """None if the row has no label. An empty list is a label: the row is of no class."""
    value = fields.get(column)
    if isinstance(value, str):
        value = _listed_in(fields.text(column).strip())
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(_name(each, fields, column) for each in value)
    return None if value is None or (isinstance(value, str) and not value) else _name(value, fields, column)


def canonical(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ").strip()
    if "e+" in name.lower() and is_number(name) and float(name).is_integer():  # a spreadsheet's 1.00E+00
        return str(int(Decimal(name)))
    if whole := _WHOLE.fullmatch(name):
        return whole[1]
    return name.lower() if name.lower() in ("true", "false") else name


def is_whole(name: str) -> bool:
    return bool(_WHOLE.fullmatch(name))


def is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name)) and abs(float(name)) < 1e38  # within fp32


def items_of(label: Label) -> tuple[str, ...]:
    """A list's items, or those of a cell such as `news, sport`."""
    return label if isinstance(label, tuple) else tuple(filter(None, map(canonical, _SEPARATOR.split(label))))


def _name(value: object, fields: Fields, column: str) -> str:
    if not isinstance(value, str | int | float | Decimal | np.number | np.bool_) or not str(value).strip():
        raise fields.error(column, f"must be a name, a number or a list of those, not {quoted(fields.get(column))}")
    return canonical(str(value))


def _listed_in(text: str) -> object:
    """The list that a cell spells, or else its text."""
    if not (text.startswith("[") and text.endswith("]")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str)
    if _ITEM.sub("", text[1:-1]).replace(",", "").strip():
        return text
    return ["".join(groups) for groups in _ITEM.findall(text[1:-1])]
