"""Rows as an encoder-decoder model takes them, against the tokenizer's own `text_target`."""

import pytest

from packtrain import UsageError
from packtrain.config.data import EncodingOptions
from packtrain.data.prompts import prompt_of
from packtrain.data.sources import read_document
from packtrain.data.tokenize.seq2seq import Seq2SeqEncoder
from tests.support import seq2seq, tiny

USER, ANSWER = {"role": "user", "content": "the red boat"}, {"role": "assistant", "content": "sails past"}
TOOL = {"type": "function", "function": {"name": "lift", "parameters": {"type": "object", "properties": {}}}}


def encoder(max_length=50, *, adds_bos=False, **options):
    tokenizer = seq2seq.tokenizer(adds_bos=adds_bos)
    tokenizer.chat_template = tiny.CHATML  # which must not be used
    return Seq2SeqEncoder(tokenizer, EncodingOptions(**options), max_length, tiny.VOCABULARY)


def sides(encoded):
    ((tokens, weights),) = encoded.examples[0].sequences
    return tokens[weights == 0].tolist(), tokens[weights == 1].tolist()


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    ("row", "source"),
    [
        ({"prompt": "the red bo", "completion": "sails past"}, "the red bo"),
        ({"question": "the red boat", "answer": "sails past"}, "the red boat"),
        ({"instruction": "the red", "input": "boat", "output": "sails past"}, "the red\n\nboat"),
        ({"messages": [USER, ANSWER]}, "the red boat"),
        ({"messages": [{"role": "system", "content": "at dawn"}, USER, ANSWER]}, "at dawn\n\nthe red boat"),
    ],
)
def test_training_and_sampling_get_the_tokenizers_own_ids(row, source, adds_bos):
    ours = encoder(adds_bos=adds_bos)
    expected = ours.tokenizer(source, text_target="sails past")
    assert sides(ours.encode_document(read_document(row, "Row"))) == (expected["input_ids"], expected["labels"])
    for prompt in (row, source, expected["input_ids"]):
        assert prompt_of(prompt, "Row", ours).tokens.tolist() == expected["input_ids"]


@pytest.mark.parametrize(("prompt", "completion"), [("the red " * 9, "a"), ("a", "the red " * 9)])
def test_each_side_is_cut_alone_and_a_cut_target_does_not_end(prompt, completion):
    ours, document = encoder(8, adds_bos=True), read_document({"prompt": prompt, "completion": completion}, "Row")
    encoded = ours.encode_document(document)
    assert encoded.cut
    source = ours.tokenizer(prompt, truncation=True, max_length=8)["input_ids"]
    assert sides(encoded) == (source, ours.tokenizer(text_target=completion)["input_ids"][:8])
    assert encoder(8, long_chats="drop").encode_document(document).dropped == "longer than --max-length"


def test_a_row_without_a_source_is_dropped():
    document = read_document({"prompt": "", "completion": "a"}, "Row")
    assert encoder().encode_document(document).dropped == "the prompt is empty"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "the boat"}, "is plain text"),
        ({"input_ids": [5, 6], "labels": [5, 6]}, "is tokenised already"),
        ({"messages": [USER, ANSWER] * 2}, "is not a chat of one exchange"),
        ({"messages": [USER, ANSWER], "tools": [TOOL]}, "has tools"),
        ({"messages": [USER, ANSWER | {"reasoning_content": "a"}]}, "has reasoning"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "is a preference pair"),
    ],
)
def test_other_rows_are_refused(row, message):
    with pytest.raises(UsageError, match=f"Row:? {message}"):
        encoder().encode_document(read_document(row, "Row"))


@pytest.mark.parametrize("options", [{"train_on": "all"}, {"chat_template": "a.jinja"}, {"max_length": 1}])
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(UsageError, match="--" + min(options).replace("_", "-")):
        encoder(**options)
