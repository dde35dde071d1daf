"""Classifiers on causal models: loading, the step, and what is saved."""

import json
import logging

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BartConfig, pipeline

import packtrain
from packtrain import Engine, Objective, Sampler, UsageError
from packtrain.cli.main import main
from packtrain.data.sources import read_document
from packtrain.models.classes import Classes
from packtrain.models.hf.pretrained import Pretrained
from tests.support import classifiers, oracle, tiny

COLOURS = Classes(("red", "green", "blue"), "single_label_classification")
CHATS = [row["messages"] for row in tiny.chats(3)]
SIDES = [*CHATS, "the red boat", "a", "the boat<|endoftext|>", "the boat<|im_end|>"]
LABELS = torch.tensor([0, 2, 1, 1, 0, 2, 1])


def examples_of(engine):
    rows = ({"text": side} if isinstance(side, str) else {"messages": side} for side in SIDES)
    examples = (engine.encoder.encode_document(read_document(row, "a row")).examples[0] for row in rows)
    return [each.with_sequence_columns(label=[label]) for each, label in zip(examples, LABELS.tolist(), strict=True)]


def cross_entropy(logits, scored):
    labels = scored.per_entry(scored.sequence_columns["label"]).long()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")


OBJECTIVE = Objective(cross_entropy, count=lambda _: 1)


def trained(model, **options):
    """An engine after two steps, so that LoRA matters."""
    source = Pretrained.open(str(model), add_tokens=options.get("add_tokens"), for_adapter="lora_r" in options)
    engine = Engine(source.with_classes(COLOURS), dtype="float32", learning_rate=0.01, **options)
    for _ in range(2):
        engine.forward_backward(examples_of(engine), OBJECTIVE)
        engine.step()
    return engine


def own_logits(engine):
    return torch.cat(engine.logprobs(examples_of(engine)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {"pad_token_id": None}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gemma3", {}),
                ("qwen3_5", {}),
                ("mixtral", {"output_router_logits": True}),
                ("gpt_neox", {}),
                ("bloom", {}),
            ]
        ),
    ],
)
def test_a_causal_model_becomes_transformers_classifier(tmp_path, family, settings):
    engine = trained(tiny.save_model(tmp_path / "base", family, **settings))
    engine.save(tmp_path / "result")
    model, tokenizer = classifiers.load(tmp_path / "result")
    assert model.config.id2label == dict(enumerate(COLOURS.names))
    assert not (tmp_path / "result" / "generation_config.json").exists()
    logits = classifiers.logits(model.eval(), tokenizer, SIDES)
    assert oracle.error(own_logits(engine), logits) < 1e-5
    loss = torch.nn.functional.cross_entropy(logits, LABELS)
    loss.backward()
    expected = loss, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    for each in (engine, Engine(tmp_path / "result", dtype="float32")):
        oracle.assert_same_step(oracle.engine_loss_and_gradients(each, examples_of(each), OBJECTIVE), expected)


@pytest.mark.parametrize(
    ("in_config", "in_tokenizer", "chosen"),
    [
        (0, "<|endoftext|>", "<|endoftext|>"),
        (None, None, "<|endoftext|>"),
        (2, "<s>", "<|im_end|>"),
        (None, "<s>", "<s>"),
        (-1, "<s>", "<s>"),
    ],
)
def test_the_result_reads_the_position_that_training_did(tmp_path, in_config, in_tokenizer, chosen):
    tiny.save_model(tmp_path / "base", "llama", pad_token_id=in_config)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = in_tokenizer
    tokenizer.save_pretrained(tmp_path / "base")
    engine = trained(tmp_path / "base")
    engine.save(tmp_path / "result")
    classify = pipeline("text-classification", str(tmp_path / "result"), device="cpu", top_k=None)
    assert classify.tokenizer.pad_token == chosen
    texts = [side if isinstance(side, str) else tokenizer.apply_chat_template(side, tokenize=False) for side in SIDES]
    for size in (1, len(texts)):
        results = [{each["label"]: each["score"] for each in row} for row in classify(texts, batch_size=size)]
        theirs = [[row[name] for name in COLOURS.names] for row in results]
        assert oracle.error(own_logits(engine).softmax(1), theirs) < 1e-5


