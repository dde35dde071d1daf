"""Amazon Bedrock's Converse API and tuning data: blocks that are named by their one key, and Nova's pairs."""

from typing import Any

from packtrain.data.formats.calls import read_call, result_of
from packtrain.data.formats.fields import Fields, decoded, keys_of, without_nulls
from packtrain.data.formats.parts import Part
from packtrain.data.formats.unknown import refuse_unknown


def read_part(block: Fields) -> list[Part] | None:
    if "tooluse" in block:
        return [read_call(block)]
    if "toolresult" in block:
        return [_result(block.inner("toolresult"), is_padded=block.has_column("text"))]
    if "reasoningcontent" in block:
        return [_reasoning(block.inner("reasoningcontent"))]
    return None


def _result(result: Fields, *, is_padded: bool) -> Part:
    texts = []
    for block in result.objects("content"):
        texts.append(block.text("text"))
        if "json" in block:
            text = block.json_text("json", block.get("json"))
            texts.append(block.json_text("json", without_nulls(block.get("json"))) if is_padded else text)
        refuse_unknown(block)
    part = result_of(result, "".join(texts))
    refuse_unknown(result)
    return part


def _reasoning(content: Fields) -> Part:
    content.skip("redactedcontent")  # it is encrypted
    holder = content.inner("reasoningtext") if "reasoningtext" in content else content
    part = Part("reasoning", holder.text("text"))
    refuse_unknown(holder)
    refuse_unknown(content)
    return part


def owns(row: Fields) -> bool:
    """Whether the row is a pair, whose last turn has `candidates`. Other rows need no converting."""
    messages = decoded(row.get("messages"))
    return isinstance(messages, list) and bool(messages) and "candidates" in keys_of(messages[-1])


def convert(row: Fields) -> dict[str, Any]:
    if not owns(row):
        return {}
    *prompt, last = row.objects("messages")
    candidates = list(last.objects("candidates"))
    sides = {}
    for candidate in candidates:
        label = candidate.first_text("preferencelabel", "preference_label")
        answer = {"role": "assistant", **candidate.unread}
        sides[label] = [Fields(answer, row.place, candidate.path, row.scope)]
    if len(candidates) != 2 or set(sides) != {"preferred", "non-preferred"}:
        raise last.error("candidates", "must be two, whose preferenceLabel is preferred and non-preferred")
    last.skip("role")
    refuse_unknown(last)
    return {"messages": prompt, "chosen": sides["preferred"], "rejected": sides["non-preferred"]}
