"""Gemini and Vertex AI: `contents` with `parts`, in camelCase or snake_case, and Vertex's scored `completions`."""

from typing import Any

from packtrain.data.formats.calls import read_call, read_result
from packtrain.data.formats.fields import Fields, decoded, keys_of
from packtrain.data.formats.parts import Part
from packtrain.data.formats.unknown import refuse_unknown


def read_part(part: Fields) -> list[Part] | None:
    is_thought = part.flag("thought")
    if part.one_of("functioncall", "function_call"):
        return [read_call(part)]
    if name := part.one_of("functionresponse", "function_response"):
        response = part.inner(name)
        result = read_result(response, "response", outer=part)
        result = result._replace(call_id=response.first_text("id") or None)
        refuse_unknown(response)
        return [result]
    return [Part("reasoning", part.text("text"))] if is_thought else None


def owns(row: Fields) -> bool:
    contents = decoded(row.get("contents"))
    first = contents[0] if isinstance(contents, list) and contents else contents
    return "parts" in keys_of(first)


def convert(row: Fields) -> dict[str, Any]:
    if "contents" not in row:
        return {}
    columns: dict[str, Any] = {
        "contents": None,
        "messages": [_with_role(each, "user") for each in row.objects("contents")],
    }
    if "completions" in row and row.is_set("completions"):
        columns |= {"completions": None, **_pair(row)}
    return columns


def _with_role(content: Fields, role: str) -> Fields:
    """Fills in the role, which Gemini's API lets a content leave out."""
    if content.is_set("role"):
        return content
    return Fields({**content.unread, "role": role}, content.place, content.path, content.scope)


def _pair(row: Fields) -> dict[str, list[Fields]]:
    completions = list(row.objects("completions"))
    sides = {}
    for each in completions:
        side = "chosen" if each.flag(each.first_of("score")) else "rejected"
        sides[side] = [_with_role(each.inner(each.first_of("completion")), "model")]
        refuse_unknown(each)
    if len(completions) != 2 or len(sides) != 2:
        raise row.error("completions", "must be two, one with a score of 1 and one with 0")
    return sides
