"""`--columns`: gives a file's own columns the names that a format knows."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from packtrain.data.arrays import INTEGER_TYPES
from packtrain.data.formats import names
from packtrain.data.formats.fields import Fields, Scope, decoded
from packtrain.data.formats.masks import ROW_MASKS, TURN_MASKS
from packtrain.data.formats.providers import PROVIDERS, Provider
from packtrain.data.rows import Row, RowError, column_key
from packtrain.errors import UsageError, quoted

_STEP = re.compile(r"\[(-?\d{1,9})\]|([^.\[\]]+)")
_ABSENT = object()
# A refusal may name these for a row that lies past the sampled ones, so hiding one is never taken for a misspelling.
_HIDEABLE = frozenset((*names.KNOWN, *ROW_MASKS, *TURN_MASKS))
# Hiding a column of such a name leaves alone the fields inside turns and tools, which cannot be read without them.
_STRUCTURAL = frozenset(
    (
        *("role", "from", "speaker", "content", "value", "text", "parts", "type", "name", "id", "description"),
        *("input", "output", "response", "result", "arguments", "args", "parameters", "schema", "summary", "score"),
        *("completion", "function", "tool_calls", "tools", "system", "thought", *names.CHATS, *names.REASONING),
    )
)


@dataclass(frozen=True)
class Column:
    """`target=path`. Paths joined with + become one text, and no path at all hides the column or field `target`."""

    target: str
    path: str
    dtype: str | None = None

    @classmethod
    def parse(cls, written: str) -> Self:
        target, equals, path = written.partition("=")
        target = column_key(target)
        path = path.strip()
        if not equals:
            raise UsageError(f"--columns {quoted(written)} has no '='. Write it as in question=Title,answer=Body.")
        if target not in names.NAMES and (path or not target):
            nearest = difflib.get_close_matches(target, names.NAMES, n=1)
            raise UsageError(
                f"--columns cannot set {quoted(target)}{f'; did you mean {nearest[0]}' if nearest else ''}. Left of "
                "'=' stands a known name, such as text, question, answer or messages, and right of it your column."
            )
        if path == "0":
            raise UsageError(f"--columns {written}: positions count from 1.")
        column, _, dtype = path.rpartition(":")
        return cls(target, column, dtype) if dtype in INTEGER_TYPES else cls(target, path)

    @property
    def roots(self) -> set[str]:
        """The top-level columns that this mapping may read."""
        paths = [self.path, *self.path.split("+")]
        return {column_key(name) for path in paths for name in (path, re.split(r"[.\[]", path)[0]) if name}

    @property
    def is_position(self) -> bool:
        return all(path.strip().isdecimal() for path in self.path.split("+"))

    def is_in(self, rows: Sequence[Row]) -> bool:
        """Whether the mapping applies to these rows, as written or as their provider converts them."""
        if not self.path:
            if self.target in _HIDEABLE or "." in self.target:
                return True
            key = re.compile(rf"""['"]{re.escape(self.target)}\\*['"]""")  # at any depth, also in JSON text
            return any(
                _child(row.fields, self.target) is not _ABSENT or key.search(column_key(row.fields)) for row in rows
            )
        if any(self._look_up(row) is not _ABSENT for row in rows):
            return True
        providers = providers_of(rows)
        for row in rows:
            with suppress(RowError):
                if self._look_up(row._replace(fields=mapped(row, (), providers))) is not _ABSENT:
                    return True
        return False

    def value_in(self, row: Row) -> Any:
        if (value := self._look_up(row)) is _ABSENT:
            return None
        return {"data": value, "dtype": self.dtype} if self.dtype else value

    def _look_up(self, row: Row) -> Any:
        if (value := _find(row.fields, self.path)) is not _ABSENT:  # a column's own name may hold a +
            return value
        parts = {column_key(path): _find(row.fields, path.strip()) for path in self.path.split("+")}
        if any(part is _ABSENT for part in parts.values()):
            return _ABSENT
        lists = (name for name, part in parts.items() if isinstance(part, list))
        parts |= {name: "\n".join(parts[name]) for name in lists if all(isinstance(each, str) for each in parts[name])}
        return "\n\n".join(filter(None, map(Fields(parts, row.place).text, parts)))


