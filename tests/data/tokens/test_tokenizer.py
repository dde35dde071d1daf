"""Remembering words never changes a token."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from packtrain.data.tokens import tokenizer as batched
from tests.support.real import SMOL

PIECES = [
    "a",
    "b",
    "'s",
    "1",
    "234",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    ".",
    "é",
    "e\u0301",
    "\u0301",
    "漢",
    "😀",
    "\xa0",
]
PIECES += ["\x1c", "\u3000", "_", "<|im_end|>", "<m>"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
CASES = st.lists(st.tuples(TEXT, TEXT, TEXT), max_size=4)  # before, inside and after a span


def split_by(pattern):
    steps = pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    return pre_tokenizers.Sequence(list(steps))


KINDS = {
    "gpt2": (True, pre_tokenizers.ByteLevel(False), None, "<m>"),
    "digits": (
        True,
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
        None,
        "<m>",
    ),
    "qwen": (True, split_by(PRETOKENIZE_REGEX), normalizers.NFC(), "<m>"),
    "llama3": (
        True,
        split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
        None,
        AddedToken("<m>", lstrip=True),
    ),
    "another pattern": (False, split_by(r"\S+ ?|\s"), None, "<m>"),
    "no pattern": (False, pre_tokenizers.ByteLevel(False, use_regex=False), None, "<m>"),
    "prefix space": (False, pre_tokenizers.ByteLevel(True), None, "<m>"),
    "metaspace": (False, pre_tokenizers.Metaspace(), None, "<m>"),
    "stripping normalizer": (False, pre_tokenizers.ByteLevel(False), normalizers.Strip(), "<m>"),
    "stripping token": (False, pre_tokenizers.ByteLevel(False), None, AddedToken("<m>", rstrip=True)),
    "token with a space": (False, pre_tokenizers.ByteLevel(False), None, "a b"),
}


@cache
def tokenizers_of(kind):
    """Trained on the same pieces, so that any merge which the pattern allows exists."""
    if kind == "smollm2":
        core = Tokenizer.from_str(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str())
        core.post_processor = None
        return core, batched.BatchTokenizer(core.to_str()), True
    remembers, pre_tokenizer, normalizer, added = KINDS[kind]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.normalizer = pre_tokenizer, normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([a + b + c for a in PIECES for b in PIECES for c in ("", " ", "a")], trainer)
    core.add_special_tokens(["<|im_end|>", added])
    return core, batched.BatchTokenizer(core.to_str()), remembers


@pytest.mark.parametrize("kind", [*KINDS, "smollm2"])
@settings(max_examples=100)
@given(cases=CASES, room=st.sampled_from([0, 2**20]))
def test_tokens_and_masks_equal_those_of_the_whole_text(kind, cases, room):
    core, fast, remembers = tokenizers_of(kind)
    assert fast.remembers_words == remembers
    texts = ["".join(parts) for parts in cases]
    spans = [[(len(before), len(before + inside))] for before, inside, _ in cases]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batched, "_MOST_REMEMBERED_BYTES", room)
        results = list(fast(texts, spans))
    for text, ((start, end),), (ids, scored) in zip(texts, spans, results, strict=True):
        expected = core.encode(text, add_special_tokens=False)
        assert ids.tolist() == expected.ids
        assert scored.tolist() == [max(start, first) < min(end, last) for first, last in expected.offsets]


def test_truncation_and_padding_in_the_tokenizers_file_are_ignored():
    core = Tokenizer.from_str(tokenizers_of("metaspace")[0].to_str())
    expected = [core.encode(text).ids for text in ("a b 1 é", "a")]
    core.enable_truncation(2)
    core.enable_padding()
    assert json.loads(core.to_str())["truncation"]
    results = batched.BatchTokenizer(core.to_str())(["a b 1 é", "a"], [[], []])
    assert [ids.tolist() for ids, _ in results] == expected
