"""What all options are made of."""

import os
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def path_as_text(value: object) -> object:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111 (keeps "./")


def comma_separated(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


Name = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Names = Annotated[list[Annotated[str, AfterValidator(str.strip)]], BeforeValidator(comma_separated)]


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
