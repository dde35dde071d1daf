"""A model's default system prompt and template variables, from `--system` and `--chat-template-kwargs`.

A model needs at inference the prompt that it was trained after. The chat template is the one thing that transformers,
vLLM, SGLang and llama.cpp all read, so the defaults are stored as a few lines of Jinja at its top.

packtrain reads those lines back, and applies them to a chat as if the row had stated them. So they get a row's checks,
and the template is probed without a system prompt whose words could be taken for its own.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from packtrain.data.formats.documents import Chat, Turn

_OPENING = "{#- This model's defaults, which a chat's own system prompt and variables replace. #}\n"
_CLOSING = "{#- The end of the defaults. #}\n"
_SYSTEM_NAME = "model_default_system"
_VARIABLE = "{%- if NAME is not defined %}{% set NAME = VALUE %}{% endif %}\n"
# Some templates take only text as content, and some only a list of parts.
_ADD_SYSTEM = """\
{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}
    {%- if messages[0]['content'] is not string %}
        {%- set NAME = [{'type': 'text', 'text': NAME}] %}
    {%- endif %}
    {%- set messages = [{'role': 'system', 'content': NAME}] + messages %}
{%- endif %}
""".replace("NAME", _SYSTEM_NAME)
_ASSIGNMENT = re.compile(r"^\{%- if (\w+) is not defined %\}\{% set \1 = (.*) %\}\{% endif %\}$", re.MULTILINE)


class ChatDefaults(NamedTuple):
    system: str = ""
    variables: Mapping[str, Any] = {}

    def applied_to(self, chat: Chat) -> Chat:
        if self.system and chat.turns and chat.turns[0].role != "system":
            chat = chat._replace(turns=(Turn("system", self.system), *chat.turns))
        return chat._replace(variables={**self.variables, **(chat.variables or {})}) if self.variables else chat

    @property
    def header(self) -> str:
        """The Jinja that does what `applied_to` does, and writes nothing."""
        values = {**self.variables, **({_SYSTEM_NAME: self.system} if self.system else {})}
        start, end = _VARIABLE.split("VALUE")
        lines = [start.replace("NAME", name) + _literal(values[name]) + end for name in sorted(values)]
        return "".join([_OPENING, *lines, _ADD_SYSTEM if self.system else "", _CLOSING]) if values else ""


def split_defaults(source: str) -> tuple[ChatDefaults, str]:
    """A template's defaults, and the rest of it. A header that was edited beyond its values stays in the rest."""
    if not source.startswith(_OPENING):
        return ChatDefaults(), source
    try:
        values = {name: ast.literal_eval(text) for name, text in _ASSIGNMENT.findall(source.partition(_CLOSING)[0])}
        defaults = ChatDefaults(str(values.pop(_SYSTEM_NAME, "")), values)
        header = defaults.header
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ChatDefaults(), source
    return (defaults, source.removeprefix(header)) if source.startswith(header) else (ChatDefaults(), source)


def _literal(value: object) -> str:
    """Spells a JSON value so that Jinja and Python both read it."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
