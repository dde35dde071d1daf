"""One Jinja chat template, the messages that it is given, and the small chats with which it is probed."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from packtrain.data.formats.documents import Call, Chat, Turn
from packtrain.errors import UsageError, first_line

REMEDY = "Choose another template with --chat-template, which takes a Jinja file or a model's name."

# A probe's words occur in no template, so they can be found again in its output.
SYSTEM = Turn("system", "Probe0")
QUESTION = Turn("user", "Probe1")
ANSWER = Turn("assistant", "Probe2")
NEXT_QUESTION = Turn("user", "Probe3")
ARGUMENTS = {"probe_key": "Probe4", "probe_number": 7654}
CALL = Turn("assistant", "", calls=(Call("probe_tool", ARGUMENTS),))
_CALL_WITH_AN_ID = CALL._replace(calls=(CALL.calls[0]._replace(id="call_1"),))
RESULT = Turn("tool", "Probe5")
REASONING = "Probe6"

_PROPERTIES = {
    "probe_key": {"type": "string", "description": "A key."},
    "probe_number": {"type": "integer", "description": "A number."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}

_LOOKS_LIKE_A_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"

Variables = Mapping[str, Any]
Message = dict[str, Any]


class Dialect(NamedTuple):
    """The details on which templates disagree."""

    parts: bool = False  # content is a list of typed parts
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls
    short_ids: bool = False  # Mistral's have nine characters


class TemplateError(Exception):
    """The template raised, with this message."""


class Template:
    def __init__(self, source: str, variables: Variables, added_tokens: Sequence[str]) -> None:
        self.source = source
        self._variables = {"documents": None, **variables}
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, tokens), _LOOKS_LIKE_A_MARKER]))

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        """The turns as message dicts, in this template's dialect."""
        has_calls = any(turn.calls for turn in turns)
        return _to_messages(turns, self._call_dialect if has_calls else self._dialect)

    def render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        """Renders `messages` with the chat's tools and variables, and with `prompt` the generation prompt."""
        given = {"messages": messages, "tools": list(chat.tools) or None, "add_generation_prompt": prompt}
        try:
            # transformers caches this. Its sandbox gives the template the same filters and limits as there.
            compiled: jinja2.Template = _compile_jinja_template(self.source)
            return compiled.render({**self._variables, **(chat.variables or {}), **given})
        except Exception as error:  # a template can raise anything
            raise TemplateError(first_line(error)) from None

    def probe(self, *turns: Turn, prompt: bool = False, variables: Variables | None = None) -> str:
        """Renders a probe chat. The result is empty if the template cannot write it."""
        try:
            return self._probe(self.messages(turns), prompt=prompt, variables=variables)
        except (TemplateError, UsageError):
            return ""

    def strict_probe(self, *turns: Turn, prompt: bool = False) -> str:
        """As `probe`, but refuses a template that cannot write the chat."""
        try:
            return self._probe(self.messages(turns), prompt=prompt)
        except TemplateError as error:
            raise UsageError(f"The chat template cannot write a plain question and answer: {error}. {REMEDY}") from None

    def from_last_marker(self, text: str) -> str:
        markers = list(self.marker.finditer(text))
        return text[markers[-1].start() :] if markers else ""

    def _probe(self, messages: list[Message], *, prompt: bool = False, variables: Variables | None = None) -> str:
        tools = (TOOL,) if any("tool_calls" in message for message in messages) else ()
        return self.render(messages, Chat((), tools, variables), prompt=prompt)

    @cached_property
    def _dialect(self) -> Dialect:
        problem = "it leaves out the words"
        for dialect in (Dialect(), Dialect(parts=True)):
            try:
                text = self._probe(_to_messages((QUESTION, ANSWER, NEXT_QUESTION), dialect))
            except TemplateError as error:
                problem = problem if dialect.parts else str(error)
                continue
            if re.search("(?s)Probe1.*Probe2.*Probe3", text) and "'type'" not in text:
                return dialect
        raise UsageError(f"The chat template cannot write a plain question and answer: {problem}. {REMEDY}")

    @cached_property
    def _call_dialect(self) -> Dialect:
        """The first spelling in which a call's arguments come out once, and neither escaped nor as Python."""
        for short_ids, null_content, as_text in product((False, True), repeat=3):
            dialect = Dialect(self._dialect.parts, as_text, null_content, short_ids)
            with suppress(TemplateError):
                call = after(QUESTION, self._probe(_to_messages((QUESTION, _CALL_WITH_AN_ID), dialect)))
                is_mangled = any(sign in call for sign in ('\\"probe_key', "{'probe_key", "None"))
                if call.count("Probe4") == 1 and "probe_tool" in call and not is_mangled:
                    return dialect
        raise UsageError(f"The data has tool calls, and the chat template does not write them. {REMEDY}")


def after(turn: Turn, text: str) -> str:
    """What follows a probe's words in `text`."""
    return text.partition(turn.content)[2]


def between(first: Turn, second: Turn, text: str) -> str:
    return after(first, text).partition(second.content)[0]


def without_partial_marker(text: str) -> str:
    """Trims a common prefix of two renderings that ends inside a marker, such as half of `</think>`."""
    return re.sub(r"<[^<>\s]*\Z", "", text)


def _to_messages(turns: Sequence[Turn], dialect: Dialect) -> list[Message]:
    messages: list[Message] = []
    waiting: list[tuple[Call, str]] = []  # calls without a result so far, and the ids that they are given
    count = 0
    for turn in turns:
        message: Message = {"role": turn.role, "content": turn.content}
        if dialect.parts or turn.images:
            message["content"] = turn.parts
        if turn.reasoning:  # each family reads one of these
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
        if turn.name:
            message["name"] = turn.name
        if turn.calls:
            numbered = enumerate(turn.calls, count)
            own = [(call, f"call{at:05}" if dialect.short_ids or not call.id else call.id) for at, call in numbered]
            waiting = waiting + own if messages and "tool_calls" in messages[-1] else own
            count += len(own)
            message["tool_calls"] = [_call_message(call, id_, dialect) for call, id_ in own]
            if dialect.null_content and not turn.content:
                message["content"] = None
        elif turn.role == "tool" and waiting:
            answered = (at for at, (call, _) in enumerate(waiting) if call.id and call.id == turn.call_id)
            named = (at for at, (call, _) in enumerate(waiting) if call.name == turn.name)
            call, id_ = waiting.pop(next(answered, next(named, 0)))
            message |= {"name": turn.name or call.name, "tool_call_id": id_}
        elif turn.call_id:
            message["tool_call_id"] = turn.call_id
        messages.append(message)
    return messages


def _call_message(call: Call, id_: str, dialect: Dialect) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if dialect.arguments_as_text else call.arguments
    return {"id": id_, "type": "function", "function": {"name": call.name, "arguments": arguments}}
