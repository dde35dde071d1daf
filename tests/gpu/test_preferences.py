"""DPO and reward models in bf16 on the GPU."""

import math

import pytest

import packtrain
from tests.support import preferences, shrinking
from tests.support.runs import metrics_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"lora_r": 8}, {"gradient_checkpointing": True, "micro_batch_tokens": 200}])
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt2"])
def test_the_loss_starts_at_ln_2_and_then_falls_as_in_fp32(tmp_path, model_type, options):
    base, rows = shrinking.save_model(tmp_path / "base", model_type), preferences.pairs(64)
    options = options | {"cache_dir": tmp_path / "cache", "num_train_epochs": 1}
    packtrain.dpo(base, rows, tmp_path / "still", learning_rate=0, **options)
    losses = [line["loss"] for line in metrics_of(tmp_path / "still")]
    assert sum(abs(loss - math.log(2)) for loss in losses) / len(losses) < 2e-3
    moved, exact = (
        packtrain.dpo(base, rows, tmp_path / dtype, learning_rate=1e-3, dtype=dtype, **options)["loss"]
        for dtype in ("bfloat16", "float32")
    )
    assert exact < math.log(2) - 0.1
    assert abs(moved - exact) < (math.log(2) - exact) / 4


@pytest.mark.parametrize("options", [{}, {"lora_r": 8}, {"lora_r": 8, "load_in_4bit": True}])
@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_a_reward_model_learns_as_in_fp32(tmp_path, model_type, options):
    base, rows = shrinking.save_model(tmp_path / "base", model_type), preferences.pairs(64)
    options = options | {"eval_data": rows, "learning_rate": 1e-3}
    for dtype in ("bfloat16", "float32"):
        packtrain.reward(base, rows, tmp_path / dtype, dtype=dtype, **options)
    rounded, exact = (metrics_of(tmp_path / dtype) for dtype in ("bfloat16", "float32"))
    for name in ("loss", "grad_norm"):
        assert rounded[0][name] == pytest.approx(exact[0][name], rel=0.05)
    gain = math.log(2) - exact[-1]["eval_loss"]
    assert gain > 0.05
    assert abs(rounded[-1]["eval_loss"] - exact[-1]["eval_loss"]) < gain / 4
