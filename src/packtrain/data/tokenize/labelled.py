"""Examples from a classifier's rows. Texts go through the tokenizer's own call, as in transformers' `pipeline`."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from packtrain.batch import Example
from packtrain.config.data import EncodingOptions
from packtrain.data.formats.documents import Document, Text
from packtrain.data.formats.labels import Label
from packtrain.data.tokenize.encoding import Encoded, Encoder, Side, check_vocabulary
from packtrain.data.tokenize.whole_texts import TOO_LONG, WholeTextEncoder
from packtrain.errors import UsageError


class LabelReader(Protocol):
    identity: str  # all that decides its results

    def __call__(self, label: Label, place: str) -> tuple[float, ...]:
        """The numbers that the loss reads. A label that has none raises `RowError`."""


class _Input(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] | None
    is_cut: bool = False


class LabelledEncoder(Encoder):
    """With a reader of labels, each row needs one. Without, labels are ignored."""

    def __init__(self, whole: Encoder, options: EncodingOptions, read_label: LabelReader | None = None) -> None:
        assert isinstance(whole, WholeTextEncoder)
        super().__init__(whole.tokenizer, options, whole.max_length, whole.vocabulary)
        self._whole = whole
        self._read_label = read_label

    @cached_property
    def identity(self) -> str:
        settings = self._options.long_chats, self.tokenizer.truncation_side, self.tokenizer.model_input_names
        return repr((self._whole.identity, settings, self._read_label and self._read_label.identity))

    def render(self, document: Document) -> Sequence[Side]:
        if self._read_label and document.target is not None and not document.dropped:
            self._read_label(document.target, document.place)  # here a bad row can be skipped
        return self._whole.render(document)

    def tokenise(self, documents: Sequence[Document], rendered: Sequence[Sequence[Side]]) -> list[Encoded]:
        texts = [tuple(side.text for side in sides if isinstance(side, Text)) for sides in rendered]
        inputs = {width: iter(self._inputs([each for each in texts if len(each) == width])) for width in (1, 2)}
        chats = self._text.encode([side[0] for sides in rendered for side in sides if isinstance(side, list)])
        results = []
        for document, some in zip(documents, texts, strict=True):
            if document.dropped:
                results.append(Encoded(dropped=document.dropped))
            else:
                given = next(inputs[len(some)]) if some else self._chat_input(next(chats)[0].tolist())
                results.append(self._example(document, given))
        return results

    def _example(self, document: Document, given: _Input) -> Encoded:
        values: tuple[float, ...] = ()
        if self._read_label:
            if document.target is None:
                return Encoded(dropped="no label")
            values = self._read_label(document.target, document.place)
        if not given.ids:
            return Encoded(dropped="empty text")
        if given.is_cut and self._options.long_chats == "drop":
            return Encoded(dropped=TOO_LONG)
        check_vocabulary(max(given.ids), self.vocabulary, document.place)
        types = None if given.types is None else np.array(given.types, np.uint8)
        sequence = replace(self._whole.sequence(np.array(given.ids)), types=types)
        return Encoded((Example.of(sequence),), cut=given.is_cut, values=values)

    def _inputs(self, rows: Sequence[tuple[str, ...]]) -> list[_Input]:
        """For rows that are all one text, or all two. Long ones are tokenised again, and cut as the tokenizer cuts."""
        inputs = self._called(rows, limit=None)
        if long := [index for index, each in enumerate(inputs) if len(each.ids) > self.max_length]:
            if self.max_length < self.tokenizer.num_special_tokens_to_add(pair=len(rows[0]) == 2) + len(rows[0]):
                raise UsageError(f"--max-length {self.max_length} has room only for special tokens. Raise it.")
            for index, cut in zip(long, self._called([rows[index] for index in long], self.max_length), strict=True):
                inputs[index] = cut._replace(is_cut=True)
        return inputs

    def _called(self, rows: Sequence[tuple[str, ...]], limit: int | None) -> list[_Input]:
        if not rows:
            return []
        columns = map(list, zip(*rows, strict=True))
        found = self._private(*columns, truncation=bool(limit), max_length=limit, verbose=False)
        return list(map(_Input, found["input_ids"], found.get("token_type_ids") or [None] * len(rows)))

    def _chat_input(self, ids: list[int]) -> _Input:
        """A label is about the last turn, so a long chat keeps its end, and its first token, such as [CLS]."""
        kept = ids[:1] + ids[1:][1 - self.max_length :]
        has_types = "token_type_ids" in self.tokenizer.model_input_names
        return _Input(kept, [0] * len(kept) if has_types else None, len(kept) < len(ids))

    @cached_property
    def _private(self) -> PreTrainedTokenizerBase:
        """A tokenizer keeps its last call's truncation, which would end up in the result's files."""
        return copy.deepcopy(self.tokenizer)
