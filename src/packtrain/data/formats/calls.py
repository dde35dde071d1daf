"""Tool calls and their results, in their common spellings."""

from collections.abc import Sequence
from typing import Any

from packtrain.data.formats.documents import Call, Turn
from packtrain.data.formats.fields import Fields, decoded, keys_of, without_nulls
from packtrain.data.formats.parts import Part, read_texts
from packtrain.data.formats.unknown import refuse_unknown

CALL_FIELDS = ("tool_calls", "toolcalls", "function_call")
RESULT_FIELDS = ("tool_responses", "tool_response", "tool_results", "tool_outputs", "function_responses")

_WRAPPERS = ("function", "function_call", "functioncall", "tooluse", "tool_use")
_NAMES = ("name", "tool_name", "toolname", "function_name")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input", "arguments_json")
_CALL_IDS = ("tool_call_id", "toolcallid", "call_id", "tool_use_id", "tooluseid")
_RESULTS = ("response", "result", "output", "content")


def read_call(fields: Fields) -> Part:
    """Reads one tool call. The caller refuses what is left unread of `fields`, which may be a whole message."""
    fields.skip("type")
    wrapper = next((name for name in fields.all_set(_WRAPPERS) if isinstance(decoded(fields.get(name)), dict)), None)
    function = fields.inner(wrapper) if wrapper else fields
    name = function.text(function.one_of(*_NAMES) or function.first_of("name", "function", "tool"))
    holder = function if function.all_set(_ARGUMENTS) else fields
    given = holder.one_of(*_ARGUMENTS)
    arguments = holder.json_object(given, _unpadded(holder.get(given), fields)) if given else {}
    call_id = fields.first_text(*_CALL_IDS, "id") or function.first_text(*_CALL_IDS, "id")
    if wrapper:
        for beside in fields.all_set(_ARGUMENTS):
            if holder is function and decoded(fields.get(beside)) != arguments:
                raise fields.error(beside, f"differs from {wrapper}.{given}", "Keep one of them")
        if keys_of(fields.unread).get("name") == name:
            fields.skip("name")
        refuse_unknown(function)
    return Part("call", call=Call(name, arguments, call_id or None))


def read_calls(fields: Fields, column: str) -> list[Part]:
    """The calls in a field, followed by the results that any of them carries."""
    calls = []
    results = []
    for each in fields.objects(column):
        calls.append(part := read_call(each))
        if part.call and (given := each.one_of(*_RESULTS[:3])):
            results.append(Part("result", _result_text(each, given), name=part.call.name, call_id=part.call.id))
        refuse_unknown(each)
    return calls + results


def read_result(fields: Fields, *spellings: str, outer: Fields | None = None) -> Part:
    """A result whose value is under one of `spellings`. `outer` is the part that wraps it, if any."""
    given = fields.one_of(*spellings) or next((name for name in spellings if name in fields), None)
    text = _result_text(fields, given, outer) if given else ""
    return result_of(fields, text)


def result_of(fields: Fields, text: str) -> Part:
    """A tool result with this text. Templates have no flag for a failed call, so its text says "Error"."""
    has_failed = fields.flag("is_error") or fields.flag("iserror") or fields.get("status") == "error"
    if has_failed and "error" not in text.lower():
        text = f"Error: {text}".rstrip()
    call_id = fields.first_text(*_CALL_IDS)
    name = fields.text(fields.one_of(*_NAMES) or "name")
    return Part("result", text, name=name or None, call_id=call_id or None)


def read_inner_results(turn: Fields) -> list[Part]:
    """The results that a turn holds beside its calls, as Gemma's `tool_responses`."""
    column = turn.one_of(*RESULT_FIELDS)
    if column is None:
        return []
    if not isinstance(decoded(turn.get(column)), list | dict):
        return [Part("result", turn.text(column))]
    results = []
    for index, value in enumerate(turn.items(column)):
        name = f"{column}[{index}]"
        if keys_of(value).keys().isdisjoint(_RESULTS):  # the entry is the result itself
            text = turn.json_text(name, value)
            results.append(Part("result", value if isinstance(value, str) else text))
            continue
        entry = turn.child(name, value)
        entry.skip("role", "type")
        result = read_result(entry, *_RESULTS)
        results.append(result._replace(call_id=result.call_id or entry.first_text("id") or None))
        refuse_unknown(entry)
    return results


def are_typed_parts(value: object) -> bool:
    """Whether a tool's result is a list of content parts, rather than JSON that the tool returned."""
    if not isinstance(value, list) or not all(isinstance(each, dict) and "type" in each for each in value):
        return False
    media = ("image", "input_image", "input_file", "input_audio")
    for each in map(keys_of, value):
        kind = str(each.get("type"))
        is_text = "text" in each or (kind == "text" and ("value" in each or "content" in each))
        if is_text or kind.startswith(media) or (kind == "document" and "source" in each):
            return True
    return False


def _result_text(fields: Fields, name: str, outer: Fields | None = None) -> str:
    value = fields.get(name)
    if are_typed_parts(value):
        return read_texts(fields, name)
    if isinstance(value, dict | list | bool):
        return fields.json_text(name, _unpadded(value, outer) if outer else value)
    return fields.text(name)


def _unpadded(value: Any, part: Fields) -> Any:
    """Removes the nulls that Arrow pads objects with. A null `text` in the part shows that it came from Arrow."""
    if "text" in part or not part.has_column("text"):
        return value
    part.json_text("arguments", value)  # checks the depth
    return without_nulls(value)


def without_padded_arguments(turns: tuple[Turn, ...], tools: Sequence[dict[str, Any]]) -> tuple[Turn, ...]:
    """Removes the null arguments that a tool does not declare: Arrow gives each call those of all other calls."""
    if not any(None in call.arguments.values() for turn in turns for call in turn.calls):
        return turns
    declared = {}
    for tool in tools:
        properties = keys_of(tool["function"].get("parameters")).get("properties")
        if isinstance(properties, dict):
            declared[tool["function"]["name"]] = properties

    def cleaned(call: Call) -> Call:
        known = declared.get(call.name, call.arguments)
        kept = {key: value for key, value in call.arguments.items() if value is not None or key in known}
        return call._replace(arguments=kept)

    return tuple(turn._replace(calls=tuple(map(cleaned, turn.calls))) for turn in turns)
