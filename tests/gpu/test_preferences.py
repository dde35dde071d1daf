"""DPO in bf16 on the card."""

import math

import pytest

import packtrain
from tests.support import preferences, shrinking
from tests.support.runs import metrics_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"lora_r": 8}, {"gradient_checkpointing": True, "micro_batch_tokens": 200}])
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt2"])
def test_the_loss_starts_at_ln_2_and_then_falls(tmp_path, model_type, options):
    base, rows = shrinking.save_model(tmp_path / "base", model_type), preferences.pairs(64)
    options = options | {"cache_dir": tmp_path / "cache", "num_train_epochs": 1}
    packtrain.dpo(base, rows, tmp_path / "still", learning_rate=0, **options)
    losses = [line["loss"] for line in metrics_of(tmp_path / "still")]
    assert sum(abs(loss - math.log(2)) for loss in losses) / len(losses) < 2e-3
    assert packtrain.dpo(base, rows, tmp_path / "moved", learning_rate=1e-3, **options)["loss"] < 0.5
