"""Splits the text of a reply into its reasoning, its words and its tool calls."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from packtrain.data.formats.documents import Call, Turn
from packtrain.data.templates.calls import MALFORMED, CallSyntax, Tools, check_call, read_json
from packtrain.data.templates.template import ANSWER, TOOL, Template

ANALYSIS = "<|channel|>analysis<|message|>"

_END_OF_MESSAGE = re.compile(r"<\|end\|>|<\|call\|>|(?=<\|start\|>)")
_FUNCTION = re.compile(r"to=functions\.([\w.\-/]+)")


class ReasoningTags(NamedTuple):
    opener: str
    closer: str
    space_after: str | None = None  # after the closer; None if the template never writes reasoning itself


THINK_TAGS = ReasoningTags("<think>", "</think>")


class Reasoning(NamedTuple):
    text: str


@dataclass(frozen=True)
class ReplyGrammar:
    leading: tuple[ReasoningTags, ...] = ()  # plain tags count only at the start, since an answer may speak of them
    anywhere: tuple[ReasoningTags, ...] = ()  # special tokens
    calls: CallSyntax | None = None
    framing: tuple[str, ...] = ()  # what else the template writes within a reply, such as a message's header

    def with_framing_of(self, replies: Iterable[str], template: Template) -> Self:
        """Learns the framing from the probes' replies: it is what remains of them beside their own words."""
        stretches = (part for reply in replies for part in self._split(reply, [TOOL]) if isinstance(part, str))
        remains = {piece.strip() for stretch in stretches for piece in stretch.split(ANSWER.content)}
        framing = {piece for piece in remains if template.marker.search(piece)}
        return replace(self, framing=tuple(sorted(framing, key=lambda piece: (-len(piece), piece))))

    def parse(self, text: str, tools: Tools = (), prompt: str = "") -> Turn:
        """Parses a reply. `prompt` is the end of the text before it, which may open a reasoning block."""
        parts = list(self._split((self.opener_ending(prompt) or self._missing_opener(text)) + text, tools))
        words = (self._unframed(part) for part in parts if isinstance(part, str))
        thoughts = (part.text.strip() for part in parts if isinstance(part, Reasoning))
        calls = tuple(part for part in parts if isinstance(part, Call))
        return Turn("assistant", _joined(words), reasoning=_joined(thoughts) or None, calls=calls)

    def opener_ending(self, prompt: str) -> str:
        """The opener of a reasoning block, if the prompt ends with one."""
        openers = (tags.opener for tags in (*self.leading, *self.anywhere))
        return next(filter(prompt.rstrip().endswith, openers), "")

    def _missing_opener(self, text: str) -> str:
        """The opener to assume when a special closer has none, unless that closer may end any message."""
        for tags in self.anywhere:
            before, closed, _ = text.partition(tags.closer)
            if closed and tags.opener not in before and not any(tags.closer in piece for piece in self.framing):
                return tags.opener
        return ""

    def _split(self, text: str, tools: Tools) -> Iterator[str | Reasoning | Call]:
        """Splits off the reasoning blocks, and then the calls around them. An unclosed block runs to the end."""
        blocks = [rf"\A\s*{_block(tags)}" for tags in self.leading] + [_block(tags) for tags in self.anywhere]
        done = 0
        for found in re.finditer("|".join(blocks) or "(?!)", text, re.DOTALL):  # with no tags, nothing matches
            yield from self._split_calls(text[done : found.start()], tools)
            yield Reasoning(found[found.lastindex or 0])
            done = found.end()
        yield from self._split_calls(text[done:], tools)

    def _split_calls(self, text: str, tools: Tools) -> Iterable[str | Call]:
        return self.calls.split(text, tools) if self.calls else [text]

    def _unframed(self, text: str) -> str:
        text = text.strip()
        while piece := next((each for each in self.framing if text.startswith(each)), None):
            text = text.removeprefix(piece).lstrip()
        while piece := next((each for each in self.framing if text.endswith(each)), None):
            text = text.removesuffix(piece).rstrip()
        return text


class HarmonyGrammar(ReplyGrammar):
    """Replies in gpt-oss's harmony format. The model writes more kinds of header than its template does."""

    def with_framing_of(self, replies: Iterable[str], template: Template) -> Self:
        return replace(self, framing=("<|constrain|>", "<|call|>", "<|end|>"))

    def _split(self, text: str, tools: Tools) -> Iterator[str | Reasoning | Call]:
        for message in _END_OF_MESSAGE.split(text):
            header, has_body, body = message.partition("<|message|>")
            if not has_body:  # plain words, or a header that was cut off
                yield "" if re.match(r"\s*(?:<\|start\|>|<\|channel\|>|to=)", message) else message
            elif function := _FUNCTION.search(header):
                yield _call(function[1], body) or body
            elif "analysis" in header or "to=" in header:  # a built-in tool, such as python, is part of the reasoning
                yield Reasoning(body)
            else:
                yield body


def _call(name: str, body: str) -> Call | None:
    with suppress(*MALFORMED):
        arguments, end = read_json(body, 0)
        check_call(call := Call(name, arguments))
        return None if body[end:].strip() else call
    return None


def _block(tags: ReasoningTags) -> str:
    return rf"{re.escape(tags.opener)}(.*?)(?:{re.escape(tags.closer)}|\Z)"


def _joined(pieces: Iterable[str]) -> str:
    return "\n".join(filter(None, pieces))
