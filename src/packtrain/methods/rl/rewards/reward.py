"""One reward function, and the arguments that it is given."""

import inspect
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from packtrain.errors import UsageError, first_line, quoted

if TYPE_CHECKING:  # its module would import torch
    from packtrain.data.prompts import Prompt

Row: TypeAlias = "Prompt"

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Completion(NamedTuple):
    row: Row
    text: str  # without special tokens
    token_ids: list[int]
    message: dict[str, Any]  # what a function is given for a chat
    readable: str  # the text, less any reasoning and calls that only special tokens set apart
    answer: str | None  # the content alone; None if the reply was cut off

    @property
    def given(self) -> list[dict[str, Any]] | str:
        return self.text if isinstance(self.row.given, str) else [self.message]


class Reward:
    may_fail_on_a_row = True  # or else its errors are the run's own, such as running out of memory

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = inner = function
        while isinstance(inner, partial):
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        code = getattr(inspect.unwrap(inner), "__code__", None) or getattr(type(inner).__call__, "__code__", None)
        self.file: str | None = code.co_filename if code else None
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # one written in C need not have a signature
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise UsageError(f"The reward {self.name} is called with keywords. Remove the / from its signature.")
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {each.name for each in named}
        self._needed = [each.name for each in named if each.default is each.empty]

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        for name in self._needed:
            if name not in _ALWAYS_GIVEN and name not in columns:
                raise UsageError(
                    f"The reward {self.name} needs {name!r}, and {listing(columns)}. Name its arguments after those, "
                    "or prompts, completions or completion_ids."
                )

    def arguments(self, batch: Sequence[Completion], columns: Collection[str], **others: Any) -> dict[str, Any]:
        """The keyword arguments that the function takes. They are copies, so it may change them."""
        lists = {name: [each.row.columns.get(name) for each in batch] for name in columns} | {
            "prompts": [each.row.given for each in batch],
            "completions": [each.given for each in batch],
            "completion_ids": [each.token_ids for each in batch],
        }
        return {
            name: _copied(value) for name, value in (lists | others).items() if self._takes_all or name in self._named
        }


def listing(columns: Collection[str]) -> str:
    names = [quoted(name) for name in columns]
    return f"the data's columns are {', '.join(names[:20])}" if names else "the data has no other column"


def cause_of(error: BaseException, file: str | None) -> str:
    """The error, with the last line of `file` that it went through."""
    kind, words = type(error).__name__, first_line(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return (kind if words == kind else f"{kind}: {words}") + (f" ({file}, line {lines[-1]})" if lines else "")


def _copied(value: Any) -> Any:
    """Copies containers only, since other objects may not allow it."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return value.copy() if isinstance(value, set | bytearray | np.ndarray) else value
