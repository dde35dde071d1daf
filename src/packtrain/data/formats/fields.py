"""Typed access to a row's fields, with errors that name the row and the field."""

import ast
import json
import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from packtrain.data.formats import names
from packtrain.data.formats.documents import ImageAccess
from packtrain.data.rows import MOST_NESTING, RowError, column_key, is_too_deep
from packtrain.errors import quoted

_FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad"), False),
}
_MOST_LITERAL_SIZE = 2**20  # Python's parser needs hundreds of bytes for each character
_NUMPY_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?<=\})\s+(?=\{)""")  # it writes no commas
_INDEX = re.compile(r"\[\d+\]")
_HALVES_OF_A_CHAT = {*names.QUESTIONS, *names.ANSWERS, *names.SIDES} - {"tool_calls"}
_key = lru_cache(4096)(column_key)


def as_flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def decoded(value: Any) -> Any:
    """Parses a cell whose text is a list or an object: JSON, JSON encoded twice, or Python's repr."""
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


def keys_of(value: object) -> dict[str, Any]:
    """An object's fields that are not null, by their names in lower case. Anything else has none."""
    if not isinstance(value, Mapping):
        return {}
    return {_key(key): each for key, each in value.items() if each is not None}


def role_in(value: object) -> str | None:
    """The role that an object names, or None if it is no turn."""
    keys = keys_of(value)
    for name in names.ROLE_FIELDS:
        if isinstance(keys.get(name), str) and (role := names.ROLES.get(keys[name].strip().lower())):
            return role
    return None


def without_nulls(value: Any) -> Any:
    """Removes the null fields that Arrow pads an object with, so that it has the fields of all other rows."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def columns_flag(*entries: str) -> str:
    """The flag with these entries, as it is typed in a shell."""
    return f"--columns {shlex.quote(','.join(entries))}"


@dataclass(slots=True)
class Scope:
    """How one row is being read, and what was noticed on the way. All the objects inside the row share it."""

    ignored: Collection[str] = ()  # names and paths of inner fields that --columns hides
    reads_masks: bool = True
    refuses_unknown: bool = True
    keeps_last_answer: bool = True  # False where a chat is only read for the prompt before that answer
    images: ImageAccess = field(default_factory=ImageAccess)
    unread: set[str] = field(default_factory=set)  # paths of the inner fields that were left out
    context_marks: dict[str, bool] = field(default_factory=dict)  # the masks seen on turns that are not answers


class Fields:
    """An object's fields in any letter case. Null counts as absent, as in rows that came from a table."""

    def __init__(self, value: object, place: str, path: str = "", scope: Scope | None = None) -> None:
        self.place = place
        self.path = path
        self.scope = scope or Scope()
        if not isinstance(value, dict) and not isinstance(value := decoded(value), Mapping):
            raise RowError(f"{place}: {path.rstrip('.')} must be an object, not {quoted(value)}. Correct that row.")
        if path and self.scope.ignored:
            value = {key: each for key, each in value.items() if not self._is_ignored(_key(key))}
        self.written: Mapping[Any, Any] = value
        self._values: dict[str, Any] = {}
        self._twice: set[str] = set()
        self._read: set[str] = set()
        for key, each in value.items():
            is_nan = isinstance(each, float) and each != each  # pandas' null
            if each is not None and not is_nan and self._values.setdefault(name := _key(key), each) is not each:
                self._twice.add(name)

    def address(self, name: str) -> str:
        """The field's path with no indices, such as `messages[].weight`."""
        return _without_indices(self.path) + name

    def ignoring(self, *fields: str) -> str:
        """The `--columns` flag that ignores these fields. `messages[]` also covers a chat in two columns."""
        addresses = [self.address(name) for name in fields]
        if re.split(r"[.\[]", self.address(""))[0] in _HALVES_OF_A_CHAT:
            addresses = [_in_any_chat(address) for address in addresses]
        return columns_flag(*(f"{address}=" for address in addresses))

    def _is_ignored(self, name: str) -> bool:
        address = self.address(name)
        is_ignored = any(each in self.scope.ignored for each in (name, address, _in_any_chat(address)))
        if is_ignored:
            self.scope.unread.add(address)
        return is_ignored

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.written.items() if _key(key) not in self._read}

    @property
    def is_all_read(self) -> bool:
        return self._read.issuperset(self._values)

    def has_column(self, name: str) -> bool:
        """Whether the field is there at all, even as null."""
        return name in self._values or name in map(_key, self.written)

    def spelling(self, name: str) -> str:
        """The field's name as the row writes it."""
        return next((str(key) for key in self.written if _key(key) == name), name)

    def skip(self, *fields: str) -> None:
        """Marks fields as understood, though nothing is taken from them."""
        self._read.update(fields)

    def take(self, name: str) -> Any:
        """Reads a field and removes it, so that no later step gives it a second meaning."""
        value = self.get(name)
        del self._values[name]
        return value

    def has_none(self, fields: Collection[str]) -> bool:
        return self._values.keys().isdisjoint(fields)

    def all_set(self, fields: Collection[str]) -> list[str]:
        """Those of `fields` that are filled."""
        if self._values.keys().isdisjoint(fields):
            return []
        return [name for name in fields if name in self._values and self.is_set(name)]

    def one_of(self, *fields: str) -> str | None:
        """The first of several spellings of a field that is filled. Refuses another with a different value."""
        found = self.all_set(fields)
        for other in found[1:]:
            if decoded(self.get(other)) != decoded(self.get(found[0])):
                remedy = f"Keep one of them, or add {self.ignoring(other)} to ignore this one"
                raise self.error(self.spelling(other), f"differs from {self.spelling(found[0])}", remedy)
        return found[0] if found else None

    def error(self, name: str, problem: str, remedy: str = "Correct or remove that row") -> RowError:
        return RowError(f"{self.place}: {self.path}{name} {problem}. {remedy}.")

    def refusal(self, problem: str, remedy: str = "Correct or remove that row") -> RowError:
        """An error about the whole object, where `error` is about one of its fields."""
        return RowError(f"{self.place}: {self.path.rstrip('.') or 'the row'} {problem}. {remedy}.")

    def first_of(self, *fields: str) -> str:
        """The first of several spellings of a field that is present. Refuses the row if none is."""
        for name in fields:
            if name in self._values:
                return name
        listed = ", ".join(f"{quoted(name)}" for name in list(self.written)[:20]) or "none"
        raise self.error(fields[0], f"is missing or null (the fields are {listed})")

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._twice:
            raise self.error(name, "stands twice, in different spellings")
        self._read.add(name)
        return self._values.get(name, default)

    def is_set(self, name: str) -> bool:
        """False if the field is null, blank, or an empty list or object, also one written as text."""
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

    def first_text(self, *fields: str) -> str:
        for name in fields:
            if name in self._values and (text := self.text(name)):
                return text
        return ""

    def flag(self, name: str) -> bool | None:
        """The field as a boolean, or None if it is absent."""
        if name not in self._values or not self.is_set(name):
            return None
        if (flag := as_flag(self.get(name))) is None:
            remedy = f"Correct that row, or add {self.ignoring(name)} to ignore that field in all rows"
            raise self.error(name, f"must be true or false, or 1 or 0, not {quoted(self.get(name))}", remedy)
        return flag

    def items(self, name: str) -> list[Any]:
        """The field as a list. A single object counts as a list of one."""
        value = decoded(self.get(name)) if self.is_set(name) else []
        if isinstance(value, Mapping):
            return [value]
        if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.ndim):
            raise self.error(name, f"must be a list, not {quoted(value)}")
        return list(value)

    def objects(self, name: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.items(name)):
            yield self.child(f"{name}[{index}]", value)

    def inner(self, name: str) -> "Fields":
        return self.child(name, self.get(name))

    def child(self, name: str, value: object) -> "Fields":
        """Wraps `value` as an object inside this one. A provider's converter gives objects already wrapped."""
        return value if isinstance(value, Fields) else Fields(value, self.place, f"{self.path}{name}.", self.scope)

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


@lru_cache(4096)
def _without_indices(path: str) -> str:
    return column_key(_INDEX.sub("[]", path))


def _in_any_chat(address: str) -> str:
    _, is_in_a_list, rest = address.partition("[]")
    return f"messages[]{rest}" if is_in_a_list else address
