"""gpt-oss's harmony messages, where a `channel` and a `recipient` say which piece of a turn a message is."""

from packtrain.data.formats.documents import Call
from packtrain.data.formats.fields import Fields
from packtrain.data.formats.parts import Message, Part
from packtrain.errors import quoted

_NAMESPACE = "functions."
_NO_TOOL = ("", "all", "user", "assistant")


def on_its_channel(message: Message, fields: Fields) -> Message:
    """Gives a message that was read as an ordinary one the meaning of its channel. Responses calls that `phase`."""
    if not fields.all_set(("channel", "recipient", "phase")):
        return message
    channel = fields.first_text("channel", "phase")
    recipient = fields.text("recipient")
    if message.role == "tool":
        results = [part._replace(name=part.name and part.name.removeprefix(_NAMESPACE)) for part in message.parts]
        return message._replace(parts=results)
    if message.role != "assistant":
        return message
    if recipient not in _NO_TOOL:
        others = [part for part in message.parts if part.kind != "text"]
        return Message("call", [*others, _call(message, fields, recipient)])
    if channel == "analysis":
        parts = [part._replace(kind="reasoning") if part.kind == "text" else part for part in message.parts]
        return message._replace(parts=parts, is_unfinished=True)
    if channel == "commentary":  # words that announce a call
        return message._replace(is_unfinished=True)
    if channel not in ("", "final", "final_answer"):
        name = fields.first_of("channel", "phase")
        remedy = f"Use analysis, commentary or final, or add {fields.ignoring(name)} to ignore it"
        raise fields.error(name, f"is {quoted(channel)}", remedy)
    return message


def _call(message: Message, fields: Fields, recipient: str) -> Part:
    if recipient.split(".")[0] in ("browser", "python", "container"):
        problem = f"is the built-in tool {quoted(recipient)}, which has no schema to show the model"
        raise fields.error("recipient", problem, f"Declare it in tools, and call it as {_NAMESPACE}NAME")
    text = "".join(part.text for part in message.parts if part.kind == "text")
    arguments = fields.json_object("content", text) if text.strip() else {}
    call = Call(recipient.removeprefix(_NAMESPACE), arguments, fields.first_text("call_id", "tool_call_id") or None)
    return Part("call", call=call, trained=all(part.trained for part in message.parts))
