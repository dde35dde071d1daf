"""A row's tools in OpenAI's form, with their parameters as JSON Schema, which is what chat templates expect."""

import re
from collections.abc import Iterator
from typing import Any

from packtrain.data.formats.fields import Fields, decoded, keys_of, without_nulls
from packtrain.data.formats.names import TOOLS
from packtrain.data.formats.unknown import is_bookkeeping, refuse_unknown
from packtrain.data.rows import RowError, column_key
from packtrain.errors import quoted

Tool = dict[str, Any]

_GROUPS = ("function_declarations", "functiondeclarations", "tools")  # Gemini's; Bedrock's and MCP's
_WRAPPERS = ("function", "toolspec", "tool_spec")
_SCHEMAS = (
    *("parameters", "input_schema", "inputschema", "parameters_json_schema", "parametersjsonschema"),
    *("parameter_definitions", "args_schema", "schema", "arguments", "args", "params", "inputs"),
)
# These go to the template as they are written.
_PASSED_ON = (
    *("description", "strict", "required", "optional", "examples", "input_examples", "return", "returns", "results"),
    *("response", "responses", "output", "outputs", "output_type", "output_schema", "outputschema"),
    *("response_json_schema", "responsejsonschema"),
)
_FOR_CLIENTS = ("type", "title", "icons", "tags", "category", "version", "execution", "defer_loading")
_CHOICES = ("toolchoice", "tool_choice", "functioncallingconfig", "function_calling_config")

_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}
_OPTIONAL = re.compile(r",\s*(optional|default)\b", re.IGNORECASE)
_GENERIC = re.compile(r"(\w+)\[(.*)\]")


def read_tools(row: Fields) -> tuple[Tool, ...]:
    entries = (entry for column in row.all_set(TOOLS) for entry in _entries(row, column))
    return tuple(tool for entry in entries for tool in _tools_in(entry))


def refuse_forced_choice(fields: Fields) -> None:
    """Refuses a forced or forbidden call. No template writes that, so it would be learnt as a free choice."""
    if not fields.scope.reads_masks:
        return
    for name in fields.all_set((*_CHOICES, "function_call")):
        choice = without_nulls(fields.json_object(name, {"choice": decoded(fields.get(name))}))["choice"]
        if isinstance(choice, dict):
            keys = keys_of(choice)
            choice = keys.get("mode") or keys.get("type") or next(iter(keys), "auto")
        has_no_choice = str(choice).lower() == "none" and not fields.path and not fields.all_set(TOOLS)
        if str(choice).lower() not in ("auto", "validated") and not has_no_choice:
            raise fields.error(
                fields.spelling(name),
                f"is {quoted(fields.get(name))}, which a chat template cannot write",
                f"Add {fields.ignoring(name)} to train the answers as if the model had chosen freely",
            )


def _entries(holder: Fields, column: str) -> Iterator[Fields]:
    for index, value in enumerate(holder.items(column)):
        name = column if "config" in column else f"{column}[{index}]"
        yield holder.child(name, holder.json_object(name, value))


def _tools_in(entry: Fields) -> list[Tool]:
    if "name" in entry and not entry.all_set(_WRAPPERS):
        return [_tool(entry, is_wrapped=False)]
    tools = []
    if wrapper := entry.one_of(*_WRAPPERS):
        value = entry.get(wrapper)
        function = entry.child(wrapper, value if isinstance(value, dict) else entry.json_object(wrapper, value))
        tools.append(_tool(function, is_wrapped=True))
        entry.skip("strict", *_FOR_CLIENTS)
        for name, beside in keys_of(entry.unread).items():
            if beside == tools[0]["function"].get(name):
                entry.skip(name)
    elif group := entry.one_of(*_GROUPS):
        tools = [tool for each in _entries(entry, group) for tool in _tools_in(each)]
    refuse_forced_choice(entry)
    entry.skip(*_CHOICES)
    if not wrapper:
        _refuse_nameless(entry)
    refuse_unknown(entry)
    return tools


def _refuse_nameless(entry: Fields) -> None:
    """Refuses what is left of an entry that is no function, such as {"googleSearch": {}}."""
    left = {key: value for key, value in entry.unread.items() if value is not None and not is_bookkeeping(key, value)}
    if not left:
        return
    kind = keys_of(left).get("type", "function")
    if kind != "function":
        raise _built_in(entry, kind)
    for key, value in left.items():
        if isinstance(value, dict) and column_key(key) not in _SCHEMAS:
            raise _built_in(entry, key)
    raise entry.refusal("has no name")


def _built_in(entry: Fields, name: object) -> RowError:
    problem = f"is the built-in tool {quoted(name)}, which has no schema to show the model"
    return entry.refusal(problem, "Declare it as a function with parameters, or remove it")


