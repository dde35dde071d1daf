"""A damaged file is read or refused. It never gives another exception."""

import contextlib
import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from packtrain import UsageError
from packtrain.data.readers.mds import write_shards
from tests.support import tiny
from tests.support.data import prepare, trl_template
from tests.support.real import ROOT

ROWS = [json.loads(line) for line in (ROOT / "examples/tool_calls.jsonl").read_text().splitlines()]
TOKENS = {"input_ids": np.arange(5, 11), "labels": np.arange(5, 11), "seq_lengths": np.array([2, 4])}
EDITS = st.lists(
    st.tuples(
        st.floats(0, 0.999), st.integers(0, 4), st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b"[", b"9"])
    ),
    min_size=1,
    max_size=3,
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("originals"), io.StringIO()
    csv.writer(cells).writerows([ROWS[0], *([json.dumps(value) for value in row.values()] for row in ROWS)])
    (folder / "a.csv").write_text(cells.getvalue())
    (folder / "a.json").write_text(json.dumps(ROWS, indent=1), "utf-16")
    (folder / "a.txt").write_text("one\n\ntwo é\n", "utf-8")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(tiny.write_jsonl(folder / "a.jsonl", ROWS).read_bytes(), mtime=0))
    tiny.write_jsonl(folder / "tokens.jsonl", [{name: array.tolist() for name, array in TOKENS.items()}])
    parquet.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet")
    feather.write_feather(pa.Table.from_pylist(ROWS), folder / "a.arrow", compression="uncompressed")
    (folder / "mds").mkdir()
    write_shards(folder / "mds", dict.fromkeys(TOKENS, "int32"), [TOKENS] * 2)
    return folder, tiny.tokenizer(trl_template("qwen2_5").read_text())


@pytest.mark.parametrize(
    "name",
    [
        *(f"a.{kind}" for kind in ("csv", "json", "jsonl", "jsonl.gz", "txt", "parquet", "arrow")),
        *("tokens.jsonl", "mds/index.json", "mds/shard.00000.mds"),
    ],
)
@settings(max_examples=40)
@given(edits=EDITS, same_length=st.booleans(), skip=st.booleans())
def test_a_mutated_file_is_read_or_refused(originals, name, edits, same_length, skip):
    folder, tokenizer = originals
    original = (folder / name).read_bytes()
    content = bytearray(original)
    for share, length, replacement in edits:
        place = int(share * len(content))
        content[place : place + (len(replacement) if same_length else length)] = replacement
    (folder / name).write_bytes(content)
    try:
        with contextlib.suppress(UsageError):
            assert len(prepare(folder / name.partition("/")[0], tokenizer, 2048, skip_bad_rows=skip).store)
    finally:
        (folder / name).write_bytes(original)
