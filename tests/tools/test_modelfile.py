import json
import re

import pytest

from packtrain.data.templates.defaults import ChatDefaults
from packtrain.tools.modelfile import _go_template, _line
from tests.support import tiny
from tests.support.data import trl_template
from tests.support.templates import encoder_of, turn

CHAT = [turn(role, f"words {at}") for at, role in enumerate(["system", *["user", "assistant"] * 3, "user"])]


def as_ollama_writes(template, messages):
    """Follows the template's branches, whose literals stand in a fixed order."""
    system, answer, first, after_system, after_answer, ending = map(
        json.loads, re.findall(r'{{ ("(?:\\.|[^"])*") }}', template)
    )
    text, last = "", None
    for message in messages:
        question = {None: first, "system": after_system, "assistant": after_answer}.get(last)
        text += {"system": system, "assistant": answer, "user": question}[last := message["role"]] + message["content"]
    return text + ending


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "phi3"])
def test_ollama_gets_the_prompts_of_transformers_with_the_models_defaults(name):
    header = ChatDefaults('Say """yes"""\n{{ . }} 100%', {"enable_thinking": False}).header
    tokenizer = tiny.tokenizer(header + trl_template(name).read_text("utf-8"))
    template = _go_template(encoder_of(tokenizer))
    assert _line("TEMPLATE", template) == f'TEMPLATE """{template}"""\n'
    for messages in (CHAT, CHAT[1:], CHAT[1:2]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert as_ollama_writes(template, messages) == expected


def test_a_bos_is_left_to_a_tokenizer_that_adds_it():
    for adds_bos in (False, True):
        tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, adds_bos=adds_bos)
        assert (tokenizer.bos_token in _go_template(encoder_of(tokenizer))) != adds_bos


def test_a_template_that_numbers_its_turns_gets_none_and_a_warning(caplog):
    assert not _go_template(
        encoder_of(tiny.tokenizer(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}")))
    )
    assert "Add a TEMPLATE" in caplog.text


def test_a_text_of_several_lines_keeps_its_quotes():
    text = 'Say "yes"\nor "no".'
    assert _line("PARAMETER stop", text) == f'PARAMETER stop """{text}"""\n'


def test_a_text_that_could_close_its_quotes_adds_no_directive():
    assert _line("PARAMETER stop", 'a"""\nFROM other') == ""
