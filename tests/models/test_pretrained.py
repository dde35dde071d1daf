"""Model folders in and out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Gemma3Config, GenerationConfig

from packtrain import Engine, UsageError
from packtrain.models.hf.pretrained import Pretrained
from packtrain.storage import tensor_files
from tests.support import oracle, tiny


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


def assert_scores_as_transformers(folder):
    (example,) = tiny.documents([30])
    ((tokens, weights),) = example.sequences
    expected = oracle.token_logprobs(oracle.load(folder), tokens)[weights[1:] != 0]
    assert oracle.error(Engine(folder, dtype="float32").logprobs([example])[0], expected) < 1e-5


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3", True)])
def test_shards_in_and_out_hold_the_same_tensors(tmp_path, monkeypatch, family, tied):
    original = tiny.model(family, tie_word_embeddings=tied)
    original.save_pretrained(tmp_path / "in", max_shard_size=50_000)
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    engine = Engine(tmp_path / "in", dtype="float32")
    engine.save(tmp_path / "out")  # an older, unsharded model
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 70_000)
    engine.save(tmp_path / "out")

    assert all(len(list((tmp_path / side).glob("model-*.safetensors"))) >= 3 for side in ("in", "out"))
    loaded = oracle.load(tmp_path / "out")
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML


@pytest.mark.parametrize("text", ["", "\n"])
def test_an_empty_chat_template_is_named_and_counts_as_none(folder, caplog, text):
    (folder / "chat_template.jinja").write_text(text)
    assert Pretrained.open(str(folder)).tokenizer.chat_template is None
    assert "has an empty chat template" in caplog.text


def test_the_saved_model_stops_where_it_was_taught_to(folder, tmp_path):
    engine = Engine(folder, dtype="bfloat16")
    engine.forward_backward(tiny.chats(2))
    engine.save(tmp_path / "out")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 2]
    assert oracle.load(tmp_path / "out", "auto").dtype == torch.bfloat16


def test_with_no_settings_for_generation_a_composite_model_stops_where_transformers_does(tmp_path):
    (config := Gemma3Config(eos_token_id=[1, 106])).save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    (source := Pretrained.open(str(tmp_path / "in"))).write_files(tmp_path / "out", None)
    saved, expected = GenerationConfig.from_pretrained(tmp_path / "out"), GenerationConfig.from_model_config(config)
    assert source.end_tokens == saved.eos_token_id == expected.eos_token_id == [1, 106]
    assert saved.bos_token_id == expected.bos_token_id == config.text_config.bos_token_id


def test_dropout_is_off_with_a_warning(folder, caplog):
    edit_config(folder, attention_dropout=0.5)
    assert_scores_as_transformers(folder)
    assert "packtrain uses no dropout" in caplog.text


def test_master_weights_start_from_the_files_own_digits(folder):
    pieces = Engine(folder, dtype="bfloat16", master_weights=True).optimizer.pieces()
    masters = {piece.name: piece.values for piece in pieces}
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert torch.equal(masters[f"{name}.master"].cpu(), tensor)


def test_an_older_config_with_rope_scaling(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    old = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    (folder / "config.json").write_text(json.dumps(config | old))
    assert_scores_as_transformers(folder)


@pytest.mark.parametrize("head", ["same", "different", "alone", "no prefix"])
def test_a_tied_config_reads_its_weights_as_transformers_does(folder, head):
    def edit(tensors):
        if head == "same":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if head == "alone":
            del tensors["model.embed_tokens.weight"]
        if head == "no prefix":
            return {name.removeprefix("model."): each for name, each in tensors.items() if "lm_head" not in name}
        return tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}

    edit_config(folder, tie_word_embeddings=True)
    edit_weights(folder, edit)
    assert_scores_as_transformers(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "the weights lack transformer.h.0"),
        ({"model_type": "whisper"}, "model type 'whisper', and is not a causal language model"),
        ({"model_type": "future"}, "model type 'future', which is not known"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected tensor, model.layers.1"),
        ({"intermediate_size": 80}, r"gate_proj.weight is torch.float32 \[72, 48\]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=message):
        Engine(folder).prepare()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled weights"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "damaged"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_folder_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(UsageError, match=message):
        Engine(folder).prepare()


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "../model.safetensors"}}')
    with pytest.raises(UsageError, match="files beside it"):
        Engine(folder).prepare()
