"""Recognises what a file holds. Its content decides, and its extension only where the content could be either."""

import io
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple

from packtrain.data.reading.arrow import ipc_batches, parquet_batches, read_batches
from packtrain.data.reading.json_rows import read_json_rows
from packtrain.data.reading.streams import HEAD_BYTES, as_text, codec_of, decompressed, encoding_of
from packtrain.data.reading.tables import find_layout, read_table
from packtrain.data.reading.texts import UNITS, read_text
from packtrain.data.rows import Rows
from packtrain.errors import UsageError

_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_JSON, _TABLES, TEXTS = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv", ".tab"}, {".txt", ".text", ".md"}
EXTENSIONS = {*_JSON, *_TABLES, *TEXTS, ".parquet", ".pq", ".arrow", ".feather"}

_OPENS_AS_JSON = re.compile(r'[\s\[]*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_REFUSED = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. If you trust it, convert it to JSONL or Parquet",
    rb"(?s).{257}ustar": "a tar archive. Unpack it, and give the folder",
    rb"PAR1|ARROW1": "Parquet or Arrow inside a compressed file. Decompress it",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data",
}


class Hints(NamedTuple):
    known: Collection[str]  # the column names that a shape or --columns gives a meaning
    by_position: bool  # --columns counts columns, so a table need not have a header
    encoding: str | None


def extension_of(name: str) -> str:
    path = PurePosixPath(name.partition("?")[0].lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def read_file(file: BinaryIO, name: str, hints: Hints) -> Rows:
    head, size = file.read(HEAD_BYTES), file.seek(0, io.SEEK_END)
    file.seek(0)
    if head.startswith(b"PAR1"):
        return read_batches(parquet_batches(file, name, size), name, size)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_batches(ipc_batches(file, has_footer=head.startswith(b"A")), name, size)
    if codec := codec_of(head):
        file = decompressed(file, name, codec)
        head = file.peek(HEAD_BYTES)
    for magic, kind in _REFUSED.items():
        if re.match(magic, head):
            raise UsageError(f"{name} is {kind}.")
    if extension_of(name) == ".mds":
        raise UsageError(f"{name} is an MDS shard, which cannot be read without its index.json. Give their folder.")
    encoding = encoding_of(head, hints.encoding)
    return _read_text_file(as_text(file, encoding), as_text(io.BytesIO(head), encoding).read(), name, hints)


def _read_text_file(file: io.TextIOWrapper, head: str, name: str, hints: Hints) -> Rows:
    extension = extension_of(name)
    if extension in _JSON or _OPENS_AS_JSON.match(head):
        return read_json_rows(file, name)
    if head[:1024].count("\0") > 3:
        raise UsageError(f"{name} holds NUL bytes, so it is binary or damaged. Copy it again, or convert it to JSONL.")
    unit = next((unit for unit in UNITS if unit in hints.known), None)
    layout = find_layout(head, hints.known)
    is_table = extension != ".md" and not unit and (hints.by_position or (layout.known > 1 and layout.regular))
    if extension in TEXTS and not is_table:  # Excel saves tables as .txt too
        return read_text(file, name, unit)
    if extension in _TABLES | TEXTS or hints.by_position or layout.known:
        return read_table(file, name, layout, hints.known, headed=layout.is_plainly_headed or not hints.by_position)
    raise UsageError(
        f"{name} is not JSON, Parquet, Arrow or a table with known columns. If it is one, copy it again; if it is "
        "plain text or another table, give it the extension .txt or .csv."
    )
