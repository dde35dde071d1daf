"""What is passed to a function of the user's, and what is said when it fails."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from packtrain.errors import first_line


class Keywords:
    """The keyword arguments that a function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # one written in C need not have a signature
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.suffice = not any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters)
        self.needed = [each.name for each in named if each.default is each.empty]
        self._named = {each.name for each in named}
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def takes_any(self, *names: str) -> bool:
        return self._takes_all or not self._named.isdisjoint(names)

    def among(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Those that it takes. They are copies, so it may change them."""
        return {name: _copied(value) for name, value in offered.items() if self.takes_any(name)}


def _copied(value: Any) -> Any:
    """Copies containers only, since other objects may not allow it."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return value.copy() if isinstance(value, set | bytearray | np.ndarray) else value


def name_of(function: Callable[..., Any]) -> str:
    inner = _without_partials(function)
    return getattr(inner, "__name__", type(inner).__name__)


def file_of(function: Callable[..., Any]) -> str | None:
    inner = _without_partials(function)
    code = getattr(inspect.unwrap(inner), "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return code.co_filename if code else None


def _without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def cause_of(error: BaseException, file: str | None) -> str:
    """The error, with the last line of `file` that it went through."""
    kind, words = type(error).__name__, first_line(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return (kind if words == kind else f"{kind}: {words}") + (f" ({file}, line {lines[-1]})" if lines else "")
