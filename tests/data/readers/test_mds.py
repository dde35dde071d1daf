import bz2
import gzip
import hashlib
import json
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from packtrain import UsageError
from packtrain.data.readers import mds
from tests.support.data import prepare, rows_of
from tests.support.real import public_file

COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress} | {
    name: lambda raw, codec=codec: pa.compress(raw, codec, asbytes=True)
    for name, codec in {"zstd:3": "zstd", "br": "brotli", "snappy": "snappy"}.items()
}


def write(folder, columns, compression=None, basename="shard.00000.mds"):
    """One sample, laid out by hand. `columns` maps a name to (encoding, fixed size, bytes)."""
    encodings, sizes, values = zip(*columns.values(), strict=True)
    lengths = [struct.pack("<I", len(value)) for size, value in zip(sizes, values, strict=True) if size is None]
    sample = b"".join([*lengths, *values])
    raw = struct.pack("<3I", 1, 14, 14 + len(sample)) + b"{}" + sample
    shard = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": sizes, "format": "mds"}
    shard |= {"samples": 1, "compression": compression, "raw_data": {"basename": basename, "bytes": len(raw)}}
    if compression:
        raw, basename = COMPRESS[compression](raw), f"{basename}.zip"
        shard["zip_data"] = {"basename": basename, "bytes": len(raw)}
    (folder / basename).parent.mkdir(parents=True, exist_ok=True)
    (folder / basename).write_bytes(raw)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    return folder


def listed(rows):
    return [
        {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in row.items()} for row in rows
    ]


TEXT = {"text": ("str", None, "Zoë".encode())}


@pytest.mark.parametrize("name", ["packed-uint32", "text-zstd"])
def test_shards_from_mosaicmls_writer_equal_what_its_reader_gives(name):
    folder = public_file(f"mds/{name}")
    assert listed(rows_of(folder)) == json.loads((folder / "expected.json").read_text("utf-8"))


def test_a_shard_alone_is_not_called_damaged(tmp_path):
    with pytest.raises(UsageError, match=r"is an MDS shard.*Give their folder"):
        rows_of(write(tmp_path, TEXT) / "shard.00000.mds")


@pytest.mark.parametrize("compression", [None, *COMPRESS])
def test_every_encoding_and_compression(tmp_path, compression):
    columns = TEXT | {
        "int": ("int", 8, struct.pack("<q", -5)),
        "scalar": ("uint32", 4, struct.pack("<I", 7)),
        "raw": ("uint32", None, struct.pack("<2I", 7, 8)),
        "json": ("json", None, b'{"a": [1]}'),
        "free": ("ndarray", None, bytes([17, 2 << 2, 1, 2]) + struct.pack("<2h", -1, 2)),
        "typed": ("ndarray:uint8", None, bytes([1 << 2 | 1, 2, 0, 3, 4])),
        "shaped": ("ndarray:float32:2", 8, struct.pack("<2f", 0.5, 2)),
        "picture": ("png", None, b"\x89PNG"),
    }
    expected = {"text": "Zoë", "int": -5, "scalar": 7, "raw": [7, 8], "json": {"a": [1]}, "free": [[-1, 2]]}
    expected |= {"typed": [3, 4], "shaped": [0.5, 2], "picture": b"\x89PNG"}
    assert listed(rows_of(write(tmp_path, columns, compression))) == [expected]


def test_numbers_stored_as_text_are_numbers(tmp_path):
    columns = {"a": ("str_int", None, b"-7"), "b": ("str_float", None, b"0.1"), "c": ("str_decimal", None, b"1.50")}
    assert rows_of(write(tmp_path, TEXT | columns)) == [{"text": "Zoë", "a": -7, "b": 0.1, "c": Decimal("1.50")}]
    with pytest.raises(UsageError, match="row 1: the sample cannot be decoded"):
        rows_of(write(tmp_path, TEXT | {"c": ("str_decimal", None, b"x")}))


