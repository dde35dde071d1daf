"""Flags from an options schema. Values stay text here: the schema checks them, as it does those of a config file."""

import argparse
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from packtrain.config.base import Options, flag
from packtrain.errors import UsageError
from packtrain.parsing import keys_of, override, read_config, unknown_option


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def read_arguments(command: str, description: str, schema: type[Options], arguments: Sequence[str]) -> dict[str, Any]:
    """The options that the user gave: those of `--config`, with the flags over them."""
    parser = _parser(command, description, schema)
    if schema.positional and arguments and not arguments[0].startswith("-"):
        arguments = [flag(schema.positional), *arguments]
    namespace, leftover = parser.parse_known_args([_hyphenated(argument) for argument in arguments])
    if leftover and leftover[0].startswith("-"):
        raise unknown_option(leftover[0].lstrip("-").partition("=")[0].replace("-", "_"), [*keys_of(schema), "config"])
    if leftover:
        parser.error(f"unexpected argument {leftover[0]!r}; that option takes one value")
    flags = vars(namespace)
    return override(read_config(flags.pop("config"), schema) if "config" in flags else {}, flags, new_layout=False)


def _hyphenated(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


class _Once(argparse.Action):
    """A second file must not replace the first in silence."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, name: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"{name} is given twice, and takes one file")
        setattr(namespace, self.dest, value)


def _parser(command: str, description: str, schema: type[Options]) -> Parser:
    names = [name for name, field in _fields(schema) if field.is_required()]
    required = " ".join(name.upper() if name == schema.positional else f"{flag(name)} {name.upper()}" for name in names)
    parser = Parser(
        f"packtrain {command}",
        usage=" ".join(filter(None, ["%(prog)s", required, "[options]"])),
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", action=_Once, metavar="FILE", help="a TOML file with the same options; flags win")
    groups: dict[str | None, Any] = {}
    for name, field in _fields(schema):
        title = next(base.__doc__ for base in schema.__mro__ if name in vars(base).get("__annotations__", ()))
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        key, text = field.alias or name, field.description or ""
        if field.annotation is bool:  # `--flag`, or `--flag false` as TRL's commands write it
            groups[title].add_argument(flag(key), nargs="?", const=True, metavar="BOOL", help=text)
            groups[title].add_argument(
                flag(f"no_{key}"), dest=key, action="store_const", const=False, help=argparse.SUPPRESS
            )
            continue
        if not field.is_required() and field.default not in (None, []):
            text += f" (default: {','.join(field.default) if isinstance(field.default, list) else field.default})"
        is_list = name.endswith("data") or get_origin(field.annotation) is list
        several = {"action": "extend", "nargs": "+"} if is_list else {}
        groups[title].add_argument(flag(key), metavar=_metavar(name, field), help=text, **several)
    return parser


def _fields(schema: type[Options]) -> list[tuple[str, FieldInfo]]:
    """In the order of the schema's bases, which put the common options first."""
    names = [name for base in (*schema.__mro__[1:], schema) for name in vars(base).get("__annotations__", ())]
    return [(name, schema.model_fields[name]) for name in dict.fromkeys(names) if name in schema.model_fields]


def _metavar(name: str, field: FieldInfo) -> str:
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal and get_origin(field.annotation) is not list:
            return "{" + ",".join(get_args(kind)) + "}"
    return name.rpartition("_")[2].upper()
