"""A shape says which columns hold the prompt and which the answers, and reads rows that way."""

import os
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from packtrain.data.rows import Row
from packtrain.data.shapes.columns import Column, mapped
from packtrain.data.shapes.documents import Chat, Content, Document, Text, Turn
from packtrain.data.shapes.fields import Fields, decoded
from packtrain.data.shapes.tokenised import read_tokens
from packtrain.data.shapes.turns import MEDIA, is_wanted, read_tools, read_turns, refuse_unread

CHATS = ("messages", "conversations", "conversation")
SYSTEMS = ("system", "system_prompt")
ALPACA_INPUTS = ("input", "context")

Kind = Literal["answers", "pairs", "prompts"]


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    prompt: str | None  # None if a pair's sides hold it
    answers: tuple[str, ...] = ()
    raw: bool = False  # strings are joined as they are, with no chat template
    labels: tuple[str, ...] = ()  # columns that may say whether the answer is good
    columns: tuple[Column, ...] = ()
    passed_over: tuple[str, ...] = ()  # columns that would have made it another shape

    def read(self, row: Row) -> Document:
        fields = Fields(mapped(row, self.columns), row.place)
        refuse_unread(fields, self.passed_over, "Give rows of one shape, or add --columns {}= to ignore that column")
        sides: tuple[Content, ...]
        if self.prompt == "input_ids":
            sides = read_tokens(fields, paired=self.kind == "pairs")
        elif self.prompt == "text":
            sides = (Text(self._document(fields)),)
        else:
            refuse_unread(fields, MEDIA, "packtrain trains on text; add --columns {}= to ignore that column")
            sides = self._texts(fields) if self.raw else self._chats(fields)
        # A document's weight or label is a score or a class, not a verdict on an answer.
        desirable = self.prompt == "text" or (is_wanted(fields) and False not in map(fields.flag, self.labels))
        return Document(sides, row.place, fields.unread, desirable, self.kind == "prompts")

    def _document(self, fields: Fields) -> str:
        is_null = "text" not in fields and any(str(key).strip().lower() == "text" for key in fields.written)
        return fields.text("text" if is_null else fields.first_of("text"))

    def _texts(self, fields: Fields) -> tuple[Text, ...]:
        refuse_unread(fields, (*SYSTEMS, "tools"), "Add --columns question=prompt to read the rows as chats")
        answers = [fields.text(fields.first_of(column)) for column in self.answers]
        if self.prompt is None:
            shared = os.path.commonprefix(answers).removesuffix(" ")  # a word's space is part of its token
            return tuple(Text(answer, len(shared)) for answer in answers)
        prompt = fields.text(fields.first_of(self.prompt))
        return tuple(Text(prompt + answer, len(prompt)) for answer in answers or [""])

    def _chats(self, fields: Fields) -> tuple[Chat, ...]:
        holder = fields.inner("input") if self.prompt == "input.messages" else fields
        prompt = self._prompt(holder)
        if self.kind != "pairs" and self.prompt in CHATS and prompt and prompt[-1].role == "assistant":
            sides = [prompt]  # any answer column repeats the last turn, or is for checking it
        else:
            if self.answers:
                prompt = prompt if self.prompt == "instruction" and self.kind != "pairs" else _as_context(prompt)
            sides = [_continued(prompt, _answer(fields, column)) for column in self.answers] or [prompt]
        if self.kind == "pairs":
            sides = _forked(*sides)
        variables = None
        if "chat_template_kwargs" in fields and fields.is_set("chat_template_kwargs"):
            variables = fields.json_object("chat_template_kwargs", fields.get("chat_template_kwargs"))
        tools, system = read_tools(holder), fields.first_text(*SYSTEMS)
        chats = [Chat(_with_system(fields, system, turns), tools, variables) for turns in sides]
        if self.name.startswith("question/answer") and [turn.role for turn in chats[0].turns] == ["user", "assistant"]:
            question, answer = (turn.content for turn in chats[0].turns)
            return (chats[0]._replace(without_template=Text(f"{question}\n{answer}", len(question) + 1)),)
        return tuple(chats)

    def _prompt(self, fields: Fields) -> tuple[Turn, ...]:
        if self.prompt is None:
            return ()
        column = fields.first_of(self.prompt.removeprefix("input."))
        if column in CHATS or holds_turns(fields.get(column)):
            return read_turns(fields, column)
        parts = (column, *ALPACA_INPUTS) if column == "instruction" else (column,)
        return *_history(fields), Turn("user", "\n\n".join(filter(None, map(fields.text, parts))))


def holds_turns(value: object) -> bool:
    """Text that is JSON is still text, unless it has the fields of a turn."""
    if isinstance(value, str) and not any(name in value[:4096].lower() for name in ("role", "from")):
        return False
    value = decoded(value)
    first = decoded(value[0]) if isinstance(value, list | tuple) and value else value
    names = {str(key).strip().lower() for key in first} if isinstance(first, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls"})


def _history(fields: Fields) -> list[Turn]:
    if "history" not in fields or holds_turns(fields.get("history")):
        return list(read_turns(fields, "history"))
    turns: list[Turn] = []
    for pair in fields.items("history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise fields.error("history", "must be a list of [question, answer] pairs")
        past = Fields(dict(zip(("question", "answer"), pair, strict=True)), fields.place, "history's ")
        turns += Turn("user", past.text("question")), Turn("assistant", past.text("answer"), trained=True)
    return turns


def _answer(fields: Fields, column: str) -> tuple[Turn, ...]:
    if holds_turns(fields.get(fields.first_of(column))):
        return read_turns(fields, column)
    return (Turn("assistant", fields.text(column), trained=True),)


def _as_context(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(turn._replace(trained=False) for turn in turns)


def _continued(prompt: tuple[Turn, ...], answer: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """Many datasets repeat the prompt at the start of each answer."""
    asked = next((turn.content.strip() for turn in reversed(prompt) if turn.role == "user"), None)
    if answer[0].role == "assistant" or not any(
        turn.role == "user" and turn.content.strip() == asked for turn in answer
    ):
        return prompt + answer
    has_own_system = answer[0].role == "system"
    return answer if has_own_system else (*takewhile(lambda turn: turn.role == "system", prompt), *answer)


def _forked(chosen: tuple[Turn, ...], rejected: tuple[Turn, ...]) -> list[tuple[Turn, ...]]:
    """The turns that both sides share are the prompt."""
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    return [_as_context(side[:shared]) + side[shared:] for side in (chosen, rejected)]


def _with_system(fields: Fields, system: str, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    if not system or not turns:
        return turns
    if turns[0].role != "system":
        return Turn("system", system), *turns
    if turns[0].content != system:
        raise fields.error("system", "differs from the chat's own system turn", "Keep one of them")
    return turns
