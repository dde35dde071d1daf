"""Documents to examples: tokens, which of them are scored, and what happens at the length limit."""

import hashlib
import json
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from packtrain.batch import Example, TokenSequence
from packtrain.config.data import EncodingOptions
from packtrain.data.formats.documents import Chat, Content, Document, Text, Tokens, empty_answers
from packtrain.data.formats.images import refuse_unread_images
from packtrain.data.images.loading import Stamp
from packtrain.data.images.processing import ImageProcessor
from packtrain.data.templates.replies import ReplyParser
from packtrain.data.templates.sequences import ChatRenderer
from packtrain.data.tokenize.tokenizer import Rendering, TextTokenizer, Tokenised
from packtrain.errors import UsageError

Side = list[Rendering] | Text | Tokens  # one side of a document, after any chat template
_Sequence = Tokenised | TokenSequence  # the second if it has images; both unpack as tokens and what is scored
_Tree = list[_Sequence]  # sequences that share their prefixes

LABELLED_FALSE = -1
_STOP_TOKENS = 32  # enough to spell a stop in plain text


class Encoded(NamedTuple):
    """What became of one row."""

    examples: tuple[Example, ...] = ()  # several for a document that was split
    dropped: str | None = None  # why there is no example
    cut: bool = False  # it lost scored tokens to the length limit
    split: bool = False  # a document of it was longer than the limit
    rejected: int = 0  # how many of a pair's sequences, counted from the last, are its rejected side; or LABELLED_FALSE
    stops: frozenset[int | str] = frozenset()  # what it teaches the model to end with: tokens, or else plain text
    values: tuple[float, ...] = ()  # numbers that the loss needs, such as a label
    image_files: tuple[Stamp, ...] = ()  # those that the row names, as they were before it was read


