"""One chat template, and what probing it shows: how it wants messages spelled, and how it ends an answer."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from packtrain.data.shapes.documents import Call, Chat, Turn
from packtrain.errors import UsageError, first_line

REMEDY = "Choose another template with --chat-template, which takes a Jinja file or a model's name."
THINKING_ON = {"enable_thinking": True, "thinking": True}

_QUESTION, _ANSWER, _NEXT = Turn("user", "Probe1"), Turn("assistant", "Probe2"), Turn("user", "Probe3")
_CALL = Turn("assistant", "", calls=(Call("probe_tool", {"probe_key": "Probe4"}, "call_1"),))
_RESULT = Turn("tool", "Probe5")
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS | {"required": []}},
}
_LOOKS_LIKE_A_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class TemplateError(Exception):
    """The template raised, with this message."""


class Ending(NamedTuple):
    written: str  # what the template writes after a last answer
    trained: str  # what follows an answer, up to and including its stop
    stop: str


class _Dialect(NamedTuple):
    parts: bool = False  # content is a list of typed parts
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls
    short_ids: bool = False  # Mistral's have nine characters


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], added_tokens: Sequence[str]) -> None:
        self._source, self._variables = source, {"documents": None, **variables}
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, tokens), _LOOKS_LIKE_A_MARKER]))

    def adapted(self, chat: Chat) -> Chat:
        """Moves a leading `<think>` block into the turn's reasoning, if this template has its own way to write that."""
        if (
            not any(turn.content.lstrip().startswith("<think>") for turn in chat.turns)
            or not self._wants_reasoning_apart
        ):
            return chat
        return chat._replace(turns=tuple(map(_with_reasoning_apart, chat.turns)))

    def messages(self, chat: Chat) -> list[dict[str, Any]]:
        """The chat's turns as this template wants them."""
        has_calls = any(turn.calls for turn in chat.turns)
        return _spelled(chat.turns, self._call_dialect if has_calls else self._dialect)

    def render(self, messages: list[dict[str, Any]], chat: Chat, *, prompt: bool = False) -> str:
        given = {"messages": messages, "tools": list(chat.tools) or None, "add_generation_prompt": prompt}
        try:
            return self._compiled.render({**self._variables, **(chat.variables or {}), **given})
        except Exception as error:  # a template can raise anything
            raise TemplateError(first_line(error)) from None

    def endings(self, turn: Turn) -> tuple[Ending, ...]:
        """The ways in which `turn` may end, the likelier first."""
        return (self._call_ending, self._ending) if turn.calls else (self._ending,)

    def _probe(self, dialect: _Dialect, *turns: Turn, prompt: bool = False, thinking: bool = False) -> str:
        chat = Chat(turns, (_TOOL,) if any(turn.calls for turn in turns) else (), THINKING_ON if thinking else None)
        return self.render(_spelled(turns, dialect), chat, prompt=prompt)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """In transformers' own sandbox. Remembering its verdicts and flattening its globals halves the time."""
        environment = _compile_jinja_template("").environment.overlay()
        is_safe, verdicts = environment.is_safe_attribute, dict[tuple[type, str], bool]()

        def is_safe_attribute(holder: object, name: str, value: object) -> bool:
            if (verdict := verdicts.get((type(holder), name))) is None:
                verdict = verdicts[type(holder), name] = is_safe(holder, name, value)
            return verdict

        environment.is_safe_attribute = is_safe_attribute
        compiled: jinja2.Template = environment.from_string(self._source)
        compiled.globals = dict(compiled.globals)
        return compiled

    @cached_property
    def _dialect(self) -> _Dialect:
        problem = "it leaves out the words"
        for dialect in (_Dialect(), _Dialect(parts=True)):
            try:
                text = self._probe(dialect, _QUESTION, _ANSWER, _NEXT)
            except TemplateError as error:
                problem = problem if dialect.parts else str(error)
                continue
            if re.search("(?s)Probe1.*Probe2.*Probe3", text) and "'type'" not in text:
                return dialect
        raise UsageError(f"The chat template cannot write a plain question and answer: {problem}. {REMEDY}")

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        inline = Turn("assistant", "<think>Probe6</think>Probe2")
        try:
            both = (inline, _with_reasoning_apart(inline))
            together, apart = (self._probe(self._dialect, _QUESTION, turn, thinking=True) for turn in both)
        except TemplateError:
            return False
        return "Probe6" in apart and "".join(together.split()) != "".join(apart.split())

    @cached_property
    def _call_dialect(self) -> _Dialect:
        """The first spelling in which a call's arguments come out once, and neither escaped nor as Python."""
        for short_ids, null_content, as_text in product((False, True), repeat=3):
            dialect = _Dialect(self._dialect.parts, as_text, null_content, short_ids)
            with suppress(TemplateError):
                call = self._probe(dialect, _QUESTION, _CALL).partition("Probe1")[2]
                is_mangled = any(sign in call for sign in ('\\"probe_key', "{'probe_key", "None"))
                if call.count("Probe4") == 1 and "probe_tool" in call and not is_mangled:
                    return dialect
        raise UsageError(f"The data has tool calls, and the chat template does not write them. {REMEDY}")

    @cached_property
    def _ending(self) -> Ending:
        dialect = self._dialect
        try:
            whole = self._probe(dialect, _QUESTION, _ANSWER)
            always_prompts = whole == self._probe(dialect, _QUESTION, _ANSWER, prompt=True)
        except TemplateError as error:
            raise UsageError(f"The chat template cannot write a plain question and answer: {error}. {REMEDY}") from None
        written = whole.partition("Probe2")[2]
        between = self._probe(dialect, _QUESTION, _ANSWER, _NEXT).partition("Probe2")[2].partition("Probe3")[0]
        # Markers that close the answer wherever it stands come first; some templates add more after the last turn.
        for after in (os.path.commonprefix([written, between]), written):
            if markers := list(self._marker.finditer(after)):
                stop = markers[0 if always_prompts else -1]  # or else the next header would count
                return Ending(written, after[: stop.end()], stop.group())
        if written.strip():
            return Ending(written, written.rstrip(), written.strip())
        if marker := self._marker.search(between):  # the turn ends only with the next role's marker
            return Ending(written, between[: marker.end()], marker.group())
        if between.strip():
            return Ending(written, between.rstrip(), between.strip())
        raise UsageError(f"The chat template writes nothing after an answer, so the model would never stop. {REMEDY}")

    @cached_property
    def _call_ending(self) -> Ending:
        plain, dialect = self._ending, self._call_dialect
        whole = self._probe(dialect, _QUESTION, _CALL)
        if not plain.written.strip():
            with suppress(TemplateError):
                longer = self._probe(dialect, _QUESTION, _CALL, _RESULT)
                if longer.startswith(whole) and (marker := self._marker.search(after := longer[len(whole) :])):
                    return Ending("", after[: marker.end()], marker.group())
        elif not whole.endswith(plain.written):
            tail = whole.partition("Probe4")[2]
            for last in list(self._marker.finditer(tail))[-1:]:
                return Ending(tail[last.start() :], last.group(), last.group())
        return plain


