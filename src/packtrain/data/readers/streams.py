"""A file's bytes, decompressed within the limit; its text; and plain text files as rows."""

import io
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from packtrain.data.rows import FREE_EXPANSION, Row, RowError, Rows, check_expansion
from packtrain.errors import UsageError, first_line
from packtrain.storage.files import encoding_of

HEAD_BYTES = 2**18  # what is looked at to recognise a file's type

_TRIAL_BYTES = 2**24
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # the second is a skippable frame, as pzstd writes first
    "bz2": rb"BZh\d1AY",
    "xz": rb"\xfd7zXZ\x00",
}
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of such bytes

DOCUMENT_SIZE = 2**20  # characters; more would make the tokenizer's memory grow with the file

UNITS = {"line": re.compile(r"[^\n]+"), "paragraph": re.compile(r"(?:[^\S\n]*+\S.*+(?:\n(?=[^\S\n]*+\S))?)+")}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _CODECS.items() if re.match(magic, head)), None)


class _Lent(io.RawIOBase):
    """Lets a wrapper be closed without closing the file."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


class _Decompressed(io.RawIOBase):
    def __init__(self, file: BinaryIO, name: str, codec: str) -> None:
        file.seek(0)
        self._file = file
        self._name = name
        self._codec = codec
        self.produced = 0
        self._stream = lzma.LZMAFile(file) if codec == "xz" else pa.CompressedInputStream(_Lent(file), codec)  # noqa: SIM115

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise UsageError(
                f"{self._name} cannot be decompressed as {self._codec}: {first_line(error)}. Copy it again, or "
                "decompress it yourself."
            ) from None
        self.produced += count
        check_expansion(self._name, self._file.tell(), self.produced)
        return count


def decompressed(file: BinaryIO, name: str, codec: str) -> io.BufferedReader:
    # A trial pass finds a decompression bomb at the codec's speed, and not at the tokenizer's.
    trial = _Decompressed(file, name, codec)
    block = bytearray(2**20)
    while trial.produced <= FREE_EXPANSION and trial.readinto(block):
        if _TRIAL_BYTES < trial.produced < 30 * file.tell():
            break
    return io.BufferedReader(_Decompressed(file, name, codec), HEAD_BYTES)


class Text:
    """A file's text, which can be read from its start several times, one after the other."""

    def __init__(self, file: BinaryIO, name: str, codec: str | None, start: bytes, stated: str | None) -> None:
        """`start` holds the first bytes, after any decompression."""
        self._file = file
        self._codec = codec
        self.name = name
        self.encoding = encoding_of(start, stated)
        self.head = self.open().read(HEAD_BYTES)

    def open(self) -> io.TextIOWrapper:
        """Opens the text with universal newlines. Bad bytes are marked, so that a reader can name their row."""
        self._file.seek(0)
        stream: Any = _Decompressed(self._file, self.name, self._codec) if self._codec else _Lent(self._file)
        return io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")


def is_undecodable(text: str) -> bool:
    return not text.isascii() and _UNDECODABLE.search(text) is not None


def undecodable(place: str, encoding: str) -> str:
    return (
        f"{place}: the text is not valid {encoding.removesuffix('-sig')}. Save it as UTF-8, or name its encoding, as "
        "in --encoding cp1252."
    )


def read_text(file: io.TextIOWrapper, name: str, unit: str | None) -> Rows:
    """Reads a text file as one document, or with `unit` as one for each line or paragraph."""
    line = 1
    for block in _blocks(file):
        counted = 0
        spans = [found.span() for found in UNITS[unit].finditer(block)] if unit else [(0, len(block))]
        for start, end in spans:
            line += block.count("\n", counted, start)
            counted = start
            text = block[start:end]
            if is_undecodable(text):
                offset = next(at for at, each in enumerate(text.split("\n")) if is_undecodable(each))
                yield RowError(undecodable(f"{name}, line {line + offset}", file.encoding))
            elif text.strip():
                yield Row({unit or "text": text}, f"{name}, line {line}", len(text))
        line += block.count("\n", counted)


def _blocks(file: io.TextIOWrapper) -> Iterator[str]:
    """Cuts a long text into blocks: after a blank line if possible, or else after a line or before a word."""
    held = ""
    while len(held := held + file.read(DOCUMENT_SIZE + 1 - len(held))) > DOCUMENT_SIZE:
        cuts = held.rfind("\n\n") + 2, held.rfind("\n") + 1, held.rfind(" "), DOCUMENT_SIZE
        cut = next(cut for cut in cuts if cut > 2)
        yield held[:cut]
        held = held[cut:]
    yield held.rstrip()  # editors differ in how they end a file
