"""OpenAssistant's trees: a message with `replies`, which have replies in turn. The best-ranked thread is the chat."""

from typing import Any

from packtrain.data.formats.fields import Fields, decoded, keys_of, role_in

_REVIEWS = ("rank", "deleted", "review_result", "synthetic", "emojis", "labels", "events", "tree_state")


def owns(row: Fields) -> bool:
    return any(_is_tree(each) for each in (row.written, decoded(row.get("prompt"))))


def convert(row: Fields) -> dict[str, Any]:
    if role_in(decoded(row.get("prompt"))):
        message = row.inner("prompt")
        thread = [message]
        replaced: tuple[str, ...] = ("prompt",)
    elif role_in(row.written):
        message = row  # its other fields stay columns of the row
        thread = [Fields({"role": row.get("role"), "text": row.get("text")}, row.place, scope=row.scope)]
        replaced = ("role", "text", "replies")
    else:
        return {}
    while replies := _usable_replies(message):
        if len(replies) > 1:
            row.scope.unread.add("replies below the best rank")
        message = min(replies, key=_order)
        thread.append(message)
    for each in thread:
        each.skip(*_REVIEWS)
    return dict.fromkeys(replaced) | {"messages": thread}


def _is_tree(value: object) -> bool:
    return role_in(value) is not None and "replies" in keys_of(value)


def _usable_replies(message: Fields) -> list[Fields]:
    replies = message.objects("replies")
    return [each for each in replies if not each.flag("deleted") and each.flag("review_result") is not False]


def _order(reply: Fields) -> tuple[bool, float]:
    """The sort key of a reply. Rank 0 is best, and an unanswered question is last, as it has nothing to train."""
    rank = reply.get("rank")
    is_unanswered = role_in(reply.written) == "user" and not reply.is_set("replies")
    return is_unanswered, rank if isinstance(rank, int | float) else float("inf")
