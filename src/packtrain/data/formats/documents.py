"""A row's content, independent of its format: chats, texts or token ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]

IMAGE_MARK = "\udfff"  # an image's place in a turn's content: half a surrogate pair, which no row's text may hold


class ImageAccess(NamedTuple):
    """Where a row's images may come from. By default only from the row itself, as in a request to a server."""

    reads_files: bool = False
    folder: str = ""  # where a relative path starts, which may be a URL
    fetches: bool = False  # whether URLs are
    only_within: tuple[Path, ...] = ()  # if any, the only folders whose files are read


LOCAL_FILES = ImageAccess(reads_files=True)  # for the rows that a program gives


@dataclass(frozen=True)
class Image:
    """An image as a row gives it."""

    value: Any  # a path, a URL, bytes or a PIL image; or for an empty place None, or an index into the row's images
    name: str = field(compare=False)  # of its field
    access: ImageAccess = field(default=ImageAccess(), compare=False)

    @property
    def is_empty(self) -> bool:
        return self.value is None or isinstance(self.value, int)


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str
    trained: bool = False
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    name: str | None = None  # of the speaker or the tool
    call_id: str | None = None  # of the call that a tool's turn answers
    rejected: bool = False  # an answer with a weight of 0
    masked: tuple[Span, ...] = ()  # characters of a trained turn's content that are only context
    masked_reasoning: tuple[Span, ...] = ()
    images: tuple[Image, ...] = ()  # one for each `IMAGE_MARK` in the content

    @property
    def parts(self) -> list[dict[str, str]]:
        """The content as typed parts, as chat templates and TRL spell it."""
        parts = []
        for index, text in enumerate(self.content.split(IMAGE_MARK)):
            if index:
                parts.append({"type": "image"})
            if text or not self.images:
                parts.append({"type": "text", "text": text})
        return parts

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning or self.calls)


class Text(NamedTuple):
    text: str
    answer_start: int | None = None  # None for a document, which is scored whole


class Chat(NamedTuple):
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    variables: Mapping[str, Any] | None = None  # for the template, such as enable_thinking
    without_template: Text | None = None  # what stands in for it if the model has no chat template

    @property
    def images(self) -> list[Image]:
        return [image for turn in self.turns for image in turn.images]

    def trained_from_last(self, role: str) -> "Chat":
        """The chat with the turns before the last one of `role` as context."""
        last = max((index for index, turn in enumerate(self.turns) if turn.role == role), default=0)
        return self._replace(turns=as_context(self.turns[:last]) + self.turns[last:])


class Tokens(NamedTuple):
    """One or more documents, end to end."""

    ids: NDArray[np.int64]
    scored: NDArray[np.bool_]
    lengths: tuple[int, ...]
    tree_sizes: tuple[int, ...]  # how many documents in a row share their prefixes
    stop_tokens: tuple[int, ...] = ()
    vocabulary_hash: int | None = None  # of the tokenizer that exported it
    vocabulary_bound: int = 0  # the hash covers the added tokens below it


Content = Text | Chat | Tokens


class Document(NamedTuple):
    sides: tuple[Content, ...]  # one, or a pair's chosen and rejected
    place: str
    columns: Mapping[str, Any]  # those that the format does not use, for reward functions
    label: bool | None = None  # whether its answer is good, if it says
    is_prompt: bool = False  # it has no answer, and the model is to write one
    unread_within: Collection[str] = ()  # fields of its turns that mean nothing here
    is_excluded: bool = False  # by a weight of 0
    dropped: str | None = None  # why it has no sides
    is_label_unclear: bool = False  # its label is such as 0 or "no", which may also name a class
    target: str | tuple[str, ...] | None = None  # a classifier's label

    @property
    def desirable(self) -> bool:
        return self.label is not False and not self.is_excluded


def as_context(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(turn._replace(trained=False) for turn in turns)


def empty_answers(side: Content) -> int:
    if isinstance(side, Chat):
        return sum(turn.trained and turn.is_empty for turn in side.turns)
    return isinstance(side, Text) and side.answer_start is not None and not side.text[side.answer_start :].strip()
