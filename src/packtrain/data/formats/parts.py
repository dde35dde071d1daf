"""Messages and their parts: the form that every provider's chat is read into, before it becomes turns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from packtrain.data.formats.documents import Call, Image, Span, Turn
from packtrain.data.formats.fields import Fields
from packtrain.data.formats.unknown import refuse_unknown
from packtrain.errors import quoted

_TEXT_TYPES = ("", "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call", "result"]
    text: str = ""
    call: Call | None = None
    name: str | None = None  # of the tool that gave a result
    call_id: str | None = None  # of the call that a result answers
    trained: bool = True
    image: Image | None = None  # that the text is the mark of


class Message(NamedTuple):
    """One entry of a chat's list. It may hold several turns, or only a piece of one."""

    role: str  # system, user, assistant or tool; or call, for calls that belong to the answer before them
    parts: list[Part]
    name: str | None = None
    is_unfinished: bool = False  # the rest of this answer is in the next message


def read_text_part(part: Fields) -> str:
    """The words of a part that must be text."""
    kind = part.text("type")
    if kind not in _TEXT_TYPES:
        problem = f"is {quoted(kind)}, and only text, a user's images, reasoning, calls and their results can be read"
        raise part.error("type", problem)
    spellings = ("text", "value", "content", "refusal")
    if not kind:  # such a part may hold nothing but a signature
        return part.first_text("text")
    return part.text(part.one_of(*spellings) or part.first_of(*spellings))


def read_texts(fields: Fields, name: str, separator: str = "") -> str:
    """A field that holds text, or a list of text parts."""
    if not isinstance(fields.get(name), list | dict):
        return fields.text(name)
    texts = []
    for part in fields.objects(name):
        texts.append(read_text_part(part))
        refuse_unknown(part)
    return separator.join(filter(None, texts))


def turns_of(message: Message, fields: Fields) -> Iterator[Turn]:
    """Splits a message into turns: one for each tool result, and one for the parts between results."""
    if len(message.parts) == 1 and message.parts[0] == Part("text", text := message.parts[0].text):  # the usual case
        yield Turn(message.role, text, message.role == "assistant", name=message.name)
        return
    if not message.parts:
        yield _turn(message, [], fields)
    for are_results, group in groupby(message.parts, lambda part: part.kind == "result"):
        parts = list(group)
        if are_results:
            yield from (Turn("tool", part.text, name=part.name, call_id=part.call_id) for part in parts)
        elif len(parts) == len(message.parts) or any(part.text or part.call for part in parts):
            yield _turn(message, parts, fields)


def _turn(message: Message, parts: Sequence[Part], fields: Fields) -> Turn:
    content, masked = _joined(part for part in parts if part.kind == "text")
    images = tuple(part.image for part in parts if part.image)
    if images and message.role != "user":
        raise fields.refusal("holds an image, which only a user's turn can", "Move it there")
    if message.role not in ("assistant", "call"):
        if any(part.kind != "text" for part in parts):
            raise fields.refusal("holds reasoning or a call, which only an assistant's turn can")
        return Turn(message.role, content, name=message.name, images=images)

    reasoning, masked_reasoning = _joined(part for part in parts if part.kind == "reasoning")
    calls = tuple(part.call for part in parts if part.call)
    turn = Turn("assistant", content, True, reasoning or None, calls, message.name)
    if all(part.trained for part in parts):
        return turn
    deciding = [part for part in parts if part.text.strip() or part.call] or parts
    if not any(part.trained for part in deciding):
        return turn._replace(trained=False, rejected=True)
    if any(part.call and not part.trained for part in parts):
        raise fields.refusal("masks a call in a turn that is trained", "Mask the whole turn, or only its text")
    return turn._replace(masked=masked, masked_reasoning=masked_reasoning)


def _joined(parts: Iterable[Part]) -> tuple[str, tuple[Span, ...]]:
    """The parts' text, and the spans of it that are masked."""
    whole = ""
    masked = []
    for trained, group in groupby((part for part in parts if part.text), lambda part: part.trained):
        text = "".join(part.text for part in group)
        if not trained:
            masked.append((len(whole), len(whole) + len(text)))
        whole += text
    return whole, tuple(masked)
