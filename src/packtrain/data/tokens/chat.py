"""Finds the assistant's words in a rendered chat, with no help from the template.

Each trained turn is rendered as it is at inference: the generation prompt of the turns before it, then the answer up
to the marker that ends it. Where a later rendering still begins with that text, the turns share one sequence. Where
the template rewrites history, as Qwen3's does with reasoning, the turn keeps a sequence of its own.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from packtrain.data.rows import RowError
from packtrain.data.shapes.documents import Chat, Turn
from packtrain.data.tokens.template import REMEDY, THINKING_ON, Template, TemplateError
from packtrain.errors import UsageError, quoted

_OPEN_BLOCK = re.compile(r"<([\w:]*think\w*)>(\s*)\Z")
_ANCHOR = "\ue000anchor\ue000"


class Rendering(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # the characters to score
    stops: tuple[str, ...] = ()  # what ends the spans


class _Misrendered(Exception):
    """What the template does wrong, as the rest of a sentence."""


class ChatRenderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date) -> None:
        """`today` is for templates that write the date."""
        self._name = tokenizer.name_or_path
        variables = {**tokenizer.special_tokens_map, "strftime_now": datetime.combine(today, time()).strftime}
        given: Any = tokenizer.chat_template or {}
        sources = given if isinstance(given, dict) else {"default": given}
        added = list(tokenizer.get_added_vocab())
        self._templates = {name: Template(source, variables, added) for name, source in sources.items()}

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    @property
    def turn_end(self) -> str | None:
        """None also for a template that cannot write an answer, since it may still write a prompt."""
        try:
            return self._templates["default"].endings(Turn("assistant", ""))[0].stop if self.has_template else None
        except UsageError:
            return None

    def render(self, chat: Chat, place: str, max_length: int) -> list[Rendering]:
        """The sequences that hold the chat's trained turns. An opening turn has no prompt, so cannot be one."""
        renderings: list[Rendering] = []
        template = self._template(chat)
        messages = template.messages(chat := template.adapted(chat))
        for index, turn in enumerate(chat.turns):
            if not index or not (turn.trained or turn.calls):  # calls in the context are rendered only to check them
                continue
            so_far = (*chat.turns[:index], turn if turn.trained else turn._replace(reasoning=None))
            try:
                text, start, stop = _render_turn(template, chat._replace(turns=so_far), messages)
            except (TemplateError, _Misrendered) as error:
                raise _refusal(error, place) from None
            if turn.trained:
                last = renderings.pop() if renderings and text.startswith(renderings[-1].text) else Rendering("", ())
                renderings.append(Rendering(text, (*last.spans, (start, len(text))), (*last.stops, stop)))
                if start > 4 * max_length and len(text[:start].split()) > 2 * max_length:
                    break  # this turn is far past the limit, and rendering the rest would take quadratic time
        return renderings

    def render_whole(self, chat: Chat, place: str, *, prompt: bool) -> Rendering:
        """All the turns with nothing scored, and with `prompt` the generation prompt."""
        template = self._template(chat)
        try:
            text = template.render(template.messages(template.adapted(chat)), chat, prompt=prompt)
            _check_written(text, _expected_in_prompt(chat.turns, chat))
        except (TemplateError, _Misrendered) as error:
            raise _refusal(error, place) from None
        return Rendering(text, ())

    def _template(self, chat: Chat) -> Template:
        if not self.has_template:
            raise UsageError(
                f"The data holds chats, and {self._name} has no chat template. Give one with --chat-template, which "
                "takes a Jinja file or a model's name, such as this model's instruct version."
            )
        return self._templates["tool_use" if chat.tools and "tool_use" in self._templates else "default"]


def _refusal(error: Exception, place: str) -> RowError:
    return RowError(f"{place}: the chat template {'refuses it: ' * isinstance(error, TemplateError)}{error}. {REMEDY}")


def _render_turn(template: Template, chat: Chat, messages: list[dict[str, Any]]) -> tuple[str, int, str]:
    """The text through the last turn's stop, where that turn's answer starts, and the stop."""
    messages = messages[: len(chat.turns)]
    try:
        return _prompt_and_answer(template, chat, messages)
    except _Misrendered as error:
        if not _thinks(chat.turns[-1]):
            raise
        try:  # a model that does not think by default writes such a turn only when asked to
            return _prompt_and_answer(
                template, chat._replace(variables=THINKING_ON | dict(chat.variables or {})), messages
            )
        except (_Misrendered, TemplateError):
            raise error from None


