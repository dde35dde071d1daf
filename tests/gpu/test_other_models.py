"""Adapters, 4-bit weights, the fallback and the patch, in bf16 on the GPU."""

import numpy as np
import pytest
import torch
import transformers

import packtrain
from packtrain import Engine, Example
from packtrain.cli.main import main
from tests.support import adapters, oracle, shrinking, tiny
from tests.support.bf16 import ATTENTION, assert_as_accurate_as_eager, assert_whole_gradient_as_accurate_as_eager

pytestmark = pytest.mark.gpu


def bf16_model(folder, model_type, **overrides):
    shrinking.model(model_type, **overrides).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def examples():
    return [*tiny.documents([2, 300, 77]), tiny.tree(90, [40, 1, 130])]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("model_type", "four_bit"), [("llama", 0), ("qwen2", 1), ("exaone4", 0), ("exaone4", 1)])
def test_a_lora_step_equals_peft_to_bf16_rounding(tmp_path, model_type, four_bit, recompute):
    base = bf16_model(tmp_path / "base", model_type)
    options = {"dtype": "bfloat16", "lora_r": 8, "learning_rate": 3e-3, "gradient_checkpointing": recompute}
    engine = adapters.trained(base, tmp_path / "adapter", load_in_4bit=bool(four_bit), **options)
    actual = oracle.engine_loss_and_gradients(engine, examples())
    if four_bit:
        adapters.round_to_4_bits(base, torch.bfloat16)
    assert_as_accurate_as_eager(actual, tmp_path / "adapter", examples(), adapters)


def test_lora_with_dropout_and_added_tokens_does_not_depend_on_the_micro_batch(tmp_path):
    base, old = bf16_model(tmp_path / "base", "qwen3", tie_word_embeddings=True), len(tiny.tokenizer())
    (tmp_path / "tokens.txt").write_text("\n".join(f"<{number}>" for number in range(200)))
    some = [
        Example.of((tokens, np.ones(150))) for tokens in np.random.default_rng(0).integers(old + 200, size=(3, 150))
    ]
    options = {"dtype": "bfloat16", "add_tokens": tmp_path / "tokens.txt", "lora_dropout": 0.2, "learning_rate": 3e-3}
    adapters.trained(base, tmp_path / "adapter", some, **options)

    def step(**options):
        return oracle.engine_loss_and_gradients(Engine(tmp_path / "adapter", **options), some)

    oracle.assert_same_step(step(micro_batch_tokens=1, gradient_checkpointing=True), step(), 2e-2)
    assert main(["export", str(tmp_path / "adapter"), "--output-dir", str(tmp_path / "merged"), "--dtype=float32"]) == 0
    exact, eager = (
        oracle.loss_and_gradients(oracle.load(tmp_path / "merged", dtype).cuda(), some)[1]["model.embed_tokens.weight"]
        for dtype in (torch.float64, torch.bfloat16)
    )
    rows = step(lora_dropout=0)[1][f"model.embed_tokens.weight[{old}:512]"]
    assert oracle.error(rows, exact[old:]) <= 2 * oracle.error(eager[old:], exact[old:])


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt2",
        "cohere2",
        "starcoder2",
        "gpt_neox",
        "olmoe",
        "granite_swa",
        "deepseek_v3",
        "lfm2_moe",
        "qwen3_next",
        "bloom",
    ],
)
def test_a_fallback_step_equals_transformers_to_bf16_rounding(tmp_path, model_type):
    folder = bf16_model(tmp_path, model_type)
    for options in ({}, {"micro_batch_tokens": 100, "gradient_checkpointing": True}):
        engine = Engine(folder, **options)
        assert engine.model.route.packs == (model_type not in ("lfm2_moe", "qwen3_next", "bloom"))
        assert engine.model.route.head is not None
        actual = oracle.engine_loss_and_gradients(engine, examples())
        assert_whole_gradient_as_accurate_as_eager(actual, folder, examples())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_patched_model_under_autocast_runs_flash_attention_and_the_fused_loss(tmp_path, dtype):
    folder, lengths = bf16_model(tmp_path, "mistral"), [200, 31, 90]
    rows = [np.random.default_rng(length).integers(4, tiny.VOCABULARY, size=length) for length in lengths]
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])
    model = packtrain.patch(oracle.load(folder, dtype).cuda().train())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**{name: each.cuda() for name, each in batch.items()}).loss
        loss.backward()
        torch.cuda.synchronize()
    launched = " ".join(event.key for event in profile.key_averages())
    assert ATTENTION in launched
    assert "_exponentiate" in launched
    actual = loss.item(), {name: each.grad for name, each in model.named_parameters()}
    assert_as_accurate_as_eager(actual, folder, [Example.of((row, np.ones(len(row)))) for row in rows])
