"""tokenizer.json decides the tokens, whatever class transformers would rebuild from it."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer

from packtrain.data.tokenize.encoding import VocabularyHash
from packtrain.models.hf.pretrained import Pretrained

PARTS = ["Hello", " world", ",", " x", " =", "  ", "12", "345", "\n", "cafe\u0301", "\u0928\u092e\u0938\u094d", "<unk>"]
PARTS += ["</s>", "<s>"]


def byte_level(*first):
    core = Tokenizer(models.BPE())
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not any(map(is_split, first)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    return core, pre_tokenizers.ByteLevel.alphabet()


def is_split(step):
    return isinstance(step, pre_tokenizers.Split)


def with_digits():
    return byte_level(pre_tokenizers.Digits(individual_digits=True))


def with_marks():
    return byte_level(pre_tokenizers.Split(Regex(r" ?[\p{L}\p{M}]+|\p{N}|\s+|."), "isolated"))


def like_sentencepiece():
    core = Tokenizer(models.BPE())
    core.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    return core, []


def texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PARTS, k=8)) for _ in range(count)]


def save(folder, model_type, tokenizer_class, make, *, named=True):
    core, alphabet = make()
    special = ["<s>", "</s>"] if named else ["<s>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts(50), trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    AutoConfig.for_model(model_type).save_pretrained(folder)
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": tokenizer_class} | ({"bos_token": "<s>", "eos_token": "</s>"} if named else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return core


def saved_with_config(source, base, folder):
    source.write_files(folder, None)
    (folder / "config.json").write_bytes((base / "config.json").read_bytes())
    return AutoTokenizer.from_pretrained(folder, mistral_format=False)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "make"),
    [
        ("llama", "LlamaTokenizerFast", byte_level),  # DeepSeek's
        ("llama", "GPT2Tokenizer", with_digits),  # SmolLM2's
        ("qwen3_5", "Qwen2Tokenizer", with_marks),
        ("qwen2", "LlamaTokenizerFast", with_digits),  # AutoTokenizer ignores the class for this type
        ("llama", "LlamaTokenizer", like_sentencepiece),
        ("mistral", "T5Tokenizer", byte_level),  # cannot be built from the file at all
    ],
)
def test_training_and_the_result_have_the_ids_of_the_file(tmp_path, model_type, tokenizer_class, make):
    core = save(tmp_path / "base", model_type, tokenizer_class, make)
    source = Pretrained.open(str(tmp_path / "base"))
    saved = saved_with_config(source, tmp_path / "base", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (tmp_path / "base/tokenizer.json").read_bytes()
    for text in texts(100):
        text = text.replace("<unk>", "")  # a class may add it to the vocabulary
        ids = core.encode(text).ids
        assert source.tokenizer.encode(text) == saved.encode(text) == ids
        assert source.tokenizer.decode(ids) == saved.decode(ids) == core.decode(ids, skip_special_tokens=False)
    assert source.tokenizer.encode("<unk>") == core.encode("<unk>").ids


@pytest.mark.parametrize(("model_type", "make"), [("llama", byte_level), ("phi3", with_marks)])
def test_a_class_under_which_the_ids_are_right_stays(tmp_path, model_type, make):
    save(tmp_path / "base", model_type, "GPT2Tokenizer", make)
    Pretrained.open(str(tmp_path / "base")).write_files(tmp_path / "out", None)
    name = "tokenizer_config.json"
    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "base" / name).read_bytes()


def test_a_byte_level_file_loses_llamas_class_also_where_transformers_sees_through_it(tmp_path):
    save(tmp_path / "base", "llama", "LlamaTokenizerFast", byte_level)
    Pretrained.open(str(tmp_path / "base")).write_files(tmp_path / "out", None)
    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_tokens_are_added_to_a_base_that_has_no_tokenizer_json(tmp_path):
    core = save(base := tmp_path / "base", "gpt2", "GPT2Tokenizer", byte_level)
    (base / "tokenizer.json").unlink()
    core.model.save(str(base))
    (tmp_path / "tokens.txt").write_text("<new>")
    source = Pretrained.open(str(base), add_tokens=str(tmp_path / "tokens.txt"))
    saved = saved_with_config(source, base, tmp_path / "out")
    assert saved.encode("Hello<new>") == source.tokenizer.encode("Hello<new>")
    assert len(saved.encode("<new>")) == 1
    assert (tmp_path / "out/merges.txt").read_bytes() == (base / "merges.txt").read_bytes()


def test_a_tekken_file_does_not_take_the_place_of_tokenizer_json(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    core = save(tmp_path / "base", "mistral", "PreTrainedTokenizerFast", byte_level)
    (tmp_path / "base/tekken.json").write_text("{}")
    source = Pretrained.open(str(tmp_path / "base"))
    source.write_files(tmp_path / "out", None)
    assert source.tokenizer.encode("Hello world") == core.encode("Hello world").ids
    assert (tmp_path / "out/tekken.json").read_text() == "{}"


def test_special_tokens_that_only_the_class_names_are_kept(tmp_path):
    save(tmp_path / "base", "llama", "GPT2Tokenizer", with_digits, named=False)
    source = Pretrained.open(str(tmp_path / "base"))
    saved = saved_with_config(source, tmp_path / "base", tmp_path / "out")
    assert source.tokenizer.eos_token_id == saved.eos_token_id == 1


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_the_vocabulary_hash_is_that_of_the_rebuilt_tokenizer(tmp_path, tokenizer_class):
    size = save(tmp_path, "llama", tokenizer_class, with_digits).get_vocab_size()
    ours, rebuilt = Pretrained.open(str(tmp_path)).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    assert VocabularyHash(ours).below(size) == VocabularyHash(rebuilt).below(size)
