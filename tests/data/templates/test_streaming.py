"""What is streamed of a reply is the beginning of what the parser makes of it, wherever the reply ends."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from packtrain.data.templates.streaming import Detokenizer, ReplyStream
from tests.support import tiny
from tests.support.templates import TOOLS, answers_of, encoder_for, encoder_of, tokenizer_for, turn

WHY, SAID = "The moon,  <a> 月\n\nis full", "High at 7 < 8 🌊🌊 \n or [so] {they} say"
TEMPLATES = [
    *(("qwen3", markers) for markers in ("special", "added", "text")),
    *((name, "special") for name in ("qwen3_5_think", "glm4moe", "gemma4_v10", "gptoss", "llama3_1")),
    *((name, "special") for name in ("mistral_medium_3_5", "lfm2_2_5")),
]


def streamed(stream, tokens, burst):
    pieces = [stream.feed(tokens[at : at + burst]) for at in range(0, len(tokens), burst)]
    return {part: "".join(each.get(part, "") for each in pieces) for part in ("reasoning", "content")}


@pytest.mark.parametrize(("name", "markers"), TEMPLATES)
@pytest.mark.parametrize("calls", [[], [{"harbour": "Oban"}]])
def test_a_stream_never_says_what_the_parser_takes_back(name, markers, calls):
    encoder = encoder_for(name, markers)
    reasoning = None if name in ("llama3_1", "lfm2_2_5") else WHY
    said = "" if calls and name in ("llama3_1", "gptoss", "gemma4_v10") else SAID  # no words before a call
    row = {"messages": [turn("user", "Tide?"), turn("assistant", said, reasoning, calls)], "tools": TOOLS}
    ((context, scored),) = answers_of(encoder, row)
    prompt, tokens = (list(map(int, each)) for each in (context, scored))
    tokens, parser = tokens[: -1 if markers != "text" else None], encoder.reply_parser(has_tools=True)
    stops = [each for each in encoder.turn_ends if isinstance(each, str)]
    for end in range(1, len(tokens) + 1):
        parts = parser.parse(prompt, tokens[:end], TOOLS, "", str).parts
        first, *others = (streamed(parser.stream(prompt, stops, in_parts=True), tokens[:end], n) for n in (1, 3, 999))
        assert others == [first, first]
        assert parts.content.startswith(first["content"])
        assert (parts.reasoning or "").startswith(first["reasoning"])
    assert first == {"reasoning": reasoning or "", "content": said}  # nothing but the call waited for the end


def test_reasoning_that_is_cut_off_stays_reasoning_under_a_response_template():
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(tokenizer_for.__wrapped__("glm4moe", "added"))
    prompt = tokenizer.apply_chat_template([turn("user", "Tide?")], add_generation_prompt=True)["input_ids"]
    parser, tokens = encoder_of(tokenizer).reply_parser(has_tools=False), tokenizer.encode("\n<think>The moon")
    parts = parser.parse(prompt, tokens, (), "", str).parts
    assert (parts.reasoning, parts.content) == ("The moon", "")
    assert streamed(parser.stream(prompt, (), in_parts=True), tokens, 1) == {"reasoning": "The moon", "content": ""}


def byte_fallback():
    words = ["▁a", "b", "▁", "é", *(f"<0x{each:02X}>" for each in " 月🌊".encode())]
    core = Tokenizer(models.BPE({word: at for at, word in enumerate(dict.fromkeys(words))}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core, range(core.get_vocab_size() + 1), 1


def byte_level():
    core = tiny.tokenizer().backend_tokenizer
    return core, [*core.encode("the 月🌊é").ids, 9999], core.token_to_id("b")


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
@given(data=st.data())
def test_any_bytes_are_streamed_as_they_decode_together(make, data):
    core, choices, plain = make()
    tokens = [*data.draw(st.lists(st.sampled_from(choices), min_size=8, max_size=30)), plain]
    detokenizer, text = Detokenizer(core, ()), ""
    for end, token in enumerate(tokens, 1):
        text += detokenizer.feed([token])
        assert core.decode(tokens[:end]).startswith(text)
    assert text == core.decode(tokens)


def test_only_what_may_be_a_stop_text_waits():
    tokenizer = tiny.tokenizer()
    stream = ReplyStream(Detokenizer(tokenizer.backend_tokenizer, ()), ["aab", "(x"])
    pieces = [stream.feed(tokenizer.encode(each))["content"] for each in ("1 a", "a", "a", "c(", "ya", "ab", "z")]
    assert pieces == ["1 ", "", "a", "aac", "(y", "", ""]


@pytest.mark.parametrize("text", ["the ", " ", "\x80"])
def test_each_token_is_decoded_only_a_few_times(text):
    core, decoded = tiny.tokenizer().backend_tokenizer, []

    class Counting:
        id_to_token = core.id_to_token

        def decode(self, tokens, **options):
            decoded.extend(tokens)
            return core.decode(tokens, **options)

    tokens = core.encode(text).ids[-1:] * 500
    streamed(ReplyStream(Detokenizer(Counting(), ()), ["x"]), tokens, 1)
    assert len(decoded) < 10 * len(tokens)
