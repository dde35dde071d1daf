"""Turns and tools, in OpenAI's spelling or ShareGPT's."""

from collections.abc import Iterable, Iterator
from typing import Any

from packtrain.data.shapes.documents import Call, Turn
from packtrain.data.shapes.fields import Fields, decoded

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
MEDIA = ("images", "image", "videos", "video", "audios", "audio")


def read_turns(fields: Fields, column: str) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    for turn in map(_turn, fields.objects(column)):
        if turn.role != "call":
            turns.append(turn)
        elif turns and turns[-1].role == "assistant" and turns[-1].trained == turn.trained:
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)  # ShareGPT splits such a turn
        else:
            turns.append(turn._replace(role="assistant"))
    return tuple(turns)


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


def is_wanted(fields: Fields) -> bool:
    """Whether a row or a turn is one to learn from. There are no partial weights."""
    return False not in (fields.flag("weight"), fields.flag("train"))


def refuse_unread(fields: Fields, names: Iterable[str], remedy: str) -> None:
    """For fields without which the row would say something else."""
    for name in names:
        if name in fields and fields.is_set(name):
            raise fields.error(name, "is set, and would be left out", remedy.format(name))


def _turn(fields: Fields) -> Turn:
    refuse_unread(fields, (*MEDIA, "tools"), "packtrain trains on text, with a row's tools in its 'tools' column")
    role_field = fields.first_of("role", "from")
    role = _ROLES.get(fields.text(role_field).strip().lower())
    if role is None:
        raise fields.error(role_field, f"is {fields.get(role_field)!r:.40}", "Use system, user, assistant or tool")
    name = fields.first_text("name") or None
    if role == "tool":
        return Turn(role, _result(fields), name=name, call_id=fields.first_text("tool_call_id") or None)
    if role in ("system", "user"):
        refuse_unread(fields, ("tool_calls", "function_call"), "Only an assistant's turn can call a tool")
        return Turn(role, _content(fields)[0], name=name)

    wanted = is_wanted(fields)
    if role == "call":
        return Turn(
            role, "", wanted, None, tuple(_calls(fields, fields.first_of("value", "content"))), rejected=not wanted
        )
    calls = tuple(
        call for column in ("tool_calls", "function_call") if column in fields for call in _calls(fields, column)
    )
    has_content = "content" in fields or "value" in fields or not calls
    content, thoughts = _content(fields) if has_content else ("", "")
    reasoning = thoughts or fields.first_text("reasoning_content", "reasoning", "thinking") or None
    return Turn(role, content, wanted, reasoning, calls, name, rejected=not wanted)


def _content(fields: Fields) -> tuple[str, str]:
    """The words, and the reasoning among their parts."""
    column = fields.first_of("content", "value")
    if not isinstance(fields.get(column), list):
        return fields.text(column), ""
    words, thoughts = [], []
    for part in fields.objects(column):
        if (kind := part.text("type")) in ("", "text", "input_text", "output_text"):
            words.append(part.text(part.first_of("text")))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(part.text(part.first_of(kind, "text")))
        else:
            raise part.error("type", f"is {kind!r:.40}, and only text and reasoning parts can be read")
    return "".join(words), "".join(thoughts)


def _result(fields: Fields) -> str:
    value = fields.get(column := fields.first_of("content", "value"))
    are_parts = isinstance(value, list) and value and all(isinstance(each, dict) and "type" in each for each in value)
    if are_parts and any("text" in each or str(each["type"]).startswith("image") for each in value):
        return _content(fields)[0]
    return fields.json_text(column, value) if isinstance(value, dict | list | bool) else fields.text(column)


def _calls(fields: Fields, column: str) -> Iterator[Call]:
    for call in fields.objects(column):
        function = call.inner("function") if isinstance(decoded(call.get("function")), dict) else call
        given = next((name for name in ("arguments", "parameters", "args") if function.is_set(name)), None)
        arguments = function.json_object(given, function.get(given)) if given else {}
        yield Call(function.text(function.first_of("name")), arguments, call.first_text("id") or None)
