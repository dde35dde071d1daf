"""Renders one answer as it is at inference: the prompt for it, and then its text up to its stop."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from packtrain.data.formats.documents import IMAGE_MARK, Call, Chat, Span, Turn
from packtrain.data.templates.literals import PLACEHOLDER
from packtrain.data.templates.profile import TemplateProfile
from packtrain.data.templates.template import REMEDY, Message, without_partial_marker
from packtrain.errors import quoted

_ANCHOR, _END = "anchor5d81b2", "end93c4e7a0"  # plain ASCII, so that they pass through tojson
_SHORT = 12  # characters
_WITHOUT_REASONING = "--columns reasoning= trains without any reasoning"


class Misrendered(Exception):
    """The template renders a chat wrongly. The message continues "the chat template ..." and gives the remedy."""

    def __init__(self, fault: str, remedy: str = REMEDY) -> None:
        super().__init__(f"{fault}. {remedy}")


class Answer:
    """The last turn of `chat`, which is turn `number` of its row, as the template writes it."""

    def __init__(self, profile: TemplateProfile, chat: Chat, messages: list[Message], number: int) -> None:
        self._profile = profile
        self._chat = chat
        self._turn = chat.turns[-1]
        self._number = number
        self.prompt = profile.template.render(messages[:-1], chat, prompt=True)
        whole = profile.template.render(messages, chat)
        text = whole[len(self.prompt) :] if whole.startswith(self.prompt) else self._after_another_opening()
        ending = profile.ending_of(self._turn, text)
        if ending is None:
            raise Misrendered(f"does not end turn {number} as it ends other answers")
        self.text = self._with_block_closed(text.removesuffix(ending.written)) + ending.trained  # with the stop
        self.stop = ending.stop

    def scored_spans(self, written: Turn) -> list[Span]:
        """The text less its masked parts. `written` is the turn as the data has it, which the masks refer to."""
        escaper = self._profile.escaper
        masked: list[Span] = []
        for field, spans in (("content", written.masked), ("reasoning", written.masked_reasoning)):
            if not spans:
                continue
            source = getattr(written, field) or ""
            lead = len(source) - len(source.lstrip())
            words = (getattr(self._turn, field) or "").strip()
            end = self._end_of(field) or 0
            if not (end and self.text[:end].endswith(words) and escaper.text(source[lead:]).startswith(words)):
                raise Misrendered(f"rewrites turn {self._number}, so that its masked part cannot be found")
            start = end - len(words)
            for span in spans:
                first, last = (start + len(escaper.text(source[lead : max(at, lead)])) for at in span)
                if first < last and self.text[first - 1 : first] == " ":  # it is in the masked word's token
                    first -= 1
                masked.append((min(first, end), min(last, end)))
        scored = []
        done = 0
        for first, last in sorted(masked):
            scored.append((done, first))
            done = max(done, last)
        return [(first, last) for first, last in (*scored, (done, len(self.text))) if first < last]

    def check(self) -> None:
        """Checks that the text has the turn's words, reasoning and calls."""
        turn = self._turn
        _check_written(self.text, [turn.content], opening=self.prompt[-32:])
        if not (turn.reasoning or turn.calls):
            return
        words = turn.content.strip()
        reasoning = (turn.reasoning or "").strip()
        calls = repr(turn.calls)
        hint = f" ({_WITHOUT_REASONING})"
        _check_written(self.text, [reasoning], hint=hint)
        # A part may also occur in another part, or in the template's own words, so finding it proves nothing.
        for field, part, others in (("content", words, reasoning + calls), ("reasoning", reasoning, words + calls)):
            if part and (len(part) < _SHORT or part in others) and self._end_of(field) is None:
                raise Misrendered(f"leaves out {_quoted(part)}{hint if field == 'reasoning' else ''}")
        if turn.calls:
            self._check_calls(turn.calls)

    def _check_calls(self, calls: Sequence[Call]) -> None:
        names = [call.name for call in calls]
        text = self.text
        # Where a name may stand in the text for another reason, only a mark shows each call's own.
        if len(names) > 1 or names[0] in self._turn.content + (self._turn.reasoning or ""):
            names = [f"{call.name}_{index}{_END}" for index, call in enumerate(calls)]
            marked = tuple(call._replace(name=name) for call, name in zip(calls, names, strict=True))
            text = self._text_with({"calls": marked})
        for call, name in zip(calls, names, strict=True):
            if name not in text:
                raise Misrendered(f"leaves out a call of {_quoted(call.name)}")
        _check_written(self.text, (str(key) for call in calls for key in call.arguments))

    def _end_of(self, field: str) -> int | None:
        """Where the turn's content or reasoning ends in the text, as an anchor after it shows."""
        text = self._text_with({field: (getattr(self._turn, field) or "").rstrip() + _END})
        return text.find(_END) if _END in text else None

    def _text_with(self, changes: dict[str, Any]) -> str:
        """The text that the turn would have with these fields changed."""
        chat = self._chat._replace(turns=(*self._chat.turns[:-1], self._turn._replace(**changes)))
        return Answer(self._profile, chat, self._profile.template.messages(chat.turns), self._number).text

    def _after_another_opening(self) -> str:
        """The text where the generation prompt is not its prefix, as when it opens a reasoning block.

        An anchor at the end of the turn before shows where the two diverge, however they write earlier turns.
        """
        profile = self._profile
        *earlier, before, turn = self._chat.turns
        anchored = profile.template.messages((*earlier, before._replace(content=before.content + _ANCHOR), turn))
        _, in_prompt, prompt = profile.template.render(anchored[:-1], self._chat, prompt=True).rpartition(_ANCHOR)
        _, in_whole, whole = profile.template.render(anchored, self._chat).rpartition(_ANCHOR)
        shared = len(without_partial_marker(os.path.commonprefix([prompt, whole])))
        extra = prompt[shared:].strip()  # what only the prompt has
        tail = prompt[max(shared - 16, 0) :]
        is_block = len(extra) < 64 and (profile.tags.opener in tail or re.search("(?i)think|thought", tail))
        opens_anew = bool(profile.turn_opener) and whole.startswith(profile.turn_opener, shared)
        if not (in_prompt and in_whole) or (extra and (opens_anew or not is_block)):
            raise Misrendered(f"writes turn {self._number} differently from how it prompts for it")
        if extra and self._space_in_open_block(prompt) is None and thinks(profile, turn):
            fault = f"prompts for turn {self._number} with its reasoning already closed ({_WITHOUT_REASONING})"
            raise Misrendered(fault)
        return whole[shared:]

    def _space_in_open_block(self, prompt: str) -> str | None:
        """The white space after the opener of a reasoning block, if the prompt ends in one."""
        tail = prompt[-64:]
        visible = tail.rstrip()
        return tail[len(visible) :] if visible.endswith(self._profile.tags.opener) else None

    def _with_block_closed(self, text: str) -> str:
        """Closes any reasoning block that the prompt opened, if the template does not. The model must learn to."""
        opener, closer, space_after = self._profile.tags
        space = self._space_in_open_block(self.prompt)
        if space is None or closer in text:
            return text
        block, closed, words = self._turn.content.rpartition(closer)  # what the template has taken out, if anything
        thoughts = block.strip().removeprefix(opener).strip() or self._turn.reasoning or ""
        if thoughts:
            thoughts += space
        if space_after is None:
            space_after = space * 2
        return f"{thoughts}{closer}{space_after}{text.lstrip() if closed and words else text}"