def parse_columns(written: Iterable[str]) -> list[Column]:
    """Parses `--columns`. Commas separate its entries, except a comma inside a column's name."""
    entries = [entry for each in written for entry in re.split(r",(?=[^,=]*=)", each) if entry.strip()]
    return [Column.parse(entry.strip(", ")) for entry in entries]


def ignored_within(columns: Iterable[Column], present: Collection[str]) -> frozenset[str]:
    """The names and paths of the inner fields that `columns` hide. `present` has the names of the rows' columns.

    `weight=` is about a row's own weight where the rows have one, so that their turns' masks still count.
    """
    hidden = {column.target for column in columns if not column.path}
    return frozenset(hidden - _STRUCTURAL - {name for name in TURN_MASKS if name in present})


def providers_of(rows: Sequence[Row], columns: Sequence[Column] = ()) -> tuple[Provider, ...]:
    """The providers whose format any of the rows is in."""
    found = set()
    for row in rows:
        fields = Fields(_visible(row, columns), row.place)
        for each in PROVIDERS:
            with suppress(RowError):
                if each not in found and each.owns(fields):
                    found.add(each)
    return tuple(each for each in PROVIDERS if each in found)


def mapped(
    row: Row, columns: Sequence[Column], providers: Sequence[Provider] = (), scope: Scope | None = None
) -> Mapping[str, Any]:
    """The row's fields after its providers' conversions and the `--columns` mappings."""
    if not providers or any(column.is_position for column in columns):
        return _renamed(row.fields, row, columns) if columns else row.fields
    fields = _visible(row, columns)
    taken = {column_key(path) for column in columns for path in column.path.split("+")}
    for each in providers:
        converted = each.convert(Fields(fields, row.place, scope=scope))
        if any(column_key(key) in converted and column_key(key) in taken for key in fields):
            continue  # a mapping decides what such a column means
        fields = {key: value for key, value in fields.items() if column_key(key) not in converted}
        fields |= {name: value for name, value in converted.items() if value is not None}
    return _renamed(fields, row._replace(fields={**fields, **row.fields}), columns)


def _visible(row: Row, columns: Sequence[Column]) -> dict[str, Any]:
    hidden = {column.target for column in columns if not column.path}
    return {key: value for key, value in row.fields.items() if not hidden or column_key(key) not in hidden}


def _renamed(fields: Mapping[str, Any], source: Row, columns: Sequence[Column]) -> dict[str, Any]:
    """Applies the mappings to `fields`, looking their paths up in `source`."""
    replaced = {column_key(name) for column in columns for name in (column.target, *column.path.split("+"))}
    positions = {name for name in replaced if name.isdecimal()}
    kept = {
        key: value
        for position, (key, value) in enumerate(fields.items(), 1)
        if column_key(key) not in replaced and str(position) not in positions
    }
    return kept | {column.target: column.value_in(source) for column in columns if column.path}


def _find(fields: Mapping[str, Any], path: str) -> Any:
    """The value at a column's name, its position from 1, or a path such as `answers.text[0]`."""
    if (value := _child(fields, path)) is not _ABSENT or not path:
        return value
    if path.isdecimal() and len(path) < 9:
        return list(fields.values())[int(path) - 1] if 0 < int(path) <= len(fields) else _ABSENT
    value = fields
    for index, name in _STEP.findall(path):
        value = _child(decoded(value), index or name)
    return _ABSENT if value is fields else value


def _child(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        if name in holder:
            return holder[name]
        return next((value for key, value in holder.items() if column_key(key) == column_key(name)), _ABSENT)
    if isinstance(holder, list | tuple) and re.fullmatch(r"-?\d{1,9}", name):
        with suppress(IndexError):
            return holder[int(name)]
    return _ABSENT
