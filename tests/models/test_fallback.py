"""Fallback models: each takes the fastest route that gives a plain loop's step, and says so if that is a slow one."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.models.fallback.model import FallbackModel
from tests.support import adapters, oracle, published, shrinking, tiny
from tests.support.runs import metrics_of, repeatable_metrics_of
from tests.survey import examples

PACKED = [
    *("gpt2", "cohere", "cohere2", "starcoder2", "olmo", "gpt_neox", "phi", "opt", "glm4"),
    *("gptj", "falcon"),
    *("qwen2_moe", "olmoe", "granite_swa", "deepseek_v3"),
]
ALONE = ["bloom", "mpt", "mamba", "lfm2_moe", "jamba", "qwen3_next", "bamba"]


def assert_exact(folder, **options):
    engine = Engine(folder, dtype="float32", **options)
    expected = oracle.loss_and_gradients(oracle.load(folder), examples())
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples()), expected)
    assert isinstance(engine.model, FallbackModel)
    return engine


@pytest.mark.parametrize("model_type", PACKED + ALONE)
def test_a_step_equals_transformers(tmp_path, caplog, model_type):
    folder = shrinking.save_model(tmp_path, model_type)
    route = assert_exact(folder).model.route
    assert route.packs == (model_type in PACKED)
    assert ("each sequence runs alone" in caplog.text) == (model_type in ALONE)
    assert (route.head is not None) == (model_type != "bamba")  # whose loss has a term of the full logits
    assert_exact(folder, micro_batch_tokens=30, gradient_checkpointing=True)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("gemma2", {"hidden_activation": "relu"}),
        ("gpt_oss", {"hidden_act": "gelu"}),
    ],
)
def test_a_setting_that_the_decoder_lacks_goes_to_the_fallback(tmp_path, caplog, family, setting):
    assert assert_exact(tiny.save_model(tmp_path, family, **setting)).model.route.packs
    assert f"has {next(iter(setting))}" in caplog.text


def test_value_heads_that_the_key_heads_do_not_divide_are_refused(tmp_path, caplog):
    folder = tiny.save_model(tmp_path, "qwen3_5_text", linear_num_key_heads=4)
    with pytest.raises(UsageError, match="fails on plain tokens"):
        Engine(folder).forward_backward(tiny.documents([9]))
    assert "has linear_num_value_heads 6 for 4 key heads" in caplog.text


def test_a_head_that_the_fused_one_cannot_follow_keeps_its_full_logits(tmp_path, monkeypatch, caplog):
    forward = transformers.OlmoForCausalLM.forward

    def bent(self, *, labels=None, **inputs):
        outputs = forward(self, **inputs)
        outputs.logits = outputs.logits.clamp(max=4)
        return outputs

    monkeypatch.setattr(transformers.OlmoForCausalLM, "forward", bent)
    assert assert_exact(shrinking.save_model(tmp_path, "olmo")).model.route.packs
    assert "its logits are computed in full" in caplog.text


def test_a_faint_leak_between_documents_is_found_in_bf16(tmp_path, monkeypatch):
    mlp = transformers.models.olmo.modeling_olmo.OlmoMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, rows: forward(self, rows) + 1e-6 * rows.cumsum(1))
    (reason,) = Engine(shrinking.save_model(tmp_path, "olmo"), dtype="bfloat16").model.route.reasons
    assert "its state would cross from one document to the next" in reason


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(UsageError, match="so it is not causal"):
        Engine(shrinking.save_model(tmp_path / "ahead", "bert-generation", is_decoder=False)).prepare()
    with pytest.raises(UsageError, match="is an encoder with no classes"):
        Engine(shrinking.save_model(tmp_path / "bert", "bert", is_decoder=False)).prepare()


def test_a_router_loss_is_included_or_its_absence_is_said(tmp_path, caplog, chats_file):
    settings = {"router_aux_loss_coef": 0.5}
    off = shrinking.save_model(tmp_path / "off", "olmoe", output_router_logits=False, **settings)
    assert_exact(off)
    assert "--router-aux-loss-coef 0.5 turns it on" in caplog.text

    on = shrinking.save_model(tmp_path / "on", "olmoe", **settings)
    actual = oracle.engine_loss_and_gradients(Engine(off, dtype="float32", **settings), examples())
    oracle.assert_same_step(actual, oracle.loss_and_gradients(oracle.load(on), examples()))
    assert packtrain.sft(on, chats_file, tmp_path / "run", max_steps=1)["auxiliary_loss"] > 0.5
    with pytest.raises(UsageError, match="has no router"):
        Engine(shrinking.save_model(tmp_path / "dense", "olmo"), **settings).prepare()


@pytest.mark.parametrize("model_type", ["gpt2", "olmoe", "jamba"])
def test_a_run_learns_resumes_exactly_and_loads_in_transformers(tmp_path, chats_file, model_type):
    base = shrinking.save_model(tmp_path / "base", model_type)
    options = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "dtype": "float32", "batch_size": 4}
    packtrain.sft(base, chats_file, tmp_path / "whole", max_steps=6, **options)
    for steps in (2, 6):
        packtrain.sft(base, chats_file, tmp_path / "resumed", max_steps=steps, resume=True, **options)
    assert repeatable_metrics_of(tmp_path / "resumed") == repeatable_metrics_of(tmp_path / "whole")
    assert metrics_of(tmp_path / "whole")[-1]["loss"] < 0.8 * metrics_of(tmp_path / "whole")[0]["loss"]
    assert_exact(tmp_path / "resumed")
    before, after = (json.loads((each / "config.json").read_text()) for each in (base, tmp_path / "whole"))
    assert after == before


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_positions_that_a_model_lacks_are_refused(tmp_path, chats_file, model_type):
    base = shrinking.save_model(tmp_path / "base", model_type)
    with pytest.raises(UsageError, match="Example 2 has 513 tokens"):
        Engine(base).logprobs(tiny.documents([512, 513]))
    with pytest.raises(UsageError, match="has only 512 positions"):
        packtrain.sft(base, chats_file, tmp_path / "run", max_length=513)


CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, rows: rows.tanh())
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch, chats_file):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, marker = tiny.save_model(tmp_path / "base", "llama"), tmp_path / "ran"
    (base / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    written = json.loads((base / "config.json").read_text()) | {"auto_map": classes}

    (base / "config.json").write_text(json.dumps(written))
    Engine(base).prepare()  # transformers has this type itself
    (base / "config.json").write_text(json.dumps(written | {"model_type": "own"}))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        Engine(base)
    assert not marker.exists()

    options = {"lr_scheduler_type": "constant", "dtype": "float32"}
    packtrain.sft(base, chats_file, tmp_path / "run", max_steps=1, trust_remote_code=True, **options)
    with pytest.raises(UsageError, match="--trust-remote-code"):
        packtrain.sft(base, chats_file, tmp_path / "run", max_steps=2, resume=True, **options)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", trust_remote_code=True)
    assert type(reference).__name__ == "OwnModel"
    actual = Engine(tmp_path / "run", dtype="float32", trust_remote_code=True).logprobs(examples())
    assert oracle.error(torch.cat(actual), oracle.logprobs(reference, examples())) < 1e-5


def save_with_vision(folder, model_type):
    config = shrinking.small_config(model_type)
    if model_type == "mllama":
        config.text_config.cross_attention_layers = [1]
        config.vision_config.update({"num_global_layers": 1, "intermediate_layers_indices": [0], "image_size": 28})
        config.vision_config.vision_output_dim = 128
    tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 28}')
    return folder


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "mllama"])
def test_a_vision_tower_is_kept(tmp_path, model_type):
    base = save_with_vision(tmp_path / "base", model_type)
    engine = Engine(base, dtype="float32")
    expected = oracle.loss_and_gradients(published.in_class_of(base), examples())
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples()), expected)
    engine.save(tmp_path / "full")
    assert published.tensors_in(tmp_path / "full").keys() == published.tensors_in(base).keys()

    expected = torch.cat(adapters.trained(base, tmp_path / "adapter").logprobs(examples()))
    assert main(["export", str(tmp_path / "adapter"), "--output-dir", str(merged := tmp_path / "merged")]) == 0
    assert load_file(merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert json.loads((merged / "preprocessor_config.json").read_text()) == {"size": 28}
    assert oracle.error(oracle.logprobs(oracle.load(merged), examples()), expected) < 1e-5


def test_master_weights_start_from_the_files_digits_under_older_names(tmp_path):
    stored = load_file(shrinking.save_model(tmp_path, "gpt2") / "model.safetensors")
    stored = {name: each.clone() for name, each in stored.items()}
    save_file(
        {name.removeprefix("transformer."): each for name, each in stored.items()}, tmp_path / "model.safetensors"
    )
    pieces = Engine(tmp_path, dtype="bfloat16", master_weights=True).optimizer.pieces()
    masters = {piece.name: piece.values for piece in pieces}
    assert all(torch.equal(masters[f"{name}.master"].cpu(), each) for name, each in stored.items())
