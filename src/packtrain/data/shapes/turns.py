"""Turns and tools, in OpenAI's spelling or ShareGPT's."""

from collections.abc import Iterable
from typing import Any

from packtrain.data.rows import column_key
from packtrain.data.shapes.documents import Call, Turn
from packtrain.data.shapes.fields import Fields, decoded
from packtrain.data.shapes.names import MEDIA, WEIGHTS
from packtrain.errors import quoted

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_ROLE_FIELDS, _CONTENT_FIELDS = ("role", "from", "speaker"), ("content", "value", "text", "refusal")
_CALL_FIELDS = ("tool_calls", "function_call")


def holds_turns(value: object) -> bool:
    if isinstance(value, str) and not any(name in value[:4096].lower() for name in _ROLE_FIELDS):
        return False
    value = decoded(value)
    first = decoded(value[0]) if isinstance(value, list | tuple) and value else value
    keys = {column_key(key): each for key, each in first.items()} if isinstance(first, dict) else {}
    has_role = any(str(keys.get(name)).strip().lower() in _ROLES for name in _ROLE_FIELDS)
    return has_role and any(name in keys for name in _CONTENT_FIELDS + _CALL_FIELDS)


def read_turns(fields: Fields, column: str) -> tuple[Turn, ...]:
    items = fields.items(column)
    if len(items) > 1 and all(isinstance(each, str) and not holds_turns(each) for each in items):  # they take turns
        spoken = Fields(dict(enumerate(items)), fields.place, f"{column} ")
        return tuple(Turn(("user", "assistant")[at % 2], spoken.text(str(at)), at % 2 == 1) for at in range(len(items)))
    turns: list[Turn] = []
    for index, value in enumerate(items):
        inner = Fields(value, fields.place, f"{fields.path}{column}[{index}].")
        turn = _turn(inner)
        if not inner.is_all_read:
            _report_unread(inner, turn, fields, column)
        if turn.role != "call":
            turns.append(turn)
        elif turns and turns[-1].role == "assistant" and turns[-1].trained == turn.trained:
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)  # ShareGPT splits such a turn
        else:
            turns.append(turn._replace(role="assistant"))
    return tuple(turns)


def _report_unread(inner: Fields, turn: Turn, row: Fields, column: str) -> None:
    unread = [name for name in map(column_key, inner.unread) if inner.is_set(name)]
    row.unread_within.update(f"{column}[].{name}" for name in unread)
    if turn.trained and turn.is_empty:
        holding = (name for name in unread if name != "id" and isinstance(inner.get(name), str | list | dict))
        refuse_unread(inner, holding, "The turn would be an empty answer; move it to content or tool_calls")


def read_tools(fields: Fields) -> tuple[dict[str, Any], ...]:
    """Each as OpenAI writes it, which is what templates expect."""
    tools = []
    for column in ("tools", "functions"):
        for index, value in enumerate(fields.items(column) if column in fields else ()):
            tool = fields.json_object(f"{column}[{index}]", value)
            function = fields.json_object(f"{column}[{index}].function", tool.get("function", tool))
            if not isinstance(function.get("name"), str):
                raise fields.error(f"{column}[{index}]", "has no name")
            if "function" not in tool:
                function = {key: each for key, each in function.items() if key != "type"}
            tools.append({"type": "function", "function": function})
    return tuple(tools)


def refuse_unread(fields: Fields, names: Iterable[str], remedy: str) -> None:
    """For fields without which the row would say something else."""
    for name in names:
        if name in fields and fields.is_set(name):
            raise fields.error(name, "is set, and would be left out", remedy.replace("{}", name))


def _turn(fields: Fields) -> Turn:
    refuse_unread(fields, (*MEDIA, "tools"), "packtrain trains on text, with a row's tools in its 'tools' column")
    role_field = fields.first_of(*_ROLE_FIELDS)
    role = _ROLES.get(fields.text(role_field).strip().lower())
    if role is None:
        raise fields.error(role_field, f"is {quoted(fields.get(role_field))}", "Use system, user, assistant or tool")
    name = fields.first_text("name") or None
    if role == "tool":
        return Turn(role, _result(fields), name=name, call_id=fields.first_text("tool_call_id") or None)
    if role in ("system", "user"):
        refuse_unread(fields, _CALL_FIELDS, "Only an assistant's turn can call a tool")
        return Turn(role, _content(fields)[0], name=name)

    wanted = False not in map(fields.flag, WEIGHTS)  # there are no partial weights
    if role == "call":
        return Turn(role, "", wanted, None, read_calls(fields, fields.first_of(*_CONTENT_FIELDS)), rejected=not wanted)
    calls = tuple(call for column in _CALL_FIELDS if column in fields for call in read_calls(fields, column))
    content, thoughts = _content(fields) if not calls or any(name in fields for name in _CONTENT_FIELDS) else ("", "")
    reasoning = thoughts or fields.first_text("reasoning_content", "reasoning", "thinking") or None
    return Turn(role, content, wanted, reasoning, calls, name, rejected=not wanted)


def _content(fields: Fields) -> tuple[str, str]:
    """The words, and the reasoning among their parts."""
    column = fields.first_of(*_CONTENT_FIELDS)
    if not isinstance(fields.get(column), list):
        return fields.text(column), ""
    words, thoughts = [], []
    for part in fields.objects(column):
        if (kind := part.text("type")) in ("", "text", "input_text", "output_text"):
            words.append(part.text(part.first_of("text")))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(part.text(part.first_of(kind, "text")))
        else:
            raise part.error("type", f"is {quoted(kind)}, and only text and reasoning parts can be read")
    return "".join(words), "".join(thoughts)


def _result(fields: Fields) -> str:
    value = fields.get(column := fields.first_of(*_CONTENT_FIELDS))
    are_parts = isinstance(value, list) and value and all(isinstance(each, dict) and "type" in each for each in value)
    if are_parts and any("text" in each or str(each["type"]).startswith("image") for each in value):
        return _content(fields)[0]
    return fields.json_text(column, value) if isinstance(value, dict | list | bool) else fields.text(column)


def read_calls(fields: Fields, column: str) -> tuple[Call, ...]:
    return tuple(map(_call, fields.objects(column)))


def _call(fields: Fields) -> Call:
    function = fields.inner("function") if isinstance(decoded(fields.get("function")), dict) else fields
    given = next((name for name in ("arguments", "parameters", "args") if function.is_set(name)), None)
    arguments = function.json_object(given, function.get(given)) if given else {}
    return Call(function.text(function.first_of("name")), arguments, fields.first_text("id") or None)
