"""Anthropic's Messages API: content blocks for calls, results and thinking. Results stand in a user's message."""

from packtrain.data.formats.calls import read_call, read_result
from packtrain.data.formats.fields import Fields
from packtrain.data.formats.parts import Part, read_texts


def read_part(block: Fields) -> list[Part] | None:
    match block.text("type"):
        case "tool_use":
            return [read_call(block)]
        case "tool_result":
            return [read_result(block, "content")]
        case "thinking":
            return [Part("reasoning", read_texts(block, block.first_of("thinking", "text")))]
        case "redacted_thinking":
            block.skip("data")  # it is encrypted, so there is nothing to learn from it
            return [Part("reasoning")]
    return None
