"""OpenAI's Responses API: `input` and `output` list items, of which several make one turn."""

from typing import Any

from packtrain.data.formats.calls import read_call, read_result
from packtrain.data.formats.fields import Fields, decoded, keys_of, role_in
from packtrain.data.formats.parts import Message, Part, read_texts
from packtrain.data.formats.unknown import refuse_set
from packtrain.errors import quoted


def is_item(value: object) -> bool:
    """Whether an object is one of the items that have no role."""
    keys = keys_of(value)
    kind = keys.get("type")
    if kind == "reasoning":
        return any(name in keys for name in ("summary", "content", "encrypted_content", "id"))
    if kind in ("function_call", "function_call_output", "item_reference"):
        return True
    return isinstance(kind, str) and kind.endswith(("_call", "_call_output")) and ("call_id" in keys or "id" in keys)


def read_message(item: Fields) -> Message | None:
    if "type" not in item or not is_item(item.written):
        return None
    item.skip("role")
    match kind := item.text("type"):
        case "function_call":
            return Message("call", [read_call(item)])
        case "function_call_output":
            return Message("tool", [read_result(item, "output")])
        case "reasoning":
            summary = read_texts(item, "summary", "\n\n")
            reasoning = read_texts(item, "content", "\n\n") or summary
            return Message("assistant", [Part("reasoning", reasoning)], is_unfinished=True)
    raise item.error("type", f"is {quoted(kind)}, and only messages, reasoning and function calls can be read")


def owns(row: Fields) -> bool:
    if "input" not in row or row.all_set(("instruction", "messages")) or not row.is_set("input"):
        return False
    return row.is_set("instructions") or _has_own_items(row.get("input")) or _has_own_items(row.get("output"))


def convert(row: Fields) -> dict[str, Any]:
    if "input" not in row or not row.is_set("input"):
        return {}
    refuse_set(row, ("previous_response_id",), "The turns before this row are not in it")
    columns: dict[str, Any] = {}
    if row.is_set("instructions") and not row.is_set("system"):
        columns |= {"instructions": None, "system": row.get("instructions")}
    if settings := keys_of(decoded(row.get("text"))):
        columns |= {"text": None, "response_format": settings.get("format")}
    if effort := keys_of(decoded(row.get("reasoning"))).get("effort"):
        columns |= {"reasoning": None, "reasoning_effort": effort}
    items = decoded(row.get("input"))
    if not row.has_column("output") and isinstance(items, list) and (_has_own_items(items) or role_in(items[0])):
        columns |= {"input": None, "messages": list(row.objects("input"))}  # the whole chat
    elif isinstance(row.get("output"), str) and _has_own_items(row.get("output")):
        columns["output"] = list(row.objects("output"))
    return columns


def _has_own_items(value: object) -> bool:
    items = decoded(value)
    return isinstance(items, list) and any(map(_is_own, items))


def _is_own(item: object) -> bool:
    keys = keys_of(item)
    content = keys.get("content")
    first = keys_of(content[0]) if isinstance(content, list) and content else {}
    is_message = keys.get("type") == "message" or first.get("type") in ("input_text", "output_text")
    return is_item(item) or (is_message and role_in(item) is not None)
