"""`--columns`: gives a file's own columns the names that a shape knows."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from packtrain.data.arrays import INTEGER_TYPES
from packtrain.data.rows import Row, column_key
from packtrain.data.shapes.fields import Fields, decoded
from packtrain.errors import UsageError, quoted

_STEP = re.compile(r"\[(-?\d{1,9})\]|([^.\[\]]+)")
_ABSENT = object()


@dataclass(frozen=True)
class Column:
    """`target=path`. Paths joined with + become one text, and no path at all hides the column `target`."""

    target: str
    path: str
    dtype: str | None = None

    @classmethod
    def parse(cls, written: str, targets: Collection[str]) -> Self:
        target, equals, path = written.partition("=")
        target, path = column_key(target), path.strip()
        if not equals:
            raise UsageError(f"--columns {quoted(written)} has no '='. Write it as in question=Title,answer=Body.")
        if target not in targets:
            nearest = difflib.get_close_matches(target, targets, n=1)
            raise UsageError(
                f"--columns cannot set {quoted(target)}{f'; did you mean {nearest[0]}' if nearest else ''}. Left of "
                "'=' stands a shape's name, such as text, question, answer or messages, and right of it your column."
            )
        if path == "0":
            raise UsageError(f"--columns {written}: positions count from 1.")
        column, _, dtype = path.rpartition(":")
        return cls(target, column, dtype) if dtype in INTEGER_TYPES else cls(target, path)

    @property
    def roots(self) -> set[str]:
        """The top-level names that it may read."""
        paths = [self.path, *self.path.split("+")]
        return {column_key(name) for path in paths for name in (path, re.split(r"[.\[]", path)[0]) if name}

    @property
    def is_position(self) -> bool:
        return all(path.strip().isdecimal() for path in self.path.split("+"))

    def is_in(self, rows: Iterable[Row]) -> bool:
        if (paths := self.path or self.target) == "reasoning" and not self.path:  # it is inside the turns
            return True
        return any(_ABSENT is not _find(row.fields, paths) or self._joined(row) is not _ABSENT for row in rows)

    def value_in(self, row: Row) -> Any:
        if (value := _find(row.fields, self.path)) is _ABSENT:
            value = self._joined(row)
        if value is _ABSENT:
            return None
        return {"data": value, "dtype": self.dtype} if self.dtype else value

    def _joined(self, row: Row) -> Any:
        parts = {column_key(path): _find(row.fields, path.strip()) for path in self.path.split("+")}
        if any(part is _ABSENT for part in parts.values()):
            return _ABSENT
        lists = (name for name, part in parts.items() if isinstance(part, list))
        parts |= {name: "\n".join(parts[name]) for name in lists if all(isinstance(each, str) for each in parts[name])}
        return "\n\n".join(filter(None, map(Fields(parts, row.place).text, parts)))


def parse_columns(written: Iterable[str], targets: Collection[str]) -> list[Column]:
    """Entries are separated by commas, or given one by one. A comma inside a column's name stays."""
    entries = [entry for each in written for entry in re.split(r",(?=[^,=]*=)", each) if entry.strip()]
    return [Column.parse(entry.strip(", "), targets) for entry in entries]


def mapped(row: Row, columns: Sequence[Column]) -> Mapping[str, Any]:
    """The row with the mapped columns under their new names."""
    if not columns:
        return row.fields
    replaced = {column_key(name) for column in columns for name in (column.target, *column.path.split("+"))}
    positions = {name for name in replaced if name.isdecimal()}
    kept = {
        key: value
        for position, (key, value) in enumerate(row.fields.items(), 1)
        if column_key(key) not in replaced and str(position) not in positions
    }
    return kept | {column.target: column.value_in(row) for column in columns if column.path}


def _find(fields: Mapping[str, Any], path: str) -> Any:
    """A name, a position from 1, or a path such as `answers.text[0]`."""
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
    if (
        isinstance(holder, list | tuple)
        and re.fullmatch(r"-?\d{1,9}", name)
        and -len(holder) <= int(name) < len(holder)
    ):
        return holder[int(name)]
    return _ABSENT