def test_a_backbone_without_its_prefix_is_saved_with_it(tmp_path):
    for family, prefix in (("llama", "model."), ("gpt2", "transformer.")):
        tiny.model(family).base_model.save_pretrained(tmp_path / family)
        tiny.tokenizer().save_pretrained(tmp_path / family)
        trained(tmp_path / family).save(tmp_path / "result" / family)
        keys = load_file(tmp_path / "result" / family / "model.safetensors")
        assert [key for key in keys if not key.startswith(prefix)] == ["score.weight"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("llama", {"add_tokens": "tokens.txt"}),
        pytest.param("gpt2", {"add_tokens": "tokens.txt"}, marks=pytest.mark.slow),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_loads_in_peft_and_is_merged_with_its_labels(tmp_path, monkeypatch, family, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens.txt").write_text("boat\n<new>\n")
    base = tiny.save_model(tmp_path / "base", family, pad_token_id=None)
    engine = trained(base, lora_r=4, **options)
    engine.save(tmp_path / "adapter")
    expected, tokenizer = own_logits(engine), AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if options:
        model.resize_token_embeddings(engine.model.vocabulary, mean_resizing=False)
    in_peft = PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert oracle.error(classifiers.logits(in_peft, tokenizer, SIDES), expected) < 1e-5
    assert oracle.error(own_logits(Engine(tmp_path / "adapter", dtype="float32")), expected) < 1e-6
    if family == "llama" and not options:  # without PEFT's classes, which transformers 5.17 gets wrong
        direct = AutoModelForSequenceClassification.from_pretrained(
            "adapter", num_labels=3, pad_token_id=tokenizer.pad_token_id
        )
        assert oracle.error(classifiers.logits(direct, tokenizer, SIDES), expected) < 1e-5
    assert main(["export", "adapter", "--output-dir", "merged"]) == 0
    merged, tokenizer = classifiers.load(tmp_path / "merged")
    assert merged.config.id2label == dict(enumerate(COLOURS.names))
    assert oracle.error(classifiers.logits(merged, tokenizer, SIDES), expected) < 1e-5
    assert "text-classification" in (tmp_path / "merged" / "README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_in_four_bits_the_head_stays_whole_and_learns(tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family, hidden_size=192, intermediate_size=64)
    engine = trained(base, lora_r=4, load_in_4bit=True)
    engine.save(tmp_path / "adapter")
    head = load_file(tmp_path / "adapter" / "adapter_model.safetensors")["base_model.model.score.weight"]
    start = Pretrained.open(str(base)).with_classes(COLOURS).weight_files(42)["score.weight"]
    assert 0.001 < (head - start).abs().max() < 0.03
    assert oracle.error(own_logits(Engine(tmp_path / "adapter", dtype="float32")), own_logits(engine)) < 1e-6


def test_an_adapter_from_peft_is_read(model_folder, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=3)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    expected = classifiers.logits(model, tiny.tokenizer(), SIDES)
    assert oracle.error(own_logits(Engine(tmp_path, dtype="float32")), expected) < 1e-5


def test_a_language_models_adapter_is_trained_on_without_its_head(tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=False)
    options = {"lora_r": 4, "lora_modules_to_save": "lm_head", "learning_rate": 0.01, "max_steps": 2}
    packtrain.sft(base, tiny.chats(2), tmp_path / "sft", **options)
    engine = Engine(Pretrained.open(str(tmp_path / "sft")).with_classes(COLOURS), dtype="float32")
    engine.save(tmp_path / "result")
    before, after = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("sft", "result"))
    assert before.keys() ^ after.keys() == {"base_model.model.lm_head.weight", "base_model.model.score.weight"}
    assert all(torch.equal(before[key], after[key]) for key in before.keys() & after.keys())
    assert Pretrained.open(str(tmp_path / "result")).classes == COLOURS


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_head_for_other_labels_is_replaced_with_a_warning(tmp_path, caplog, family):
    source = Pretrained.open(str(classifiers.save_classifier(tmp_path, family, 3)))

    def head(classes, seed=1):
        return Engine(source.with_classes(classes), dtype="float32", seed=seed).model.base_parameters()["score.weight"]

    stored = load_file(tmp_path / "model.safetensors")["score.weight"]
    with caplog.at_level(logging.WARNING, "packtrain"):
        assert torch.equal(head(source.classes), stored)
        assert "new one" not in caplog.text
        assert not torch.equal(head(COLOURS), stored)
        assert "It gets a new one, for single label classification (red, green, blue)" in caplog.text
    assert torch.equal(head(COLOURS), head(COLOURS))
    assert not torch.equal(head(COLOURS), head(COLOURS, seed=2))


def test_jobs_refuse_a_model_of_the_wrong_kind(tmp_path):
    folder = classifiers.save_classifier(tmp_path / "classifier")
    with pytest.raises(UsageError, match="is a classifier or reward model, and sft needs a causal language model"):
        packtrain.sft(folder, tiny.chats(2), tmp_path / "run")
    with pytest.raises(UsageError, match="generating text needs a causal language model"):
        Sampler(folder)
    with pytest.raises(UsageError, match="no next-token loss"):
        Engine(folder).forward_backward(tiny.chats(1))
    BartConfig(architectures=["BartForSequenceClassification"]).save_pretrained(tmp_path / "mnli")
    with pytest.raises(UsageError, match="is a classifier on an encoder-decoder model"):
        Pretrained.open(str(tmp_path / "mnli"))
    with pytest.raises(UsageError, match="transformers has no class for sequence classification"):
        Pretrained.open(str(tiny.save_model(tmp_path / "lfm2", "lfm2"))).with_classes(COLOURS)
