"""Documents to examples for an encoder-decoder model: one sequence, of the source and then the scored target.

The two are tokenised apart, each with the tokenizer's special tokens, and each may have `max_length` tokens.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from packtrain.batch import Example
from packtrain.config.data import EncodingOptions
from packtrain.data.formats.documents import Chat, Content, Document, Text, Tokens
from packtrain.data.rows import RowError
from packtrain.data.tokenize.encoding import LABELLED_FALSE, Encoded, Encoder, Side, check_vocabulary
from packtrain.data.tokenize.tokenizer import Rendering
from packtrain.errors import UsageError

_NEEDED = "an encoder-decoder model takes one source and one target"


class Seq2SeqEncoder(Encoder):
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: EncodingOptions, max_length: int, vocabulary: int
    ) -> None:
        super().__init__(tokenizer, options, max_length, vocabulary)
        if options.chat_template is not None:
            raise UsageError("An encoder-decoder model has no use for a chat template. Leave out --chat-template.")
        if options.train_on == "all":
            raise UsageError("An encoder-decoder model predicts only its target. Leave out --train-on all.")
        if not isinstance(end := tokenizer.eos_token_id, int):
            raise UsageError(f"{tokenizer.name_or_path} has no end-of-text token. Set its tokenizer's eos_token.")
        self._end = end
        self._opening, self._closing = self._text.opening, self._text.closing
        if max_length <= len(self._opening) + len(self._closing):
            raise UsageError(f"The special tokens alone fill --max-length {max_length}. Raise it.")

    @cached_property
    def identity(self) -> str:
        return f"seq2seq {super().identity}"

    @cached_property
    def turn_ends(self) -> frozenset[int | str]:
        return frozenset()

    def limit_after(self, prompt: int) -> int:
        return prompt + self.max_length

    def render(self, document: Document) -> Sequence[Side]:
        """The source and then the target as one text, or a prompt's token ids."""
        place = document.place
        if len(document.sides) > 1:
            raise RowError(f"{place} is a preference pair, and {_NEEDED}. Choose a side with --columns.")
        return [_as_text(side, place, is_prompt=document.is_prompt) for side in document.sides]

    def tokenise(self, documents: Sequence[Document], rendered: Sequence[Sequence[Side]]) -> list[Encoded]:
        texts = (side for sides in rendered for side in sides if isinstance(side, Text))
        halves = [half for text, start in texts for half in (text[:start], text[start:])]
        found = (ids for ids, _ in self._text.encode([Rendering(half, ((0, len(half)),)) for half in halves]))
        results = []
        for document, sides in zip(documents, rendered, strict=True):
            match sides:
                case [Text()]:
                    results.append(self._from_ids(document, next(found), next(found)))
                case [Tokens(ids)]:
                    check_vocabulary(int(ids.max()), self.vocabulary, document.place)
                    is_long = len(ids) > self.max_length
                    example = Example.of((ids, np.zeros(len(ids))))
                    results.append(Encoded(dropped="longer than --max-length") if is_long else Encoded((example,)))
                case _:
                    results.append(Encoded(dropped=document.dropped))
        return results

    def _from_ids(self, document: Document, source: NDArray[Any], target: NDArray[Any]) -> Encoded:
        """A cut source keeps its special tokens. A cut target loses its end, or it would teach stopping too early."""
        if not len(source):
            return Encoded(dropped="the prompt is empty")
        room = self.max_length - len(self._opening) - len(self._closing)
        sources = [*self._opening, *source[:room].tolist(), *self._closing]
        targets = [] if document.is_prompt else [*self._opening, *target.tolist(), *(self._closing or [self._end])]
        tokens = np.array(sources + targets[: self.max_length])
        check_vocabulary(int(tokens.max()), self.vocabulary, document.place)
        example = Example.of((tokens, np.arange(len(tokens)) >= len(sources)))
        cut = len(source) > room or len(targets) > self.max_length
        encoded = self._kept(example, cut=cut, rejected=LABELLED_FALSE if document.label is False else 0)
        return encoded._replace(stops=frozenset([self._end])) if encoded.examples else encoded


def _as_text(side: Content, place: str, *, is_prompt: bool) -> Text | Tokens:
    if isinstance(side, Chat):
        return _exchange(side, place, is_prompt=is_prompt)
    if isinstance(side, Tokens) and not is_prompt:
        raise RowError(f"{place} is tokenised already, and {_NEEDED}. Give them as text, as prompt and completion.")
    if isinstance(side, Text) and side.answer_start is None:
        raise RowError(f"{place} is plain text, and {_NEEDED}. Name them with --columns prompt=A,completion=B.")
    return side


def _exchange(chat: Chat, place: str, *, is_prompt: bool) -> Text:
    """A system prompt goes before the user's words, as Alpaca's instruction does before its input."""
    turns = chat.turns
    if chat.images:
        raise RowError(f"{place} has an image, and {_NEEDED}. Choose a language model that sees.")
    if chat.tools or any(turn.calls or turn.role == "tool" for turn in turns):
        raise RowError(f"{place} has tools, and {_NEEDED}. Write the calls as text, or choose a causal model.")
    asked, answers = (turns, ()) if is_prompt else (turns[:-1], turns[-1:])
    roles = [turn.role for turn in asked]
    if roles not in (["user"], ["system", "user"]) or not all(turn.trained for turn in answers):
        raise RowError(f"{place} is not a chat of one exchange, and {_NEEDED}. Give each exchange a row of its own.")
    if any(turn.reasoning or turn.masked for turn in answers):
        raise RowError(f"{place} has reasoning or a mask in its answer, and {_NEEDED}. Give the answer as plain text.")
    source = "\n\n".join(turn.content for turn in asked if turn.content)
    return Text(source + "".join(turn.content for turn in answers), len(source))
