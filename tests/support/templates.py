"""Chats for real templates, and transformers' own rendering of them."""

import re
from contextlib import suppress
from functools import cache

from jinja2 import TemplateError

from packtrain.config.data import EncodingOptions
from packtrain.data.sources import read_document
from packtrain.data.tokenize.encoding import Encoder
from tests.support import tiny
from tests.support.data import trl_template

MARKER = r"<\|[\w \"]+\|>|<\uff5c[^<>\s]+>|<\|?\w+\|?>|</\w+>|\[/?[A-Z_]+\]"
PROPERTIES = {
    "harbour": {"type": "string", "description": "Its name"},
    "berth": {"type": "string", "description": "Its number"},
    "days": {"type": "integer", "description": "How many"},
    "marks": {"type": "array", "description": "Any notes"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]


def turn(role, content, reasoning=None, calls=(), **more):
    """With reasoning under each name that some template reads. `calls` are arguments for the one tool."""
    if reasoning:
        more |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if calls:
        functions = ({"name": "tide", "arguments": arguments} for arguments in calls)
        more["tool_calls"] = [
            {"id": f"call{at:05}", "type": "function", "function": each} for at, each in enumerate(functions)
        ]
    if role == "tool":
        more |= {"name": "tide", "tool_call_id": "call00000"}
    return {"role": role, "content": content, **more}


@cache
def tokenizer_for(name, markers="special"):
    """A template's markers are special tokens, as in its own model; or only `added`; or plain `text`."""
    tokenizer = tiny.tokenizer(source := trl_template(name).read_text("utf-8"))
    if markers != "text":
        tokenizer.add_tokens(sorted(set(re.findall(MARKER, source))), special_tokens=markers == "special")
    return tokenizer


@cache
def encoder_for(name, markers="special"):
    return encoder_of(tokenizer_for(name, markers))


def encoder_of(tokenizer, max_length=10**5, **options):
    return Encoder(tokenizer, EncodingOptions(**options), max_length, len(tokenizer))


def sequences_of(encoder, row):
    (example,) = encoder.encode_document(read_document(row, "row 1")).examples
    return example.sequences


def answers_of(encoder, row):
    """The token ids of (context, scored stretch) for each scored stretch."""
    for tokens, weights in sequences_of(encoder, row):
        edges = (weights[1:] != weights[:-1]).nonzero()[0] + 1
        for start, end in zip(edges[::2], [*edges[1::2], len(tokens)], strict=False):
            yield tokens[:start].tolist(), tokens[start:end].tolist()


def parsed(encoder, prompt, tokens, tools=()):
    """The reply, as the sampler would parse tokens that end with a stop token."""
    stop = encoder.tokenizer.decode(tokens[-1:])
    return encoder.reply_parser(has_tools=bool(tools)).parse(prompt, tokens[:-1], tools or (), stop, str)


def renderings(tokenizer, messages, tools=None, tokenize=False, **options):
    """By transformers. Templates for models that also see images want typed parts."""
    for spelled in (messages, [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]):
        with suppress(TemplateError, TypeError):
            yield tokenizer.apply_chat_template(spelled, tools, tokenize=tokenize, **options)
