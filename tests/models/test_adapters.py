"""An adapter means the same in packtrain, in PEFT and merged."""

import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import packtrain
from packtrain import Engine, Example, UsageError
from packtrain.cli.main import main
from packtrain.config.base import flag
from tests.support import adapters, oracle, published, shrinking, tiny
from tests.support.runs import repeatable_metrics_of

NEW_TOKENS = [f"<new_{number}>" for number in range(70)]


def base_model(folder, family, **overrides):
    if family in ("llama", "phi3", "qwen2", "gemma2", "gemma4_text", "qwen3_5_text"):
        return tiny.save_model(folder, family, **overrides)
    return shrinking.save_model(folder, family, **overrides)


def examples():
    return [*tiny.documents([2, 31]), tiny.tree(9, [4, 11])]


def merged(adapter, folder):
    assert main(["export", str(adapter), "--output-dir", str(folder)]) == 0
    return folder


def assert_means_the_same_everywhere(expected, adapter, some):
    folder = merged(adapter, adapter.with_name("merged"))
    for actual in (
        torch.cat(Engine(adapter, dtype="float32").logprobs(some)),
        oracle.logprobs(adapters.load(adapter), some),
        oracle.logprobs(oracle.load(folder), some),
        torch.cat(Engine(folder, dtype="float32").logprobs(some)),
    ):
        assert oracle.error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"lora_target_modules": "v_proj,up_proj", "use_rslora": True, "lora_alpha": 3.5}),
        ("llama", {"lora_modules_to_save": "lm_head,input_layernorm", "gradient_checkpointing": True}),
        ("qwen2", {"micro_batch_tokens": 1}),
        ("phi3", {}),
        ("gemma2", {"gradient_checkpointing": True}),
        ("gemma4_text", {}),
        ("gemma4_text", {"lora_modules_to_save": "embed_tokens_per_layer", "gradient_checkpointing": True}),
        ("gemma4_text", {"lora_target_modules": "layers.4.self_attn.q_proj,layers.2.self_attn.v_proj"}),
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"lora_target_modules": "in_proj_qkv,in_proj_a", "lora_modules_to_save": "conv1d"}),
        ("gpt2", {}),
        ("gpt_neox", {"gradient_checkpointing": True}),
        ("mixtral", {}),
        ("lfm2", {}),
        ("mamba", {}),
    ],
)
def test_gradients_equal_pefts_and_the_adapter_loads_and_merges(tmp_path, family, options):
    base = base_model(tmp_path / "base", family)
    engine = adapters.trained(base, tmp_path / "adapter", **options)
    expected = adapters.loss_and_gradients(adapters.load(tmp_path / "adapter"), examples())
    actual = oracle.engine_loss_and_gradients(engine, examples())
    assert actual[1].keys() == expected[1].keys()
    oracle.assert_same_step(actual, expected)

    trained = torch.cat(engine.logprobs(examples()))
    assert oracle.error(trained, oracle.logprobs(oracle.load(base), examples())) > 0.01
    assert_means_the_same_everywhere(trained, tmp_path / "adapter", examples())


def test_a_new_adapter_starts_as_its_base_model(model_folder):
    actual = torch.cat(Engine(model_folder, dtype="float32", lora_r=4).logprobs(examples()))
    assert oracle.error(actual, oracle.logprobs(oracle.load(model_folder), examples())) < 1e-5


def with_new_tokens():
    tokens = np.random.default_rng(0).integers(len(tiny.tokenizer()) - 20, len(tiny.tokenizer()) + 70, size=40)
    return [Example.of((tokens, np.ones(40)))]


@pytest.mark.filterwarnings("error:Found .* adapter keys")
@pytest.mark.parametrize("saved", [[], ["embed_tokens"]])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "starcoder2", "phi"])  # phi's head has a bias
def test_added_tokens_train_under_lora_and_survive_merging(tmp_path, family, tied, saved):
    base, old = base_model(tmp_path / "base", family, tie_word_embeddings=tied), len(tiny.tokenizer())
    (tmp_path / "tokens.txt").write_text("\n".join(NEW_TOKENS))
    options = {"add_tokens": tmp_path / "tokens.txt", "lora_modules_to_save": saved}
    if family == "phi" and tied and saved:
        with pytest.raises(UsageError, match="tied head without its bias"):
            Engine(base, lora_r=4, **options).prepare()
        return
    before = Engine(base, dtype="float32", lora_r=4, **options).model.vocabulary_parameters()
    engine = adapters.trained(base, tmp_path / "adapter", with_new_tokens(), **options)

    for name, weight in engine.model.vocabulary_parameters().items():
        if weight.ndim > 1:
            moved, is_saved = (weight != before[name]).any(1), bool(saved) and (tied or "embed" in name)
            assert moved[[token for token in with_new_tokens()[0].sequences[0].tokens[:-1] if token >= old]].all()
            assert moved[:old].any() == is_saved
    some = [*with_new_tokens(), *examples()]
    assert_means_the_same_everywhere(torch.cat(engine.logprobs(some)), tmp_path / "adapter", some)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "starcoder2"])
