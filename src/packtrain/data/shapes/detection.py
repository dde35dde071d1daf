"""Recognises a file's shape from its first rows, or refuses with the `--columns` that would settle it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from packtrain.data.rows import Row, RowError, column_key
from packtrain.data.shapes import names
from packtrain.data.shapes.advice import advice
from packtrain.data.shapes.columns import Column, mapped
from packtrain.data.shapes.documents import Chat, Document
from packtrain.data.shapes.fields import as_flag, decoded
from packtrain.data.shapes.shape import Shape
from packtrain.data.shapes.turns import holds_turns
from packtrain.errors import UsageError

# Where a mapping gives one of these, the columns that it leaves out cannot make the rows another shape.
_DECIDING = {*names.PROMPTS, *names.ANSWERS, *names.SIDES}


def detect_shape(rows: Sequence[Row], columns: Sequence[Column], name: str) -> Shape:
    sample = Sample(rows, columns, name)
    shape = replace(sample.shape(), columns=sample.columns)
    if shape.kind == "answers":
        labels = tuple(each for each in names.LABELS if sample.holds_verdicts(each, shape))
        is_labelled = any(map(sample.values.get, labels))
        shape = replace(shape, name=shape.name + " with labels" * is_labelled, labels=labels, is_labelled=is_labelled)
    if not sample.deciding:  # a later row with such a column is of another shape, and must not be read as half of one
        unseen = {"answers": names.SIDES, "prompts": names.SIDES + names.ANSWERS, "pairs": ()}[shape.kind]
        unseen += (*names.CHATS, *names.ANSWERS) if shape.prompt == "text" else ()
        shape = replace(shape, passed_over=tuple(each for each in unseen if each not in sample.values))
    for document in sample.documents(shape) if sample.given else ():
        unread = {key for key, value in document.columns.items() if value is not None}
        sample.refuse_unused(sample.given & unread, shape)
        break
    return shape


class Sample:
    def __init__(self, rows: Sequence[Row], columns: Sequence[Column], name: str) -> None:
        """Of `columns`, the first for each target that the rows have applies."""
        columns = tuple({column.target: column for column in reversed(columns) if column.is_in(rows)}.values())
        self._rows, self._name, self.columns = rows, name, columns
        self.given = {column.target for column in columns if column.path}
        self.deciding = self.given & _DECIDING
        self.values: dict[str, list[Any]] = {}  # without those that are absent or blank
        self._names: set[str] = set()
        for row in rows:
            try:
                fields = mapped(row, columns)
            except RowError:  # it is reported when the row is read
                fields = dict.fromkeys(self.given, "")
            for key, value in fields.items():
                self._names.update([key := column_key(key)] if value is not None or len(fields) == 1 else [])
                if value is not None and not (isinstance(value, str) and not value.strip()):
                    self.values.setdefault(key, []).append(value)

    def shape(self) -> Shape:
        maps_only_answers = self.given & {*names.ANSWERS, *names.SIDES} and not self.given & {*names.PROMPTS}
        prompt = self.prompt(names.PROMPTS[1:-1] if maps_only_answers else names.PROMPTS)
        answers = self.present(names.ANSWERS)
        if prompt == "input_ids":
            paired = "rejected_documents" in self.values
            return Shape("tokenised pairs" if paired else "tokenised", "pairs" if paired else "answers", prompt)
        if prompt == "text" and self.deciding:
            return Shape("text", "answers", prompt)
        if pair := self._pair(prompt):
            return self._with_answers(None if prompt == "text" else prompt, pair)
        if prompt is None:
            raise self.refusal("its shape is unknown")
        if prompt == "text":
            return self._text(answers)
        if prompt in names.CHATS:
            return self._chat(prompt, answers)
        if not answers and "text" in self.values and not self.deciding:
            raise self.refusal(f"{prompt!r} could be a prompt, or 'text' a document")
        usual = {"instruction": "output", "prompt": "completion"}.get(prompt)
        return self._with_answers(prompt, (usual,) if usual in answers else self._only(answers))

    def documents(self, shape: Shape) -> Iterator[Document]:
        for row in self._rows:
            with suppress(RowError):
                yield replace(shape, columns=self.columns).read(row)

    def holds_verdicts(self, column: str, shape: Shape) -> bool:
        """Classes and scores are none, even where they hold a 0. On a document, 0 and 1 are classes too."""
        values = self.values.get(column, [])
        if column in self.given or any(str(value).lower() in ("true", "false") for value in values):
            return True
        return shape.prompt not in ("text", "input_ids") and None not in map(as_flag, values)

    def present(self, candidates: Sequence[str]) -> list[str]:
        """Those that the user mapped, or else those with a value, or else those that are there but blank."""
        for found in (self.given, self.values, self._names):
            if present := [each for each in candidates if each in found]:
                return present
        return []

    def refusal(self, reason: str, *, pairs: bool = False) -> UsageError:
        message, first = f"{self._name}: {reason}. {advice(self._rows, pairs=pairs)}.", self._rows[0].fields
        if not names.NAMES & self._names and all(isinstance(value, str) for value in first.values()):
            positions = "text=1" if len(first) == 1 else "question=1,answer=2"
            message += f" If a table's first line is not its header, count columns instead: --columns {positions}"
        return UsageError(message)

    def refuse_unused(self, targets: set[str], shape: Shape) -> None:
        if targets:
            raise UsageError(
                f"{self._name}: --columns sets {min(targets)}, which rows of the shape {shape.name} do not use. Remove "
                "it, or join that column to another with +, as in question=context+question."
            )

    def refuse_rivals(self, prompt: str, *, pairs: bool) -> None:
        harmless = (prompt, "prompt", *names.ALPACA_INPUTS) if prompt == "instruction" else (prompt,)
        for rival in (*names.QUESTIONS, *names.BACKGROUND):
            if rival in self.values and rival not in harmless:
                raise self.refusal(f"{rival!r} may be part of the prompt, beside {prompt!r}", pairs=pairs)

    @property
    def has_parts_of_a_chat(self) -> bool:
        return any(each in self.values for each in (*names.SYSTEMS, "tools", "history"))

    def prompt(self, candidates: Sequence[str]) -> str | None:
        prompt = next(iter(self.present(candidates)), None)
        first = decoded(self.values["input"][0]) if prompt == "input" and "input" in self.values else None
        return "input.messages" if isinstance(first, dict) and "messages" in map(column_key, first) else prompt

    def _only(self, answers: list[str]) -> tuple[str, ...]:
        if len(answers) > 1:
            raise self.refusal(f"{answers[0]!r} and {answers[1]!r} could both be the answer")
        return tuple(answers)

    def _pair(self, prompt: str | None) -> tuple[str, ...]:
        sides = [side for side in names.SIDES if side in self.values]
        is_whole_chat = prompt in self.given and prompt in names.CHATS and self._ends_with_answers(prompt)
        if not sides or ((self.given & {*names.ANSWERS} or is_whole_chat) and not self.given & {*names.SIDES}):
            return ()
        pair = next((pair for pair in names.PAIRS if set(pair) <= self._names), ())
        if not pair and not self.deciding - {*names.SIDES}:
            raise self.refusal(f"it has {sides[0]!r}, and not the other side of the pair")
        return pair

    def _text(self, answers: list[str]) -> Shape:
        for row in self._rows if answers else ():
            fields = {column_key(key): value for key, value in row.fields.items()}
            for column in answers:
                if isinstance(answer := fields.get(column), str) and answer.strip() not in str(fields.get("text")):
                    raise self.refusal(f"'text' could be a document, or the prompt for {column!r}")
        return Shape("text", "answers", "text")

    def chats_in(self, column: str) -> Iterator[Chat]:
        documents = self.documents(Shape("", "answers", column))
        return (side for document in documents for side in document.sides if isinstance(side, Chat))

    def _ends_with_answers(self, column: str) -> bool:
        return any(chat.turns and chat.turns[-1].role == "assistant" for chat in self.chats_in(column))

    def _chat(self, column: str, answers: list[str]) -> Shape:
        shape = Shape("messages" if column == "messages" else "sharegpt", "answers", column)
        if self._ends_with_answers(column) and not self.given & {*answers}:
            return replace(shape, answers=tuple(answers[:1]))  # for any rows that end without one
        chats = list(self.chats_in(column))
        if chats and not answers and not any(turn.trained for chat in chats for turn in chat.turns):
            return Shape("prompts", "prompts", column)
        return replace(shape, answers=self._only(answers))

    def _with_answers(self, prompt: str | None, answers: tuple[str, ...]) -> Shape:
        is_pair = len(answers) == 2
        is_trls = prompt in (None, "prompt") and answers in ((), ("completion",), names.PAIRS[0])
        if prompt in names.QUESTIONS and not self.deciding and not (is_trls and answers):
            self.refuse_rivals(prompt, pairs=is_pair)
        columns = [each for each in (prompt, *answers) if each]
        with_turns = tuple(each for each in columns if self.holds_turns(each))
        is_chat = with_turns or self.has_parts_of_a_chat
        shape = Shape("prompts", "prompts", prompt, answers, is_trls and not is_chat, with_turns)
        if is_pair:
            if prompt is None and not with_turns:
                self.check_sides_hold_the_prompt(answers)
            form = {None: "implicit ", "instruction": "alpaca ", "input.messages": "openai "}.get(prompt, "")
            return replace(shape, name=f"{'sharegpt ' if prompt in names.CHATS[1:] else form}pairs", kind="pairs")
        name = "alpaca" if prompt == "instruction" else "prompt/completion" if is_trls else "question/answer"
        return replace(shape, name=name, kind="answers") if answers else shape

    def holds_turns(self, column: str) -> bool:
        """Text that looks like turns is turns only in a whole column, and one where datasets keep turns."""
        values = self.values.get(column, [])
        texts = [value for value in values if isinstance(value, str)]
        if len(texts) < len(values):
            return any(holds_turns(value) for value in values if not isinstance(value, str))
        return column in ("prompt", "completion", *names.SIDES) and bool(texts) and all(map(holds_turns, texts))

    def check_sides_hold_the_prompt(self, pair: tuple[str, ...]) -> None:
        sides = zip(*(self.values.get(side, ()) for side in pair), strict=False)
        shared = [len(os.path.commonprefix([str(chosen), str(rejected)])) for chosen, rejected in sides]
        has_text = any(isinstance(values[0], str) for column, values in self.values.items() if column not in pair)
        if has_text and 2 * sum(size < 5 for size in shared) > len(shared):
            raise self.refusal("the pair's sides do not begin with a prompt, and no column is known as one", pairs=True)
