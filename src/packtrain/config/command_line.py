"""Writes options as a command that a user can paste. Imports no torch."""

import json
import os
import shlex
from collections.abc import Mapping
from typing import Any

from packtrain.config.base import TABLE_OPTIONS, flag
from packtrain.credentials import redacted


def command_line(method: str, options: Mapping[str, Any]) -> str:
    return f"packtrain {method} {flags_for(options)}"


def flags_for(options: Mapping[str, Any]) -> str:
    words = []
    for key, value in options.items():
        if isinstance(value, dict) and key == "columns":
            value = [f"{target}={path}" for target, path in value.items()]
        elif isinstance(value, dict):
            value = json.dumps(value, ensure_ascii=False)
        values = value if isinstance(value, list | tuple) else [value]
        texts = [redacted(str(each).lower() if each is False else str(each)) for each in values if each is not True]
        if any(text.startswith("-") for text in texts):  # it would be taken for a flag
            words += [f"{flag(key)}={text}" for text in texts]
        elif values:
            words += [flag(key), *texts]
    return " ".join(map(shell_word, words))


def shell_word(word: str) -> str:
    """Quotes a word for a POSIX shell. `printf` spells out what a terminal would not show as it is, such as a tab."""
    body = word.rstrip("\n")  # the shell strips these from printf's output
    if body.isprintable():
        return shlex.quote(word)
    spelt = "".join(each if each.isprintable() and each not in "\\'\"!" else _in_octal(each) for each in body)
    ending = shlex.quote(word[len(body) :]) if body != word else ""
    return f"\"$(printf %b '{spelt}')\"{ending}"


def _in_octal(character: str) -> str:
    return "".join(f"\\0{byte:03o}" for byte in os.fsencode(character))


def fits_a_command(key: str, value: object) -> bool:
    """Whether a flag can give this value. Rows and functions can be given only in Python."""
    if key in TABLE_OPTIONS:
        return value is not None
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, str | int | float | os.PathLike) for each in values)
