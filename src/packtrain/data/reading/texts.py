"""Text files. A file is one document, or on request each of its lines or paragraphs is."""

import io
import re
from collections.abc import Iterator

from packtrain.data.reading.streams import is_undecodable, undecodable
from packtrain.data.rows import Row, RowError, Rows

DOCUMENT_SIZE = 2**20  # characters; more would make the tokenizer's memory grow with the file

UNITS = {"line": re.compile(r"[^\n]+"), "paragraph": re.compile(r"(?:[^\S\n]*+\S.*+(?:\n(?=[^\S\n]*+\S))?)+")}


def read_text(file: io.TextIOWrapper, name: str, unit: str | None) -> Rows:
    line = 1
    for block in _blocks(file):
        counted = 0
        for start, end in (found.span() for found in UNITS[unit].finditer(block)) if unit else [(0, len(block))]:
            line, counted, text = line + block.count("\n", counted, start), start, block[start:end]
            if is_undecodable(text):
                offset = next(at for at, each in enumerate(text.split("\n")) if is_undecodable(each))
                yield RowError(undecodable(f"{name}, line {line + offset}", file.encoding))
            elif text.strip():
                yield Row({unit or "text": text}, f"{name}, line {line}", len(text))
        line += block.count("\n", counted)


def _blocks(file: io.TextIOWrapper) -> Iterator[str]:
    """Ends a block after a blank line if it can, or else after a line or before a word."""
    held = ""
    while len(held := held + file.read(DOCUMENT_SIZE + 1 - len(held))) > DOCUMENT_SIZE:
        cuts = held.rfind("\n\n") + 2, held.rfind("\n") + 1, held.rfind(" "), DOCUMENT_SIZE
        cut = next(cut for cut in cuts if cut > 2)
        yield held[:cut]
        held = held[cut:]
    yield held.rstrip()  # editors differ in how they end a file
