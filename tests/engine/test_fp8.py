"""Whole steps in FP8: natively on a GPU that has it, and otherwise through the reference implementations."""

import pytest
import torch

from packtrain import Engine, UsageError
from packtrain.ops import backend
from tests.support import adapters, oracle, shrinking, tiny
from tests.support.routes import ON_GPU

SIZES = {"hidden_size": 192, "intermediate_size": 528, "num_hidden_layers": 3, "head_dim": 64}


@pytest.fixture
def _has_fp8(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(backend, "has_fp8", lambda device: True)
    elif not backend.has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8")


def whole_step(folder, **options):
    examples = [*tiny.documents([2, 100, 77]), tiny.tree(50, [40, 1, 30])]
    loss, gradients = oracle.engine_loss_and_gradients(Engine(folder, **options), examples)
    return loss, torch.cat([each.flatten() for each in gradients.values()])


@pytest.mark.usefixtures("_has_fp8")
@pytest.mark.parametrize("lora", [False, True])
def test_a_step_errs_as_much_more_than_bf16_as_it_has_fewer_bits(tmp_path, lora):
    """Four bits fewer make 16 times the error."""
    tiny.model("qwen3", **SIZES).bfloat16().save_pretrained(folder := tmp_path / "base")
    tiny.tokenizer().save_pretrained(folder)
    if lora:
        adapters.trained(folder, folder := tmp_path / "adapter", lora_r=8, learning_rate=3e-3)
    loss, exact = whole_step(folder, dtype="float32")
    usual = oracle.error(whole_step(folder, dtype="bfloat16")[1], exact)
    for level in ("nothing", "cheap", "blocks"):
        rounded_loss, rounded = whole_step(folder, fp8=True, recompute=level)
        assert oracle.error(rounded_loss, loss) < 1e-2
        assert 2 * usual < oracle.error(rounded, exact) < 20 * usual


@pytest.mark.usefixtures("_has_fp8")
def test_an_adapter_trained_on_fp8_weights_is_saved_and_loads_without_them(model_folder, tmp_path):
    engine, examples = Engine(model_folder, fp8=True, lora_r=4, learning_rate=1e-2), tiny.documents([30, 40])
    before = torch.cat(engine.logprobs(examples)).mean()
    for _ in range(5):
        engine.forward_backward(examples)
        engine.step()
    engine.save(tmp_path / "adapter")
    assert torch.cat(Engine(tmp_path / "adapter").logprobs(examples)).mean() > before + 0.5


def test_a_device_without_fp8_is_named_before_anything_is_loaded(monkeypatch):
    monkeypatch.setattr(backend, "has_fp8", lambda device: False)
    with pytest.raises(UsageError, match=r"has no FP8.*Leave out --fp8"):
        Engine("no such model", fp8=True)


@pytest.mark.usefixtures("_has_fp8")
def test_what_fp8_cannot_do_is_said(tmp_path, caplog):
    with pytest.raises(UsageError, match="Give only one"):
        Engine("no such model", fp8=True, load_in_4bit=True)
    with pytest.raises(UsageError, match=r"own decoder, and .*fallback runs on"):
        Engine(shrinking.save_model(tmp_path / "fallback", "gpt2"), fp8=True)
    Engine(tiny.save_model(tmp_path / "odd", "llama", intermediate_size=40), fp8=True).prepare()
    assert "stay out of FP8" in caplog.text
