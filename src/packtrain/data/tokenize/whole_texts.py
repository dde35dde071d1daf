"""A classifier's examples. Each side of a row is one sequence, tokenised as the model's users will tokenise it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from packtrain.batch import Example, TokenSequence
from packtrain.config.data import EncodingOptions
from packtrain.data.formats.documents import Chat, Document, Text, Tokens
from packtrain.data.tokenize.encoding import Encoded, Encoder, Side, check_vocabulary
from packtrain.data.tokenize.tokenizer import Tokenised

TOO_LONG = "longer than --max-length"


class WholeTextEncoder(Encoder):
    """A chat is what `apply_chat_template` gives, and a text what the tokenizer does. Neither is ever cut."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: EncodingOptions,
        max_length: int,
        vocabulary: int,
        padding: int | None,
    ) -> None:
        """`padding` is the config's `pad_token_id`."""
        super().__init__(tokenizer, options, max_length, vocabulary)
        self._padding = padding

    @cached_property
    def identity(self) -> str:
        return f"{super().identity} whole {self._padding} {self._text.closing}"

    def render(self, document: Document) -> Sequence[Side]:
        sides = map(self.supported, document.sides)
        return [[self.chats.whole(side, document.place)] if isinstance(side, Chat) else side for side in sides]

    def sequence(self, ids: NDArray[np.integer]) -> TokenSequence:
        """With a weight of 1 where transformers reads a causal classifier: at the last token that is not padding."""
        weights = np.zeros(len(ids), np.float32)
        weights[np.flatnonzero(ids != self._padding).max(initial=0)] = 1
        return TokenSequence(ids.astype(np.int32), weights)

    def end_of(self, sequence: TokenSequence, length: int) -> TokenSequence:
        """Shortens a sequence to `length` tokens from its start, where a BOS stays."""
        ids, opening = sequence.tokens, self._text.opening
        kept = len(opening) if ids[: len(opening)].tolist() == opening else 0
        return self.sequence(np.concatenate([ids[:kept], ids[len(ids) - length + kept :]]))

    def _encoded(self, document: Document, sides: Sequence[Side], tokenised: Iterator[Tokenised]) -> Encoded:
        if document.dropped:
            return Encoded(dropped=document.dropped)
        texts = [self._ids(side, tokenised, document.place) for side in sides]
        if not all(map(len, texts)):
            return Encoded(dropped="empty text")
        check_vocabulary(max(int(ids.max()) for ids in texts), self.vocabulary, document.place)
        if max(map(len, texts)) > self.max_length:
            return Encoded(dropped=TOO_LONG)
        if len(texts) == 2 and np.array_equal(texts[0], texts[1]):
            return Encoded(dropped="the sides are equal")
        return Encoded((Example.of(*map(self.sequence, texts)),), rejected=len(texts) - 1)

    def _ids(self, side: Side, tokenised: Iterator[Tokenised], place: str) -> NDArray[np.integer]:
        if isinstance(side, Tokens):
            if side.vocabulary_hash is not None:
                self.vocabulary_hash.check(side.vocabulary_hash, side.vocabulary_bound, place)
            return side.ids[-side.lengths[-1] :]  # a chat's last sequence has all its turns
        ids, _ = next(tokenised)
        if isinstance(side, Text) and len(ids):
            return np.array([*self._text.opening, *ids, *self._text.closing], np.int32)
        return ids
