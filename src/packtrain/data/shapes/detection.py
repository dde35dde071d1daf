"""Recognises a file's shape from its first rows, or says which `--columns` would settle it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packtrain.data.rows import Row, RowError, column_key
from packtrain.data.shapes.columns import Column, mapped
from packtrain.data.shapes.documents import Chat
from packtrain.data.shapes.fields import as_flag, decoded
from packtrain.data.shapes.shape import ALPACA_INPUTS, CHATS, SYSTEMS, Shape, holds_turns
from packtrain.data.shapes.tokenised import LENGTHS, MASKS
from packtrain.data.shapes.turns import MEDIA
from packtrain.errors import UsageError

_QUESTIONS = ("instruction", "prompt", "question", "problem", "query", "input")
# In order of precedence: many datasets carry a rendered `text` or `prompt` beside the columns that it was made from.
_PROMPTS = ("input_ids", *CHATS, *_QUESTIONS, "text")
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
_SIDES = tuple(side for pair in _PAIRS for side in pair)
_LABELS = ("label", "kto_tag")
# A question may make no sense without these.
_BACKGROUND = ("context", "passage", "body", "document", "article", "story", "choices", "options")

NAMES = frozenset(
    (
        *(*_PROMPTS, *_ANSWERS, *_SIDES, *_LABELS, *SYSTEMS, *ALPACA_INPUTS, *MEDIA, *MASKS, *LENGTHS),
        *("history", "tools", "functions", "weight", "train", "chat_template_kwargs"),
        *("labels", "attention_mask", "position_ids", "dtype"),
    )
)


def detect_shape(rows: Sequence[Row], columns: Sequence[Column], name: str) -> Shape:
    """Of `columns`, the first for each target that the rows have applies."""
    applied = {column.target: column for column in reversed(columns) if column.is_in(rows)}
    sample = _Sample(rows, tuple(applied.values()), name)
    shape = sample.shape()
    if shape.prompt not in ("text", "input_ids") and shape.kind == "answers":
        labels = tuple(filter(sample.holds_verdicts, _LABELS))
        shape = replace(shape, name=shape.name + " with labels" * any(map(sample.values.get, labels)), labels=labels)
    # A later row with such a column is of another shape, and must not be read as half of one.
    unseen = {"answers": _SIDES, "prompts": _SIDES + _ANSWERS, "pairs": ()}[shape.kind]
    unseen += (*CHATS, *_ANSWERS) if shape.prompt == "text" else ()
    passed_over = () if sample.chosen else tuple(each for each in unseen if each not in sample.values)
    return replace(shape, columns=sample.columns, passed_over=passed_over)


def advice(rows: Sequence[Row]) -> str:
    """The columns seen, and a mapping to start from."""
    seen = list(dict.fromkeys(str(key) for row in rows for key in row.fields))
    by_key = {column_key(each): each for each in reversed(seen)}
    texts = [each for each in seen if any(_is_words(row.fields.get(each)) for row in rows)] or seen or ["NAME"]
    answer = next((by_key[each] for each in _ANSWERS if each in by_key), None)
    others = [each for each in texts if each != answer] or texts
    question = next((by_key[each] for each in _QUESTIONS if each in by_key), others[0])
    answer = answer or next((each for each in texts if each != question), None)

    def option(**targets: str) -> str:
        """A first line that is data has cells too long to be names."""
        names = {target: each if len(each) <= 30 else str(seen.index(each) + 1) for target, each in targets.items()}
        return "--columns " + shlex.quote(",".join(f"{target}={each}" for target, each in names.items()))

    listed = ", ".join(f"{each!r:.40}" for each in seen[:20]) + (", ..." if len(seen) > 20 else "")
    if chat := next((each for each in seen if any(holds_turns(row.fields.get(each)) for row in rows[:8])), None):
        return f"The columns are {listed}. Say which to use, as in {option(messages=chat)}"
    if answer is None or answer == question:
        return f"The columns are {listed}. Say which to use, as in {option(text=question)}"
    return (
        f"The columns are {listed}. Say which to use, as in {option(question=question, answer=answer)} for chats, or "
        f"{option(text=question)} for plain text"
    )


def _is_words(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value[:100]))


class _Sample:
    def __init__(self, rows: Sequence[Row], columns: tuple[Column, ...], name: str) -> None:
        self._rows, self._name, self.columns = rows, name, columns
        self.chosen = {column.target for column in columns if column.path} & {*_PROMPTS, *_ANSWERS, *_SIDES}
        self.values: dict[str, list[Any]] = {}  # without those that are absent or blank
        self._names: set[str] = set()
        for row in rows:
            try:
                fields = mapped(row, columns)
            except RowError:  # it is reported when the row is read
                fields = {column.target: "?" for column in columns if column.path}
            for key, value in fields.items():
                self._names.update([key := column_key(key)] if value is not None or len(fields) == 1 else [])
                if value is not None and not (isinstance(value, str) and not value.strip()):
                    self.values.setdefault(key, []).append(value)

    def _present(self, names: Sequence[str]) -> list[str]:
        """Those that the user mapped, or else those with a value, or else those that are there but blank."""
        for found in (self.chosen, self.values, self._names):
            if present := [name for name in names if name in found]:
                return present
        return []

    def _refusal(self, reason: str) -> UsageError:
        headless = "If the first line of a table is not its header, count columns instead, as in --columns "
        unknown = not NAMES & self._names and all(isinstance(value, str) for value in self._rows[0].fields.values())
        positions = "text=1" if len(self._rows[0].fields) == 1 else "question=1,answer=2"
        return UsageError(f"{self._name}: {reason}. {advice(self._rows)}.{f' {headless}{positions}.' * unknown}")

    def shape(self) -> Shape:
        prompts, answers = self._present(_PROMPTS), self._present(_ANSWERS)
        if self.chosen & {*_ANSWERS, *_SIDES} and not self.chosen & {*_PROMPTS}:
            prompts = [each for each in prompts if each not in ("text", "input_ids")]
        prompt = next(iter(prompts), None)
        if prompt == "input_ids":
            paired = "rejected_documents" in self.values
            return Shape("tokenised pairs" if paired else "tokenised", "pairs" if paired else "answers", prompt)
        if prompt == "input" and self._has_messages("input"):
            prompt = "input.messages"
        if "text" not in self.chosen and not self.chosen & {*_ANSWERS} and (pair := self._pair()):
            return self._with_answers(None if prompt == "text" else prompt, pair)
        if prompt is None:
            raise self._refusal("its shape is unknown")
        if prompt == "text":
            return self._text(answers)
        if prompt in CHATS:
            return self._chat(prompt, answers)
        usual = {"instruction": "output", "prompt": "completion"}.get(prompt)
        if usual not in answers and len(answers) > 1:
            raise self._refusal(f"{answers[0]!r} and {answers[1]!r} could both be the answer")
        if not answers and "text" in self.values and not self.chosen:
            raise self._refusal(f"{prompt!r} could be a prompt, or 'text' a document")
        return self._with_answers(prompt, (usual,) if usual in answers else tuple(answers))

    def _pair(self) -> tuple[str, ...]:
        sides = [side for side in _SIDES if side in self.values]
        pair = next((pair for pair in _PAIRS if set(pair) <= {*sides, *self._present(_SIDES)}), ())
        if sides and not pair and not self.chosen - {*_SIDES}:
            raise self._refusal(f"it has {sides[0]!r}, and not the other side of the pair")
        return pair if sides else ()

    def _text(self, answers: list[str]) -> Shape:
        for column in () if self.chosen else answers:
            for row in self._rows:
                fields = {column_key(key): value for key, value in row.fields.items()}
                if isinstance(answer := fields.get(column), str) and answer.strip() not in str(fields.get("text")):
                    raise self._refusal(f"'text' could be a document, or the prompt for {column!r}")
        return Shape("text", "answers", "text")

    def _chat(self, column: str, answers: list[str]) -> Shape:
        name = "messages" if column == "messages" else "sharegpt"
        plain, chats = Shape(name, "answers", column, columns=self.columns), []
        for row in self._rows:
            try:
                chats += [side.turns for side in plain.read(row).sides if isinstance(side, Chat)]
            except RowError:
                continue
        if chats and not any(turns and turns[-1].role == "assistant" for turns in chats):
            if len(answers) > 1:
                raise self._refusal(f"{answers[0]!r} and {answers[1]!r} could both be the answer")
            if not answers and not any(turn.trained for turns in chats for turn in turns):
                return Shape("prompts", "prompts", column)
        return replace(plain, answers=tuple(answers[:1]))

    def _with_answers(self, prompt: str | None, answers: tuple[str, ...]) -> Shape:
        is_trls = prompt in (None, "prompt") and answers in ((), ("completion",), _PAIRS[0])
        if prompt in _QUESTIONS and not self.chosen and not (is_trls and answers):
            harmless = (prompt, "prompt", *ALPACA_INPUTS) if prompt == "instruction" else (prompt,)
            if rivals := [each for each in (*_QUESTIONS, *_BACKGROUND) if each in self.values and each not in harmless]:
                raise self._refusal(
                    f"{rivals[0]!r} may be part of the prompt, beside {prompt!r} (join columns with +, as in "
                    f"question={rivals[0]}+{prompt})"
                )
        has_turns = any(holds_turns(value) for each in (prompt, *answers) for value in self.values.get(each or "", ()))
        raw = is_trls and not has_turns and not any(each in self.values for each in (*SYSTEMS, "tools", "history"))
        if len(answers) == 2:
            form = {None: "implicit ", "instruction": "alpaca ", "input.messages": "openai "}.get(prompt, "")
            return Shape(f"{'sharegpt ' if prompt in CHATS[1:] else form}pairs", "pairs", prompt, answers, raw)
        if not answers:
            return Shape("prompts", "prompts", prompt, raw=raw)
        name = "alpaca" if prompt == "instruction" else "prompt/completion" if is_trls else "question/answer"
        return Shape(name, "answers", prompt, answers, raw)

    def _has_messages(self, column: str) -> bool:
        first = decoded(next(iter(self.values.get(column, ())), None))
        return isinstance(first, dict) and "messages" in map(column_key, first)

    def holds_verdicts(self, column: str) -> bool:
        """A column of classes or scores does not, even where it holds a 0."""
        values = self.values.get(column, [])
        return None not in map(as_flag, values) or any(str(value).lower() in ("true", "false") for value in values)
