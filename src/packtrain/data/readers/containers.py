"""Recognises what a file holds. Its content decides, and its extension only where the content could be either."""

import io
import re
from pathlib import PurePosixPath
from typing import BinaryIO

from packtrain.data.readers.arrow import ipc_batches, parquet_batches, read_batches
from packtrain.data.readers.delimited import find_layout, read_records
from packtrain.data.readers.json_rows import read_json_rows
from packtrain.data.readers.locations import refuse_section
from packtrain.data.readers.streams import HEAD_BYTES, UNITS, Text, codec_of, decompressed, read_text
from packtrain.data.readers.tables import read_table
from packtrain.data.rows import Hints, Rows
from packtrain.errors import UsageError

_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_JSON = {".json", ".jsonl", ".ndjson"}
_TABLES = {".csv", ".tsv", ".tab"}
TEXTS = {".txt", ".text", ".md"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
EXTENSIONS = {*_JSON, *_TABLES, *TEXTS, *_WORKBOOKS, ".parquet", ".pq", ".arrow", ".feather"}

ZIP_MAGIC, XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_OPENS_AS_JSON = re.compile(r'[\s\[]*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_REFUSED = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive inside a compressed file. Decompress it",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. If you trust it, convert it to JSONL or Parquet",
    rb"(?s).{257}ustar": "a tar archive. Unpack it, and give the folder",
    rb"PAR1|ARROW1": "Parquet or Arrow inside a compressed file. Decompress it",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|(?s:RIFF....WEBP)": "an image. Give a file of rows that name their images",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data",
}


def extension_of(name: str) -> str:
    path = PurePosixPath(name.partition("?")[0].lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def without_extension(path: str) -> str:
    """A path without its data and compression extensions. One with no known extension stays whole."""
    extension = extension_of(path)
    return path[: path.lower().rindex(extension)] if extension in EXTENSIONS and "?" not in path else path


def read_file(file: BinaryIO, name: str, section: str | None, hints: Hints) -> Rows:
    head = file.read(HEAD_BYTES)
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if head.startswith((ZIP_MAGIC, XLS_MAGIC)):
        from packtrain.data.readers.workbooks import read_workbook  # only workbooks need calamine

        return read_workbook(file, name, size, section, hints)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        refuse_section(name, section)
        if head.startswith(b"PAR1"):
            return read_batches(parquet_batches(file, name, size), name, hints, size)
        return read_batches(ipc_batches(file, has_footer=head.startswith(b"A")), name, hints, size)
    if extension_of(name) in _WORKBOOKS and PurePosixPath(name).name.startswith("~$"):
        raise UsageError(f"{name} is Excel's lock file. Close the workbook, or put your glob in quotes.")
    if codec := codec_of(head):
        head = decompressed(file, name, codec).read(HEAD_BYTES)
    for magic, kind in _REFUSED.items():
        if re.match(magic, head):
            raise UsageError(f"{name} is {kind}.")
    if extension_of(name) == ".mds":
        raise UsageError(f"{name} is an MDS shard, which cannot be read without its index.json. Give their folder.")
    return _read_text_file(Text(file, name, codec, head, hints.encoding), section, hints)


def _read_text_file(text: Text, section: str | None, hints: Hints) -> Rows:
    name = text.name
    extension = extension_of(name)
    is_json = bool(_OPENS_AS_JSON.match(text.head))
    if not is_json and ("\0" in text.head[:2] or text.head[:1024].count("\0") > 3):
        raise UsageError(
            f"{name} holds NUL bytes. If it is UTF-16 with no byte-order mark, add --encoding utf-16-le (or "
            "utf-16-be). Otherwise it is binary or damaged: copy it again, or convert it to JSONL."
        )
    if is_json or extension in _JSON:
        return read_json_rows(text.open(), name, section, hints)
    if extension in _WORKBOOKS - {".xls"}:  # some programs export a TSV file as .xls
        raise UsageError(f"{name} is no workbook. Copy it again, or give it the extension of what it holds.")
    refuse_section(name, section)
    unit = next((unit for unit in UNITS if unit in hints.known), None)
    layout = find_layout(text.head, hints)
    is_table = extension != ".md" and not unit and (hints.positions or (layout.header.known > 1 and layout.regular))
    if extension in TEXTS and not is_table:  # Excel saves tables as .txt too
        return read_text(text.open(), name, unit)
    if extension in _TABLES | TEXTS or hints.positions or layout.header.known:
        return read_table(read_records(text, layout), name, layout.header, hints)
    raise UsageError(
        f"{name} is not JSON, Parquet, Arrow or a table with known columns. If it is one, copy it again; if it is "
        "plain text or another table, give it the extension .txt or .csv."
    )
