"""JSON files that are one object, and tables as pandas writes them."""

import json

import pandas as pd
import pyarrow as pa
import pytest

from packtrain import UsageError
from packtrain.data.sources import open_sources
from tests.support.data import options_of, rows_of, sides_of

ROWS = [{"question": "Which buoy is red?", "answer": "Port"}, {"question": "And green?", "answer": "Starboard"}]
OTHER = [{"question": "What is a knot?", "answer": "A speed"}]
TURNS = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Ahoy there"}]
TOOLS = [{"name": "sound", "description": "Measures the depth", "parameters": {"type": "object", "properties": {}}}]


@pytest.fixture
def saved(file):
    return lambda value: file(json.dumps(value), "a.json")


@pytest.mark.parametrize("orient", ["records", "split", "columns", "index", "table"])
@pytest.mark.parametrize("index", [[7, 3], ["red", "green"]], ids=["numbers", "labels"])
def test_each_orient_of_pandas_gives_the_rows(file, orient, index):
    path = file(pd.DataFrame(ROWS, index).to_json(orient=orient), "a.json")
    assert sides_of(path) == sides_of(ROWS)


def test_rows_that_are_lists_need_a_header_or_positions(saved):
    cells = [list(row.values()) for row in ROWS]
    with pytest.raises(UsageError, match="--columns question=1,answer=2"):
        rows_of(saved(cells))
    assert sides_of(saved(cells), columns="question=1,answer=2") == sides_of(ROWS)
    assert rows_of(saved([["question", "answer"], *cells])) == ROWS


def test_columns_that_are_lists_give_the_rows(saved):
    assert rows_of(saved(pd.DataFrame(ROWS).to_dict("list"))) == ROWS


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"0": {"0": "a", "1": "b"}, "1": {"0": "c", "1": "d"}}, 'could name columns or rows.*orient="records"'),
        ({"columns": ["question", "answer"], "data": [["a", "b"], ["c"]]}, "row 2: .* is not a list of 2 cells"),
        ({"columns": ["text", "text"], "data": [["a", "b"]]}, "has the column 'text' twice"),
        ({"data": [["a", "b"]]}, "its rows are lists. Name their cells"),
        ([["question", "answer"], ["a", "b"], ["c"]], "the row has 1 cell, and the first 2"),
        ({"system": "Be brief.", "data": [ROWS[0] | {"system_prompt": "Ramble."}]}, "row 1: system_prompt differs"),
    ],
    ids=range(6),
)
def test_an_ambiguous_or_ragged_table_is_refused(saved, value, message):
    with pytest.raises(UsageError, match=message):
        rows_of(saved(value))


@pytest.mark.parametrize("key", ["data", "examples", "harbour_quiz"])
@pytest.mark.parametrize("shared", [{"system": "Be brief."}, {"tools": TOOLS}], ids=["system", "tools"])
def test_a_known_column_beside_the_rows_holds_for_each(saved, key, shared):
    assert rows_of(saved({"version": 2, **shared, key: ROWS})) == [row | shared for row in ROWS]


@pytest.mark.parametrize("key", ["input", "context"])
def test_a_known_column_that_may_describe_the_file_is_refused(tmp_path, key):
    (path := tmp_path / "rows.json").write_text(
        json.dumps({key: "faq.txt", "data": [{"instruction": "q", "output": "a"}]})
    )
    with pytest.raises(UsageError, match=f"'{key}' beside the rows could be part of each row, or describe the file"):
        rows_of(path)


def test_columns_can_name_a_field_beside_the_rows(saved):
    path = saved({"persona": "Be brief.", "data": ROWS})
    assert sides_of(path, columns="system=persona") == sides_of([row | {"system": "Be brief."} for row in ROWS])


@pytest.mark.parametrize(("first", "second"), [("train", "test"), ("data", "held out"), ("easy", "hard")])
def test_of_two_lists_of_rows_one_must_be_chosen(saved, first, second):
    path = saved({first: ROWS, second: OTHER})
    with pytest.raises(UsageError, match=f"holds several splits: {first}, {second}. Choose one, as in {path}:{first}"):
        rows_of(path)
    (trained,), (evaluated,) = open_sources(options_of(f"{path}:{first}"), f"{path}:{second}")
    assert [[row.fields for row in source.sample] for source in (trained, evaluated)] == [ROWS, OTHER]
    assert trained.input.identity() != evaluated.input.identity()


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": TURNS, "tools": TOOLS}, ""),
        ({"prompt": TURNS[:1], "chosen": TURNS[1], "rejected": TURNS[1]}, ""),
        (ROWS[0] | {"similar": OTHER, "data": [[1, 2]]}, ""),
        ({"input_ids": [5, 6], "labels": [5, 6]}, ""),
        ({"log": TURNS}, "messages=log"),
        (
            {"question": {"en": "a", "gd": "b"}, "answer": {"en": "c", "gd": "d"}},
            "question=question.en,answer=answer.en",
        ),
    ],
    ids=range(6),
)
def test_a_file_of_one_row_is_that_row(saved, row, columns):
    assert rows_of(saved(row), columns=columns) == [row]


def test_a_known_column_that_stands_twice_is_refused_in_any_table():
    table = pa.table([["a"], ["b"]], names=["text", "text"])
    for data in (table, pd.DataFrame([["a", "b"]], columns=["text", "text"])):
        with pytest.raises(UsageError, match="has the column 'text' twice"):
            rows_of(data)
