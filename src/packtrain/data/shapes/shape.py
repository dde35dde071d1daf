"""A shape says which columns hold the prompt and which the answers, and reads rows that way."""

import os
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from packtrain.data.rows import Row
from packtrain.data.shapes.columns import Column, mapped
from packtrain.data.shapes.documents import Chat, Content, Document, Text, Turn
from packtrain.data.shapes.fields import Fields
from packtrain.data.shapes.names import ALPACA_INPUTS, CHATS, MEDIA, SYSTEMS, WEIGHTS
from packtrain.data.shapes.tokenised import read_tokens
from packtrain.data.shapes.turns import holds_turns, read_calls, read_tools, read_turns, refuse_unread

Kind = Literal["answers", "pairs", "prompts"]


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    prompt: str | None  # None if a pair's sides hold it
    answers: tuple[str, ...] = ()
    raw: bool = False  # strings are joined as they are, with no chat template
    with_turns: tuple[str, ...] = ()  # columns whose text spells out turns, as in a table's cells
    labels: tuple[str, ...] = ()  # columns that may say whether the answer is good
    columns: tuple[Column, ...] = ()
    passed_over: tuple[str, ...] = ()  # columns that would have made it another shape
    is_labelled: bool = False  # whether its first rows have any of `labels`

    def read(self, row: Row) -> Document:
        fields = Fields(mapped(row, self.columns), row.place)
        refuse_unread(fields, self.passed_over, "Give rows of one shape, or add --columns {}= to ignore that column")
        if dropped := self._dropped_before(fields):
            return dropped
        sides = self._contents(fields)
        flags = set(map(fields.flag, self.labels)) - {None}
        # A document's weight is a score, not a verdict on an answer.
        is_excluded = self.prompt != "text" and False in map(fields.flag, WEIGHTS[:2])
        label, is_prompt = all(flags) if flags else None, self.kind == "prompts"
        return Document(sides, row.place, fields.unread, label, is_prompt, fields.unread_within, is_excluded)

    def _dropped_before(self, fields: Fields) -> Document | None:
        """`generate` writes such a line for a row that it could not take."""
        if self.prompt in ("input_ids", "text") and self.prompt not in fields and "dropped" in fields:
            return Document((), fields.place, {}, dropped="marked as dropped")
        return None

    def _contents(self, fields: Fields) -> tuple[Content, ...]:
        if self.prompt == "input_ids":
            return read_tokens(fields, paired=self._is_pair)
        if self.prompt == "text":
            return (Text(self._document(fields)),)
        refuse_unread(fields, MEDIA, "packtrain trains on text; add --columns {}= to ignore that column")
        return self._texts(fields) if self.raw else self._chats(fields)

    @property
    def _is_pair(self) -> bool:
        return self.kind == "pairs" or len(self.answers) == 2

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
        sides = self._sides(fields, holder)
        for column in self.columns:
            if column.target == "reasoning":
                sides = [_with_reasoning(side, fields.text("reasoning") if column.path else None) for side in sides]
        variables = None
        if "chat_template_kwargs" in fields and fields.is_set("chat_template_kwargs"):
            variables = fields.json_object("chat_template_kwargs", fields.get("chat_template_kwargs"))
        tools, system = read_tools(holder), fields.first_text(*SYSTEMS)
        chats = [Chat(_with_system(fields, system, turns), tools, variables) for turns in sides]
        if self.name.startswith("question/answer") and not tools and len(turns := chats[0].turns) == 2:
            question, answer = turns[0].content, turns[1].content
            if turns == (Turn("user", question), Turn("assistant", answer, trained=True)):
                return (chats[0]._replace(without_template=Text(f"{question}\n{answer}", len(question) + 1)),)
        return tuple(chats)

    def _sides(self, fields: Fields, holder: Fields) -> list[tuple[Turn, ...]]:
        if self.prompt is None:
            return _forked(*(self._answer(fields, column) for column in self.answers))
        column = holder.first_of(self.prompt.removeprefix("input."))
        if has_turns := column in CHATS or self._is_turns(holder, column):
            prompt = read_turns(holder, column)
        else:
            parts = (column, *ALPACA_INPUTS) if column == "instruction" else (column,)
            prompt = *_history(fields), Turn("user", "\n\n".join(filter(None, map(fields.text, parts))))
        is_answered = column in CHATS and prompt and prompt[-1].role == "assistant"
        is_mapped = any(each.target in self.answers for each in self.columns)
        if not self.answers or (is_answered and self.kind != "pairs" and not is_mapped):
            return [prompt]  # any answer column repeats the last turn, or is for checking it

        answers = [self._answer(fields, each) for each in self.answers]
        if is_answered and (is_mapped or any(prompt[-1].content == answer[-1].content for answer in answers)):
            prompt = prompt[:-1]
        prompt = as_context(prompt) if has_turns else prompt
        sides = [_continued(prompt, answer, has_turns=has_turns) for answer in answers]
        return _forked(*sides) if self._is_pair else sides

    def _is_turns(self, fields: Fields, column: str) -> bool:
        value = fields.get(column)
        return (column in self.with_turns or not isinstance(value, str)) and holds_turns(value)

    def _answer(self, fields: Fields, column: str) -> tuple[Turn, ...]:
        if self._is_turns(fields, fields.first_of(column)):
            return read_turns(fields, column)
        if column == "tool_calls":
            return (Turn("assistant", "", trained=True, calls=read_calls(fields, column)),)
        is_empty_list = not fields.is_set(column) and (
            column in self.with_turns or isinstance(fields.get(column), list)
        )
        return (Turn("assistant", "" if is_empty_list else fields.text(column), trained=True),)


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


def _with_reasoning(turns: tuple[Turn, ...], reasoning: str | None) -> tuple[Turn, ...]:
    """Gives the last turn its reasoning, or with None takes that of every turn away."""
    if reasoning is None:
        return tuple(turn._replace(reasoning=None) for turn in turns)
    return (*turns[:-1], turns[-1]._replace(reasoning=reasoning)) if reasoning and turns else turns


def as_context(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(turn._replace(trained=False) for turn in turns)


def _continued(prompt: tuple[Turn, ...], answer: tuple[Turn, ...], *, has_turns: bool) -> tuple[Turn, ...]:
    """Many datasets begin each answer with the end of the prompt again, or with all of it."""
    if answer[0].role in ("assistant", "tool"):
        return prompt + answer
    before, after = ([(turn.role, turn.content.strip()) for turn in turns] for turns in (prompt, answer[:-1]))
    for count in range(min(len(before), len(after)), 0, -1):
        if before[-count:] == after[:count]:
            return prompt + answer[count:]
    # A prompt in plain text is then only a summary of the turns that the answer has.
    return answer if answer[0].role == "system" or not has_turns else prompt + answer


def _forked(chosen: tuple[Turn, ...], rejected: tuple[Turn, ...]) -> list[tuple[Turn, ...]]:
    """The turns that both sides share are the prompt."""
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    return [as_context(side[:shared]) + side[shared:] for side in (chosen, rejected)]


def _with_system(fields: Fields, system: str, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    if not system or not turns:
        return turns
    if turns[0].role != "system":
        return Turn("system", system), *turns
    if turns[0].content != system:
        raise fields.error("system", "differs from the chat's own system turn", "Keep one of them")
    return turns
