"""Makes flags from an options schema. Values stay text here: the schema checks them, like a config file's."""

import argparse
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from packtrain.config.base import Options, flag
from packtrain.config.parsing import keys_of, override, read_config, refuse_unknown
from packtrain.console.terminal import emit
from packtrain.errors import UsageError

# A flag's metavar goes by its type, or else is the last word of its name. These are the exceptions.
_METAVARS: dict[object, str] = {bool: "BOOL", int: "N", float: "X"}
_METAVARS |= {"attach": "SOCKET", "export": "FOLDER", "stop": "TEXT", "eval_steps": "X", "add_tokens": "FILE"}
_METAVARS |= {"lora_modules_to_save": "MODULES", "report_to": "LOGGER", "share_weights": "SOCKET"}
_METAVARS |= {"push_to_hub": "NAME", "system": "TEXT", "lr_scheduler_kwargs": "JSON", "chat_template_kwargs": "JSON"}
_METAVARS |= {"metric_for_best_model": "METRIC"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def print_help(self, file: object = None) -> None:
        emit(self.format_help(), end="")


def read_arguments(command: str, description: str, schema: type[Options], arguments: Sequence[str]) -> dict[str, Any]:
    """The options that the user gave: those of `--config`, with the flags over them."""
    parser = _parser(command, description, schema)
    if schema.positional and arguments and not arguments[0].startswith("-"):
        arguments = [flag(schema.positional), *arguments]
    namespace, leftover = parser.parse_known_args([_hyphenated(argument) for argument in arguments])
    named = (word.lstrip("-").partition("=")[0].replace("-", "_") for word in leftover if re.match(r"--?\D", word))
    refuse_unknown(named, [*keys_of(schema), "config"])
    if leftover:
        parser.error(f"unexpected argument {leftover[0]!r}; write an option as --name VALUE")
    flags = vars(namespace)
    return override(read_config(flags.pop("config"), schema) if "config" in flags else {}, flags)


def _hyphenated(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


class _Once(argparse.Action):
    """Refuses a repeated flag, so that a second file does not silently replace the first."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, name: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"{name} is given twice, and takes one file")
        setattr(namespace, self.dest, value)


class Flag(NamedTuple):
    key: str
    group: str
    value: str  # the metavar
    text: str
    field: FieldInfo


def flags_of(schema: type[Options]) -> Iterator[Flag]:
    """The schema's flags in the order of its bases, each under the title of the base that first declares it."""
    declared = {base: vars(base).get("__annotations__", ()) for base in schema.__mro__}
    for name in dict.fromkeys(name for base in (*schema.__mro__[1:], schema) for name in declared[base]):
        if (field := schema.model_fields.get(name)) is None or name in schema.without:
            continue
        text = " ".join((field.description or "").split())
        default = field.default
        if not field.is_required() and default is not False and default not in (None, [], ""):
            text += f" (default: {','.join(default) if isinstance(default, list) else str(default).lower()})"
        group = next(base.__doc__ or "" for base in reversed(declared) if name in declared[base])
        yield Flag(field.alias or name, group, _metavar(name, field), text, field)


def _parser(command: str, description: str, schema: type[Options]) -> Parser:
    flags = {each.key: each for each in flags_of(schema)}
    keys = [key for key, each in flags.items() if each.field.is_required()]
    required = " ".join(key.upper() if key == schema.positional else f"{flag(key)} {key.upper()}" for key in keys)
    parser = Parser(
        f"packtrain {command}",
        usage=" ".join(filter(None, ["%(prog)s", required, "[options]"])),
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", action=_Once, metavar="FILE", help="a TOML file with the same options; flags win")
    common = [flags.pop(key)._replace(group="common options") for key in schema.common]
    group = cache(parser.add_argument_group)
    for key, title, value, text, field in (*common, *flags.values()):
        add = group(title).add_argument
        if field.annotation in (bool, bool | None):  # `--flag`, or `--flag false` as TRL's commands write it
            add(flag(key), nargs="?", const=True, metavar=value, help=text)
            add(flag(f"no_{key}"), dest=key, action="store_const", const=False, help=argparse.SUPPRESS)
        elif key.endswith("data") or get_origin(field.annotation) is list:
            add(flag(key), action="extend", nargs="+", metavar=value, help=text)
        else:
            add(flag(key), metavar=value, help=text)
    return parser


def _metavar(name: str, field: FieldInfo) -> str:
    kinds = [] if get_origin(field.annotation) is list else [field.annotation, *get_args(field.annotation)]
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "{" + ",".join(get_args(kind)) + "}"
        if kind in (bool, int, float):
            return _METAVARS[kind]
    return _METAVARS.get(name) or name.rpartition("_")[2].upper()
