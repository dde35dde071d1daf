"""Keeps a turn marker that a user's text spells out from becoming that token.

Before a chat is rendered, each such spelling gets a placeholder in its middle. The placeholder is taken out of the
rendered text again, and the text is tokenised in pieces that meet there, so the tokenizer never sees the marker whole.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

PLACEHOLDER = "literal7f3c9e"  # plain ASCII, so that it passes through tojson and Python's repr
# After its first letters a marker is cut where a pre-tokenizer would cut the same characters anyway.
_FIRST_PIECE = re.compile(r".[^a-zA-Z]*+[a-zA-Z]++(?=.)|.", re.DOTALL)


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        spellings = sorted({PLACEHOLDER, *(each for each in markers if len(each) > 1)}, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)))
        self._starts = {PLACEHOLDER, *(each[0] for each in spellings if each != PLACEHOLDER)}

    def text(self, text: str) -> str:
        return self._spelling.sub(_broken, text)

    def is_needed(self, value: object) -> bool:
        """Whether any string within `value` spells a marker."""
        text = value if isinstance(value, str) else repr(value)
        return any(map(text.__contains__, self._starts)) and self._spelling.search(text) is not None

    def nested(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.nested(key): self.nested(each) for key, each in value.items()}
        return [self.nested(each) for each in value] if isinstance(value, list | tuple) else value


def _broken(found: re.Match[str]) -> str:
    return _FIRST_PIECE.sub(lambda piece: piece.group() + PLACEHOLDER, found.group(), count=1)