def render_answer(profile: TemplateProfile, chat: Chat, messages: list[Message], number: int) -> Answer:
    """Renders an `Answer`, and checks that the template leaves nothing out of it or its prompt."""
    try:
        answer = Answer(profile, chat, messages, number)
    except Misrendered:
        _blame_words_beside_calls(profile, chat, number)
        raise
    check_prompt(answer.prompt, chat.turns[:-1], chat)
    answer.check()
    return answer


def thinks(profile: TemplateProfile, turn: Turn) -> bool:
    """Whether an assistant's turn has reasoning, apart or in its content."""
    if turn.reasoning:
        return True
    block, closed, _ = turn.content.partition(profile.tags.closer)
    return bool(closed and turn.role == "assistant" and block.strip().removeprefix(profile.tags.opener).strip())


def check_results(profile: TemplateProfile, turns: Sequence[Turn]) -> None:
    """Refuses results that would get the wrong name. gpt-oss's template names each after the latest call."""
    for number, (first, second) in enumerate(pairwise(turns), 1):
        if not (first.calls and second.calls and any(turn.role == "tool" for turn in turns[number + 1 : number + 2])):
            continue
        if first.calls[-1].name != second.calls[-1].name and profile.names_results_after_the_latest_call:
            raise Misrendered(
                f"gives the results of the calls in turns {number} and {number + 1} the name of the last",
                f"Put each result right after its call. {REMEDY}",
            )


def _blame_words_beside_calls(profile: TemplateProfile, chat: Chat, number: int) -> None:
    """Refuses words beside a call that the template moves after the tool's result, as Gemma 4's do."""
    for distance, turn in enumerate(reversed(chat.turns[:-1]), 1):
        if turn.role == "user":
            return
        if turn.calls and turn.content.strip() and profile.moves_words_after_results:
            raise Misrendered(
                f"moves the words beside the call in turn {number - distance} to after the tool's result, so no prompt "
                f"leads to turn {number}",
                f"Remove those words from the row, or make them its reasoning. {REMEDY}",
            )


def check_prompt(prompt: str, turns: Sequence[Turn], chat: Chat) -> None:
    """Checks that a prompt has the words of the turns that are not answers, and the tools with their parameters."""
    for turn in reversed(turns):
        if turn.trained and turn is not turns[0]:  # those before it were checked with it
            return
        if turn.role != "assistant":
            _check_written(prompt, turn.content.split(IMAGE_MARK))
    for tool in chat.tools:
        _check_written(prompt, [tool["function"]["name"]])
        parameters = tool["function"].get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            _check_written(prompt, map(str, parameters["properties"]))


def _check_written(rendered: str, expected: Iterable[str], opening: str = "", hint: str = "") -> None:
    """Checks that each expected text was rendered, apart from white space and quoting.

    `opening` is the prompt's end, which may supply an answer's `<think>`.
    """
    for words in expected:
        if words not in rendered:
            found = _squashed(opening + rendered)
            spellings = (words, json.dumps(words, ensure_ascii=False), json.dumps(words), repr(words))
            if not any(_squashed(each) in found for each in spellings):
                raise Misrendered(f"leaves out {_quoted(words)}{hint}")


def _quoted(words: str) -> str:
    return quoted(words.replace(PLACEHOLDER, ""))


def _squashed(text: str) -> str:
    return re.sub(r"[\s\"']+", "", text)
