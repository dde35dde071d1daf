"""QLoRA equals PEFT on the weights as transformers and bitsandbytes quantise them."""

import pytest

from packtrain import Engine, UsageError
from packtrain.cli.main import main
from tests.support import adapters, oracle, shrinking, tiny


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"gradient_checkpointing": True}),
        ("qwen2", {"lora_target_modules": "v_proj"}),
        ("gemma4_text", {}),
        ("qwen3_5_text", {}),
        ("exaone4", {}),
    ],
)
def test_a_step_equals_peft_on_the_rounded_weights(tmp_path, model_type, options):
    width = 128 if model_type == "exaone4" else 96
    base, examples = (
        shrinking.save_model(tmp_path / "base", model_type, intermediate_size=width),
        tiny.documents([30, 7]),
    )
    engine = adapters.trained(base, tmp_path / "adapter", load_in_4bit=True, **options)
    actual = oracle.engine_loss_and_gradients(engine, examples)
    assert oracle.error(actual[0], adapters.loss_and_gradients(adapters.load(tmp_path / "adapter"), examples)[0]) > 1e-3
    adapters.round_to_4_bits(base)
    oracle.assert_same_step(actual, adapters.loss_and_gradients(adapters.load(tmp_path / "adapter"), examples))


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_5_moe_text", {}), ("gpt_oss", {}), ("gemma4_text", tiny.GEMMA_4_EXPERTS)]
)
def test_each_expert_is_rounded_as_bitsandbytes_rounds_a_linear_layer(tmp_path, family, sizes):
    base, examples = tiny.save_model(tmp_path / "base", family, **sizes), tiny.documents([30, 7])
    engine = adapters.trained(base, tmp_path / "adapter", load_in_4bit=True)
    actual = oracle.engine_loss_and_gradients(engine, examples)
    model = oracle.load(base)
    for name, weight in model.named_parameters():
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if is_stack or (name.endswith("proj.weight") and "router" not in name) or "in_proj_" in name:
            matrices = weight.data.mT if is_stack and family == "gpt_oss" else weight.data
            for matrix in matrices if is_stack else [matrices]:
                matrix.copy_(adapters.in_4_bits(matrix))
    model.save_pretrained(base)
    oracle.assert_same_step(actual, adapters.loss_and_gradients(adapters.load(tmp_path / "adapter"), examples))


def test_a_model_that_was_saved_in_4_bits_takes_an_adapter_but_no_merge(tmp_path, capsys):
    plain, examples = shrinking.save_model(tmp_path / "plain", "llama", intermediate_size=128), tiny.documents([30])
    adapters.quantised(plain).save_pretrained(tmp_path / "small")
    tiny.tokenizer().save_pretrained(tmp_path / "small")
    engine = adapters.trained(tmp_path / "small", tmp_path / "adapter")
    expected = adapters.trained(plain, tmp_path / "other", load_in_4bit=True).logprobs(examples)[0]
    assert oracle.error(engine.logprobs(examples)[0], expected) < 1e-3
    with pytest.raises(UsageError, match="Add --lora-r"):
        Engine(tmp_path / "small").prepare()
    assert main(["export", str(tmp_path / "adapter"), "--output-dir", str(tmp_path / "merged")]) == 2
    assert "Give the unquantised model" in capsys.readouterr().err


def test_the_fallback_refuses_widths_that_bitsandbytes_misreads_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UsageError, match=r"down_proj.weight is not a multiple of 64. Use a GPU"):
        Engine(shrinking.save_model(tmp_path, "exaone4"), lora_r=4, load_in_4bit=True).prepare()