def test_the_gradient_of_added_rows_is_that_of_the_merged_model(tmp_path, family, tied):
    base, old = base_model(tmp_path / "base", family, tie_word_embeddings=tied), len(tiny.tokenizer())
    (tmp_path / "tokens.txt").write_text("\n".join(NEW_TOKENS))
    engine = adapters.trained(base, tmp_path / "adapter", with_new_tokens(), add_tokens=tmp_path / "tokens.txt")
    reference = oracle.load(merged(tmp_path / "adapter", tmp_path / "merged"))
    _, expected = oracle.loss_and_gradients(reference, with_new_tokens())
    _, actual = oracle.engine_loss_and_gradients(engine, with_new_tokens())
    rows = {name.partition("[")[0]: gradient for name, gradient in actual.items() if ".lora_" not in name}
    assert len(rows) == (1 if tied else 2)
    for name, gradient in rows.items():
        assert oracle.error(gradient, expected[name][old:]) < 1e-4


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 5}}),
        ("llama", {}, {"target_modules": r".*\.1\..*(gate|o)_proj", "use_rslora": True}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": [40, 5, 6]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("llama", {}, {"layers_to_transform": 0, "init_lora_weights": "nora"}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
        ("gpt2", {"tie_word_embeddings": True}, {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_made_by_peft_trains_on(tmp_path, family, overrides, settings):
    base = base_model(tmp_path / "base", family, **overrides)
    reference = adapters.made_by_peft(oracle.load(base), tmp_path / "theirs", **settings)
    engine = Engine(tmp_path / "theirs", dtype="float32", learning_rate=0.01)
    loss, expected = adapters.loss_and_gradients(reference, examples())
    expected = {name: gradient for name, gradient in expected.items() if "trainable_tokens" not in name}
    actual, gradients = oracle.engine_loss_and_gradients(engine, examples())
    oracle.assert_same_step((actual, {name: gradients[name] for name in expected}), (loss, expected))

    engine.forward_backward(examples())
    engine.step()
    assert oracle.engine_loss_and_gradients(engine, examples())[0] < loss
    engine.save(tmp_path / "ours")
    assert_means_the_same_everywhere(torch.cat(engine.logprobs(examples())), tmp_path / "ours", examples())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tie_that_peft_does_not_keep_is_not_kept_in_merging(tmp_path):
    base = oracle.load(base_model(tmp_path / "base", "gpt2", tie_word_embeddings=True))
    reference = adapters.made_by_peft(base, tmp_path / "theirs", modules_to_save=["wte"], ensure_weight_tying=True)
    assert_means_the_same_everywhere(oracle.logprobs(reference, examples()), tmp_path / "theirs", examples())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_peft_saved_with_resized_embeddings(tmp_path):
    model, tokenizer = oracle.load(base_model(tmp_path / "base", "llama")), tiny.tokenizer()
    tokenizer.add_tokens(NEW_TOKENS)
    model.resize_token_embeddings(len(tokenizer))
    reference = adapters.made_by_peft(model, tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")
    expected = oracle.logprobs(reference, with_new_tokens())
    assert_means_the_same_everywhere(expected, tmp_path / "theirs", with_new_tokens())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "LoRA on lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "only on linear layers"),
        ({"use_dora": True}, "sets use_dora"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_packtrain_lacks_of_peft_is_refused(model_folder, tmp_path, settings, message):
    adapters.made_by_peft(oracle.load(model_folder), tmp_path, **settings)
    with pytest.raises(UsageError, match=message):
        Engine(tmp_path).prepare()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_r": 4, "lora_target_modules": "lm_head"}, "lm_head is not a layer that can take LoRA.*modules-to-save"),
        ({"lora_r": 4, "lora_target_modules": "q_proj,qproj"}, "qproj is not a layer.*down_proj, gate_proj"),
        ({"lora_r": 4, "lora_modules_to_save": "head"}, "the model has no head"),
        ({"lora_r": 4, "lora_modules_to_save": "q_proj"}, "shares a matmul with a module to save"),
        ({"lora_r": 4, "lora_modules_to_save": "mlp,self_attn"}, "No layer is left"),
        ({"lora_alpha": 8}, "--lora-alpha is for LoRA, which is off"),
        ({"load_in_4bit": True}, "Add --lora-r"),
        ({"load_in_4bit": True, "lora_r": 4, "lora_modules_to_save": "down_proj"}, "down_proj is in 4 bits"),
    ],
)
def test_options_that_would_train_something_else_are_refused(model_folder, capsys, options, message):
    with pytest.raises(UsageError, match=message):
        Engine(model_folder, **options).prepare()
    flags = [flag(key) + ("" if value is True else f"={value}") for key, value in options.items()]
    assert main(["plan", "--model", str(model_folder), "--gpu", "h100", *flags]) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


def test_a_stored_adapter_keeps_its_shape_and_needs_its_base(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    adapters.trained(base, tmp_path / "adapter")
    with pytest.raises(UsageError, match="is an adapter with --lora-r 4"):
        Engine(tmp_path / "adapter", lora_r=8)
    shutil.rmtree(base)
    with pytest.raises(UsageError, match="its base model is missing"):
        Engine(tmp_path / "adapter")
    tiny.save_model(base, "llama", intermediate_size=80)
    with pytest.raises(UsageError, match="has no place in the model"):
        Engine(tmp_path / "adapter", accept_changed_base=True).prepare()
    command = ["export", str(tmp_path / "adapter"), "--output-dir", str(tmp_path / "merged"), "--accept-changed-base"]
    assert main(command) == 2
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("lost", "message"),
    [("tokenizer", "has no tokenizer"), ("lm_head", "lacks the rows"), ("base_model", "has no LoRA")],
)
def test_an_incomplete_adapter_is_refused(model_folder, tmp_path, lost, message):
    (tmp_path / "tokens.txt").write_text("<one>")
    adapters.trained(model_folder, folder := tmp_path / "adapter", add_tokens=tmp_path / "tokens.txt")
    for path in folder.glob(f"{lost}*"):
        path.unlink()
    path = folder / "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if lost not in name}, path)
    (folder / ".packtrain.json").unlink()  # as from another trainer, with no checksums
    with pytest.raises(UsageError, match=message):
        Engine(folder)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_is_refused_everywhere(folder, message, capsys):
    with pytest.raises(UsageError, match=message):
        Engine(folder).prepare()
    for command in (f"export {folder} --output-dir {folder}-merged", f"plan --model {folder} --gpu h100"):
        assert main(command.split()) == 2
        assert re.search(message, " ".join(capsys.readouterr().err.split()))


@pytest.mark.parametrize(
    ("family", "lost"),
    [("llama", "layers.1."), ("llama", "0.self_attn.k_proj"), ("llama", "model.norm"), ("gpt2", "h.1.attn.c_attn")],
)
def test_an_adapter_that_lacks_what_its_config_names_is_refused(tmp_path, capsys, family, lost):
    saved = {"lora_modules_to_save": "norm"} if family == "llama" else {}
    adapters.trained(base_model(tmp_path / "base", family), folder := tmp_path / "adapter", **saved)
    path = folder / "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if lost not in name}, path)
    (folder / ".packtrain.json").unlink()  # as from another trainer, with no checksums
    assert_is_refused_everywhere(folder, rf"lacks \S*{lost}", capsys)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj"], r"LoRA on \S+v_proj, which .* does not target"), (["q_proj", "v_proj", "lm_head"], "lacks lm_head")],
)
def test_an_adapter_whose_config_targets_other_layers_is_refused(model_folder, tmp_path, capsys, targets, message):
    adapters.trained(model_folder, folder := tmp_path / "adapter", lora_target_modules="q_proj,v_proj")
    edit_config(folder, target_modules=targets)
    assert_is_refused_everywhere(folder, message, capsys)


@pytest.mark.parametrize(
    ("settings", "edits"),
    [
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, {}),
        ({"layers_to_transform": [0], "layers_pattern": ["h", "layers"]}, {}),
        ({"layers_to_transform": []}, {}),
        ({"target_modules": ["q_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": 0}, {}),
        ({"exclude_modules": ["1.self_attn.v_proj"]}, {}),
        ({"target_modules": ".*_proj", "exclude_modules": r".*\.0\.mlp.*"}, {}),
        ({"target_modules": "all-linear", "modules_to_save": ["mlp"]}, {}),
        ({"target_modules": "all-linear"}, {"target_modules": "all-linear"}),
        ({}, {"corda_config": {"corda_method": "ipm"}}),  # as after its conversion to plain LoRA
    ],
)
def test_each_of_pefts_ways_to_choose_layers_loads(model_folder, tmp_path, settings, edits):
    reference = adapters.made_by_peft(oracle.load(model_folder), tmp_path, **settings)
    edit_config(tmp_path, **edits)
    actual = torch.cat(Engine(tmp_path, dtype="float32").logprobs(examples()))
    assert oracle.error(actual, oracle.logprobs(reference, examples())) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "lfm2_moe"])
