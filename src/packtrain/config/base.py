"""The base class of all options, and the field types that they share."""

import json
import os
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator

from packtrain.wording import declare_option, verbatim

BUILT_IN_REWARDS = ("number", "regex", "exact_match", "tool_call")
REWARD_OPTIONS = ("reward", "eval_reward")
CODE_OPTIONS = (*REWARD_OPTIONS, "tools", "environment_factory")  # lists that may name the user's code
TABLE_OPTIONS = ("columns", "lr_scheduler_kwargs", "chat_template_kwargs")  # those that take a mapping
IMAGE_OPTIONS = ("image_dir", "fetch_images", "max_image_tokens", "vision_tower")


def path_as_text(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    return verbatim(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111 (keeps "./")


def refuse_set(value: object) -> None:
    if isinstance(value, Set):
        raise ValueError("the order matters here, and a set has none; give a list")


def listed(value: object) -> Sequence[object]:
    refuse_set(value)
    return value if isinstance(value, list | tuple) else [value]


def comma_separated(value: object) -> object:
    values = [] if value is None else listed(value)
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


def one_message(message: str) -> Callable[[object, Callable[[object], object]], object]:
    """A validator that gives this message, where pydantic would give one for each type of a union."""

    def validate(value: object, check: Callable[[object], object]) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(message) from None

    return validate


def _json_object(value: object) -> object:
    """Takes a mapping or its JSON text. The result is as run.json gives it back, so a resumed run compares equal."""
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
        if isinstance(decoded, Mapping):
            return json.loads(json.dumps(dict(decoded), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("""give a JSON object, as in '{"name": 1, "other": false}'""")


def _sorted_if_set(value: object, check: Callable[[object], list[Any]]) -> list[Any]:
    """A set's order changes from one process to the next, and a resumed run must compare equal."""
    return sorted(check(list(value))) if isinstance(value, Set) else check(value)


ANY_ORDER = WrapValidator(_sorted_if_set)  # lets a list option take a set; it goes after the other validators

Name = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Names = Annotated[list[Annotated[str, AfterValidator(str.strip)]], BeforeValidator(comma_separated), ANY_ORDER]
Code = Name | Callable[..., Any]  # the user's, by its name or in Python as itself
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]

_Value = TypeVar("_Value")
_MAY_CHANGE = object()
MayChange = Annotated[_Value, _MAY_CHANGE]  # marks an option that a resumed run may give another value


class Options(BaseModel):
    """A subclass's docstring titles its options in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    positional: ClassVar[str | None] = None  # the option that a command's first word may give
    common: ClassVar[tuple[str, ...]] = ()  # those that --help shows first
    without: ClassVar[tuple[str, ...]] = ()  # inherited ones that mean nothing here, and so keep their defaults

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for name, field in cls.model_fields.items():
            declare_option(field.alias or name, field.annotation)

    @classmethod
    def free_on_resume(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if _MAY_CHANGE in field.metadata}


class SeedOptions(Options):
    """steps"""

    seed: int = Field(42, ge=0, lt=2**32)
    """seeds the data order, sampling and stochastic rounding"""


class JsonOptions(Options):
    """output"""

    json_output: bool = Field(False, alias="json")
    """print one JSON object instead of a table"""


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def is_model_option(key: str) -> bool:
    return key.endswith("model") and key != "metric_for_best_model"


def is_path_option(key: str) -> bool:
    """Whether the option's value may be a local path or a URL. Data is apart, since it can also be a list or rows."""
    return is_model_option(key) or key.endswith("_dir") or key in ("chat_template", "add_tokens")


def is_built_in(reward: object) -> bool:
    return isinstance(reward, str) and reward.partition(":")[0] in BUILT_IN_REWARDS


def is_reward_model(reward: object) -> bool:
    """Whether this value of `--reward` is a folder, or is spelt as one or as a Hub name."""
    if not isinstance(reward, str) or is_built_in(reward):
        return False
    is_spelt_so = "/" in reward and ":" not in reward and not reward.endswith(".py")
    return is_spelt_so or os.path.isdir(reward)  # noqa: PTH112 (Path.is_dir fails on a long name)


def is_code(reward: object) -> bool:
    """Whether loading this value of `--reward` runs the user's code."""
    return not (is_built_in(reward) or is_reward_model(reward))