def _thinks(turn: Turn) -> bool:
    return bool(turn.reasoning) or "</think>" in turn.content


def _prompt_and_answer(template: Template, chat: Chat, messages: list[dict[str, Any]]) -> tuple[str, int, str]:
    turn = chat.turns[-1]
    prompt, whole = template.render(messages[:-1], chat, prompt=True), template.render(messages, chat)
    if whole.startswith(prompt):
        answer = whole[len(prompt) :]
    else:
        answer = _answer_after_another_opening(template, chat, messages)
    ending = next((each for each in template.endings(turn) if answer.endswith(each.written)), None)
    if ending is None:
        raise _Misrendered(f"does not end turn {len(messages)} as it ends other answers")
    answer = answer[: len(answer) - len(ending.written)]
    if block := _OPEN_BLOCK.search(prompt[-32:]):
        answer = _with_block_closed(answer, turn, f"</{block[1]}>", block[2])

    _check_written(prompt, _expected_in_prompt(chat.turns[:-1], chat))
    _check_written(answer, [turn.content], opening=prompt[-32:])
    # The parts may mention each other, so each is looked for in what the others leave. The words come last.
    words, rest = turn.content.strip(), answer
    if words and (turn.reasoning or turn.calls):
        rest = "".join(answer.rsplit(words, 1))
    if turn.reasoning:
        _check_written(rest, [turn.reasoning], hint=" (--columns reasoning= trains without any reasoning)")
        rest = rest.replace(turn.reasoning.strip(), "", 1)
    for name, count in Counter(call.name for call in turn.calls).items() if turn.calls else ():
        if rest.count(name) < count:
            raise _Misrendered(f"leaves out a call of {quoted(name)}")
    return prompt + answer + ending.trained, len(prompt), ending.stop


def _answer_after_another_opening(template: Template, chat: Chat, messages: list[dict[str, Any]]) -> str:
    """For a generation prompt that is not how the finished turn begins, as when it opens a reasoning block.

    An anchor at the end of the turn before shows where the two part, however they write earlier turns.
    """
    *earlier, before, turn = chat.turns
    anchored = template.messages(
        chat._replace(turns=(*earlier, before._replace(content=before.content + _ANCHOR), turn))
    )
    _, in_prompt, prompt = template.render(anchored[:-1], chat, prompt=True).rpartition(_ANCHOR)
    _, in_whole, whole = template.render(anchored, chat).rpartition(_ANCHOR)
    shared = len(re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([prompt, whole])))  # not into a marker
    extra = prompt[shared:]
    is_block = re.search("(?i)think|thought", prompt[max(shared - 16, 0) :]) and len(extra) < 64
    is_closed = bool(extra.strip()) and not _OPEN_BLOCK.search(prompt)
    if not (in_prompt and in_whole and (is_block or not extra.strip())) or (is_closed and _thinks(turn)):
        raise _Misrendered(f"writes turn {len(messages)} differently from how it prompts for it")
    return whole[shared:]


def _with_block_closed(answer: str, turn: Turn, closer: str, space: str) -> str:
    """The prompt has opened a reasoning block, so the model must close it, whether or not the template does."""
    if closer in answer:
        return answer
    stripped, closed, words = turn.content.rpartition(closer)  # what the template has taken out, if anything
    thoughts = stripped.strip().removeprefix(closer.replace("/", "")).strip() or turn.reasoning or ""
    return f"{thoughts}{space * bool(thoughts)}{closer}{space * 2}{answer.lstrip() if closed and words else answer}"


def _expected_in_prompt(turns: tuple[Turn, ...], chat: Chat) -> Iterator[str]:
    for turn in reversed(turns):
        if turn.trained and turn is not turns[0]:  # those before it were checked with it
            return
        if turn.role != "assistant":
            yield turn.content
    yield from (tool["function"]["name"] for tool in chat.tools)


def _check_written(rendered: str, expected: Iterable[str], opening: str = "", hint: str = "") -> None:
    """Templates trim, respace and quote what they are given, and a prompt's end may supply an answer's `<think>`."""
    for words in expected:
        if words not in rendered:
            found = _squashed(opening + rendered)
            spellings = (words, json.dumps(words, ensure_ascii=False), repr(words))
            if not any(_squashed(each) in found for each in spellings):
                raise _Misrendered(f"leaves out {quoted(words)}{hint}")


def _squashed(text: str) -> str:
    return re.sub(r"[\s\"']+", "", text)