def test_dropout_follows_the_step_and_not_how_it_is_cut(tmp_path, family):
    adapters.trained(base_model(tmp_path / "base", family), tmp_path / "adapter")

    def step(**options):
        engine = Engine(tmp_path / "adapter", dtype="float32", **{"lora_dropout": 0.3} | options)
        return engine, oracle.engine_loss_and_gradients(engine, examples())

    (engine, dropped), (plain, without) = step(), step(lora_dropout=0)
    oracle.assert_same_step(step(micro_batch_tokens=1, gradient_checkpointing=True)[1], dropped)
    next_step = oracle.engine_loss_and_gradients(engine, examples())
    assert len({dropped[0], without[0], next_step[0], step(seed=1)[1][0]}) == 4
    assert torch.equal(engine.logprobs(examples())[1], plain.logprobs(examples())[1])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_run_resumes_exactly_trains_further_and_scores(tmp_path, chats_file, capsys, family):
    base = base_model(tmp_path / "base", family)
    (tmp_path / "tokens.json").write_text(json.dumps(["harbour at", *NEW_TOKENS]))
    options = {"lora_r": 4, "lora_dropout": 0.1, "add_tokens": tmp_path / "tokens.json"}
    options |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "dtype": "float32"}
    packtrain.sft(base, chats_file, tmp_path / "whole", max_steps=6, **options)
    for steps in (2, 6):
        packtrain.sft(base, chats_file, tmp_path / "resumed", max_steps=steps, resume=True, **options)
    assert repeatable_metrics_of(tmp_path / "resumed") == repeatable_metrics_of(tmp_path / "whole")
    whole, resumed = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)

    assert main(["score", "--model", str(tmp_path / "whole"), "--data", str(chats_file), "--dtype", "float32"]) == 0
    scores = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    further = {"max_steps": 1, "batch_size": 20, "lora_dropout": 0, "dtype": "float32"}
    first = packtrain.sft(tmp_path / "whole", chats_file, tmp_path / "further", **further)
    assert first["loss"] == pytest.approx(-sum(s["logprob"] for s in scores) / sum(s["tokens"] for s in scores), 1e-5)
    written = json.loads((tmp_path / "further" / "adapter_config.json").read_text())
    assert written["base_model_name_or_path"] == str(base)
    assert load_file(tmp_path / "further" / "adapter_model.safetensors").keys() == whole.keys()


