"""Tokens are the tokenizer's own, and masks follow its offsets."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from packtrain.data.tokenize.tokenizer import Rendering, TextTokenizer

PIECES = ["a", "b", "'s", "1", " ", "  ", "\n", "\r\n", ".", "é", "e\u0301", "漢", "😀", "\xa0", "<|im_end|>"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
KINDS = {
    "byte level": (pre_tokenizers.ByteLevel(False), None),
    "normalised": (pre_tokenizers.ByteLevel(False), normalizers.NFC()),
    "metaspace": (pre_tokenizers.Metaspace(), None),
}


@cache
def tokenizers_of(kind):
    """Trained on the same pieces, so that many of them merge. The wrapped one is set to truncate and pad."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.normalizer = KINDS[kind]
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\U0010fffd"]
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([a + b for a in PIECES for b in PIECES], trainer)
    core.add_special_tokens(["<|im_end|>"])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=core)
    wrapped.backend_tokenizer.enable_truncation(2)
    wrapped.backend_tokenizer.enable_padding(length=64)
    return core, TextTokenizer(wrapped)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(before=TEXT, inside=TEXT, after=TEXT)
def test_tokens_and_masks_equal_those_of_the_plain_tokenizer(kind, before, inside, after):
    core, tokenizer = tokenizers_of(kind)
    start, end = len(before), len(before + inside)
    ((ids, scored),) = tokenizer.encode([Rendering(before + inside + after, ((start, end),))])
    expected = core.encode(before + inside + after)
    assert ids.tolist() == expected.ids
    assert scored.tolist() == [max(start, first) < min(end, last) for first, last in expected.offsets]


@pytest.mark.parametrize("kind", ["byte level", "metaspace"])
def test_no_token_crosses_a_cut_and_no_space_is_added_there(kind):
    core, tokenizer = tokenizers_of(kind)
    (ids, scored), (uncut, _) = tokenizer.encode([Rendering("ab", ((1, 2),), cuts=(1,)), Rendering("ab")])
    assert ids.tolist() == [*core.encode("a").ids, core.token_to_id("b")]
    assert scored.tolist() == [False, True]
    assert len(uncut) == 1
