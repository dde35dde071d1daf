"""A column's turns: its entries are read as messages, and the pieces of one answer are joined."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from packtrain.data.formats import calls, names
from packtrain.data.formats.documents import IMAGE_MARK, Turn
from packtrain.data.formats.fields import Fields, decoded, keys_of, role_in
from packtrain.data.formats.images import read_image_part, read_images
from packtrain.data.formats.masks import take_turn_lists, with_mask, with_masks
from packtrain.data.formats.parts import Message, Part, read_text_part, read_texts, turns_of
from packtrain.data.formats.providers import PART_READERS, harmony, responses
from packtrain.data.formats.unknown import refuse_set, refuse_unknown
from packtrain.errors import quoted

_SIGNS_OF_TURNS = (*names.ROLE_FIELDS, *names.WRAPPED, "type")

_CONTENT_FIELDS = ("content", "value", "text", "parts", "refusal")
_REASONING_LISTS = ("thinking_blocks", "reasoning_details")  # LiteLLM's and OpenRouter's copies of the reasoning
_RESULT_PARTS = ("toolresult", "functionresponse", "function_response")


def holds_turns(value: object) -> bool:
    """Whether a value is a turn, a list of turns or an object that wraps such a list, also as text."""
    if isinstance(value, str):
        head = value[:4096].lower()
        if not head.lstrip().startswith(("[", "{", '"')):
            return False
        if len(value) == len(head) and not any(sign in head for sign in _SIGNS_OF_TURNS):
            return False
    value = decoded(value)
    return _starts_with_a_turn(value) or _wrapped_column(value) is not None


def _starts_with_a_turn(value: object) -> bool:
    first = decoded(value[0]) if isinstance(value, list | tuple) and value else value
    if isinstance(first, Fields) or responses.is_item(first):
        return True
    if not isinstance(first, dict) or role_in(first) is None:
        return False
    return not keys_of(dict.fromkeys(first, "")).keys().isdisjoint(_CONTENT_FIELDS + calls.CALL_FIELDS)


def _wrapped_column(value: object) -> str | None:
    keys = keys_of(value)
    return next((name for name in names.WRAPPED if name in keys and _starts_with_a_turn(decoded(keys[name]))), None)


def wrapper_in(fields: Fields, column: str) -> Fields | None:
    """The object in a column such as {"messages": [...], "tools": [...]}, which is a row of its own."""
    value = fields.get(column)
    if isinstance(value, list) or (isinstance(value, str) and not value.lstrip().startswith(("{", '"'))):
        return None
    value = decoded(value)
    return fields.child(column, value) if _wrapped_column(value) else None


def read_turns(fields: Fields, column: str) -> tuple[Turn, ...]:
    if wrapper := wrapper_in(fields, column):
        return with_system(wrapper, _listed_turns(wrapper, _wrapped_column(wrapper.written) or column))
    return _listed_turns(fields, column)


def _listed_turns(fields: Fields, column: str) -> tuple[Turn, ...]:
    items = fields.items(column)
    masks = take_turn_lists(fields, len(items)) if column in names.CHATS and fields.scope.reads_masks else {}
    if len(items) > 1 and all(isinstance(each, str) and not holds_turns(each) for each in items):  # bare strings
        items = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(items)]
    messages = []
    for index, item in enumerate(items):
        entry = fields.child(f"{column}[{index}]", item)
        if index == len(items) - 1 and not fields.scope.keeps_last_answer and role_in(entry.written) == "assistant":
            entry.scope = replace(entry.scope, refuses_unknown=False)
        message = responses.read_message(entry) or harmony.on_its_channel(_spoken(entry), entry)
        is_answer = message.role in ("assistant", "call")
        parts = with_masks(message.parts, entry, is_answer=is_answer)
        refuse_unknown(entry)
        for name, flags in masks.items():
            parts = with_mask(parts, fields, name, trained=flags[index], is_answer=is_answer)
        messages.append((message._replace(parts=parts), entry))
    return tuple(turn for message, entry in _joined(messages) for turn in turns_of(message, entry))


def _joined(messages: list[tuple[Message, Fields]]) -> Iterator[tuple[Message, Fields]]:
    """Joins the messages that are pieces of one answer: its reasoning, its words and its calls."""
    groups: list[list[tuple[Message, Fields]]] = []
    for message, entry in messages:
        if groups and _continues(groups[-1][-1][0], message):
            groups[-1].append((message, entry))
        else:
            groups.append([(message, entry)])
    for group in groups:
        if len(group) == 1 and not _is_only_reasoning(group[0][0].parts):
            yield group[0]
            continue
        parts: list[Part] = []
        latest: dict[str, Part] = {}
        for message, _ in group:
            written = {part.kind: part for part in message.parts if part.text and part.kind != "result"}
            parts += (latest[kind]._replace(text="\n\n") for kind in written if kind in latest)
            parts += message.parts
            latest.update(written.items())
        last, entry = group[-1]
        has_no_answer = _is_only_reasoning(parts) and (last.is_unfinished or not latest)
        if has_no_answer and entry.scope.reads_masks and any(part.trained for part in parts):
            raise entry.refusal("is reasoning, and no answer or call follows it")
        yield group[0][0]._replace(parts=parts), entry


def _continues(before: Message, message: Message) -> bool:
    if not {before.role, message.role} <= {"assistant", "call"}:
        return False
    if before.is_unfinished or _is_only_reasoning(before.parts):
        return True
    if message.role == "call":  # ShareGPT and ms-swift write the calls after the words
        return _is_trained(before) == _is_trained(message)
    return message.is_unfinished and before.role == "call"


def _is_only_reasoning(parts: list[Part]) -> bool:
    return bool(parts) and all(part.kind == "reasoning" for part in parts)


def _is_trained(message: Message) -> bool:
    return not message.parts or any(part.trained for part in message.parts)


def with_system(row: Fields, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """Puts the row's system prompt before the turns."""
    if row.has_none(names.SYSTEMS):
        return turns
    column = row.one_of(*names.SYSTEMS) or row.first_of(*names.SYSTEMS)
    system = _system_text(row, column)
    if not system or not turns:
        return turns
    if turns[0].role != "system":
        return Turn("system", system), *turns
    if turns[0].content != system:
        remedy = f"Keep one of them, or add {row.ignoring(column)} to use the turn"
        raise row.error(row.spelling(column), "differs from the chat's own system turn", remedy)
    return turns


