"""Tokenises texts, and marks the tokens that hold any character of a scored span."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

_INERT = "\U0010fffd"  # a private-use character, which merges with no other
_MERGE_WINDOW = 16  # characters on each side of a boundary
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average

Tokenised = tuple[NDArray[np.integer], NDArray[np.bool_]]  # token ids, and which of them are scored


class Rendering(NamedTuple):
    """One sequence as text."""

    text: str
    spans: tuple[tuple[int, int], ...] = ()  # the characters to score
    stops: tuple[str, ...] = ()  # what ends its answers
    cuts: tuple[int, ...] = ()  # no token may reach across these positions
    images: tuple[Any, ...] = ()  # a `PreparedImage` for each whose tokens the text holds


class TextTokenizer:
    """A private copy of a fast tokenizer that adds no special tokens, and never pads or truncates."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._cached_ids = lru_cache(4096)(self._ids)

    @cached_property
    def definition(self) -> str:
        """The tokenizer's JSON."""
        return str(self._tokenizer.backend_tokenizer.to_str())

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the original tokenizer puts before a text, such as a BOS."""
        ids = self._tokenizer.encode("text")
        plain = self._tokenizer.encode("text", add_special_tokens=False)
        return list(ids[: ids.index(plain[0])]) if plain else []

    @cached_property
    def closing(self) -> list[int]:
        """Likewise those after a text, such as BERT's [SEP]."""
        plain = self._tokenizer.encode("text", add_special_tokens=False)
        return list(self._tokenizer.encode("text")[len(self.opening) + len(plain) :])

    def encode(self, renderings: Sequence[Rendering]) -> Iterator[Tokenised]:
        """Tokenises all the texts in one call, which takes a third less time than a call for each."""
        if all(each.spans == ((0, len(each.text)),) and not each.cuts for each in renderings):  # they need no offsets
            texts = [each.text for each in renderings]
            for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False):
                yield np.array(encoding.ids, np.int32), np.ones(len(encoding), bool)
            return
        pieces = [
            self._lead[0] + each.text[start:end] if start else each.text[:end]
            for each in renderings
            for start, end in pairwise((0, *each.cuts, len(each.text)))
        ]
        encodings = iter(self._backend.encode_batch(pieces, add_special_tokens=False))
        for rendering in renderings:
            ids: list[int] = []
            offsets = []
            for start, encoding in zip((0, *rendering.cuts), encodings, strict=False):
                lead, skipped = self._lead if start else ("", 0)
                ids += encoding.ids[skipped:]
                offsets.append(np.fromiter(chain.from_iterable(encoding.offsets[skipped:]), int) + start - len(lead))
            starts, ends = np.concatenate(offsets).reshape(-1, 2).T
            scored = np.zeros(len(ids), bool)
            for start, end in rendering.spans:
                scored[ends.searchsorted(start, "right") : starts.searchsorted(end)] |= start < end
            yield np.array(ids, np.int32), scored

    def merges(self, prompt: str, answer: str) -> bool:
        """Whether the answer would change the prompt's last tokens, as a second newline does after `<think>`.

        A space that ends the prompt may join the answer's first word, since the model has seen words only so.
        """
        tail, head = prompt[-_MERGE_WINDOW:], answer[:_MERGE_WINDOW]
        if tail[-1:].isspace() and not head[:1].isspace():
            if tail.endswith(" "):
                return False
            head = head[:1]  # the rest cannot matter, and so the result is nearly always cached
        alone = self._cached_ids(tail)
        return self._cached_ids(tail + head)[: len(alone)] != alone

    def fills(self, text: str, max_length: int) -> bool:
        """Whether `text` has `max_length` tokens or more. Only its beginning is tokenised."""
        return len(self._ids(text[: _MOST_CHARACTERS_IN_A_TOKEN * max_length])) >= max_length

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it would trim the spaces from offsets
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        return backend

    @cached_property
    def _lead(self) -> tuple[str, int]:
        """Text to put before what follows a cut, and its token count. SentencePiece would add a space there."""
        count = len(self._ids(_INERT))
        return ("", 0) if self._ids(f"{_INERT}a")[count:] == self._ids("a") else (_INERT, count)
