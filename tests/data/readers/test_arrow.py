"""Parquet, Arrow, `datasets`, and tables given in Python."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from packtrain import UsageError
from packtrain.data.rows import MOST_ROW_SIZE
from tests.support import tiny
from tests.support.data import prepare, rows_of, sides_of


def call(**arguments):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "a"}, turn]}


ROWS = [call(city="Wick"), call(days=[1, 2]), *tiny.chats(3)]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather, write_stream])
def test_a_table_gives_the_rows_that_it_was_made_from(tmp_path, write):
    """Without the null arguments that a struct adds to each call."""
    write(pa.Table.from_pylist(ROWS), str(tmp_path / "data"))
    assert rows_of(tmp_path / "data") == ROWS


def test_data_given_in_python():
    expected = sides_of(ROWS)
    dataset = datasets.Dataset.from_list(ROWS)
    for data in (dataset, dataset.with_format("numpy"), pd.DataFrame(ROWS), pa.Table.from_pylist(ROWS), iter(ROWS)):
        assert sides_of(data) == expected
    assert sides_of(dataset.select([4, 0])) == [expected[4], expected[0]]
    assert sides_of(dataset.to_iterable_dataset())[2:] == expected[2:]


def test_a_dataset_gives_the_columns_that_its_format_outputs():
    dataset = datasets.Dataset.from_dict({"text": ["a"], "n": [1]})
    assert rows_of(dataset.with_format("numpy", ["text"])) == [{"text": "a"}]
    assert rows_of(dataset.with_format("numpy", ["n"], output_all_columns=True)) == [{"text": "a", "n": 1}]


def test_a_generator_is_read_once_and_whole():
    assert prepare({"text": f"row {number}"} for number in range(1500)).summary["rows_kept"] == 1500


def test_json_columns_are_decoded(tmp_path):
    turns = pa.array([json.dumps(row["messages"]) for row in ROWS], pa.json_())
    parquet.write_table(pa.table({"messages": turns}), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == ROWS


def test_token_columns_and_blank_rows(tmp_path):
    table = pa.table({"input_ids": [[5, 6, 7], None, [8, 9]], "labels": [[-100, -100, 7], None, [8, 9]]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    summary = prepare(tmp_path / "a.parquet").summary
    assert (summary["rows_read"], summary["tokens"], summary["scored_tokens"]) == (2, 5, 2)


def test_rows_that_share_a_large_dictionary_or_buffer_are_not_taken_for_large(tmp_path):
    texts = [f"{number:04}" * 25_000 for number in range(400)]
    parquet.write_table(
        pa.table({"text": pa.array(texts).dictionary_encode()}), tmp_path / "a.parquet", compression=None
    )
    turns = pa.large_list(pa.struct({"role": pa.string_view(), "content": pa.string_view()}))
    chats = [[{"role": "user", "content": text}] for text in texts]
    assert rows_of(tmp_path / "a.parquet") == [{"text": text} for text in texts]
    assert rows_of(pa.table({"messages": pa.array(chats, turns)})) == [{"messages": chat} for chat in chats]


@pytest.mark.parametrize("other", [[1, "x"], [1, 10**30]])
def test_a_frame_whose_other_columns_arrow_cannot_hold(other):
    assert len(rows_of(pd.DataFrame({"text": ["a", "b"], "other": other}))) == 2


def test_a_pickled_column_is_refused(tmp_path):
    metadata = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": "cos\nsystem\n."}
    schema = pa.schema([pa.field("text", pa.string()), pa.field("thing", pa.binary(), metadata=metadata)])
    write_stream(pa.table([["a"], [b"b"]], schema=schema), str(tmp_path / "a.arrow"))
    with pytest.raises(UsageError, match="the column 'thing' is pickled"):
        rows_of(tmp_path / "a.arrow")


def test_the_limits_hold_in_parquet(tmp_path):
    parquet.write_table(pa.table({"text": ["a", "b" * (MOST_ROW_SIZE + 1)]}), path := tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="row 2: the row is larger than the limit"):
        rows_of(path)
    repeated = pa.DictionaryArray.from_arrays([0] * 300, ["b" * 2**20])
    parquet.write_table(pa.table({"text": repeated}), path, store_schema=False)
    with pytest.raises(UsageError, match="decompresses to more than"):
        rows_of(path)