class VocabularyHash:
    """Tells whether ids mean the same tokens to another tokenizer. Exports store it, so it must never change."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        plain = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
        added = sorted((id_, token) for token, id_ in tokenizer.get_added_vocab().items() if plain.get(token) != id_)
        self._ids = [id_ for id_, _ in added]
        self._hashes = [zlib.crc32(json.dumps(sorted(plain.items())).encode())]  # and then with each added token more
        for each in added:
            self._hashes.append(zlib.crc32(json.dumps(each).encode(), self._hashes[-1]))

    def below(self, bound: int) -> int:
        """The hash with only the added tokens below `bound`, so that adding more later does not change it."""
        return self._hashes[bisect_left(self._ids, bound)]

    def check(self, stored: int, bound: int, place: str) -> None:
        if stored != self.below(bound):
            raise UsageError(
                f"{place} was exported with another tokenizer, or with other added tokens. Give the same --add-tokens "
                "as then, or export or generate the data again with this model's tokenizer."
            )


class Encoder:
    """Turns documents into examples. It needs a tokenizer and no model."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: EncodingOptions,
        max_length: int,
        vocabulary: int,
        images: ImageProcessor | None = None,
    ) -> None:
        """`images` is None for a model that cannot see."""
        if not tokenizer.is_fast:
            raise UsageError(f"{tokenizer.name_or_path} has no fast tokenizer. Add its tokenizer.json to the folder.")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.vocabulary = vocabulary
        self.images = images
        self.today = date.today()  # for templates that write it; a resumed run sets it back before the first use
        self._options = options
        self._text = TextTokenizer(tokenizer)
        self._added = tokenizer.get_added_vocab()
        self._reply_parsers: dict[bool, ReplyParser] = {}

    @cached_property
    def chats(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self._text, self.today, self.images)

    def reply_parser(self, *, has_tools: bool) -> ReplyParser:
        if has_tools not in self._reply_parsers:
            profile = self.chats.profile(has_tools=has_tools) if self.chats.has_template else None
            self._reply_parsers[has_tools] = ReplyParser(self.tokenizer, profile)
        return self._reply_parsers[has_tools]

    @cached_property
    def identity(self) -> str:
        """A hash of everything that decides a document's examples, for the cache's key."""
        template = json.dumps(self.tokenizer.chat_template)
        settings = [
            *(self.max_length, self._options.train_on, self._options.long_chats, self.vocabulary, template),
            *(self.tokenizer.special_tokens_map, self._text.opening, self.tokenizer.split_special_tokens),
            self.today if "strftime_now" in template else None,
            *([self.images.settings, self.images.placeholder] if self.images else []),
        ]
        return hashlib.sha256(f"{settings!r}{self._text.definition}".encode()).hexdigest()

    @cached_property
    def vocabulary_hash(self) -> VocabularyHash:
        return VocabularyHash(self.tokenizer)

    @cached_property
    def turn_ends(self) -> frozenset[int | str]:
        """What ends an assistant's turn under the chat template: tokens, or else plain text."""
        return self._as_stops(self.chats.stops)

    @property
    def is_given_a_system_prompt(self) -> bool:
        return bool(self._options.system)

    @property
    def is_told_to_cut(self) -> bool:
        """Training cuts by default. A result that cannot show a cut, such as a reply, needs the user's own word."""
        return self._options.long_chats == "cut" and "long_chats" in self._options.model_fields_set

    def limit_after(self, prompt: int) -> int:
        """The most tokens of a sequence whose prompt has so many."""
        return self.max_length

    def encode_document(self, document: Document) -> Encoded:
        return self.tokenise([document], [self.render(document)])[0]

    def ids_of(self, rendering: Rendering, *, continues: bool) -> NDArray[np.int32]:
        """With `continues`, the text follows other tokens, so SentencePiece must put no space before it."""
        lead = "." * continues
        cuts = (1, *(cut + 1 for cut in rendering.cuts)) if continues else rendering.cuts
        (skipped, _), (ids, _) = self._text.encode([Rendering(lead), Rendering(lead + rendering.text, cuts=cuts)])
        return ids[len(skipped) :].astype(np.int32)

    def spelling(self, ids: list[int]) -> str:
        """The tokens as text, with the special ones."""
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def supported(self, side: Content) -> Content:
        """The side in a form that this tokenizer can take: with no chat template, a lone question becomes text."""
        if isinstance(side, Chat) and side.without_template and not self.chats.has_template:
            return side.without_template
        return side

    def render(self, document: Document) -> Sequence[Side]:
        """The sides, with the chat template applied to chats. A fault of this row alone raises `RowError`."""
        sides = [self.supported(side) for side in document.sides]
        chats = [side for side in sides if isinstance(side, Chat)]
        if self.images and sides and not any(chat.images for chat in chats):
            refuse_unread_images(document)
        if chats:
            train_on = None if document.is_prompt else self._options.train_on
            return self.chats.render(chats, document.place, self.max_length, train_on)
        return [side for side in sides if not isinstance(side, Chat)]

    def tokenise(self, documents: Sequence[Document], rendered: Sequence[Sequence[Side]]) -> list[Encoded]:
        """Tokenises each document's rendered sides, and cuts, splits or drops them at the length limit."""
        tokenised = self._text.encode([text for sides in rendered for side in sides for text in _texts_of(side)])
        return [self._encoded(*pair, tokenised) for pair in zip(documents, rendered, strict=True)]

    def _encoded(self, document: Document, sides: Sequence[Side], tokenised: Iterator[Tokenised]) -> Encoded:
        """Takes this document's texts from `tokenised`."""
        if document.dropped:
            return Encoded(dropped=document.dropped)
        trees = [self._trees(side, tokenised, document) for side in sides]
        highest = max((ids.max() for side in trees for tree in side for ids, _ in tree if len(ids)), default=0)
        check_vocabulary(highest, self.vocabulary, document.place)
        encoded = self._pair(trees, document) if len(sides) == 2 else self._single(trees[0], sides[0], document)
        if len(sides) == 1 and document.label is False:
            encoded = encoded._replace(rejected=LABELLED_FALSE)
        return encoded._replace(stops=self._stops(sides)) if encoded.examples else encoded

    def _trees(self, side: Side, tokenised: Iterator[Tokenised], document: Document) -> list[_Tree]:
        trees: list[_Tree]
        if isinstance(side, Tokens):
            if side.vocabulary_hash is not None:
                self.vocabulary_hash.check(side.vocabulary_hash, side.vocabulary_bound, document.place)
            spans = (slice(*span) for span in pairwise(accumulate(side.lengths, initial=0)))
            sequences = ((side.ids[span], side.scored[span]) for span in spans)
            trees = [list(islice(sequences, size)) for size in side.tree_sizes]
        elif isinstance(side, Text):
            trees = [[self._with_bos_and_eos(*next(tokenised), closed=not document.is_prompt)]]
        else:
            trees = [[self._with_images(next(tokenised), each, document.place) for each in side]]
        scores_all = self._options.train_on == "all" and len(document.sides) == 1 and not document.is_prompt
        return [_all_scored(tree) for tree in trees] if scores_all else trees

    def _with_images(self, tokenised: Tokenised, rendering: Rendering, place: str) -> _Sequence:
        if not (rendering.images and self.images):
            return tokenised
        (sequence,) = Example.of(tokenised).sequences
        return sequence.with_images(self.images.spans_in(sequence.tokens, rendering.images, place))

    def _with_bos_and_eos(self, ids: NDArray[Any], scored: NDArray[np.bool_], *, closed: bool) -> Tokenised:
        """Adds the tokenizer's BOS, and if `closed` its EOS, unless the text has them already."""
        opening = self._text.opening
        end = self.tokenizer.eos_token_id
        if not isinstance(end, int):
            raise UsageError(f"{self.tokenizer.name_or_path} has no end-of-text token. Set its tokenizer's eos_token.")
        if ids[: len(opening)].tolist() == opening:
            opening = []
        closing = [end] if closed and not (len(ids) and ids[-1] == end and scored[-1]) else []
        return (
            np.concatenate([np.array(opening, np.int32), ids, np.array(closing, np.int32)]),
            np.concatenate([np.zeros(len(opening), bool), scored, np.ones(len(closing), bool)]),
        )

    def _single(self, trees: list[_Tree], side: Side, document: Document) -> Encoded:
        sequences = [sequence for tree in trees for sequence in tree]
        if not sequences or (isinstance(side, Text) and not side.text.strip()):
            return Encoded(dropped="no assistant turn to train" if isinstance(side, list) else "empty text")
        if document.is_prompt:
            too_long = any(len(ids) >= self.max_length for ids, _ in sequences)
            return Encoded(dropped="the prompt fills --max-length") if too_long else Encoded((Example.of(*sequences),))
        if not any(scored[1:].any() for _, scored in sequences):
            return Encoded(dropped="no token to score")
        is_text = isinstance(side, Text) and side.answer_start is None
        if is_text or (isinstance(side, Tokens) and all(scored[1:].all() for _, scored in sequences)):
            parts = [Example.of(part) for sequence in sequences for part in self._windows(*sequence, opened=is_text)]
            examples = tuple(parts) if len(sequences) == 1 else (Example.joined(parts),)
            return Encoded(examples, split=len(parts) > len(sequences))

        cut = any(scored[self.max_length :].any() for _, scored in sequences)
        kept = [tree for tree in map(self._within_limit, trees) if tree]
        if not kept:
            return Encoded(dropped="the prompt fills --max-length")
        return self._kept(Example.joined([Example.of(*tree) for tree in kept]), cut=cut)

    def _pair(self, sides: list[list[_Tree]], document: Document) -> Encoded:
        if any(map(empty_answers, document.sides)) and document.sides[0] != document.sides[1]:
            return Encoded(dropped="a side has no answer")
        wholes = [[sequence for tree in side for sequence in tree] for side in sides]
        chosen, rejected = map(self._within_limit, wholes)
        cut = any(scored[self.max_length :].any() for side in wholes for _, scored in side)
        if not chosen or not rejected:
            return Encoded(dropped="--max-length leaves a side empty" if cut else "a side has no answer")
        if list(map(_content_of, chosen)) == list(map(_content_of, rejected)):
            return Encoded(dropped="--max-length leaves the sides equal" if cut else "the sides are equal")
        return self._kept(Example.of(*chosen, *rejected), cut=cut, rejected=len(rejected))

    def _kept(self, example: Example, *, cut: bool, rejected: int = 0) -> Encoded:
        if cut and self._options.long_chats == "drop":
            return Encoded(dropped="longer than --max-length")
        return Encoded((example,), cut=cut, rejected=rejected)

    def _within_limit(self, sequences: _Tree) -> _Tree:
        limit = self.max_length
        return [_cut(each, limit) for each in sequences if tuple(each)[1][1:limit].any()]

    def _windows(self, ids: NDArray[Any], scored: NDArray[np.bool_], *, opened: bool) -> Iterator[Tokenised]:
        """Splits a document at the length limit. A later window starts with an unscored BOS or previous token."""
        limit = self.max_length
        yield ids[:limit], scored[:limit]
        opening = self._text.opening[: limit - 1] if opened else []
        size = limit - (len(opening) or 1)
        for at in range(limit, len(ids), size):
            window = np.concatenate([opening or ids[at - 1 : at], ids[at : at + size]])
            yield window, np.arange(len(window)) >= len(opening)

    def _stops(self, sides: Iterable[Side]) -> frozenset[int | str]:
        stops: set[Any] = set()
        for side in sides:
            if isinstance(side, list):
                stops.update(stop for rendering in side for stop in rendering.stops)
            elif isinstance(side, Text):
                stops.add(self.tokenizer.eos_token_id)
            else:
                stops.update(side.stop_tokens or self._stop_texts_ending(side))
        return self._as_stops(stops)

    def _stop_texts_ending(self, side: Tokens) -> list[str]:
        """The template's plain-text stops that the ids end with. Tokenised rows cannot list such stops."""
        texts = [stop for stop in self.turn_ends if isinstance(stop, str)]
        end = self.tokenizer.backend_tokenizer.decode(side.ids[-_STOP_TOKENS:].tolist(), False) if texts else ""
        return [text for text in texts if end.rstrip().endswith(text)]

    def _as_stops(self, stops: Iterable[Any]) -> frozenset[int | str]:
        found = (self._added.get(stop, stop) for stop in stops)
        return frozenset(stop for stop in found if isinstance(stop, str) or 0 <= stop < self.vocabulary)


