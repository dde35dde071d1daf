"""What an adapter knows of the base that it was trained on."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import save_file

import packtrain
from packtrain import Engine
from packtrain.cli.main import main
from packtrain.errors import UsageError
from packtrain.models.families import FAMILIES
from tests.support import adapters, oracle, preferences, published, tiny
from tests.support.published import EXAMPLES


def scores(model, **options):
    return torch.cat(Engine(model, max_length=64, **options).logprobs(EXAMPLES))


@pytest.fixture
def base(tmp_path):
    return tiny.save_model(tmp_path / "base", "llama", hidden_size=64, num_attention_heads=4, intermediate_size=64)


def test_the_record_travels_with_the_adapters_two_files(base, tmp_path):
    trained = published.train_and_save(base, tmp_path / "adapter", lora_r=4, load_in_4bit=True)
    (copy := tmp_path / "copy").mkdir()
    for path in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(path, copy)
    torch.testing.assert_close(scores(copy), trained)
    unrounded = published.logprobs_of(adapters.load(copy))
    assert (unrounded - trained).abs().max() > 0.1
    torch.testing.assert_close(scores(copy, load_in_4bit=False), unrounded, atol=2e-4, rtol=0)

    further = published.train_and_save(copy, tmp_path / "further")
    torch.testing.assert_close(scores(tmp_path / "further", load_in_4bit=True), further)
    torch.testing.assert_close(scores(tmp_path / "further"), further)

    preferences.nudged(shutil.copytree(base, tmp_path / "old"), base)
    with pytest.raises(UsageError, match=r"other weight files.*--accept-changed-base"):
        scores(copy)
    moved = published.train_and_save(copy, tmp_path / "moved", accept_changed_base=True)
    torch.testing.assert_close(scores(tmp_path / "moved"), moved)


def test_the_run_speaks_for_an_adapter_without_a_record(base, tmp_path):
    run = tmp_path / "run"
    packtrain.sft(base, tiny.chats(2), run, max_steps=1, lora_r=4, load_in_4bit=True, learning_rate=0.01)
    expected = scores(run)
    bare = shutil.copytree(run, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoint-*", ".*"))
    save_file(published.tensors_in(run), bare / "adapter_model.safetensors")
    torch.testing.assert_close(scores(bare), expected)
    record = json.loads((bare / "run.json").read_text())
    (bare / "run.json").write_text(json.dumps(record | {"base_fingerprint": "0"}))
    with pytest.raises(UsageError, match="other weight files"):
        scores(bare)


def test_a_qlora_adapter_is_a_reference_in_4_bits(base, tmp_path):
    published.train_and_save(base, adapter := tmp_path / "adapter", lora_r=4, load_in_4bit=True)
    pairs = [{"prompt": "the red", "chosen": " boat", "rejected": " dawn"}]
    options = {"max_steps": 1, "ref_model": adapter, "max_length": 64}
    metrics = packtrain.dpo(adapter, pairs, tmp_path / "same", **options)
    assert metrics["loss"] == pytest.approx(0.693147, abs=1e-5)


def test_a_resumed_run_keeps_the_precision_that_it_took_from_its_adapter(base, tmp_path):
    published.train_and_save(base, tmp_path / "adapter", lora_r=4, load_in_4bit=True)
    given = {"data": tiny.chats(2), "output_dir": tmp_path / "run"}
    packtrain.sft(tmp_path / "adapter", max_steps=1, **given)
    with pytest.raises(UsageError, match="--load-in-4bit True, not False"):
        packtrain.sft(resume=True, load_in_4bit=False, **given)


def test_an_adapter_that_was_trained_in_fp32_is_merged_in_fp32_without_its_run(base, tmp_path):
    oracle.load(base, torch.bfloat16).save_pretrained(base)
    trained = published.train_and_save(base, tmp_path / "adapter", lora_r=4)
    assert main(["export", str(tmp_path / "adapter"), "--output-dir", str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(scores(tmp_path / "merged"), trained, atol=2e-4, rtol=0)


@pytest.mark.parametrize("saved", [[], ["norm"]])
def test_a_run_says_if_servers_need_its_adapter_merged(base, tmp_path, caplog, saved):
    with caplog.at_level(logging.WARNING, "packtrain"):
        packtrain.sft(base, tiny.chats(2), tmp_path / "run", max_steps=1, lora_r=4, lora_modules_to_save=saved)
    assert (f"packtrain export {tmp_path / 'run'}" in caplog.text) == bool(saved)


def test_a_qlora_adapter_runs_on_experts_that_are_rounded_as_in_its_training(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "moe_intermediate_size": 64}
    base, options = tiny.save_model(tmp_path / "base", "qwen3_moe", **sizes), {"lora_r": 4, "load_in_4bit": True}
    new = published.train_and_save(base, tmp_path / "new", **options)
    with monkeypatch.context() as patch:  # as in version 0.1, which left the experts unrounded
        patch.delitem(FAMILIES, "qwen3_moe")
        old = published.train_and_save(base, tmp_path / "old", **options)
        Engine(base, **options).save(tmp_path / "untrained")
    torch.testing.assert_close(scores(tmp_path / "new"), new)
    torch.testing.assert_close(scores(tmp_path / "old"), old)
    further = published.train_and_save(tmp_path / "old", tmp_path / "further")
    torch.testing.assert_close(scores(tmp_path / "further"), further)

    assert (scores(tmp_path / "untrained") - scores(base, load_in_4bit=True)).abs().max() > 0.01
    given = {"max_steps": 1, "ref_model": base, "load_in_4bit": True}
    metrics = packtrain.dpo(tmp_path / "untrained", preferences.pairs(2), tmp_path / "dpo", **given)
    assert metrics["loss"] == pytest.approx(0.693147, abs=1e-5)
