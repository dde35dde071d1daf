"""The text models of multimodal checkpoints: their adapters, their added tokens, and what they leave out of memory."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import packtrain
from packtrain import Engine, Example
from packtrain.cli.main import main
from packtrain.errors import UsageError
from packtrain.models.fallback import host_checks
from packtrain.models.fallback.model import FallbackModel
from tests.support import adapters, oracle, published, tiny
from tests.support.published import EXAMPLES, in_class_of, logprobs_of, tensors_in
from tests.support.routes import ON_GPU


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda name: published.BASES[name](tmp_path_factory.mktemp(name)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def merged(base, adapter):
    folder = adapter.with_name(f"{adapter.name}-merged")
    assert main(["export", str(adapter), "--output-dir", str(folder)]) == 0
    return in_class_of(base, folder)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_fallback"])
def test_towers_are_not_held_and_outlive_the_files_that_they_came_from(base_of, tmp_path, name):
    base = shutil.copytree(base_of(name), tmp_path / "base")
    engine = Engine(base, dtype="bfloat16")
    engine.save(tmp_path / "first")
    assert not [name for name in engine.model.state_dict() if "visual" in name or "mtp" in name]
    (base / "model.safetensors").write_bytes(b"")
    engine.save(tmp_path / "second")
    saved = tensors_in(tmp_path / "second")
    for key, tensor in tensors_in(base_of(name)).items():
        assert torch.equal(saved[key], tensor if "visual" in key else tensor.bfloat16()), key


@pytest.mark.skipif(ON_GPU, reason="a GPU's weights cannot be attached in one process")
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_text_class", "gemma3"])
def test_a_reader_of_live_weights_finds_the_adapter_under_either_class(base_of, tmp_path, name):
    engine = Engine(base_of(name), share_weights=tmp_path / "s", learning_rate=0.01, lora_r=4)
    engine.forward_backward(EXAMPLES)
    engine.step()
    with packtrain.attach(tmp_path / "s") as live:
        assert torch.equal(torch.cat(live.logprobs(EXAMPLES)), torch.cat(engine.logprobs(EXAMPLES)))
    engine.close(wait=False)


_PATTERNS = {"rank_pattern": {"^model.layers.0.mlp.up_proj": 2}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 3}}
_SAVING = {"target_modules": ["up_proj"], "layers_to_transform": [1], "modules_to_save": ["norm", "lm_head"]}


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    ("is_text_class", "settings"),
    [(True, {"target_modules": "all-linear", **_PATTERNS}), (True, _SAVING), (False, {"target_modules": "all-linear"})],
)
def test_pefts_adapter_for_either_class_is_trained_further_and_merged(base_of, tmp_path, is_text_class, settings):
    base, theirs, ours = base_of("qwen3_5"), tmp_path / "theirs", tmp_path / "ours"
    model = oracle.load(base) if is_text_class else in_class_of(base)
    expected = logprobs_of(adapters.made_by_peft(model, theirs, **settings))
    assert_close(torch.cat(Engine(theirs, max_length=64).logprobs(EXAMPLES)), expected)
    assert_close(logprobs_of(merged(base, theirs)), expected)
    assert main(["plan", "--model", str(theirs), "--gpu", "h100"]) == 0

    trained = published.train_and_save(theirs, ours)
    assert_close(logprobs_of(peft.PeftModel.from_pretrained(in_class_of(base), ours)), trained)
    assert_close(logprobs_of(merged(base, ours)), trained)


def test_peft_refuses_our_adapter_on_the_text_class_instead_of_ignoring_it(base_of, tmp_path):
    Engine(base_of("qwen3_5"), lora_r=4).save(tmp_path)
    with pytest.raises(ValueError, match="Target modules"):
        peft.PeftModel.from_pretrained(oracle.load(base_of("qwen3_5")), tmp_path)


def test_an_adapter_of_the_text_class_that_lacks_a_layer_is_refused(base_of, tmp_path):
    adapters.made_by_peft(oracle.load(base_of("qwen3_5")), tmp_path, target_modules=["up_proj"])
    kept = {key: each for key, each in tensors_in(tmp_path).items() if ".layers.1." not in key}
    save_file(kept, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UsageError, match=r"lacks model\.layers\.1\.mlp\.up_proj"):
        Engine(tmp_path)


def test_an_adapter_with_the_names_of_transformers_4_is_read(base_of, tmp_path):
    expected = logprobs_of(adapters.made_by_peft(in_class_of(base_of("gemma3")), tmp_path, target_modules=["q_proj"]))
    renamed = {
        key.replace(".model.language_model.", ".language_model.model.").replace(
            ".model.vision_tower.", ".vision_tower.vision_model."
        ): each
        for key, each in tensors_in(tmp_path).items()
    }
    save_file(renamed, tmp_path / "adapter_model.safetensors")
    assert_close(torch.cat(Engine(tmp_path, max_length=64).logprobs(EXAMPLES)), expected)


@pytest.mark.parametrize("options", [{}, {"lora_r": 4}])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe"], ids=["native", "fallback"])
def test_added_tokens_grow_gemma_4s_embeddings_for_each_layer(base_of, tmp_path, name, options):
    base, saved, tokens = base_of(name), tmp_path / "saved", tmp_path / "tokens.txt"
    tokens.write_text("\n".join(f"<new{number}>" for number in range(60)))
    last = len(tiny.tokenizer()) + 59
    assert last > tiny.VOCABULARY
    examples = [Example.of(([5, last, 9, last - 1, 7], [1] * 5))]
    trained = published.train_and_save(base, saved, examples, add_tokens=str(tokens), **options)
    assert_close(torch.cat(Engine(saved, max_length=64).logprobs(examples)), trained)
    assert_close(logprobs_of(merged(base, saved), examples), trained)
    if options:
        assert_close(logprobs_of(adapters.load(saved), examples), trained)


@pytest.mark.parametrize("options", [{}, {"lora_r": 4}])
@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_fallback"])
def test_added_tokens_grow_the_tables_of_a_multi_token_head(base_of, tmp_path, name, options):
    base, key = shutil.copytree(base_of(name), tmp_path / "base"), "model.layers.2.shared_head.head.weight"
    table = torch.randn(tiny.VOCABULARY, 48)
    save_file(tensors_in(base) | {key: table}, base / "model.safetensors")
    (tmp_path / "tokens.txt").write_text("\n".join(f"<new{number}>" for number in range(60)))
    Engine(base, add_tokens=str(tmp_path / "tokens.txt"), **options).save(tmp_path / "saved")
    vocabulary = merged(base, tmp_path / "saved").config.vocab_size
    grown = tensors_in(tmp_path / "saved-merged")[key]
    assert len(grown) == vocabulary > len(table)
    assert torch.equal(grown[: len(table)], table)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_every_command_takes_a_multimodal_checkpoint(base_of, tmp_path, capsys, name):
    base, options = base_of(name), {"max_steps": 2, "max_length": 128, "save_steps": 1}
    packtrain.sft(base, tiny.chats(4), tmp_path / "sft", **options)
    pairs = [{"prompt": "the red", "chosen": " boat", "rejected": " dawn"}]
    packtrain.dpo(base, pairs, tmp_path / "dpo", **options)
    sampling = {"reward": [lambda completions, **_: [len(each) for each in completions]], "max_completion_length": 4}
    packtrain.grpo(base, [{"prompt": "the red"}], tmp_path / "grpo", num_generations=2, **sampling, **options)
    for folder in ("sft", "sft/checkpoint-1", "dpo", "grpo"):
        assert tensors_in(tmp_path / folder).keys() == tensors_in(base).keys()
    assert main(["plan", "--model", str(base), "--gpu", "h100", "--lora-r", "4"]) == 0

    texts = ["the red boat sails", "a"]
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts])
    capsys.readouterr()
    settings = ["--temperature", "0", "--max-new-tokens", "5"]
    assert main(["generate", "--model", str(tmp_path / "sft"), "--data", str(prompts), *settings]) == 0
    model, rows = in_class_of(base, tmp_path / "sft"), capsys.readouterr().out.splitlines()
    for prompt, row in zip(tiny.tokenizer()(texts)["input_ids"], map(json.loads, rows), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
        assert prompt + row["token_ids"] == expected[0].tolist()


class OnGpu(torch.Tensor):
    """Stands for a tensor on another device."""


def test_a_model_on_the_host_is_checked_with_a_kernel_that_needs_a_gpu(base_of, monkeypatch):
    layers = transformers.models.qwen3_5.modeling_qwen3_5
    plain = layers.torch_chunk_gated_delta_rule

    def like_fla(query, *arguments, **keywords):
        if not isinstance(query, OnGpu):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return plain(query, *arguments, **keywords)

    def moved(values, device):
        kind = OnGpu if device.type == "cuda" else torch.Tensor
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.as_subclass(kind), values)

    def trained(model):
        return {name for name, each in model.named_parameters() if each.requires_grad}

    expected = FallbackModel(in_class_of(base_of("qwen3_5")), "plain")
    monkeypatch.setattr(layers, "torch_chunk_gated_delta_rule", like_fla)
    monkeypatch.setattr(host_checks, "moved", moved)
    with pytest.raises(UsageError, match="cpu tensor"):
        FallbackModel(in_class_of(base_of("qwen3_5")), "hybrid")
    hf_model = in_class_of(base_of("qwen3_5"))
    with host_checks.recurrent_layers_on(torch.device("cuda"), hf_model):
        model = FallbackModel(hf_model, "hybrid")
    assert (model.route, trained(model), model.sites().keys()) == (
        expected.route,
        trained(expected),
        expected.sites().keys(),
    )
    with pytest.raises(ValueError, match="cpu tensor"):  # nothing is moved afterwards
        logprobs_of(hf_model)
