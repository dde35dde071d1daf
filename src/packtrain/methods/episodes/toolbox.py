"""A run's tools and environments: their schemas for the prompts, and a pool of sessions for the episodes."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import get_json_schema

from packtrain.data.formats.documents import Chat, Document
from packtrain.data.prompts import Prompt, columns_of
from packtrain.data.rows import RowError
from packtrain.errors import UsageError, first_line, fit_to_show, quoted
from packtrain.methods.episodes.options import ENVIRONMENT_FORMS, TOOL_FORMS, ToolOptions
from packtrain.methods.episodes.session import Function, Session, methods_of
from packtrain.methods.user_code.calling import Keywords, cause_of, file_of, name_of
from packtrain.methods.user_code.loading import Loader
from packtrain.methods.user_code.threads import BackgroundLoop, is_main_thread

_COLUMN = "environment"  # names a row's environment, if they have names


class Kind(NamedTuple):
    """What a first instance shows of an environment."""

    cls: type
    schemas: tuple[dict[str, Any], ...]  # of all the tools that its episodes have
    reset: Keywords


class Toolbox:
    """It may be empty. Rewards share its `loader` and its `loop`, so one file can hold both, and an async client."""

    def __init__(self, options: ToolOptions) -> None:
        self.loader = Loader()
        self.loop = BackgroundLoop()
        self.needs_main_thread = threading.Event()
        self.is_empty = not options.has_tools_or_environment
        tools = [self.loader.function(each, "--tools", TOOL_FORMS) for each in options.tools]
        self._schemas = _schemas_of(tools)
        self._tools = {name_of(each): each for each in tools}
        self._factories = {
            name: self.loader.function(each, "--environment-factory", ENVIRONMENT_FORMS)
            for name, each in options.factories.items()
        }
        self._seconds = options.tool_timeout
        self._idle: dict[str | None, list[Session]] = defaultdict(list)
        self._columns: dict[str, None] = {}  # all that any row has

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    @cached_property
    def kinds(self) -> dict[str | None, Kind]:
        return {name: self._kind_of(name) for name in self._factories}

    def with_tools(self, document: Document) -> Document:
        """Gives a row's prompt the schemas of its tools, in place of any that the row has."""
        if document.dropped:
            return document
        chat = document.sides[0]
        if not isinstance(chat, Chat):
            raise UsageError(
                f"{document.place} is no chat, which tools and environments need. Give its prompt as turns, or make a "
                "text the user's turn with --columns question=prompt."
            )
        if chat.turns and chat.turns[-1].role == "assistant":
            raise RowError(f"{document.place}: the prompt ends with the assistant's turn. End it with the user's.")
        if (name := self._name_in(document)) not in self.kinds and self.kinds:
            raise RowError(
                f"{document.place}: its {_COLUMN} is {quoted(name)}. Give one of {', '.join(map(str, self.kinds))}."
            )
        schemas = self.kinds[name].schemas if self.kinds else self._schemas
        return document._replace(sides=(chat._replace(tools=schemas or chat.tools, without_template=None),))

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Takes all the rows that will be played, so that every `reset` gets the same columns."""
        self._columns = columns_of(prompts)
        for kind in self.kinds.values():
            if missing := [name for name in kind.reset.needed if name not in ("prompt", *self._columns)]:
                raise UsageError(
                    f"{kind.cls.__name__}.reset needs {missing[0]!r}, and the data has no such column. Name its "
                    "arguments after the data's columns."
                )

    @contextmanager
    def sessions(self, prompts: Sequence[Prompt]) -> Iterator[list[Session]]:
        """One for each. They are used again, as in TRL, unless a call of theirs may still be running."""
        names = list(map(self._name_in, prompts))
        sessions = list(map(self._idle_or_new_session, names))
        has_finished = False
        try:
            yield sessions
            has_finished = True
        finally:
            for name, session in zip(names, sessions, strict=True):
                if has_finished and session.is_reusable:
                    self._idle[name].append(session)
                else:
                    session.close()

    def reset(self, session: Session, prompt: Prompt, *, anew: bool) -> object:
        """Starts an episode, with `anew` in a new environment. Returns what `reset` does, or an error."""
        name = self._name_in(prompt)
        session.reward = None
        if (anew or session.environment is None) and (error := session.make_environment(self._factories[name])):
            return error
        keywords = self.kinds[name].reset
        if keywords.takes_any("prompt", "image", "images"):
            prompt = prompt.with_pictures()
        row = {"prompt": prompt.given} | self._columns | prompt.columns
        if name is not None:
            del row[_COLUMN]
        return session.call(session.environment.reset, **keywords.among(row))

    def close(self) -> None:
        while self._idle:
            for session in self._idle.popitem()[1]:
                session.close()
        self.loop.close()

    def _name_in(self, row: Document | Prompt) -> str | None:
        return None if None in self._factories or not self._factories else str(row.columns.get(_COLUMN))

    def _idle_or_new_session(self, name: str | None) -> Session:
        while self._idle[name]:
            if not (session := self._idle[name].pop(0)).is_on_the_wrong_thread:
                return session
            session.close()
        return Session(self._tools, self.loop, self._seconds, self.needs_main_thread)

    def _kind_of(self, name: str | None) -> Kind:
        factory = self._factories[name]
        self._idle[name].append(session := self._idle_or_new_session(name))
        if error := session.make_environment(factory):
            if session.is_on_the_wrong_thread and is_main_thread():
                return self._kind_of(name)
            raise UsageError(
                f"Calling {name_of(factory)}() gave {cause_of(error, file_of(factory))}. --environment-factory must "
                "make an environment with no arguments, within --tool-timeout."
            ) from fit_to_show(error)
        made = session.environment
        if not callable(getattr(made, "reset", None)):
            raise UsageError(f"The environment {type(made).__name__} has no reset. Add `def reset(self, **row)`.")
        return Kind(type(made), _schemas_of([*self._tools.values(), *methods_of(made).values()]), Keywords(made.reset))


def _schemas_of(tools: Sequence[Function]) -> tuple[dict[str, Any], ...]:
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        if (name := name_of(tool)) in schemas:
            raise UsageError(f"Two tools are named {name}. Rename one.")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:  # type hints are evaluated, and so can raise anything
            raise UsageError(
                f"The tool {name} cannot be described to the model: {first_line(error)}. Give it type hints, and a "
                "docstring with an Args: section. If it is a method and no tool, begin its name with _."
            ) from None
        schemas[name]["function"]["name"] = name
    return tuple(schemas.values())
