"""From flags, arguments and config files to checked options, with errors in the user's terms."""

import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

from pydantic import ValidationError

from packtrain.config.base import IMAGE_OPTIONS, TABLE_OPTIONS, Options, flag
from packtrain.config.trl import ADVICE
from packtrain.errors import UsageError, first_line, quoted
from packtrain.storage.files import read_option_file
from packtrain.wording import names_flags

AnyOptions = TypeVar("AnyOptions", bound=Options)


def keys_of(schema: type[Options]) -> list[str]:
    return [field.alias or name for name, field in schema.model_fields.items() if name not in schema.without]


def applicable(stored: Mapping[str, Any], schema: type[Options]) -> dict[str, Any]:
    """A file's options, less those for images if the command refuses images. They could have no effect there."""
    return {key: value for key, value in stored.items() if not (key in IMAGE_OPTIONS and key in schema.without)}


def narrowed(options: Options, schema: type[AnyOptions], **changes: Any) -> AnyOptions:
    """The part of `options` that `schema` has, with its defaults for the rest. Nothing is validated again."""
    values = {name: value for name, value in options if name in schema.model_fields} | changes
    return cast(AnyOptions, schema.model_construct(options.model_fields_set & values.keys(), **values))


def override(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `base`. Of options that decide the same thing, giving one replaces the others too."""
    rivals = (
        {"batch_size", "batch_tokens"},
        {"max_steps", "num_train_epochs"},
        {"eval_data", "eval_fraction"},
        {"recompute", "gradient_checkpointing"},
    )
    replaced = {key for pair in rivals if pair & given.keys() for key in pair}
    if given.get("sharding", "hybrid") != "hybrid":
        replaced.add("shard_size")
    return {key: value for key, value in base.items() if key not in replaced} | dict(given)


def refuse_unknown(keys: Iterable[str], known: Collection[str], place: str = "") -> None:
    """Names every unknown key at once, since a script that is ported from TRL has several."""
    if unknown := [key for key in keys if key not in known]:
        spelt = flag if names_flags() else "`{}`".format
        raise UsageError("\n".join(f"{place}Unknown option {spelt(key)}. {_advice(key, known)}" for key in unknown))


def _advice(key: str, known: Collection[str]) -> str:
    for names, advice in ADVICE.items():
        if any(fnmatchcase(key, name) for name in names.split()):
            return advice
    if nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.7):
        return f"Did you mean {flag(nearest[0])}?"
    return "--help lists the options." if names_flags() else "docs/options.md lists the options."


def parse(schema: type[AnyOptions], values: Mapping[str, Any]) -> AnyOptions:
    """Checks `values`, and reports what is wrong in the user's terms."""
    refuse_unknown(values, keys_of(schema))
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any]) -> str:
    reason: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{reason[0].upper()}{reason[1:]}."
    if problem["type"] == "missing":
        return f"{flag(problem['loc'][0])} is required."
    return f"{flag(problem['loc'][0])} cannot be {quoted(problem['input'])}: {reason[0].lower()}{reason[1:]}."


CONFIG_FORMAT = 1
MOST_CONFIG_BYTES = 2**20


def read_config(path: str, schema: type[Options]) -> dict[str, Any]:
    """The options in a TOML file, whose keys may use hyphens or underscores."""
    text = read_option_file("--config", path, MOST_CONFIG_BYTES)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {first_line(error)}. Write lines like model = "name".') from error
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in values:
            raise UsageError(f"{path}: {flag(key)} is set twice. Remove one.")
        if isinstance(value, dict) and key not in TABLE_OPTIONS:
            raise UsageError(f"{path}: [{written}] is a table. Put every option at the top level.")
        values[key] = value
    if (version := values.pop("format_version", CONFIG_FORMAT)) != CONFIG_FORMAT:
        raise UsageError(f"{path} has format version {version!r}, and this packtrain reads 1. Upgrade packtrain.")
    values = applicable(values, schema)
    refuse_unknown(values, keys_of(schema), f"{path}: ")
    return values
