"""ms-swift's pairs: the row is the preferred chat, and `rejected_response` or `rejected_messages` the other side.

With `rejected_images` alone, the other side is the same chat about those.
"""

from typing import Any

from packtrain.data.formats import names
from packtrain.data.formats.fields import Fields, decoded, role_in

_REJECTED = ("rejected_messages", "rejected_response")


def owns(row: Fields) -> bool:
    has_a_chosen_side = any(row.has_column(chosen) for chosen, _ in names.PAIRS)
    return bool(row.all_set((*_REJECTED, names.REJECTED_IMAGES))) and not has_a_chosen_side


def convert(row: Fields) -> dict[str, Any]:
    rejected = row.one_of(*_REJECTED)
    columns: dict[str, Any] = dict.fromkeys(_REJECTED)
    if "rejected_tools" in row and decoded(row.get("rejected_tools")) == decoded(row.get("tools")):
        columns["rejected_tools"] = None
    chat = next(iter(row.all_set(names.CHATS)), None)
    if chat is None:
        answer = next((name for name in names.ANSWERS if row.has_column(name)), None)
        if answer is None:
            return {}
        return columns | {answer: None, "chosen": row.get(answer, ""), "rejected": row.get(rejected or answer, "")}

    chosen = list(row.objects(chat))
    if rejected is None:
        return columns | {chat: None, "chosen": chosen, "rejected": list(row.objects(chat))}
    asked = max((at + 1 for at, turn in enumerate(chosen) if role_in(turn.written) == "user"), default=0)
    if asked == len(chosen):
        raise row.error(chat, f"does not end with the preferred answer, which {rejected} needs")
    turns = _rejected_turns(row, rejected)
    is_whole_chat = any(role_in(turn.written) == "user" for turn in turns)
    return columns | {chat: None, "chosen": chosen, "rejected": turns if is_whole_chat else chosen[:asked] + turns}


def _rejected_turns(row: Fields, column: str) -> list[Fields]:
    value = decoded(row.get(column))
    first = value[0] if isinstance(value, list) and value else value
    if role_in(first):
        return list(row.objects(column))
    is_one_text = isinstance(row.get(column), list) and len(value) == 1 and isinstance(first, str)
    return [row.child(column, {"role": "assistant", "content": first if is_one_text else row.text(column)})]
