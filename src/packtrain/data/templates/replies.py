"""Generated tokens back to a reply: its content, its reasoning and its tool calls."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from packtrain.data.formats.documents import Call, Turn
from packtrain.data.templates.calls import Tools, check_call
from packtrain.data.templates.grammar import THINK_TAGS, ReplyGrammar
from packtrain.data.templates.profile import PROBE_ANSWERS, TemplateProfile
from packtrain.data.templates.streaming import Detokenizer, ReplyStream
from packtrain.data.templates.template import ANSWER, QUESTION, TOOL, Message

_PROMPT_TAIL = 32  # tokens; enough to hold a reasoning block's opener
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Reply(NamedTuple):
    text: str  # without special tokens
    parts: Turn
    readable: str  # the text, less the parts that only special tokens set apart
    message: Message  # what a reward is given


class ReplyParser:
    """Parses with the tokenizer's `response_template` if that fits the chat template, and else by the template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, profile: TemplateProfile | None) -> None:
        self._tokenizer = tokenizer
        self._profile = profile
        self._grammar = profile.grammar if profile else ReplyGrammar(leading=(THINK_TAGS,))
        self._has_response_template = getattr(tokenizer, "response_template", None) is not None
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        special = {id_: token.content for id_, token in added.items() if token.special}
        self._special = frozenset(special)
        # Special tokens that frame the parts of a reply must survive decoding, and any others must not.
        written = [THINK_TAGS.opener, THINK_TAGS.closer, *self._grammar.framing]
        if profile:
            written += [profile.tags.opener, profile.tags.closer, *profile.probe_replies.values()]
        self._framing = {id_: token for id_, token in special.items() if any(token in text for text in written)}
        self._meaningless = self._special - self._framing.keys()

    def parse(
        self, prompt: Sequence[int], tokens: Sequence[int], tools: Tools, stop: str, trim: Callable[[str], str]
    ) -> Reply:
        """Parses a reply. `tokens` exclude any stop token, which `stop` spells; `trim` cuts at a stop text."""
        text = trim(self._decode(token for token in tokens if token not in self._special))
        frames = [self._framing[token] for token in self._framing.keys() & set(tokens)]
        framed = trim(self._decode(token for token in tokens if token not in self._meaningless)) if frames else text
        tail = self._decode(prompt[-_PROMPT_TAIL:])

        # Dropping special tokens would run the parts together, so what they mark is always taken apart.
        readable = Turn("assistant", text)
        special = self._special_grammar
        if (frames and (special.anywhere or special.calls)) or special.opener_ending(tail):
            readable = _without(frames, special.parse(framed, tools, tail))

        parts = _without(frames, self._grammar.parse(framed, tools, tail))
        if self._fits_response_template:
            message = self._parse_response(self._decode(prompt), trim(self._decode(tokens)), stop, tools)
            # A response template drops what it does not expect, and the reply's words must not go with that.
            if message is not None and (message["content"] or message.get("tool_calls") or not parts.content):
                turn = _turn_of(message)
                # Some take an unclosed block of reasoning for content.
                is_cut_off = not stop and parts.reasoning and not (parts.content or turn.reasoning or turn.calls)
                return Reply(text, parts if is_cut_off else turn, readable.content, message)
        trl_parses = bool(tools) or self._has_response_template
        return Reply(text, parts, readable.content, message_of(parts if trl_parses else readable))

    def stream(self, prompt: Sequence[int], stops: Iterable[str], *, in_parts: bool) -> ReplyStream:
        """Follows a reply while it is sampled: its reasoning and content, or without `in_parts` its text."""
        backend = self._tokenizer.backend_tokenizer
        if not in_parts:
            return ReplyStream(Detokenizer(backend, self._special), stops)
        tail = self._decode(prompt[-_PROMPT_TAIL:])
        return ReplyStream(Detokenizer(backend, self._meaningless), stops, self._grammar, self._framing.values(), tail)

    @cached_property
    def _special_grammar(self) -> ReplyGrammar:
        """The grammar of only those parts that special tokens mark."""
        calls = self._grammar.calls
        marks_calls = calls and self._profile and self._profile.holds_special_tokens(calls.opening)
        return replace(self._grammar, leading=(), calls=calls if marks_calls else None)

    def _decode(self, tokens: Iterable[int]) -> str:
        text: str = self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)
        return text

    def _parse_response(self, prompt: str, text: str, stop: str, tools: Tools) -> Message | None:
        """Parses with transformers. Gives None where that fails, as on a malformed call."""
        parse: Any = self._tokenizer.parse_response
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            message: Message = {"role": "assistant"} | parse(text + stop, prefix=prompt, tools=list(tools) or None)
            message["content"] = (message.get("content") or "").removesuffix(stop)
            message |= {key: message[key].removesuffix(stop) for key in _REASONING_KEYS if message.get(key)}
            for call in _turn_of(message).calls:
                check_call(call)
            return message
        return None

    @cached_property
    def _fits_response_template(self) -> bool:
        """Whether a response template parses the probes' replies. After --chat-template it may not."""
        profile = self._profile
        if profile is None or not self._has_response_template:
            return False
        prompt = profile.template.probe(QUESTION, prompt=True, variables=profile.switch.on)
        start = prompt[: prompt.rfind(profile.header) + len(profile.header)]
        for index, reply in profile.probe_replies.items():
            stop = profile.endings(PROBE_ANSWERS[index])[0].stop
            message = self._parse_response(start, reply, stop, [TOOL])
            expected = self._grammar.parse(reply, [TOOL])
            found = _turn_of(message) if message else None
            if found is None or (ANSWER.content in found.content) != (ANSWER.content in expected.content):
                return False
            if len(found.calls) < len(expected.calls) or (expected.reasoning and not found.reasoning):
                return False
        return True


def message_of(turn: Turn) -> Message:
    """The turn as a message dict, as transformers and TRL spell it."""
    message: Message = {"role": turn.role, "content": turn.parts if turn.images else turn.content}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        functions = ({"name": call.name, "arguments": call.arguments} for call in turn.calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _without(tokens: Iterable[str], turn: Turn) -> Turn:
    """Replaces special tokens that framed nothing, as those of a malformed call, so that no two words run together."""
    content, reasoning = turn.content, turn.reasoning
    for token in tokens:
        content = content.replace(token, "\n").strip()
        reasoning = reasoning and reasoning.replace(token, "\n").strip()
    return turn._replace(content=content, reasoning=reasoning)


def _turn_of(message: Message) -> Turn:
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), "")
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    calls = tuple(Call(function["name"], function.get("arguments") or {}) for function in functions)
    return Turn("assistant", message["content"].strip(), reasoning=reasoning.strip() or None, calls=calls)