def _with_reasoning_apart(turn: Turn) -> Turn:
    opening, closed, words = turn.content.lstrip().partition("</think>")
    if turn.role != "assistant" or turn.reasoning or not (closed and opening.startswith("<think>")):
        return turn
    return turn._replace(content=words.lstrip(), reasoning=opening.removeprefix("<think>").strip() or None)


def _spelled(turns: Sequence[Turn], dialect: _Dialect) -> list[dict[str, Any]]:
    messages = []
    waiting: list[tuple[Call, str]] = []  # calls without a result so far, and the ids that they are given
    count = 0
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if dialect.parts:
            message["content"] = [{"type": "text", "text": turn.content}]
        if turn.reasoning:  # each family reads one of these
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
        if turn.name:
            message["name"] = turn.name
        if turn.calls:
            numbered = enumerate(turn.calls, count)
            waiting = [(call, f"call{at:05}" if dialect.short_ids or not call.id else call.id) for at, call in numbered]
            count += len(waiting)
            message["tool_calls"] = [_spelled_call(call, id_, dialect) for call, id_ in waiting]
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


def _spelled_call(call: Call, id_: str, dialect: _Dialect) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if dialect.arguments_as_text else call.arguments
    return {"id": id_, "type": "function", "function": {"name": call.name, "arguments": arguments}}
