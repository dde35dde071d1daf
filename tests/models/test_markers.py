"""Under LoRA, the rows of chat markers that the base never trained are trained, and no others."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import packtrain
from packtrain import Engine
from packtrain.cli.main import main
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.markers import untrained_markers
from packtrain.storage.tensor_files import TensorFiles
from tests.support import adapters, oracle, ranks, tiny
from tests.support.runs import metrics_of, repeatable_metrics_of

MARKERS = [1, 2]  # <|im_start|> and <|im_end|>; 3 is <s>, which the template does not write
CHAT = [{"role": "user", "content": "the boat"}, {"role": "assistant", "content": "sails"}]
LORA = {"lora_r": 4, "learning_rate": 0.02, "lr_scheduler_type": "constant"}


@torch.no_grad()
def untrained_base(folder, family="llama", kind="mean", ends=("input", "output"), **overrides):
    """Rows 1 to 3, and the spare rows at the end, are alike."""
    model = tiny.model(family, **overrides)
    for end in ends:
        weight, ids = getattr(model, f"get_{end}_embeddings")().weight, [1, 2, 3, *range(325, tiny.VOCABULARY)]
        value = {"mean": weight.mean(0), "zero": 0 * weight[0], "copies": weight[40]}[kind]
        weight[ids] = value + (kind == "copies") * 0.01 * weight.std() * torch.randn(len(ids), weight.shape[1])
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def rows_in(adapter):
    listed = json.loads((adapter / "adapter_config.json").read_text())["trainable_token_indices"] or {}
    return sorted({token for ids in listed.values() for token in ids})


def found_in(folder, markers):
    engine = Engine(folder)
    return untrained_markers(Pretrained.open(str(folder)), TensorFiles(folder, "model"), markers, engine.options)


@pytest.mark.parametrize("kind", ["mean", "zero", "copies"])
@pytest.mark.parametrize("end", ["input", "output"])
def test_rows_that_are_alike_in_either_table_are_found(tmp_path, kind, end):
    base = untrained_base(tmp_path, kind=kind, ends=[end], pad_token_id=None)
    assert found_in(base, [0, 1, 2, 7]) == MARKERS


def test_among_more_markers_than_are_compared_with_every_row_the_same_are_found(tmp_path):
    assert found_in(untrained_base(tmp_path, kind="copies"), range(300)) == [1, 2, 3, 40]


@torch.no_grad()
def test_a_trained_model_gets_plain_lora_even_with_a_padding_row_of_zero(tmp_path):
    model = tiny.model("llama")
    model.get_input_embeddings().weight[model.config.pad_token_id] = 0
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    packtrain.sft(tmp_path / "base", tiny.chats(2), tmp_path / "run", max_steps=1, **LORA)
    assert all(".lora_" in name for name in load_file(tmp_path / "run/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64}, {"load_in_4bit": True}),
        ("gemma2", {}, {}),
        ("gpt2", {}, {}),
        ("gpt_neox", {}, {}),
    ],
)
def test_the_model_learns_to_stop_and_peft_and_export_agree(tmp_path, caplog, family, overrides, options):
    base, run, merged = untrained_base(tmp_path / "base", family, **overrides), tmp_path / "run", tmp_path / "merged"
    with caplog.at_level(logging.INFO, "packtrain"):
        packtrain.sft(base, [{"messages": CHAT}], run, max_steps=25, **LORA, **options)
    assert "rows of <|im_start|> <|im_end|>." in caplog.text
    assert rows_in(run) == MARKERS
    assert main(["export", str(run), "--output-dir", str(merged)]) == 0

    examples = [tiny.Example.of(([1, 50, 60, 2, 70, 2], [1] * 6))]
    (own,) = Engine(run, load_in_4bit=False).logprobs(examples)
    for model in (adapters.load(run), oracle.load(merged)):
        assert oracle.loss_and_gradients(model, examples)[0] == pytest.approx(-own.mean().item(), rel=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    if options:  # the export has the unrounded base, on which so small a model need not say the same
        (written,) = (each.token_ids for each in packtrain.Sampler(run).generate([CHAT[:1]], temperature=0))
    else:
        model = AutoModelForCausalLM.from_pretrained(merged)
        written = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    assert tokenizer.decode(written) == "sails<|im_end|>"


def test_text_trains_no_marker_and_a_new_run_on_its_adapter_adds_those_of_chats(tmp_path):
    base, text, chat = untrained_base(tmp_path / "base"), tmp_path / "text", tmp_path / "chat"
    packtrain.sft(base, [{"text": "the red boat"}], text, max_steps=1, **LORA)
    packtrain.sft(text, tiny.chats(2), chat, max_steps=1)
    assert (rows_in(text), rows_in(chat)) == ([], MARKERS)


def test_tables_that_are_trained_whole_need_no_rows(tmp_path):
    base, saved = untrained_base(tmp_path / "base"), ["embed_tokens", "lm_head"]
    packtrain.sft(base, tiny.chats(2), tmp_path / "run", max_steps=1, lora_modules_to_save=saved, **LORA)
    assert rows_in(tmp_path / "run") == []


def test_a_checkpoint_without_the_rows_resumes_without_them(tmp_path, monkeypatch):
    base, run = untrained_base(tmp_path / "base"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("packtrain.methods.training.markers_to_train", lambda *_: [])
        packtrain.sft(base, tiny.chats(2), run, max_steps=1, **LORA)
    packtrain.sft(base, tiny.chats(2), run, max_steps=2, resume=True)
    assert rows_in(run) == []


def letters(completions, **_):
    return [sum(map(str.isalpha, str(each))) for each in completions]


PAIRS = [{"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [{"role": "assistant", "content": "at dawn"}]}]
GRPO = {"reward": letters, "beta": 0.1, "num_generations": 4, "batch_size": 4, "max_completion_length": 5}


@pytest.mark.parametrize(
    ("method", "data", "options"), [("sft", tiny.chats(4), {}), ("dpo", PAIRS, {}), ("grpo", tiny.chats(4), GRPO)]
)
def test_each_method_trains_the_rows_and_resumes_exactly(tmp_path, method, data, options):
    base, whole, halves = untrained_base(tmp_path / "base"), tmp_path / "whole", tmp_path / "halves"
    train = getattr(packtrain, method)
    train(base, data, whole, max_steps=4, **LORA, **options)
    for steps in (2, 4):
        train(base, data, halves, max_steps=steps, resume=True, **LORA, **options)
    assert rows_in(halves) == MARKERS
    assert repeatable_metrics_of(halves) == repeatable_metrics_of(whole)
    if method == "dpo":
        assert metrics_of(whole)[0]["loss"] == pytest.approx(0.693147)


@pytest.mark.parametrize("tied", [False, True])
def test_grpo_with_the_adapter_off_has_the_reference_of_a_second_model(tmp_path, monkeypatch, tied):
    base = untrained_base(tmp_path / "base", tie_word_embeddings=tied)
    shared = {"share_weights": str(tmp_path.parent / f"socket-{tied}")}
    packtrain.grpo(base, tiny.chats(4), tmp_path / "one", max_steps=3, **LORA, **GRPO, **shared)
    monkeypatch.setattr("packtrain.methods.rl.data.GroupData.holds_reference", True)
    packtrain.grpo(base, tiny.chats(4), tmp_path / "two", max_steps=3, **LORA, **GRPO)
    one, two = ([step["kl"] for step in metrics_of(tmp_path / name)] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-4)
    assert one[-1] > 0


def test_an_engine_goes_by_the_template(tmp_path):
    base = untrained_base(tmp_path / "base")
    adapters.trained(base, tmp_path / "new")
    adapters.trained(tmp_path / "new", tmp_path / "further")
    assert rows_in(tmp_path / "new") == rows_in(tmp_path / "further") == MARKERS


def test_plan_counts_the_rows_that_training_trains(tmp_path, chats_file, capsys):
    def planned(model, *flags):
        assert main(["plan", "--model", str(model), "--data", str(chats_file), "--gpu", "h100", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["trained_parameters"]

    base, run = untrained_base(tmp_path / "base"), tmp_path / "run"
    packtrain.sft(base, chats_file, run, max_steps=1, **LORA)
    stored = sum(each.numel() for each in load_file(run / "adapter_model.safetensors").values())
    assert planned(base, "--lora-r", "4") == planned(run) == stored
    (base / "model.safetensors").unlink()
    assert planned(base, "--lora-r", "4") == stored


def train_sharded(rank, base, folder):
    adapters.trained(base, folder, tiny.chats(4), ranks=Ranks(MeshShape(shards=2), torch.device("cpu")))


def test_shards_train_the_same_rows_as_one_rank(tmp_path):
    base = untrained_base(tmp_path / "base")
    adapters.trained(base, tmp_path / "one", tiny.chats(4))
    ranks.spawn(train_sharded, 2, tmp_path, base, tmp_path / "two")
    one, two = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
