"""What all options are made of."""

import os
from collections.abc import Callable, Set
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator


def path_as_text(value: object) -> object:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111 (keeps "./")


def refuse_set(value: object) -> None:
    if isinstance(value, Set):
        raise ValueError("the order matters here, and a set has none; give a list")


def comma_separated(value: object) -> object:
    refuse_set(value)
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


def _sorted_if_set(value: object, check: Callable[[object], list[Any]]) -> list[Any]:
    """A set's order changes from one process to the next, and a resumed run must compare equal."""
    return sorted(check(list(value))) if isinstance(value, Set) else check(value)


ANY_ORDER = WrapValidator(_sorted_if_set)  # lets a list option take a set; it goes after the other validators

Name = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Names = Annotated[list[Annotated[str, AfterValidator(str.strip)]], BeforeValidator(comma_separated), ANY_ORDER]


class Options(BaseModel):
    """A subclass's docstring titles its options in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    positional: ClassVar[str | None] = None  # the option that a command's first word may give
    common: ClassVar[tuple[str, ...]] = ()  # those that --help shows first
    without: ClassVar[tuple[str, ...]] = ()  # inherited ones that mean nothing here, and so keep their defaults


class SeedOptions(Options):
    """steps"""

    seed: int = Field(42, ge=0, lt=2**32)
    """decides the order of the data, the held-out rows, sampling and the rounding noise"""


class JsonOptions(Options):
    """output"""

    json_output: bool = Field(False, alias="json")
    """print one JSON object instead of a table"""


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")
