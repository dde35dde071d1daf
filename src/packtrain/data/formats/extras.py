"""The columns beside a chat that change what is learnt. Each is either used or refused by name."""

from collections.abc import Mapping
from typing import Any

from packtrain.data.formats import names
from packtrain.data.formats.calls import without_padded_arguments
from packtrain.data.formats.documents import Chat, Turn
from packtrain.data.formats.fields import Fields, as_flag, columns_flag, decoded, keys_of
from packtrain.data.formats.masks import ROW_MASKS, refuse_row_masks
from packtrain.data.formats.tools import Tool, read_tools, refuse_forced_choice
from packtrain.data.formats.unknown import refuse_set
from packtrain.data.rows import RowError

_REFUSABLE = (*names.LIKE_TOOLS, *names.OUTSIDE_THEIR_TURNS, *names.REQUEST, "instructions")
_EXTRAS = frozenset((*_REFUSABLE, *names.TOOLS, *names.VARIABLES, *ROW_MASKS))
_REASONING = (*names.REASONING, *names.LIKE_REASONING)
_SETTINGS = ("on", "off", "none", "minimal", "low", "medium", "high", "enabled", "disabled")


def chats_of(sides: list[tuple[Turn, ...]], rows: list[Fields]) -> list[Chat]:
    """Adds tools and template variables to each side. `rows` is the row, then its objects that wrap a chat."""
    if len(rows) == 1 and rows[0].has_none(_EXTRAS):
        return [Chat(turns) for turns in sides]
    tools: tuple[Tool, ...] = ()
    variables = None
    for row in rows:
        found = read_tools(row)
        if found and tools and found != tools:
            raise row.error("tools", "differs from the tools elsewhere in the row", "Keep one list of tools")
        tools = found or tools
        variables = _template_variables(row) or variables
        _refuse_unusable(row, sides[0])
        if row.scope.reads_masks:
            refuse_row_masks(row)
    for wrapper in rows[1:]:
        wrapper.scope.unread.update(wrapper.address(str(key)) for key in wrapper.unread)
    return [Chat(without_padded_arguments(turns, tools), tools, variables) for turns in sides]


def _template_variables(row: Fields) -> Mapping[str, Any] | None:
    """`chat_template_kwargs`, and the thinking switches that datasets keep in columns of their own."""
    variables: dict[str, Any] = {}
    if (enable_thinking := row.flag("enable_thinking")) is not None:
        variables["enable_thinking"] = enable_thinking
    if row.is_set("reasoning_effort"):
        variables["reasoning_effort"] = row.text("reasoning_effort")
    if row.is_set("chat_template_kwargs"):
        variables |= row.json_object("chat_template_kwargs", row.get("chat_template_kwargs"))
    return variables or None


def _refuse_unusable(row: Fields, turns: tuple[Turn, ...]) -> None:
    """Refuses the parts of a request that no chat template is given."""
    if row.has_none(_REFUSABLE):
        return
    if not row.all_set(names.TOOLS):
        for name in row.all_set(names.LIKE_TOOLS):
            raise _unclear(row, name, "may hold the chat's tools", f"tools={name}")
    if row.all_set(("instructions",)) and isinstance(instructions := row.get("instructions"), str):
        has_its_own = any(turn.role == "system" or instructions.strip() in turn.content for turn in turns)
        if not has_its_own:
            raise _unclear(row, "instructions", "may be the system prompt", "system=instructions")
    documents = decoded(row.get("documents")) if "documents" in row else None
    text = keys_of(documents[0]).get("text") if isinstance(documents, list) and documents else None
    if isinstance(text, str) and not any(text.strip() in turn.content for turn in turns):
        refuse_set(row, ("documents",), "Put the documents' text into a turn")
    if not row.scope.reads_masks:  # the rest cannot change a prompt
        return
    refuse_set(row, names.OUTSIDE_THEIR_TURNS, "Put it into the turns that it belongs to")
    refuse_forced_choice(row)
    if "response_format" in row and keys_of(decoded(row.get("response_format"))).get("type", "text") != "text":
        refuse_set(row, ("response_format",), "Ask for that format in a turn")


def reasoning_column(row: Fields, answer: Turn) -> str | None:
    """The column beside an answer that seems to hold its reasoning, if the answer has none of its own."""
    if row.has_none(_REASONING) or answer.role != "assistant" or answer.reasoning or "</think>" in answer.content:
        return None
    unread = keys_of(row.unread)
    for name in _REASONING:
        text = unread[name].strip() if isinstance(unread.get(name), str) else ""
        is_setting = text.lower() in _SETTINGS or as_flag(text) is not None
        if text and not is_setting and not keys_of(decoded(text)) and text not in answer.content:
            return name
    return None


def unclear_reasoning(row: Fields, name: str, *, is_raw: bool) -> RowError:
    as_chats = ("question=prompt",) if is_raw else ()
    return _unclear(row, name, "may be the answer's reasoning", *as_chats, f"reasoning={name}")


def _unclear(row: Fields, name: str, problem: str, *entries: str) -> RowError:
    remedy = f"Add {columns_flag(*entries)} to use it so, or {row.ignoring(name)} to ignore it"
    return row.error(row.spelling(name), problem, remedy)
