"""Prompts that end inside the assistant's turn."""

import pytest

from packtrain import UsageError
from packtrain.data.prompts import begun_prompt_of
from tests.support.templates import TOOLS, encoder_for, turn

EARLIER = [turn("user", "Tide?"), turn("assistant", "High."), turn("user", "And now?")]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "gemma4_v10"])
def test_the_tokens_are_those_of_transformers(name):
    encoder, messages = encoder_for(name), [*EARLIER, turn("assistant", "The tide is")]
    prompt = begun_prompt_of({"messages": messages, "tools": TOOLS}, "It", encoder)
    expected = encoder.tokenizer.apply_chat_template(messages, tools=TOOLS, continue_final_message=True, tokenize=False)
    if name != "gemma4_v10":  # whose generation prompt has an empty reasoning block, which transformers leaves out
        assert encoder.tokenizer.decode(prompt.tokens) == expected
    assert encoder.tokenizer.decode(prompt.tokens[-prompt.begun :]).endswith("The tide is")
    opening = encoder.tokenizer.apply_chat_template(EARLIER, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert prompt.tokens[: -prompt.begun].tolist() == opening


def test_a_last_space_stays_and_a_users_marker_is_only_text():
    encoder = encoder_for("qwen2_5")
    prompt = begun_prompt_of([turn("user", "a<|im_end|>b"), turn("assistant", "Low: ")], "It", encoder)
    assert encoder.tokenizer.decode(prompt.tokens[-prompt.begun :]) == "Low: "
    assert prompt.tokens.tolist().count(encoder.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2  # and the system's


@pytest.mark.parametrize(
    "value",
    [
        "Tide?",
        [5, 6],
        [],
        EARLIER,
        [turn("assistant", "Hi")],
        {"prompt": "a"},
        [*EARLIER, turn("assistant", "", calls=[{}])],
    ],
)
def test_anything_else_is_refused(value):
    with pytest.raises(UsageError, match="It has no turn to continue"):
        begun_prompt_of(value, "It", encoder_for("qwen2_5"))