def _system_text(row: Fields, column: str) -> str:
    """Reads a system prompt from text, text parts or a system turn. A cell may hold the last two as JSON."""
    value = decoded(row.get(column))
    if value == []:
        return ""
    first = value[0] if isinstance(value, list) else value
    keys = keys_of(first)
    entries = value if isinstance(value, list) else [value]
    if "parts" in keys or ("content" in keys and all(role_in(each) == "system" for each in entries)):
        spoken = [{**keys, "role": "system"} for each in row.items(column) for keys in _part_by_part(keys_of(each))]
        turns = _listed_turns(Fields({column: spoken}, row.place, row.path, row.scope), column)
        return "\n\n".join(turn.content for turn in turns if turn.content)
    if isinstance(row.get(column), str) and not (isinstance(value, list) and "text" in keys):
        return row.text(column)
    return read_texts(Fields({column: value}, row.place, row.path, row.scope), column, "\n\n")


def _part_by_part(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Splits a system message into one message for each part, so that each becomes a paragraph."""
    parts = message.get("parts")
    return [{**message, "parts": [part]} for part in parts] if isinstance(parts, list) else [message]


def _spoken(fields: Fields) -> Message:
    """Reads a message in OpenAI's or ShareGPT's spelling."""
    refuse_set(fields, ("tools", "functions"), "A row's tools go in its 'tools' column")
    role = _role(fields)
    if "type" in fields and str(keys_of(fields.written).get("type")).lower() in ("message", "text", role):
        fields.skip("type")
    if role == "call":
        fields.skip("name")  # each call has its own
        return Message(role, calls.read_calls(fields, _content_field(fields)))
    results = calls.read_inner_results(fields)
    if role == "tool":
        return Message(role, results + _results(fields, is_optional=bool(results)))

    name = fields.first_text("name") or None
    if role != "assistant":
        refuse_set(fields, calls.CALL_FIELDS, "Only an assistant's turn can call a tool")
        content = _content(fields, is_answer=False, is_optional=bool(results))
        beside = [Part("text", IMAGE_MARK, image=each) for each in read_images(fields, *names.IMAGES)]  # Ollama's
        return Message(role, results + beside + content, name)
    called = [part for column in fields.all_set(calls.CALL_FIELDS) for part in calls.read_calls(fields, column)]
    reasoning = _reasoning(fields)
    content = _content(fields, is_answer=True, is_optional=bool(called or results))
    among_parts = "".join(part.text for part in content if part.kind == "reasoning")
    if among_parts and reasoning:
        if reasoning[0].text.split() != among_parts.split():
            raise fields.refusal("has reasoning both in a field and among its parts, and they differ", "Keep one")
        reasoning = []
    # The words come after any results, since they answer from them.
    return Message(role, reasoning + called + results + content, name)


def _role(turn: Fields) -> str:
    """One of system, user, assistant and tool, or `call` for a turn that holds nothing but calls."""
    name = turn.first_of(*names.ROLE_FIELDS)
    role = names.ROLES.get(turn.text(name).strip().lower())
    if role is None:
        raise turn.error(name, f"is {quoted(turn.get(name))}", "Use system, user, assistant or tool")
    for other in names.ROLE_FIELDS:
        if other != name and other in turn and role_in({other: keys_of(turn.written)[other]}) == role:
            turn.skip(other)
    return role


def _content_field(fields: Fields) -> str:
    return fields.one_of(*_CONTENT_FIELDS) or fields.first_of(*_CONTENT_FIELDS)


def _content(fields: Fields, *, is_answer: bool, is_optional: bool) -> list[Part]:
    if is_optional and not any(name in fields for name in _CONTENT_FIELDS):
        return []
    column = _content_field(fields)
    value = fields.get(column)
    if not isinstance(value, list) and not (column == "parts" and isinstance(value, dict)):
        return [Part("text", fields.text(column))]
    parts = []
    for index, each in enumerate(fields.items(column)):
        is_bare_text = column == "parts" and isinstance(each, str)
        part = fields.child(f"{column}[{index}]", {"text": each} if is_bare_text else each)
        parts += with_masks(_parts_of(part), part, is_answer=is_answer)
        refuse_unknown(part)
    return parts


def _parts_of(part: Fields) -> list[Part]:
    for read_part in (*PART_READERS, read_image_part):
        if (parts := read_part(part)) is not None:
            return parts
    match part.text("type"):
        case "reasoning" if "value" in part:  # LLaMA-Factory's
            return [Part("reasoning", part.text("value"))]
        case "tool_call" if "value" in part:
            return calls.read_calls(part, "value")
        case "reasoning":
            return [Part("reasoning", read_texts(part, part.first_of("reasoning", "text")))]
        case "tool_call" | "function_call":
            return [calls.read_call(part)]
    return [Part("text", read_text_part(part))]


def _reasoning(fields: Fields) -> list[Part]:
    name = fields.one_of(*names.REASONING)
    if name is None:
        return [Part("reasoning", text)] if (text := fields.first_text(*names.REASONING)) else []
    fields.skip(*_REASONING_LISTS)
    return [Part("reasoning", read_texts(fields, name))]


def _results(fields: Fields, *, is_optional: bool) -> list[Part]:
    """Reads a tool's turn. Its content is one result, or a list of results in a provider's spelling."""
    if is_optional and not fields.all_set(_CONTENT_FIELDS):
        return []
    column = _content_field(fields)
    value = fields.get(column)
    first = keys_of(value[0]) if isinstance(value, list) and value else {}
    if column == "parts" or first.get("type") == "tool_result" or not first.keys().isdisjoint(_RESULT_PARTS):
        parts = _content(fields, is_answer=False, is_optional=False)
        return [
            calls.result_of(fields, each.text) if each.kind == "text" and not each.image else each for each in parts
        ]
    return [calls.read_result(fields, column)]
