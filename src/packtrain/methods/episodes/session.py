"""What one episode acts on: the tools, and any environment with the thread that it lives on."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from packtrain.data.formats.documents import Call
from packtrain.errors import TimedOut
from packtrain.methods.user_code.threads import (
    BackgroundLoop,
    Pending,
    Worker,
    asks_for_main_thread,
    call_here,
    is_main_thread,
)

Function = Callable[..., Any]

_NOT_TOOLS = ("reset", "get_reward", "get_user_turn")


class Session:
    """An environment is made and called on one thread, since objects such as SQLite's connections insist on that.

    That is a thread of its own, until some call of the run has failed there and so set `needs_main_thread`.
    """

    def __init__(
        self, tools: Mapping[str, Function], loop: BackgroundLoop, seconds: float, needs_main_thread: threading.Event
    ) -> None:
        self.tools = dict(tools)
        self.environment: Any = None
        self.is_reusable = True
        self.has_hung_tool = False
        self.reward: Pending | None = None  # this episode's call of `get_reward`, unless that has failed
        self._needs_main_thread = needs_main_thread
        self._loop = loop
        self._seconds = seconds
        self._worker = Worker()

    @property
    def is_on_the_wrong_thread(self) -> bool:
        return self._needs_main_thread.is_set() and self._worker.is_started

    def make_environment(self, factory: Function) -> BaseException | None:
        """Returns the error, if there is one."""
        if isinstance(made := self.call(factory), BaseException):
            return made
        self.environment = made
        self.tools |= methods_of(made)
        return None

    def call(self, function: Function, /, *arguments: Any, **keywords: Any) -> object:
        """The function's value or error."""
        return self.outcome(self.start(partial(function, *arguments, **keywords)))

    def start(self, function: Callable[[], object], seconds: float | None = None) -> Pending:
        def begin() -> object:
            return self._loop.started(function())

        seconds = seconds or self._seconds
        is_here = self._needs_main_thread.is_set() and is_main_thread()
        return Pending(call_here(begin, seconds) if is_here else self._worker.submit(begin), seconds)

    def outcome(self, pending: Pending) -> object:
        if isinstance(outcome := pending.outcome(), TimedOut):  # the call may go on, and change the environment later
            self._worker.close()
            self._worker = Worker()
            self.is_reusable = False
        elif self.is_reusable and asks_for_main_thread(outcome):  # after a timeout, the new thread is to blame
            self._needs_main_thread.set()
        return outcome

    def answer(self, calls: Sequence[Call]) -> list[object]:
        """Each call's value or error. As in TRL, the plain functions run in order, and then the async ones together."""
        outcomes: dict[int, object] = {}
        later = {}
        for at, call in enumerate(deepcopy(calls)):  # a tool may change its arguments
            if (tool := self.tools.get(call.name)) is None:
                outcomes[at] = LookupError(f"Tool {call.name} not found.")
            elif inspect.iscoroutinefunction(tool):
                later[at] = partial(tool, **call.arguments)
            else:
                outcomes[at] = self.call(tool, **call.arguments)
        started = {at: self.start(function) for at, function in later.items()}
        outcomes |= {at: self.outcome(pending) for at, pending in started.items()}
        self.has_hung_tool |= any(isinstance(each, TimedOut) for each in outcomes.values())
        return [outcomes[at] for at in range(len(calls))]

    def close(self) -> None:
        self._worker.close()


def methods_of(environment: object) -> dict[str, Function]:
    """Its tools, in alphabetical order. They are looked up on the class, so that no property is evaluated."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {name: getattr(environment, name) for name in names if name not in _NOT_TOOLS and not name.startswith("_")}
