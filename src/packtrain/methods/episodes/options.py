"""The options for tools and environments. Imports no torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from packtrain.config.base import Code, MayChange, Options, listed, one_message
from packtrain.config.sampling import CompletionOptions

TOOL_FORMS = "file.py:function or module:function"
ENVIRONMENT_FORMS = "file.py:Class or module:Class"

_Tool = Annotated[Code, WrapValidator(one_message(f"give {TOOL_FORMS}, or in Python the function itself"))]
_Factory = Annotated[
    Code | tuple[str, Code], WrapValidator(one_message(f"give {ENVIRONMENT_FORMS}, or in Python the class itself"))
]


def _listed_unless_none(value: object) -> object:
    return [] if value is None else list(value.items()) if isinstance(value, Mapping) else listed(value)


class ToolOptions(Options):
    """tools and environments"""

    tools: MayChange[Annotated[list[_Tool], BeforeValidator(_listed_unless_none)]] = []
    """functions that the model may call: file.py:function or module:function"""
    environment_factory: MayChange[Annotated[list[_Factory], BeforeValidator(_listed_unless_none)]] = []
    """makes each episode's environment, whose public methods are tools: file.py:Class or module:Class. Several are
    given as NAME=file.py:Class, and a row's `environment` column names its own"""
    max_tool_calling_iterations: int | None = Field(None, ge=0)
    """the most turns of an episode that tools or the environment answer (default: no limit)"""
    tool_timeout: MayChange[float] = Field(120.0, gt=0, le=1e6)
    """seconds for a call of a tool, or of an environment's factory, reset or get_user_turn"""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        count = len(self.environment_factory)
        if count > 1 and (None in self.factories or len(self.factories) < count):
            raise ValueError("give each --environment-factory a name of its own, as in NAME=file.py:Class")
        return self

    @property
    def factories(self) -> dict[str | None, Code]:
        """By their names. One that serves every row has none."""
        return dict(map(_named, self.environment_factory))

    @property
    def has_tools_or_environment(self) -> bool:
        return bool(self.tools or self.environment_factory)


class EpisodeOptions(CompletionOptions, ToolOptions):
    pass


def _named(factory: Code | tuple[str, Code]) -> tuple[str | None, Code]:
    if isinstance(factory, str) and (found := re.fullmatch(r"([\w-]+)=(.+)", factory)):
        return found[1], found[2]
    return factory if isinstance(factory, tuple) else (None, factory)
