"""A request, the state of each of its sequences while they are decoded, and the finished completions."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import ImageSpan, TokenSequence
from packtrain.config.sampling import RequestOptions
from packtrain.data.templates.calls import Tools
from packtrain.data.templates.replies import Reply, ReplyParser, message_of
from packtrain.errors import TrainingError

FinishReason = Literal["stop", "length", "cancelled"]
Decode = Callable[..., str]  # a tokenizer's

_BROKEN = "\ufffd"
_MOST_UNSETTLED = 8  # tokens; after so many, the text is broken for good


@dataclass(frozen=True)
class Completion:
    """`token_ids` include a stop token, and `text` does not. Log-probabilities are at the sampling temperature.

    `content`, `reasoning_content` and `tool_calls` are the parts of the reply, as in an assistant's message.
    """

    request: int
    index: int  # among the request's completions
    text: str
    token_ids: list[int]
    logprobs: list[float]
    entropies: list[float]
    finish_reason: FinishReason
    content: str
    reasoning_content: str | None
    tool_calls: list[dict[str, Any]]
    reply: Reply = field(repr=False)  # what rewards are given


@dataclass(frozen=True)
class NewTokens:
    """What an unfinished completion has gained."""

    request: int
    index: int
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True, eq=False)
class Request:
    number: int
    prompt: list[int]
    prefix_keys: NDArray[np.integer]  # of the prompt
    options: RequestOptions
    seed: int
    limit: int  # of the prompt and a completion together
    stop_tokens: frozenset[int]
    end_texts: tuple[str, ...]  # the model's own stops in plain text; unlike the user's, they are no part of a reply
    decode: Decode
    parser: ReplyParser
    tools: Tools
    begun: int  # how many of the prompt's last tokens are the reply's own beginning
    images: tuple[ImageSpan, ...] = ()  # in the prompt

    def reply_of(self, words: list[int], stop: str) -> Reply:
        """Its text is that of the sampled `words` alone, and its parts are those of the whole turn."""
        reply = self.parser.parse(self.prompt, words, self.tools, stop, self.trimmed)
        if not self.begun:
            return reply
        after_stop = self.decode(words, skip_special_tokens=True).removeprefix(reply.text)
        before, beginning = self.prompt[: -self.begun], self.prompt[-self.begun :]
        whole = self.parser.parse(
            before, beginning + words, self.tools, stop, lambda text: text.removesuffix(after_stop)
        )
        return whole._replace(text=reply.text)

    def trimmed(self, text: str) -> str:
        """Cuts the text at the first stop text."""
        ends = [
            text.find(stop) + len(stop) * self.options.keeps_stop_text for stop in self.options.stop if stop in text
        ]
        ends += [text.find(stop) for stop in self.end_texts if stop in text]
        return text[: min(ends, default=None)]


class StopTexts:
    """Finds stop texts in a completion by detokenising it incrementally.

    It decodes only between character boundaries, and after a few tokens of context: some tokenizers lose a whole run
    of byte tokens to one that is cut, and some drop a text's first space.
    """

    def __init__(self, stops: Sequence[str], prompt: Sequence[int], decode: Decode) -> None:
        self._stops = stops
        self._decode = decode
        tails = (list(prompt[-count:]) for count in range(1, _MOST_UNSETTLED))
        self._context = next((each for each in tails if _BROKEN not in self._text(each)), [])
        self._unsettled: list[int] = []  # tokens that end in an incomplete character
        self._settled = ""  # the end of the completion's text

    def first_in(self, tokens: Sequence[int]) -> int | None:
        """Takes the completion's next tokens, and returns the index of the one that completes a stop text."""
        text = self._with(tokens)
        if _BROKEN not in text[len(self._settled) :] and not self._holds(text):
            self._settle(tokens, text)
            return None
        for at, token in enumerate(tokens):
            if self._holds(text := self._with([token])):
                return at
            if text.endswith(_BROKEN) and len(self._unsettled) < _MOST_UNSETTLED:
                self._unsettled.append(token)
            else:
                self._settle([token], text)
        return None

    def _text(self, tokens: list[int]) -> str:
        return self._decode(tokens, skip_special_tokens=False)

    def _with(self, tokens: Sequence[int]) -> str:
        return self._settled + self._text([*self._context, *self._unsettled, *tokens])[len(self._text(self._context)) :]

    def _holds(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)

    def _settle(self, tokens: Sequence[int], text: str) -> None:
        self._context = [] if text.endswith(_BROKEN) else [*self._unsettled, *tokens]
        self._unsettled, self._settled = [], text[-max(map(len, self._stops)) :]


@dataclass(eq=False)
class SequenceState:
    request: Request
    index: int
    tokens: list[int] = field(default_factory=list)  # after the prompt
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    reported: int = 0  # tokens that `Sampler.new_tokens` has given

    def __post_init__(self) -> None:
        request = self.request
        stops = (*request.options.stop, *request.end_texts)
        self.seed = seed_from(request.seed, self.index)
        self.length = len(request.prompt) + len(self.tokens)  # no property, since the GPU waits while it is read
        self._stop_texts = StopTexts(stops, request.prompt, request.decode) if stops else None

    @property
    def sequence(self) -> list[int]:
        return self.request.prompt + self.tokens

    @property
    def prefix_keys(self) -> NDArray[np.int64]:
        """As in `TokenSequence`."""
        return np.concatenate([self.request.prefix_keys, np.array(self.tokens, np.int64)])

    def with_images(self, padding: int = 0) -> TokenSequence:
        """The sequence as a model's `BatchImages` take it, after so many tokens of padding."""
        tokens = np.array([0] * padding + self.sequence, np.int32)
        images = (replace(each, start=each.start + padding, stop=each.stop + padding) for each in self.request.images)
        return TokenSequence(tokens, np.zeros(len(tokens), np.float32), images=tuple(images))

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], entropies: Sequence[float]) -> None:
        """Appends sampled tokens, up to the first that ends the sequence."""
        request = self.request
        before = len(self.tokens)
        count = min(len(tokens), request.limit - self.length)
        stop = None
        if not request.stop_tokens.isdisjoint(tokens[:count]):
            stop = next(at for at, token in enumerate(tokens) if token in request.stop_tokens)
            count = stop + 1
        if self._stop_texts and (at := self._stop_texts.first_in(tokens[:count])) is not None:
            stop, count = at, at + 1
        if not math.isfinite(sum(logprobs[:count])):
            raise TrainingError("The model's logits are not finite, so it cannot be sampled. Check its weights.")
        self.logprobs[before:], self.entropies[before:] = logprobs[:count], entropies[:count]
        self.tokens += tokens[:count]
        self.length += count
        self.finish_reason = "stop" if stop is not None else "length" if self.length == request.limit else None

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        request, tokens = self.request, self.tokens
        words, stop = tokens, ""
        if tokens and tokens[-1] in request.stop_tokens:
            words, stop = tokens[:-1], request.decode(tokens[-1:], skip_special_tokens=False)
        reply = request.reply_of(words, stop)
        return Completion(
            *(request.number, self.index, reply.text, tokens, self.logprobs, self.entropies, self.finish_reason),
            content=reply.parts.content,
            reasoning_content=reply.parts.reasoning,
            tool_calls=message_of(reply.parts).get("tool_calls", []),
            reply=reply,
        )


def seed_from(*parts: int | str) -> int:
    """Derives a 32-bit seed. A resumed run samples with these, so they must stay the same in every release."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:4], "little")
