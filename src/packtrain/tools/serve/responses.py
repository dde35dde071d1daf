"""A job's events as OpenAI's objects. A whole response is its stream's deltas joined, so the two cannot differ."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from packtrain.data.templates.streaming import ReplyStream
from packtrain.data.tokenize.encoding import Encoder
from packtrain.inference.sequence import Completion, NewTokens
from packtrain.tools.serve.bodies import ChatBody
from packtrain.tools.serve.errors import ApiError
from packtrain.tools.serve.worker import Job, Started

Json = dict[str, Any]


@dataclass
class _Delta:
    """What one choice gains."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Json] = ()
    finish_reason: str | None = None


class Speller:
    """SentencePiece drops a token's space at the start of a text, and keeps it in the middle."""

    def __init__(self, encoder: Encoder, *, continues: bool) -> None:
        """`continues` says whether a completion goes on from its prompt, as that of a causal model does."""
        self._encoder = encoder
        self._continues = continues
        before = encoder.tokenizer.encode(".", add_special_tokens=False)[-1:]
        skipped = len(encoder.spelling(before))
        self.within_a_text: Callable[[int], str] = cache(lambda token: encoder.spelling([*before, token])[skipped:])

    def dropped_space(self, first: int) -> str:
        """What a completion's text lacks at its start, since it is decoded without its prompt."""
        return " " * (self._continues and self.within_a_text(first) == " " + self._encoder.spelling([first]))


class Responder:
    def __init__(self, job: Job, started: Started, speller: Speller) -> None:
        self._job = job
        self._body = job.body
        self._prompt, self._streams = started
        self._speller = speller
        self._is_chat = isinstance(job.body, ChatBody)
        self._counts = [0] * job.body.n  # of each choice's tokens so far
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        kind = "text_completion" if not self._is_chat else "chat.completion" + ".chunk" * job.body.stream
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": job.body.model}

    async def whole(self) -> Json:
        deltas: list[list[_Delta]] = [[] for _ in self._streams]
        async for delta in self._deltas():
            deltas[delta.index].append(delta)
        return self._object([_joined(each) for each in deltas], is_first=True) | {"usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        for index in range(self._body.n):
            yield self._object([_Delta(index)], is_first=True)
        async for delta in self._deltas():
            has_text = delta.content or delta.reasoning
            if has_text or delta.finish_reason or self._body.wants_logprobs or self._body.return_token_ids:
                yield self._object([delta], is_first=False)
        if self._body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    async def _deltas(self) -> AsyncIterator[_Delta]:
        unfinished = self._body.n
        while unfinished:
            event = await self._job.events.get()
            if isinstance(event, ApiError):
                raise event
            if isinstance(event, NewTokens):
                parts = self._streams[event.index].feed(event.token_ids)
                content, reasoning = parts.get("content", ""), parts.get("reasoning", "")
                delta = _Delta(event.index, event.token_ids, event.logprobs, content, reasoning)
            elif isinstance(event, Completion):
                unfinished -= 1
                delta = self._last_delta(event, self._streams[event.index])
            else:
                continue
            if delta.tokens and not (self._is_chat or self._counts[delta.index]):
                delta.content = self._speller.dropped_space(delta.tokens[0]) + delta.content
            self._counts[delta.index] += len(delta.tokens)
            yield delta

    def _last_delta(self, completion: Completion, stream: ReplyStream) -> _Delta:
        index = completion.index
        before = self._counts[index]
        delta = _Delta(index, completion.token_ids[before:], completion.logprobs[before:])
        parts = stream.feed(delta.tokens[:-1])
        content = completion.content if self._is_chat else completion.text
        delta.content = parts.get("content", "") + stream.rest("content", content)
        delta.finish_reason = completion.finish_reason
        if self._is_chat:
            delta.reasoning = parts.get("reasoning", "") + stream.rest("reasoning", completion.reasoning_content or "")
            delta.calls = [_call(each["function"]) for each in completion.tool_calls]
            if delta.calls and completion.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta

    def _object(self, deltas: list[_Delta], *, is_first: bool) -> Json:
        choices = [self._choice(each, is_first) for each in deltas]
        whole = self._head | {"choices": choices}
        if is_first and self._body.return_token_ids:  # where vLLM has them
            for holder in [whole] if self._is_chat else choices:
                holder["prompt_token_ids"] = self._prompt
        return whole

    def _choice(self, delta: _Delta, is_first: bool) -> Json:
        choice: Json = {"index": delta.index, "logprobs": self._logprobs(delta), "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.tokens
        if not self._is_chat:
            return choice | {"text": delta.content}
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            numbered = [{"index": at} | each for at, each in enumerate(delta.calls)]
            message["tool_calls"] = numbered if self._body.stream else delta.calls
        return choice | {"delta" if self._body.stream else "message": message}

    def _logprobs(self, delta: _Delta) -> Json | None:
        if not self._body.wants_logprobs:
            return None
        texts = list(map(self._speller.within_a_text, delta.tokens))
        if not self._is_chat:
            return {"tokens": texts, "token_logprobs": delta.logprobs}
        entries = [
            {"token": text, "logprob": logprob, "bytes": _bytes(text), "top_logprobs": []}
            for text, logprob in zip(texts, delta.logprobs, strict=True)
        ]
        return {"content": entries}

    def _usage(self) -> Json:
        prompt, sampled = len(self._prompt), sum(self._counts)
        return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _joined(deltas: list[_Delta]) -> _Delta:
    return _Delta(
        deltas[-1].index,
        [token for each in deltas for token in each.tokens],
        [logprob for each in deltas for logprob in each.logprobs],
        "".join(each.content for each in deltas),
        "".join(each.reasoning for each in deltas),
        deltas[-1].calls,
        deltas[-1].finish_reason,
    )


def _call(function: Json) -> Json:
    written = {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": written}  # Mistral's ids have 9 characters


def _bytes(text: str) -> list[int] | None:
    """None for a token that holds only a part of a character."""
    return None if "\ufffd" in text else list(text.encode())