@pytest.mark.parametrize(
    ("family", "saved"),
    [("gemma3", ["mlp"]), ("gemma3", ["layers.0", "embed_tokens"]), ("gemma4", ["layers.1"]), ("lfm2", ["conv"])],
)
def test_peft_loads_modules_to_save_whose_short_name_is_ambiguous(tmp_path, family, saved):
    base, options = tiny.save_model(tmp_path / "base", family), {"lora_r": 4, "lora_modules_to_save": saved}
    trained = published.train_and_save(base, tmp_path / "adapter", **options)
    theirs = peft.PeftModel.from_pretrained(oracle.load(base), tmp_path / "adapter")
    for logprobs in (
        published.logprobs_of(theirs),
        torch.cat(Engine(tmp_path / "adapter", **options).logprobs(published.EXAMPLES)),
    ):
        torch.testing.assert_close(logprobs, trained, atol=2e-4, rtol=0)
    with pytest.raises(UsageError, match="is an adapter with --lora-modules-to-save"):
        Engine(tmp_path / "adapter", lora_modules_to_save=[*saved, "q_proj"])


@pytest.mark.parametrize(("family", "saved"), [("lfm2", "w1"), ("olmo2", "k_proj")])
def test_a_stored_adapter_with_part_of_a_fused_matmul_in_full_runs_on_the_fallback(tmp_path, caplog, family, saved):
    base = tiny.save_model(tmp_path / "base", family)
    theirs = adapters.made_by_peft(
        oracle.load(base), tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=[saved]
    )
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    ours = torch.cat(Engine(tmp_path / "adapter").logprobs(published.EXAMPLES))
    torch.testing.assert_close(ours, published.logprobs_of(theirs), atol=2e-4, rtol=0)
    assert "part of a fused matmul" in caplog.text
