import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import packtrain
from packtrain import Engine, UsageError
from packtrain.models import added_tokens
from packtrain.models.added_tokens import read_tokens
from tests.support import adapters, oracle, shrinking, tiny

TOKENS = [f"<code_{number}>" for number in range(90)]


@given(
    st.lists(st.text("ab<|>_é語🙂\u2028", min_size=1), min_size=1, unique=True),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n", None]),
)
def test_a_file_gives_its_tokens_however_it_was_saved(tmp_path_factory, tokens, encoding, line_end):
    path = tmp_path_factory.getbasetemp() / "tokens"
    path.write_bytes((line_end.join([*tokens, ""]) if line_end else json.dumps(tokens, indent=1)).encode(encoding))
    assert read_tokens(str(path)) == tokens


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n\n", "holds 0 tokens"),
        ("a.txt", b"<a>\n<b>\n<a>", "'<a>' 2 times"),
        ("a.txt", "<é>".encode("latin-1"), "Save it as UTF-8"),
        ("a.txt", b"x" * 2000, "is larger than"),
        ("a.json", b'["<a>", ', "not valid JSON"),
        ("a.json", b'{"<a>": 5}', "not a list of tokens"),
        ("a.json", b'["<a>", 5]', "not a list of tokens"),
        ("a.json", b'["\\ud800"]', "not valid JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(added_tokens, "MOST_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_tokens(str(tmp_path / name))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", ["qwen3", "phi"])
def test_a_run_grows_the_tokenizer_and_the_model_and_learns_the_tokens(tmp_path, model_type, tied):
    base, old = shrinking.save_model(tmp_path / "base", model_type, tie_word_embeddings=tied), len(tiny.tokenizer())
    (tmp_path / "tokens.txt").write_text("\n".join(TOKENS))
    options = {"add_tokens": tmp_path / "tokens.txt", "dtype": "float32"}
    text = [{"text": "the red boat sails past a quiet harbour"}]
    before, after = (Engine(base, **each).logprobs(text)[0] for each in ({"dtype": "float32"}, options))
    assert (after > before - 0.1).all()  # the new rows take little probability

    rows = [{"text": "boat" + "".join(TOKENS[::9])}] * 8
    assert packtrain.sft(base, rows, tmp_path / "run", max_steps=60, learning_rate=0.01, **options)["loss"] < 0.5
    model, tokenizer = oracle.load(tmp_path / "run"), AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer.encode("".join(TOKENS)) == list(range(old, old + 90))
    assert model.config.vocab_size == len(model.lm_head.weight) == 512
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    generated = model.generate(torch.tensor([tokenizer.encode("boat")]), max_new_tokens=10, do_sample=False)
    assert tokenizer.decode(generated[0]) == rows[0]["text"]


def test_spare_rows_are_used_first_and_known_tokens_keep_their_ids(model_folder, tmp_path, caplog):
    (tmp_path / "tokens.txt").write_text("<a>\n<|im_end|>\n<b>")
    engine, old = Engine(model_folder, add_tokens=tmp_path / "tokens.txt", lora_r=2), len(tiny.tokenizer())
    assert engine.model.vocabulary == tiny.VOCABULARY
    assert engine.model.trained_rows[engine.model.head.weight].tolist() == [2, old, old + 1]
    assert "already has 1 of the tokens" in caplog.text


def test_a_token_without_a_row_gets_one(tmp_path):
    old, tokenizer = len(tiny.tokenizer()), tiny.tokenizer()
    base = tiny.save_model(tmp_path / "base", "gemma3_text", vocab_size=old)
    tokenizer.add_tokens(["<image_soft_token>"])
    tokenizer.save_pretrained(base)
    (tmp_path / "tokens.txt").write_text("<a>")
    rows = [{"text": "boat<a><image_soft_token>"}]
    engine = adapters.trained(base, tmp_path / "adapter", rows, add_tokens=tmp_path / "tokens.txt")
    assert engine.pretrained.tokenizer.encode("<image_soft_token><a>") == [old, old + 1]
    assert torch.equal(Engine(tmp_path / "adapter", dtype="float32").logprobs(rows)[0], engine.logprobs(rows)[0])


def test_a_model_that_keeps_its_last_state_grows_too(tmp_path, chats_file):
    base = shrinking.save_model(tmp_path / "base", "recurrent_gemma")
    (tmp_path / "tokens.txt").write_text("\n".join(TOKENS))
    packtrain.sft(base, chats_file, tmp_path / "run", add_tokens=tmp_path / "tokens.txt", max_steps=2, max_length=256)
    assert oracle.load(tmp_path / "run").config.vocab_size == 512
