"""Reads rows of any format for their prompts alone. Answers are not parsed, so they may be anything."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from packtrain.data.arrays import as_list
from packtrain.data.formats import extras, names
from packtrain.data.formats.columns import Column
from packtrain.data.formats.detection import Sample, UnclearFormat
from packtrain.data.formats.documents import Content, Document, Text, Tokens, Turn, as_context
from packtrain.data.formats.fields import Fields, Scope
from packtrain.data.formats.format import Format
from packtrain.data.formats.images import with_images
from packtrain.data.formats.turns import with_system
from packtrain.data.rows import Row, RowError, column_key

_PRECEDENCE = ("input_ids", "prompt", *names.PROMPTS)  # `prompt` wins, as in TRL
_PARTS_OF_A_PROMPT = {*names.PROMPTS, *names.ALPACA_INPUTS, *names.SYSTEMS, "history", "tools"}


@dataclass(frozen=True)
class PromptFormat(Format):
    """A format that reads only the prompt. It has `answers` only where a pair's sides hold the prompt."""

    def read(self, row: Row) -> Document:
        fields = self._fields(row, self._scope())
        if dropped := self._dropped_before(fields):
            return dropped
        prompt = self._before_the_answer(self._contents(fields), row.place)
        return Document((prompt,), row.place, self._columns(row), is_prompt=True, unread_within=fields.scope.unread)

    def unread(self, row: Row) -> set[str]:
        fields = self._fields(row, self._scope())
        self._contents(fields)
        return {name for name, value in fields.unread.items() if value is not None}

    def _scope(self) -> Scope:
        keeps_last_answer = not (self.answers or self._is_whole_chat)
        return Scope(self.ignored, reads_masks=False, keeps_last_answer=keeps_last_answer, images=self.images)

    @property
    def _is_whole_chat(self) -> bool:
        return self.prompt in (*names.CHATS, "input.messages", "text")

    def _is_turns(self, fields: Fields, column: str) -> bool:
        return _holds_objects(fields.get(column)) or super()._is_turns(fields, column)

    def _columns(self, row: Row) -> dict[str, Any]:
        """The columns for reward functions: all but `prompt`, as in TRL. A mapped one has both names."""
        hidden = {"prompt", *(column.target for column in self.columns)}
        columns = {str(name): value for name, value in row.fields.items() if column_key(name) not in hidden}
        columns |= {each.target: each.value_in(row) for each in self.columns if each.path and each.target != "prompt"}
        return {name: as_list(value) for name, value in columns.items()}

    def _before_the_answer(self, sides: tuple[Content, ...], place: str) -> Content:
        side = sides[0]
        if isinstance(side, Tokens):
            return _leading_tokens(side, place)
        if isinstance(side, Text):
            return Text(text := side.text[: side.answer_start], len(text))
        turns = side.turns
        if self.answers:
            turns = tuple(takewhile(lambda turn: not turn.trained, turns[:-1]))
        elif self._is_whole_chat and turns and turns[-1].role == "assistant":
            turns = turns[:-1]
        is_question = self.prompt in names.QUESTIONS[2:] and len(turns) == 1 and not side.tools and not side.images
        plain = Text(text := f"{turns[0].content}\n", len(text)) if is_question else None  # as training joins them
        return side._replace(turns=as_context(turns), without_template=plain)


class _TaskFormat(PromptFormat):
    """For rows with no prompt. Each gets an empty turn of the user's."""

    def _contents(self, fields: Fields) -> tuple[Content, ...]:
        sides = with_images(fields, [with_system(fields, (Turn("user", ""),))], expects_images=False)
        return tuple(extras.chats_of(sides, [fields]))


def task_format_of(rows: Sequence[Row], columns: Sequence[Column], name: str) -> Format | None:
    """None if the rows have a prompt."""
    sample = Sample(rows, columns, name)
    return None if sample.prompt(_PRECEDENCE) else sample.applied_to(_TaskFormat("tasks", "prompts", None))


def _holds_objects(value: object) -> bool:
    """Whether a value is a list with objects. They are read as turns, so that the error names their fault."""
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _leading_tokens(side: Tokens, place: str) -> Tokens:
    if len(side.tree_sizes) > 1:
        raise RowError(f"{place} packs {len(side.tree_sizes)} documents. Give each prompt a row of its own.")
    scored = side.scored[: sum(side.lengths[:1])]
    count = int(scored.argmax()) if scored.any() and not scored.all() else len(scored)
    return side._replace(ids=side.ids[:count], scored=np.zeros(count, bool), lengths=(count,), tree_sizes=(1,))


def prompt_format_of(rows: Sequence[Row], columns: Sequence[Column], name: str) -> Format:
    sample = Sample(rows, columns, name)
    prompt = sample.prompt(_PRECEDENCE)
    sample.refuse_single_turns(prompt)
    if prompt == "prompt" and not sample.given & {*names.PROMPTS}:
        prompt = next((chat for chat in names.CHATS if _repeats_a_turn_of(sample, chat)), prompt)
    format = _format(sample, prompt)
    if mapped := sample.given & _PARTS_OF_A_PROMPT:
        with suppress(RowError):  # it is reported when the row is read
            sample.refuse_unused(mapped & format.unread(rows[0]), format)
    return format


def _format(sample: Sample, prompt: str | None) -> PromptFormat:
    is_named = bool(sample.given & {*names.PROMPTS})
    pair = next((pair for pair in names.PAIRS if all(side in sample.values for side in pair)), ())
    if prompt is None or (prompt == "text" and pair and not is_named):
        if not pair and sample.has_images:
            return sample.applied_to(PromptFormat("prompts from 'image'", "prompts", "image"))
        if not pair:
            raise UnclearFormat("no column is known as a prompt")
        prompt = None
    if prompt in names.QUESTIONS and prompt != "prompt" and not is_named:
        sample.refuse_rivals(prompt, pairs=True)
        if "text" in sample.values and not pair and not sample.present(names.ANSWERS):
            raise UnclearFormat(f"{prompt!r} or 'text' could be the prompt", pairs=True)
    with_turns = tuple(each for each in (prompt, "completion", *pair) if each and sample.holds_turns(each))
    if prompt == "text" and (is_named or "text" not in with_turns):
        with_turns = ()
    if prompt is None and not with_turns:
        sample.check_sides_hold_the_prompt(pair)
    in_sides = prompt is None or (prompt in names.QUESTIONS and prompt not in with_turns and {*pair} & {*with_turns})
    raw = prompt in (None, "prompt") and not with_turns and not sample.has_parts_of_a_chat
    raw = raw and not any(map(_holds_objects, sample.values.get("prompt", ())))
    if prompt == "input_ids" and "rejected_documents" in sample.values:
        pair, in_sides = names.PAIRS[0], True
    name = f"prompts from {prompt or next(iter(pair))!r}"
    return sample.applied_to(PromptFormat(name, "prompts", prompt, pair if in_sides else (), raw, with_turns))


def _repeats_a_turn_of(sample: Sample, column: str) -> bool:
    """Whether `prompt` only repeats a user's turn of the chat in `column`, as in many datasets."""
    turns = next(sample.chats_in(column), None) if column in sample.values else None
    first = next(iter(sample.values.get("prompt", ())), None)
    return turns is not None and isinstance(first, str) and Turn("user", first) in turns
