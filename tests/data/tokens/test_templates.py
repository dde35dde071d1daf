"""Every chat template that ships in trl, against transformers' own rendering of each prompt."""

import re
from contextlib import suppress
from functools import cache
from itertools import compress

import pytest
from jinja2 import TemplateError

from packtrain import UsageError
from packtrain.config.data import EncodingOptions
from packtrain.data.sources import read_document
from packtrain.data.tokens.encoding import Encoder
from tests.support import tiny
from tests.support.data import stretches, trl_template, trl_templates

MARKER = r"<\|[\w ]+\|>|<\uff5c[^<>\s]+>|<\|?\w+\|?>|</\w+>|\[/?[A-Z_]+\]"
PARAMETERS = {
    "type": "object",
    "properties": {"harbour": {"type": "string", "description": "Its name"}},
    "required": [],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
CALL = {"id": "call00000", "type": "function", "function": {"name": "tide", "arguments": {"harbour": "SAID1"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def thinking(content, reasoning):
    return turn("assistant", content, reasoning_content=reasoning, reasoning=reasoning, thinking=reasoning)


# What the assistant says in its nth turn holds SAIDn, and all that it must not say holds GIVEN.
PLAIN = [turn(role, f"{word}{n}") for n in (1, 2, 3) for role, word in (("user", "GIVEN"), ("assistant", "SAID"))]
CHATS = {
    "plain": PLAIN,
    "system": [turn("system", "GIVEN0"), *PLAIN[:4]],
    "reasoning": [PLAIN[0], thinking("SAID1 B", "SAID1 A"), PLAIN[2], thinking("SAID2 B", "SAID2 A")],
    "tools": [
        PLAIN[0],
        turn("assistant", "", tool_calls=[CALL]),
        turn("tool", "GIVEN9", name="tide", tool_call_id="call00000"),
        *PLAIN[3:],
    ],
}


@cache
def tokenizer_for(path):
    """With the template's markers as special tokens, as its own model has them."""
    tokenizer = tiny.tokenizer(source := path.read_text("utf-8"))
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, source))), special_tokens=True)
    return tokenizer


def scored_turns(tokenizer, messages, tools):
    """(context, scored text) for each scored stretch."""
    encoder = Encoder(tokenizer, EncodingOptions(), 10**5, len(tokenizer))
    ((example,),) = (
        row.examples for row in encoder.encode([read_document({"messages": messages, "tools": tools}, "a")])
    )
    for sequence in example.sequences:
        context = ""
        for scored, text in stretches(sequence, tokenizer):
            if scored:
                yield context, text
            context += text


def renderings(tokenizer, messages, tools, tokenize=False, **options):
    """By transformers. Templates for models that also see images want typed parts."""
    for spelled in (messages, [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]):
        with suppress(TemplateError, TypeError):
            yield tokenizer.apply_chat_template(spelled, tools, tokenize=tokenize, **options)


@cache
def outcome(path, kind):
    """None if the template works, or else the reason for refusing it."""
    tokenizer, messages, tools = tokenizer_for(path), CHATS[kind], TOOLS if kind == "tools" else None
    try:
        found = list(scored_turns(tokenizer, messages, tools))
    except UsageError as refusal:
        return str(refusal)
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    assert len(found) == len(answers)
    for number, (index, (context, scored)) in enumerate(zip(answers, found, strict=True), 1):
        modes = [{}, {"enable_thinking": True, "thinking": True}] if kind == "reasoning" else [{}]
        prompts = (renderings(tokenizer, messages[:index], tools, add_generation_prompt=True, **mode) for mode in modes)
        assert any(context in each for each in prompts)
        assert re.findall(r"SAID\d|GIVEN", scored) == [f"SAID{number}"] * (2 if kind == "reasoning" else 1)
        last = tokenizer.convert_ids_to_tokens(tokenizer.encode(scored)[-1])
        assert last in tokenizer.get_added_vocab()
        # What follows the answer is the template's, whether the turn is the last or another follows.
        tail = scored[scored.rindex("SAID") :]
        chats = messages[: index + 1], [*messages, turn("user", "GIVEN")][: index + 2]
        assert any(tail in text for chat in chats for text in renderings(tokenizer, chat, tools))
    return None


@pytest.mark.parametrize("path", trl_templates(), ids=lambda path: path.stem)
def test_the_scored_spans_are_the_assistants_turns_in_their_inference_context(path):
    for kind in CHATS:
        if reason := outcome(path, kind):
            assert re.search(
                r"chat template (refuses it|leaves out|does not write|writes turn).*--chat-template", reason
            )
    assert outcome(path, "plain") is None


@pytest.mark.parametrize("path", [each for each in trl_templates() if "_training" in each.stem], ids=lambda p: p.stem)
def test_an_answer_ends_where_trls_generation_markers_end_it(path):
    tokenizer = tokenizer_for(path)
    marked = renderings(tokenizer, PLAIN[:2], None, tokenize=True, return_assistant_tokens_mask=True)
    texts = (tokenizer.decode(list(compress(each["input_ids"], each["assistant_masks"]))) for each in marked)
    theirs = next(text for text in texts if "SAID1" in text)
    ((_, ours),) = scored_turns(tokenizer, PLAIN[:2], None)
    ours, theirs = (text.partition("SAID1")[2].rstrip() for text in (ours, theirs))
    # Phi's also mark the end-of-text token that follows the stop, which generation never reaches.
    assert ours == (theirs.removesuffix(tokenizer.eos_token).rstrip() if path.stem.startswith("phi") else theirs)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("system", ["llama3", "gemma3", "mistral", "phi4", "smollm2", "deepseekv3"]),
        ("reasoning", ["qwen3", "qwen3_5_nothink", "deepseek_r1_distill", "gptoss", "glm4moe", "olmo3_think"]),
        ("tools", ["qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma4", "mistral_medium_3_5"]),
    ],
)
def test_templates_that_can_write_more_are_not_refused(kind, names):
    assert [outcome(trl_template(name), kind) for name in names] == [None] * len(names)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nWHY\n</think>\n\nSAID<|im_end|>"),
        ("qwen3_8", "WHY\n</think>\n\nSAID<|im_end|>"),
        ("qwen3_5_nothink", "WHY\n</think>\n\nSAID<|im_end|>"),
        ("deepseek_r1_distill", "WHY\n</think>\n\nSAID<\uff5cend\u2581of\u2581sentence\uff5c>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant<|channel|>final<|message|>SAID<|return|>",
        ),
    ],
)
def test_reasoning_inside_the_answer_is_written_once_in_the_models_own_way(name, expected):
    for answer in (turn("assistant", "<think>\nWHY\n</think>\n\nSAID"), thinking("SAID", "WHY")):
        ((_, scored),) = scored_turns(tokenizer_for(trl_template(name)), [PLAIN[0], answer], None)
        assert scored == expected