def _texts_of(side: Side) -> list[Rendering]:
    if isinstance(side, Text):
        return [Rendering(side.text, ((side.answer_start or 0, len(side.text)),))]
    return side if isinstance(side, list) else []


def _all_scored(tree: _Tree) -> _Tree:
    """Scores every token for --train-on all. A token that sequences share is scored only in the first."""
    segments = Example.of(*tree).segments if len(tree) > 1 else None
    scored: _Tree = []
    for at, sequence in enumerate(tree):
        ids, _ = sequence
        is_own = np.arange(len(ids)) >= (segments[at].start if segments else 0)
        if isinstance(sequence, TokenSequence):
            scored.append(Example.of((ids, is_own)).sequences[0].with_images(sequence.images))
        else:
            scored.append((ids, is_own))
    return scored


def _cut(sequence: _Sequence, limit: int) -> _Sequence:
    """The first `limit` tokens, or those before an image that would be split."""
    if not isinstance(sequence, TokenSequence):
        ids, scored = sequence
        return ids[:limit], scored[:limit]
    limit = next((image.start for image in sequence.images if image.start < limit < image.stop), limit)
    start = TokenSequence(sequence.tokens[:limit], sequence.weights[:limit])
    return start.with_images(image for image in sequence.images if image.stop <= limit)


def _content_of(sequence: _Sequence) -> tuple[bytes, list[int]]:
    ids, _ = sequence
    return ids.tobytes(), [image.digest for image in sequence.images] if isinstance(sequence, TokenSequence) else []


def check_vocabulary(highest: int, vocabulary: int, place: str) -> None:
    if highest >= vocabulary:
        raise UsageError(
            f"{place}: token {highest} is outside the model's vocabulary of {vocabulary}. Use the model's own "
            "tokenizer, or resize the model's embeddings to fit it."
        )
