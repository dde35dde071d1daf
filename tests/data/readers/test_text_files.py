"""JSON, tables and text, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import threading

import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from packtrain import UsageError
from packtrain.data.readers import json_rows, streams
from packtrain.data.rows import FREE_EXPANSION, MOST_NESTING, MOST_ROW_SIZE
from tests.support.data import documents_of, prepare, rows_of, sides_of
from tests.support.real import ROOT

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
LINE_ENDS = ("\n", "\r\n", "\r")

ROWS = [{"text": "null"}, {"text": "007 é 漢字 \u2028 \u0085 😀\r\nnext"}, {"text": "] , ["}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES,
    "no last line end": LINES.rstrip("\n"),
    "blank lines": "\n \n" + LINES.replace("}\n", "}\n\n\t\n{}\nnull\n"),
    "lines with commas": LINES.replace("}\n", "},\n"),
    "joined files": LINES.replace("}\n", "}\n\ufeff"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "by column": json.dumps({"text": {str(index): row["text"] for index, row in enumerate(ROWS)}}),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
}


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_json_as_people_save_it_gives_the_same_rows(file, form):
    for encoding in ENCODINGS:
        for line_end in LINE_ENDS:
            for name in ("data.json", "data.jsonl", "data.csv", "data.txt", "data"):
                assert rows_of(file(FORMS[form].replace("\n", line_end).encode(encoding), name)) == ROWS


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.tuples(st.text(), JSON_VALUES), min_size=2), st.integers(1, 40), st.booleans(), st.booleans())
def test_json_is_read_alike_wherever_a_block_ends(tmp_path_factory, pairs, block, as_array, ascii_only):
    rows, path = [{"text": text, "extra": extra} for text, extra in pairs], tmp_path_factory.getbasetemp() / "a.json"
    values = [rows] if as_array else rows
    path.write_text("\n".join(json.dumps(value, ensure_ascii=ascii_only) for value in values), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        assert rows_of(path) == rows


@pytest.mark.parametrize("sample", sorted((ROOT / "examples").glob("*.[cj][s][vo]*")), ids=lambda path: path.name)
def test_each_sample_gives_the_same_documents_however_it_is_saved(file, sample):
    def as_cell(value):
        return value if isinstance(value, str) else json.dumps(value)

    expected, rows = sides_of(sample), rows_of(sample)
    for case in (str.lower, str.upper, str.title):
        renamed = [{case(key): value for key, value in row.items()} for row in rows]
        cells = [{key: as_cell(value) for key, value in row.items()} for row in renamed]
        forms = [("a.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in renamed))]
        forms += [(f"a.{kind}", table(cells, delimiter=mark)) for kind in ("csv", "tsv") for mark in ",;\t|"]
        for name, text in forms:
            for encoding, line_end in zip(ENCODINGS, LINE_ENDS * 2, strict=False):
                assert sides_of(file(text.replace("\n", line_end).encode(encoding), name)) == expected


CELLS = [("null", "NA"), ("007", "2024-01-01"), ("1.50", "TRUE"), ('a, "b"; c', " two\nlines"), ("é", "")]
TABLE = [{"question": question, "answer": answer} for question, answer in CELLS]


@pytest.mark.parametrize(
    "text",
    [
        table(TABLE),
        table(TABLE, delimiter=";", quoting=csv.QUOTE_ALL),
        "sep=;\n" + table(TABLE, delimiter=";"),
        "\n\n" + table(TABLE).replace("NA\n", "NA\n,\n\n , \n,,,\n"),
        "Harbour questions\n" + table(TABLE),
        'Harbour questions,\nExported "today", by hand,\n,\n' + table(TABLE),
        "Questions; answers, 2024\n\n" + table(TABLE, delimiter="\t"),
        table(TABLE[:2]) + "\ufeff" + table(TABLE[2:]),
        table(TABLE[:2]) + table(TABLE[2:]).replace("question", "Question"),
    ],
    ids=range(9),
)
def test_a_table_as_people_save_it_gives_the_same_cells_as_text(file, text):
    assert rows_of(file(text)) == TABLE


@pytest.mark.parametrize(
    ("name", "text", "cells"),
    [
        ("a.csv", 'text\na, b; c\n"d, e"\n,,\n', [["a, b; c"], ["d, e"]]),
        ("a.csv", 'question, answer\na, "b, c"\n', [["a", "b, c"]]),
        ("a.csv", "question, answer\na, b\n", [["a", "b"]]),
        ("a.csv", "question,answer,\na,b,\nc,d\n", [["a", "b", ""], ["c", "d"]]),
        ("a.tsv", 'question\tanswer\n"Hi," he said\t5" wide\n', [['"Hi," he said', '5" wide']]),
        ("a.tsv", 'prompt\tanswer\na\t"Hi\nb\tc\nd\t5"\n', [["a", '"Hi'], ["b", "c"], ["d", '5"']]),
        ("a.tsv", "text\tid\n" + "a\t1\n" * 300 + '"b" c\t2', [["a", "1"]] * 300 + [['"b" c', "2"]]),
        ("a.csv", "text,kind\na,b\nanswer,question\n", [["a", "b"], ["answer", "question"]]),
        ("a.csv", "Text\nquestion,answer\na,b\n", [["a", "b"]]),
        ("a.csv", "text\na\ntext\n", [["a"], ["text"]]),
        ("a.txt", "question\tanswer\na\tb\n", [["a", "b"]]),
    ],
    ids=range(11),
)
def test_tables_that_bend_the_rules(file, name, text, cells):
    assert [list(row.values()) for row in rows_of(file(text, name))] == cells


CELL = st.text('ab ,;\t|"\né', max_size=8).map("x{}".format)


@given(st.lists(st.tuples(CELL, CELL), min_size=1), st.sampled_from(",;\t|"), st.sampled_from([0, csv.QUOTE_ALL]))
def test_any_table_is_read_as_it_was_written(tmp_path_factory, pairs, delimiter, quoting):
    may_be_rows = any("\n" in cell and delimiter in cell for pair in pairs for cell in pair)
    assume(quoting or not may_be_rows)  # test_quotes.py has those
    rows, path = [{"prompt": a, "completion": b} for a, b in pairs], tmp_path_factory.getbasetemp() / "a.csv"
    path.write_text(table(rows, delimiter=delimiter, quoting=quoting), "utf-8")
    assert rows_of(path) == rows


def test_a_table_without_a_header_needs_positions(file):
    path = file("What is it?,A boat\nWhere is it?,At sea\n")
    with pytest.raises(UsageError, match=r"'What is it\?', 'A boat'.* not its header.*--columns question=1,answer=2"):
        rows_of(path)
    expected = sides_of(
        [{"question": "What is it?", "answer": "A boat"}, {"question": "Where is it?", "answer": "At sea"}]
    )
    assert sides_of(path, columns="question=1,answer=2") == expected


def test_with_positions_a_first_row_is_a_header_only_if_it_plainly_is(file):
    assert len(rows_of(file("How are you,question\nHello,greeting\n"), columns="text=1")) == 2
    assert len(rows_of(file("text,kind\nHello,greeting\n"), columns="text=1")) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "Chapter 1\ninput, output, and logic\nFirst, we read."), ("a.md", "| Input | Output |\n| a | b |")],
)
def test_prose_that_holds_known_names_is_no_table(file, name, text):
    assert rows_of(file(text, name)) == [{"text": text}]


def test_another_encoding_must_be_named(file):
    path = file("text\ncafé\n".encode("cp1252"))
    with pytest.raises(UsageError, match=r"line 2: the text is not valid utf-8.*--encoding cp1252"):
        rows_of(path)
    assert rows_of(path, encoding="cp1252") == [{"text": "café"}]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_only_a_byte_order_mark_overrides_the_stated_encoding(file, compress):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert rows_of(file(compress("\ufefftext\né\n".encode(encoding))), encoding="cp1252") == [{"text": "é"}]
    also_valid_utf8 = compress("text\nÃ©\n".encode("cp1252"))
    assert rows_of(file(also_valid_utf8), encoding="cp1252") == [{"text": "Ã©"}]


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"text": "é"}'), ("a.csv", "text\né"), ("a.txt", "é")])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_must_be_named(file, name, text, encoding):
    path = file(text.encode(encoding), name)
    for stated in (None, "utf-16"):
        with pytest.raises(UsageError, match=f"{name}.*--encoding utf-16-le"):
            rows_of(path, encoding=stated)
    assert rows_of(path, encoding=encoding) == [{"text": "é"}]


def test_a_text_file_is_one_document_or_its_lines_or_its_paragraphs(file):
    path = file("Answer\r\n b, c\r\n \r\n\r\nd\r\n".encode("utf-16"), "a.txt")
    for columns, expected in {
        "": ["Answer\n b, c\n \n\nd"],
        "text=line": ["Answer", " b, c", "d"],
        "text=paragraph": ["Answer\n b, c", "d"],
    }.items():
        assert [side.text for (side,) in sides_of(path, columns=columns)] == expected


def test_a_huge_text_file_is_cut_between_paragraphs_and_nothing_is_lost(file, monkeypatch):
    monkeypatch.setattr(streams, "DOCUMENT_SIZE", 12)
    text = "one\n\ntwo\n\nthree four five six" + "x" * 30
    parts = [row["text"] for row in rows_of(file(text, "a.txt"))]
    assert (parts[:2], "".join(parts)) == (["one\n\ntwo\n\n", "three four"], text)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_is_read_whole_or_refused(file, compress):
    first, rest = LINES.encode()[:20], LINES.encode()[20:]
    assert rows_of(file(compress(first) + compress(rest), "a.jsonl.gz")) == ROWS
    assert rows_of(file(compress(table(TABLE).encode("utf-16")), "a.csv.zst")) == TABLE
    with pytest.raises(UsageError, match="cannot be decompressed"):
        rows_of(file(compress(LINES.encode())[:-6], "a.jsonl.gz"))


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(LINES, "utf-8"), daemon=True).start()
    assert prepare(pipe).summary["rows_read"] == 3


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "a.jsonl is empty"),
        ("a.jsonl", b" \n[]\n", "a.jsonl is empty"),
        ("a.csv", b"text\n\n", "a.csv is empty"),
        ("a.jsonl", GOOD + b'\n{"text": "b"\n' + GOOD, r"line 3 \(row 2\): not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3: expected ',' or ']' after row 2"),
        ("a.json", b'[\n{"text": "a"},\n', "line 3: expected ',' or ']' after row 1"),
        ("a.jsonl", GOOD + b'"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', "line 2: the text is not valid utf-8"),
        ("a.txt", b"a\n\nb\ncaf\xe9", "line 4: the text is not valid utf-8"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: the key 'text' stands twice"),
        ("a.csv", b"text,Text\na,b", "has the column 'text' twice"),
        ("a.csv", b'question,answer\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells, and the first has 2"),
        ("a.csv", b'question,answer\na,"b\nc,d\n', "line 2: a quote is out of place"),
        ("a.csv", b"question,answer\na,b\nc\n", "line 3: answer is missing"),
        ("a.csv", b"id,text\n1,a\nb\n", "line 3: text is missing"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "holds several splits"),
        ("a.csv", b"PK\x03\x04", "cannot be read as a workbook"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is an image. Give a file of rows"),
        ("a.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF\0", "is an image. Give a file of rows"),
        ("a.json", pickle.dumps(ROWS), "is a pickle, which is never loaded"),
        ("a.bin", b"\x7fELF" + bytes(20), "holds NUL bytes"),
        ("a.dat", b"some words", "is not JSON, Parquet, Arrow or a table"),
        ("a.csv", b"question,answer\na,b\nanswer,question\nc,d", "line 3 repeats the header in another order"),
    ],
    ids=range(23),
)
def test_a_bad_file_is_named_with_its_line(file, name, content, message):
    with pytest.raises(UsageError, match=message):
        documents_of(file(content, name))


@pytest.mark.parametrize(
    ("bad", "message"),
    [(b'{"text": "b}', "not valid JSON"), (b'{"text": [', "not valid"), (b'{"text": {}}', "text must")],
)
def test_one_malformed_row_in_10000_is_named_and_skipped_only_on_request(file, caplog, bad, message):
    path = file(GOOD * 9000 + bad + b"\n" + GOOD * 999, "a.jsonl")
    with pytest.raises(UsageError, match=f"a.jsonl, line 9001: {message}.*--skip-bad-rows"):
        prepare(path)
    summary = prepare(path, skip_bad_rows=True).summary
    assert (summary["rows_read"], summary["rows_kept"], summary["dropped"]) == (10_000, 9999, {"malformed": 1})
    assert "line 9001" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[\n  {\n    "text": "a"\n  },\n  {\n    "text": b\n  },\n  {\n    "text": "c"\n  }\n]'),
        ("a.json", '[\n  {"text": "a"},\n  {"text": "c"},\n  {"text": b}\n]'),
        ("a.json", '[\n  {\n    "text": b\n  }, {\n    "text": "a"\n  }, {\n    "text": "c"\n  }\n]'),
        ("a.jsonl", '{"text": "a"}\n[INFO] done\n{"text": "c"}'),
        ("a.jsonl", '{"text": "a"}\n2024-01-01 done\n{"text": "c"}'),
        ("a.jsonl", '{"text": "a"}}\n{"text": "c"}'),
        ("a.jsonl", 'oops\n{"text": "a"}\n{"text": "c"}'),
        ("a.csv", 'text,id\na,1\n"b"b,2\nc,3\n'),
    ],
    ids=range(8),
)
def test_skipping_a_bad_row_loses_no_other(file, name, content):
    summary = prepare(file(content, name), skip_bad_rows=True).summary
    assert (summary["rows_kept"], summary["dropped"]) == (2, {"malformed": 1})


def test_a_bad_row_whose_end_is_unknown_is_never_skipped(file):
    with pytest.raises(UsageError, match="not valid JSON"):
        prepare(file('[{"text": "a"}, {"text": b}, {"text": "c"}]', "a.json"), skip_bad_rows=True)


@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", GOOD + b'{"text": "'), ("a.csv", b'text\n"')])
def test_the_limit_on_a_rows_size(file, name, opening):
    with pytest.raises(UsageError, match="line 2: the row is larger than the limit of 32 MiB"):
        rows_of(file(opening + b"a" * (MOST_ROW_SIZE + 1) + b'"}', name))


def test_the_limit_on_nesting(file):
    def nested(levels):
        return file('{"text": "a", "b": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}", "a.json")

    assert len(rows_of(nested(MOST_NESTING))) == 1
    for levels in (MOST_NESTING + 1, 100_000):
        with pytest.raises(UsageError, match="line 1: the row is nested deeper than the limit of 100"):
            rows_of(nested(levels))


@pytest.mark.parametrize("compress", [gzip.compress, zstd])
def test_the_limit_on_decompressed_size_is_met_before_any_row_is_read(file, compress):
    block = compress(GOOD * 2**20)
    with pytest.raises(UsageError, match="decompresses to more than 256 MiB and 300 times its size"):
        rows_of(file(compress(b"no JSON\n") + block * (FREE_EXPANSION // (len(GOOD) << 20) + 1), "a.jsonl.gz"))
