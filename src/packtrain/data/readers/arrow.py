"""Parquet and Arrow files, and anything else that gives record batches."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from packtrain.data.readers.tables import column_names
from packtrain.data.rows import (
    MOST_ROW_SIZE,
    TOO_LARGE,
    ClassName,
    Hints,
    RowError,
    Rows,
    SpelledFloat,
    check_expansion,
    checked_row,
)
from packtrain.errors import UsageError, first_line, quoted

_BATCH_ROWS = 256

_Names = Mapping[int, ClassName | None]


def parquet_batches(file: BinaryIO, name: str, size: int) -> Iterator[pa.RecordBatch]:
    reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    groups = [reader.metadata.row_group(index).total_byte_size for index in range(reader.num_row_groups)]
    check_expansion(name, size, sum(groups))
    for index, group_bytes in enumerate(groups):
        yield from reader.iter_batches(_rows_at_once(group_bytes), row_groups=[index], use_threads=False)


def ipc_batches(file: BinaryIO, *, has_footer: bool) -> Iterator[pa.RecordBatch]:
    opener = pa.ipc.open_file if has_footer else pa.ipc.open_stream
    reader = opener(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
    for batch in batches:
        batch.validate(full=True)  # a damaged offset would be a stray read
        yield batch


def _rows_at_once(stored_bytes: int) -> int:
    """How many rows to decode at once. With a dictionary, each row can be as large as all that is stored."""
    return min(max(2**31 // max(stored_bytes, 1), 16), _BATCH_ROWS)


def read_batches(batches: Iterable[pa.RecordBatch], name: str, hints: Hints, stored: int | None = None) -> Rows:
    """Yields the rows of record batches. `stored` is the size of their file, if they come from one."""
    number = 0
    try:
        for batch in batches:
            _refuse_pickles(batch.schema, name)
            columns = column_names(batch.schema.names, name, hints.known)
            classes = _class_names(batch.schema) if hints.is_labelled else {}
            if stored is not None:
                check_expansion(name, stored, batch.nbytes)
            for some in _pieces(batch):
                place = f"{name}, row {number + 1}"
                if some.nbytes > MOST_ROW_SIZE:
                    yield RowError(f"{place}: {TOO_LARGE}.")
                else:
                    yield from _rows(some, columns, classes, name, number)
                number += len(some)
    except UsageError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        raise UsageError(
            f"{name} cannot be read after row {number}: {first_line(error)}. Copy or write it again."
        ) from None


def _refuse_pickles(schema: pa.Schema, name: str) -> None:
    for field in schema:
        if (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.py_extension_type":
            raise UsageError(f"{name}: the column {quoted(field.name)} is pickled, and is never loaded. Remove it.")


def _class_names(schema: pa.Schema) -> dict[str, _Names]:
    """By column, the names of the numbers, from the `ClassLabel`s that `datasets` writes into a schema."""
    found: dict[str, _Names] = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                names = tuple(map(str, item["names"]))
                named = {number: ClassName(name) for number, name in enumerate(names)}
                for each in named.values():
                    each.names = names
                found[column] = {-1: None, **named}  # its mark for a row with no label
    return found


def _named(value: Any, names: _Names) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return names.get(value, value) if isinstance(value, int) else value


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cuts a batch into slices that are within the size limit, or a single row."""
    schema = pa.schema(_unshared(pa.struct(batch.schema)))
    count = _rows_at_once(batch.nbytes)
    for start in range(0, len(batch), count):
        some = batch[start : start + count]
        some = some if schema.equals(batch.schema) else some.cast(schema)
        yield from (some[at : at + 1] for at in range(len(some))) if some.nbytes > MOST_ROW_SIZE else [some]


def _unshared(kind: pa.DataType) -> pa.DataType:
    """The type without dictionaries and views, whose slices would seem as large as the whole."""
    if isinstance(kind, pa.DictionaryType):
        return _unshared(kind.value_type)
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_unshared(field.type)) for field in kind])
    if _is_list(kind) and (inner := _unshared(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _rows(batch: pa.RecordBatch, columns: list[str], classes: Mapping[str, _Names], name: str, before: int) -> Rows:
    size = batch.nbytes // len(batch)
    cells = (
        [_named(each, classes[key]) for each in column.to_pylist()] if key in classes else _values(column)
        for key, column in zip(batch.schema.names, batch.columns, strict=True)
    )
    for number, values in enumerate(zip(*cells, strict=True), before + 1):
        if len(values) == 1 or any(value is not None for value in values):
            yield checked_row(dict(zip(columns, values, strict=True)), f"{name}, row {number}", size)


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    if _is_list(kind) and pa.types.is_integer(kind.value_type) and not column.null_count + column.values.null_count:
        return list(column.to_numpy(zero_copy_only=False))  # token ids, without an object for each
    if pa.types.is_floating(kind) and kind.bit_width < 64:  # as a Python float it would gain digits
        return [text and SpelledFloat(text) for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_temporal(kind):
        column = column.cast(pa.string())  # Python's types would change their spelling, or overflow
    return [_plain(value, kind) for value in column.to_pylist()]


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _plain(value: Any, kind: pa.DataType) -> Any:
    """The value as it was in JSON. A struct has the fields of all rows, so its nulls are fields that were absent."""
    if value is None:
        return None
    if isinstance(kind, pa.StructType):
        return {each.name: _plain(value[each.name], each.type) for each in kind if value[each.name] is not None}
    if isinstance(kind, pa.MapType):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if _is_list(kind):
        return [_plain(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) else value
