"""The rewards that need no code."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from packtrain.config.base import BUILT_IN_REWARDS
from packtrain.data.formats.calls import read_calls
from packtrain.data.formats.documents import Call
from packtrain.data.formats.fields import Fields
from packtrain.errors import UsageError, quoted
from packtrain.methods.rl.rewards.answers import expected_number, final_number
from packtrain.methods.rl.rewards.reward import Completion, Reward, Row, listing
from packtrain.wording import counted

logger = logging.getLogger(__name__)

ANSWER_COLUMNS = (
    *("answer", "final_answer", "solution", "ground_truth", "reward_model.ground_truth"),
    *("target", "output", "response", "completion"),
)
_ABSENT = object()


class _BuiltIn(Reward):
    def __init__(self, name: str, judge: Callable[[Completion], float | None]) -> None:
        super().__init__(lambda batch: list(map(judge, batch)))
        self.name = name

    def arguments(self, batch: Sequence[Completion], columns: Collection[str], **others: Any) -> dict[str, Any]:
        return {"batch": batch}

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        pass


class Number(_BuiltIn):
    def __init__(self, column: str) -> None:
        super().__init__("number", self._judge)
        self._is_named = bool(column)
        self._candidates = (column,) if column else ANSWER_COLUMNS

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        unjudged = [row for row in rows if self._expected(row) is None]
        if len(unjudged) < len(rows):
            if unjudged:
                logger.warning(
                    "The reward number finds no number in %d of %s, and gives those None. The first is %s.",
                    *(len(unjudged), counted(len(rows), "row"), unjudged[0].place),
                )
            return
        remedy = "Name the column with the answers, as in number:COLUMN."
        for row in rows:
            if (value := self._answer(row)) is not _ABSENT:
                raise UsageError(
                    f"The reward number finds no number in any row; {row.place} has {quoted(value)}. {remedy}"
                )
        raise UsageError(f"The reward number needs {self._candidates[0]!r}, and {listing(columns)}. {remedy}")

    def _answer(self, row: Row) -> object:
        value = _first_value(row, self._candidates)
        if value is _ABSENT and not self._is_named and (own := row.answer()):  # as in a chat
            return own.content
        return value

    def _expected(self, row: Row) -> Fraction | None:
        return None if (answer := self._answer(row)) is _ABSENT else expected_number(answer)

    def _judge(self, completion: Completion) -> float | None:
        if (expected := self._expected(completion.row)) is None:
            return None
        if completion.answer is None or (found := final_number(completion.answer)) is None:
            return 0.0
        is_rounded = isinstance(self._answer(completion.row), float) and expected.denominator != 1  # as 1/3 is
        return float(abs(found - expected) * 10**12 <= abs(expected) * is_rounded)


class Regex(_BuiltIn):
    def __init__(self, pattern: str) -> None:
        if not pattern:
            raise UsageError("The reward regex needs a pattern, as in 'regex:<answer>.*</answer>'.")
        try:
            compiled = re.compile(pattern, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"The reward regex:{pattern:.80} is no regular expression: {error}. Correct it.") from None
        super().__init__("regex", lambda completion: float(compiled.search(completion.readable) is not None))


class ExactMatch(_BuiltIn):
    """1 if a reply's content is the row's answer, but for whitespace around either. A list allows several answers."""

    def __init__(self, column: str) -> None:
        super().__init__("exact_match", self._judge)
        self._column = column

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        if not (unjudged := [row for row in rows if not self._expected(row)]):
            return
        if len(unjudged) == len(rows):
            wanted = f"text in the column {self._column!r}" if self._column else "answer in any row"
            raise UsageError(
                f"The reward exact_match finds no {wanted}, and {listing(columns)}. Name the column with the answers, "
                "as in exact_match:COLUMN."
            )
        logger.warning(
            "The reward exact_match finds no answer in %d of %s, and gives those None. The first is %s.",
            *(len(unjudged), counted(len(rows), "row"), unjudged[0].place),
        )

    def _expected(self, row: Row) -> set[str]:
        if not self._column and (own := row.answer()):
            value: object = own.content
        else:
            value = _first_value(row, (self._column,) if self._column else ANSWER_COLUMNS)
        answers = value if isinstance(value, list | tuple) else [value]
        # NaN, an empty cell in pandas, is unequal to itself.
        texts = (str(each) for each in answers if isinstance(each, str | int | float) and each == each)
        return {_final_words(text) for text in texts} - {""}

    def _judge(self, completion: Completion) -> float | None:
        if not (expected := self._expected(completion.row)):
            return None
        return float(completion.answer is not None and _final_words(completion.answer) in expected)


class ToolCall(_BuiltIn):
    """1 if a reply makes the calls of the row's answer, in any order, and no other. So with none it must make none."""

    def __init__(self, column: str) -> None:
        super().__init__("tool_call", self._judge)
        self._column = column

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        if not any([self._expected(row) for row in rows]):  # noqa: C419 (reads all, so a malformed one is refused now)
            where = f"the column {self._column!r}" if self._column else "any row's last answer"
            raise UsageError(
                f"The reward tool_call finds no call in {where}, and {listing(columns)}. Give chats that end with the "
                "call, or name the column with the calls, as in tool_call:COLUMN."
            )

    def _expected(self, row: Row) -> Sequence[Call] | None:
        if not self._column:
            return own.calls if (own := row.answer()) else None
        if (value := _value_at(row.columns, self._column)) is _ABSENT:
            return None
        if value is None or value == "":
            return ()
        parts = read_calls(Fields({"calls": value}, f"{row.place}, {quoted(self._column)}"), "calls")
        return [part.call for part in parts if part.call]

    def _judge(self, completion: Completion) -> float | None:
        if (expected := self._expected(completion.row)) is None:
            return None
        made, wanted = (
            Counter((each.name, _frozen(each.arguments)) for each in calls) for calls in (completion.calls, expected)
        )
        return float(completion.answer is not None and made == wanted)


BUILT_IN: dict[str, Callable[[str], Reward]] = dict(
    zip(BUILT_IN_REWARDS, (Number, Regex, ExactMatch, ToolCall), strict=True)
)


def _final_words(text: str) -> str:
    """Data may have its reasoning in the answer's own text."""
    return text.rpartition("</think>")[2].strip()


def _frozen(value: object) -> Hashable:
    """Equal for equal JSON: keys have no order and 1 is 1.0, but true is not 1."""
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return (isinstance(value, bool), value if isinstance(value, Hashable) else repr(value))


def _first_value(row: Row, paths: Sequence[str]) -> object:
    found = (_value_at(row.columns, path) for path in paths)
    return next((value for value in found if value is not _ABSENT), _ABSENT)


def _value_at(holder: object, path: str) -> object:
    """Looks up a column by its name in any letter case, or a nested one by a dotted path."""
    if not isinstance(holder, Mapping):
        return _ABSENT
    if path in holder:
        return holder[path]
    values = {str(name).strip().lower(): value for name, value in holder.items()}
    first, dot, rest = path.partition(".")
    return values.get(path.lower(), _value_at(values.get(first.lower()), rest) if dot else _ABSENT)
