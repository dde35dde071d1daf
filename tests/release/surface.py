"""The public surface as lines of text. `python -m tests.release.surface` adds what is new to the record."""

import dataclasses
import inspect
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

import packtrain
from packtrain.cli.arguments import flags_of
from packtrain.cli.main import COMMANDS
from packtrain.config.base import flag
from packtrain.config.engine import EngineOptions
from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.inference.sequence import Completion

RECORD = Path(__file__).with_name("surface.txt")
METHODS = {
    "Engine": ["logprobs", "forward_backward", "step", "save", "held", "close"],
    "Example": ["of", "with_token_columns", "with_sequence_columns"],
    "Sampler": ["add", "cancel", "results", "step", "caching", "generate"],
}
INTERNAL_ARGUMENTS = {"self", "ranks", "parsed", "meanwhile"}
INTERNAL_FIELDS = {"reply"}
KEYWORDS = {"Engine": EngineOptions, "Sampler": CacheOptions, "Sampler.add": RequestOptions}


def current():
    """Pairs of a promise and what makes it."""
    pairs = set()
    schemas = {name: command.options for name, command in COMMANDS.items()} | KEYWORDS
    for owner, schema in schemas.items():
        for each in flags_of(schema):
            default = "" if each.field.is_required() else f"={each.field.default!r}"
            pairs.add((f"{flag(each.key)}{default}", owner))
            pairs |= {(f"{flag(each.key)} takes {choice}", owner) for choice in _choices(each.field.annotation)}
        if schema.positional:
            pairs.add((f"{flag(schema.positional)} may be the first word", owner))
    for name in packtrain.__all__:
        pairs.add((name, "packtrain"))
        if name not in ("Example", "UsageError"):
            pairs |= _arguments(name, getattr(packtrain, name))
        for method in METHODS.get(name, ()):
            pairs.add((f".{method}", name))
            pairs |= _arguments(f"{name}.{method}", getattr(getattr(packtrain, name), method))
    fields = (field for field in dataclasses.fields(Completion) if field.name not in INTERNAL_FIELDS)
    return pairs | {(f".{field.name}", "Completion") for field in fields}


def recorded():
    lines = (line.rpartition(": ") for line in RECORD.read_text().splitlines())
    return {(promise, owner) for promise, _, owners in lines for owner in owners.split()}


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def _arguments(owner, function):
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name not in INTERNAL_ARGUMENTS
    ]
    return {(_argument(place, each), owner) for place, each in enumerate(parameters, 1)}


def _argument(place, parameter):
    is_plain = isinstance(parameter.default, str | int | float | None)
    text = str(
        parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else parameter.empty)
    )
    return f"argument {place} is {text}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else f"argument {text}"


if __name__ == "__main__":
    owners = defaultdict(list)
    for promise, owner in sorted(current() | recorded()):
        owners[promise].append(owner)
    RECORD.write_text("".join(f"{promise}: {' '.join(some)}\n" for promise, some in owners.items()))