def _tool(function: Fields, *, is_wrapped: bool) -> Tool:
    """Converts a function to OpenAI's form. One in that form keeps its keys' order, since templates write it."""
    if not isinstance(function.get("name"), str):
        raise function.refusal("has no name")
    spelling = function.one_of(*_SCHEMAS) or next((name for name in _SCHEMAS if name in function), None)
    kind = function.get("type", "function")
    if spelling is None and kind != "function" and not is_wrapped:
        raise _built_in(function, kind)
    function.skip(*_PASSED_ON, *_FOR_CLIENTS)
    refuse_unknown(function)

    written = {key: value for key, value in function.written.items() if is_wrapped or key != "type"}
    schema = _schema(function, spelling) if spelling else None
    if spelling in (None, "parameters") and "name" in written and not _is_padded(schema):
        if spelling and function.is_set(spelling):
            written[function.spelling(spelling)] = schema
        return {"type": "function", "function": written}
    passed_on = {key: value for key, value in written.items() if column_key(key) in _PASSED_ON[1:]}
    standard = {"name": function.get("name"), "description": function.get("description"), "parameters": schema}
    standard = {key: value for key, value in (standard | passed_on).items() if value is not None}
    return {"type": "function", "function": without_nulls(standard) if _is_padded(schema) else standard}


def _schema(function: Fields, name: str) -> dict[str, Any]:
    if not function.is_set(name):
        return {}
    given = decoded(function.get(name))
    if isinstance(given, dict) and isinstance(given.get("json"), str) and len(given) == 1:
        given = decoded(given["json"])
    if given is not function.get(name):
        function.json_text(name, given)  # checks what the text held
    schema = _json_schema(given) if isinstance(given, dict | list) else None
    if schema is None:
        raise function.error(name, f"must be a JSON schema or a map of parameters, not {quoted(given)}")
    return schema


def _json_schema(parameters: dict[str, Any] | list[Any]) -> dict[str, Any] | None:
    """Converts parameters to JSON Schema, or gives None if their form is unknown. A schema stays as it is."""
    if isinstance(parameters, list):
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in parameters):
            return None
        return _of_map({each["name"]: _without(each, "name") for each in without_nulls(parameters)})
    given = {key: value for key, value in parameters.items() if value is not None}
    if list(given) == ["json"] and isinstance(given["json"], dict) and _is_schema(given["json"]):  # Bedrock's
        return _json_schema(given["json"])
    if not given or _is_schema(given):
        schema: dict[str, Any] = _with_lower_case_types(parameters)
        return schema
    if all(isinstance(each, dict | str) for each in given.values()):
        return _of_map(without_nulls(given))
    return None


def _is_padded(schema: object) -> bool:
    """Whether a schema has null properties, as Arrow gives it for the parameters of all other tools."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return isinstance(properties, dict) and None in properties.values()


def _is_schema(given: dict[str, Any]) -> bool:
    """Tells a schema from a map of parameters, which may have one called `type` or `properties`."""
    kind = given.get("type")
    if isinstance(kind, list) or (isinstance(kind, str) and kind.lower() in ("object", "dict")):
        return True
    properties = given.get("properties")
    if isinstance(properties, dict) and all(isinstance(each, dict | None) for each in properties.values()):
        return True
    if isinstance(given.get("required"), list) or isinstance(given.get("additionalProperties"), bool):
        return all(not isinstance(each, dict) for each in given.values())
    return any(key in given for key in ("$ref", "$schema", "anyOf", "oneOf", "allOf")) or (
        isinstance(kind, str) and kind.lower() in _TYPES and set(given) <= {"type", "description", "items", "enum"}
    )


def _with_lower_case_types(schema: Any) -> Any:
    """Lowers Gemini's OBJECT and STRING. Only subschemas are visited, so defaults stay as they are."""
    if isinstance(schema, list):
        return [_with_lower_case_types(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    lowered = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str) and value.isupper() and value.lower() in _TYPES:
            lowered[key] = value.lower()
        elif key in ("properties", "$defs", "defs") and isinstance(value, dict):
            lowered[key] = {name: _with_lower_case_types(each) for name, each in value.items()}
        elif key in ("items", "anyOf", "any_of", "oneOf", "allOf", "additionalProperties"):
            lowered[key] = _with_lower_case_types(value)
    return lowered


def _of_map(parameters: dict[str, Any]) -> dict[str, Any]:
    """Converts a map of names to descriptions with Python's types, as xLAM and Cohere write them."""
    properties = {}
    required = []
    for name, given in parameters.items():
        if isinstance(given, str):
            given = {"type" if _typed(given)["type"] in _TYPES else "description": given}
        written = given.get("type")
        is_optional = "default" in given or given.get("nullable") is True
        entry = dict(given)
        if isinstance(written, str):
            is_optional = is_optional or bool(_OPTIONAL.search(written)) or written.startswith("Optional[")
            entry = _typed(written) | _without(given, "type")
        if isinstance(entry.get("required"), bool):
            is_optional = not entry.pop("required")
        properties[name] = entry
        if not is_optional:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _typed(written: str, depth: int = 0) -> dict[str, Any]:
    """The schema for a type such as `List[int], optional`. One that JSON has no name for stays as it is written."""
    written = _OPTIONAL.split(written)[0].strip()
    generic = _GENERIC.fullmatch(written)
    if generic and depth < 8 and generic[1] == "Optional":
        return _typed(generic[2], depth + 1)
    kind = _TYPES.get((generic[1] if generic else written).lower(), written)
    if generic and depth < 8 and kind == "array":
        items = _typed(generic[2], depth + 1)
        if items["type"] in _TYPES:
            return {"type": kind, "items": items}
    return {"type": kind}


def _without(given: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key != name}
