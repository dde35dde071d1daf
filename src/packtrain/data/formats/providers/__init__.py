"""Providers' and other trainers' formats. Each module recognises its format by that format's own keys.

A module converts at the levels where its format differs from OpenAI's chat messages:

- `read_part(part)` gives the parts that one entry of a message's content stands for, or None if it is not its own.
- `read_message(message)` gives one entry of a chat's list, or None if it is not its own.
- `owns(row)` says whether a file's rows are its own, and `convert(row)` gives the standard columns that replace the
  row's. A column of None is removed. Turns are handed on as `Fields`, so that errors name them as the file does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from packtrain.data.formats.fields import Fields
from packtrain.data.formats.providers import anthropic, bedrock, gemini, oasst, responses, swift


class Provider(NamedTuple):
    owns: Callable[[Fields], bool]
    convert: Callable[[Fields], dict[str, Any]]


PART_READERS = (anthropic.read_part, bedrock.read_part, gemini.read_part)
PROVIDERS = tuple(Provider(each.owns, each.convert) for each in (gemini, bedrock, responses, swift, oasst))
