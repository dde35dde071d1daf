"""Typed access to a row's fields, with errors that name the row and the field."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from packtrain.data.rows import MOST_NESTING, RowError, column_key, is_too_deep
from packtrain.errors import quoted

_FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad"), False),
}
_MOST_LITERAL_SIZE = 2**20  # Python's parser needs hundreds of bytes for each character
_NUMPY_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?<=\})\s+(?=\{)""")  # it writes no commas
_key = lru_cache(4096)(column_key)


def as_flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def decoded(value: Any) -> Any:
    """A list or an object that a cell holds as text: as JSON, as JSON twice over, or as Python prints it."""
    for _ in range(2):
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"')):
            break
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if len(value) < _MOST_LITERAL_SIZE:  # parsing a literal runs no code
                    return ast.literal_eval(_NUMPY_GAP.sub(lambda found: found[1] or ",", value.strip()))
            break
    return value


class Fields:
    """An object's fields in any letter case. Null counts as absent, as in rows that came from a table."""

    def __init__(self, value: object, place: str, path: str = "") -> None:
        self.place, self.path = place, path
        if not isinstance(value, dict) and not isinstance(value := decoded(value), Mapping):
            raise RowError(f"{place}: {path.rstrip('.')} must be an object, not {quoted(value)}. Correct that row.")
        self.written: Mapping[Any, Any] = value
        self._values: dict[str, Any] = {}
        self._twice: set[str] = set()
        self._read: set[str] = set()
        self.unread_within: set[str] = set()
        for key, each in value.items():
            is_nan = isinstance(each, float) and each != each  # pandas' null
            if each is not None and not is_nan and self._values.setdefault(name := _key(key), each) is not each:
                self._twice.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.written.items() if _key(key) not in self._read}

    @property
    def is_all_read(self) -> bool:
        return self._read.issuperset(self._values)

    def error(self, name: str, problem: str, remedy: str = "Correct or remove that row") -> RowError:
        return RowError(f"{self.place}: {self.path}{name} {problem}. {remedy}.")

    def first_of(self, *names: str) -> str:
        """The one of several names for a field that this object uses."""
        for name in names:
            if name in self._values:
                return name
        listed = ", ".join(f"{quoted(name)}" for name in list(self.written)[:20]) or "none"
        raise self.error(names[0], f"is missing or null (the fields are {listed})")

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._twice:
            raise self.error(name, "stands twice, in different spellings")
        self._read.add(name)
        return self._values.get(name, default)

    def is_set(self, name: str) -> bool:
        """Whether the field is more than a table's way of leaving it out."""
        value = self.get(name)
        if isinstance(value, str):
            return value.strip() not in ("", "[]", "{}", "null", '""')
        return value is not None and not (isinstance(value, list | tuple | dict) and not value)

    def text(self, name: str) -> str:
        """The field as text, or "" if it is absent."""
        value = self.get(name, "")
        if not isinstance(value, str):
            if isinstance(value, bool) or not isinstance(value, int | float | Decimal | np.number):
                raise self.error(name, f"must be text, not {quoted(value)}")
            return str(value)  # an answer such as 42, saved without quotes
        if not value.isascii():
            self._check_characters(name, value)
        return value

    def first_text(self, *names: str) -> str:
        for name in names:
            if name in self._values and (text := self.text(name)):
                return text
        return ""

    def flag(self, name: str) -> bool | None:
        """None if the field is absent."""
        if name not in self._values or not self.is_set(name):
            return None
        if (flag := as_flag(self.get(name))) is None:
            raise self.error(name, f"must be true or false, or 1 or 0, not {quoted(self.get(name))}")
        return flag

    def items(self, name: str) -> list[Any]:
        """A single object counts as a list of one."""
        value = decoded(self.get(name)) if self.is_set(name) else []
        if isinstance(value, Mapping):
            return [value]
        if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.ndim):
            raise self.error(name, f"must be a list, not {quoted(value)}")
        return list(value)

    def objects(self, name: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.items(name)):
            yield Fields(value, self.place, f"{self.path}{name}[{index}].")

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name), self.place, f"{self.path}{name}.")

    def json_object(self, name: str, value: Any) -> dict[str, Any]:
        """`value`, from the field `name`, as an object that a template can write."""
        if not isinstance(value := decoded(value), dict):
            raise self.error(name, f"must be a JSON object, not {quoted(value)}")
        self.json_text(name, value)
        return value

    def json_text(self, name: str, value: Any) -> str:
        if is_too_deep(value):
            raise self.error(name, f"is nested deeper than the limit of {MOST_NESTING} levels")
        try:
            text = json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise self.error(name, f"must hold only JSON ({error})") from None
        self._check_characters(name, text)
        return text

    def _check_characters(self, name: str, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error(name, "holds half of a surrogate pair, which is no character") from None
