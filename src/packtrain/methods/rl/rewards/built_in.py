"""The rewards that need no code."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

from packtrain.config.base import BUILT_IN_REWARDS
from packtrain.errors import UsageError, quoted
from packtrain.methods.rl.rewards.answers import expected_number, final_number
from packtrain.methods.rl.rewards.reward import Completion, Reward, Row, listing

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
        self._candidates = (column,) if column else ANSWER_COLUMNS

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        unjudged = [row for row in rows if self._expected(row) is None]
        if len(unjudged) < len(rows):
            if unjudged:
                logger.warning(
                    "The reward number finds no number in %d of %d rows, and gives those None. The first is %s.",
                    *(len(unjudged), len(rows), unjudged[0].place),
                )
            return
        remedy = "Name the column with the answers, as in --reward number:COLUMN."
        for row in rows:
            if (value := self._answer(row)) is not _ABSENT:
                raise UsageError(
                    f"The reward number finds no number in any row; {row.place} has {quoted(value)}. {remedy}"
                )
        raise UsageError(f"The reward number needs {self._candidates[0]!r}, and {listing(columns)}. {remedy}")

    def _answer(self, row: Row) -> object:
        found = (_value_at(row.columns, path) for path in self._candidates)
        return next((value for value in found if value is not _ABSENT), _ABSENT)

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
            raise UsageError("--reward regex needs a pattern, as in 'regex:<answer>.*</answer>'.")
        try:
            compiled = re.compile(pattern, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"--reward regex:{pattern:.80} is no regular expression: {error}. Correct it.") from None
        super().__init__("regex", lambda completion: float(compiled.search(completion.readable) is not None))


BUILT_IN: dict[str, Callable[[str], Reward]] = dict(zip(BUILT_IN_REWARDS, (Number, Regex), strict=True))


def _value_at(holder: object, path: str) -> object:
    """Looks up a column by its name in any letter case, or a nested one by a dotted path."""
    if not isinstance(holder, Mapping):
        return _ABSENT
    if path in holder:
        return holder[path]
    values = {str(name).strip().lower(): value for name, value in holder.items()}
    first, dot, rest = path.partition(".")
    return values.get(path.lower(), _value_at(values.get(first.lower()), rest) if dot else _ABSENT)