@pytest.mark.parametrize("name", ["md5", "sha512", "sha3_256", "blake2b", "xxh64", "xxh3_128"])
def test_any_hash_of_the_format_is_checked(tmp_path, name):
    raw = (write(tmp_path, TEXT) / "shard.00000.mds").read_bytes()
    digest = getattr(xxhash if name.startswith("xxh") else hashlib, name)(raw).hexdigest()
    edit_index(tmp_path, '"bytes"', f'"hashes": {{"unknown": "0", "{name}": "{digest}"}}, "bytes"')
    assert rows_of(tmp_path) == [{"text": "Zoë"}]
    edit_shard(tmp_path, lambda raw: raw.replace(b"Zo", b"No"))
    with pytest.raises(UsageError, match="is damaged"):
        rows_of(tmp_path)


def test_a_packed_corpus_trains_as_it_is(tmp_path):
    def raw(*numbers):
        return "uint32", None, struct.pack(f"<{len(numbers)}I", *numbers)

    columns = {"attention_mask": raw(2, 3), "input_ids": raw(5, 6, 5, 6, 9), "position_ids": raw(7, 8, 0, 1, 2)}
    (example,) = prepare(write(tmp_path, columns | TEXT)).store
    assert [sequence.tokens.tolist() for sequence in example.sequences] == [[5, 6], [5, 6, 9]]
    assert (example.num_tokens, example.num_scored) == (5, 3)


def test_folders_of_shards_with_and_without_a_merged_index(tmp_path):
    write(tmp_path / "parts/1", TEXT)
    write(tmp_path / "parts/2", TEXT)
    assert (
        len(rows_of(tmp_path / "parts")) == len(rows_of(tmp_path / "parts/*")) == len(rows_of(tmp_path / "**/*")) == 2
    )
    write(tmp_path / "parts", TEXT, basename="1/shard.00000.mds")
    assert len(rows_of(tmp_path / "parts")) == len(rows_of(tmp_path / "parts/index.json")) == 1


ARRAYS = st.fixed_dictionaries(
    {
        "input_ids": st.lists(st.integers(0, 2**32 - 1), max_size=300),
        "labels": st.lists(st.integers(-100, 9), max_size=3),
    }
)


@given(st.lists(ARRAYS, min_size=1, max_size=8), st.integers(300, 3000))
def test_what_is_written_is_read_back(tmp_path_factory, rows, shard_bytes):
    folder, samples = tmp_path_factory.mktemp("mds"), [{k: np.array(v) for k, v in row.items()} for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mds, "SHARD_BYTES", shard_bytes)
        assert mds.write_shards(folder, {"labels": "int32", "input_ids": "uint32"}, samples) == len(rows)
    assert listed(rows_of(folder)) == rows
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        assert shard["samples"] == 1 or shard["raw_data"]["bytes"] <= shard_bytes


def edit_index(folder, old, new):
    (folder / "index.json").write_text((folder / "index.json").read_text().replace(old, new))


def edit_shard(folder, change):
    (folder / "shard.00000.mds").write_bytes(change((folder / "shard.00000.mds").read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_index(folder, "ndarray:uint32", "pkl"), "the column 'input_ids' is pickled"),
        (lambda folder: edit_index(folder, "shard.0", "../shard.0"), "outside the index's folder"),
        (lambda folder: edit_index(folder, '"mds"', '"csv"'), r"not an MDS index \(shards.0.format"),
        (lambda folder: edit_index(folder, '_version": 1', '_version": 2'), "Upgrade packtrain"),
        (lambda folder: (folder / "shard.00000.mds").unlink(), "lists 'shard.00000.mds', which is missing"),
        (lambda folder: edit_shard(folder, lambda raw: raw[:-1]), "is damaged"),
        (lambda folder: edit_shard(folder, lambda raw: raw[:-4] + b"\x01\0\0\0"), "is damaged"),
    ],
    ids=range(7),
)
def test_bad_shards_are_refused(tmp_path, damage, message):
    mds.write_shards(tmp_path, {"input_ids": "uint32"}, [{"input_ids": np.array([5, 6])}])
    damage(tmp_path)
    with pytest.raises(UsageError, match=message):
        rows_of(tmp_path)
