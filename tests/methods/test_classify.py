"""`classify` on decoders and encoders against a plain transformers loop, and its results in transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import packtrain
from packtrain import UsageError
from packtrain.cli.main import main
from tests.support import classifiers, encoders, labelled, oracle, tiny
from tests.support.runs import repeatable_metrics_of

SMALL = {"batch_size": 4, "learning_rate": 3e-3, "max_steps": 3, "full_determinism": True, "dtype": "float32"}
CLASSIFIER = transformers.AutoModelForSequenceClassification


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saved(folder, family, **overrides):
    return (tiny if family in ("llama", "gpt2") else encoders).save_model(folder, family, **overrides)


def first_step(model, rows, run, **options):
    """The metrics and the gradient of a step on all rows that moves nothing. Adam's first moment holds the gradient."""
    still = {"learning_rate": 0, "max_steps": 1, "batch_size": len(rows), "max_grad_norm": 0, "adam_beta1": 0}
    metrics = packtrain.classify(model, rows, run, **SMALL | still | {"micro_batch_tokens": 64} | options)
    state = {key: value for file in run.glob("*/**/optimizer*.safetensors") for key, value in load_file(file).items()}
    return metrics, {name.rpartition(".")[0]: each for name, each in state.items() if name.endswith(".exp_avg")}


def plain_step(folder, rows, **settings):
    model, tokenizer = classifiers.load(folder)
    outputs = [labelled.outputs_of(model, tokenizer, row, **settings) for row in rows]
    loss = sum(each.loss for each in outputs) / len(rows)
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return (loss, gradients), torch.cat([each.logits for each in outputs]).detach().numpy()


def expected_metrics(logits, rows):
    labels = [row["label"] for row in rows]
    if isinstance(labels[0], float):
        errors = logits[:, 0] - labels
        return {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.mean(np.abs(errors))}
    names, is_multi = np.array(labelled.COLOURS), isinstance(labels[0], list)
    true = [set(label) if is_multi else {label} for label in labels]
    predicted = [set(names[row > 0]) if is_multi else {names[row.argmax()]} for row in logits]

    def f1(some):
        found, wanted = ({(i, n) for i, row in enumerate(sets) for n in row if n in some} for sets in (predicted, true))
        precision, recall = (len(found & wanted) / max(len(each), 1) for each in (found, wanted))
        return precision and 2 / (1 / precision + 1 / recall)

    metrics = {"accuracy": np.mean(np.equal(true, predicted)), "f1_macro": np.mean([f1([name]) for name in names])}
    return metrics | ({"f1_micro": f1(names)} if is_multi else {})


def check_step(tmp_path, family, problem, inputs, overrides, **options):
    rows = labelled.rows(9, problem, inputs)
    if inputs != "chat":
        rows[1]["text"] = "the [PAD] red [SEP] boat"
    model = saved(tmp_path / "model", family, **overrides)
    metrics, gradients = first_step(model, rows, tmp_path / "run", eval_data=rows, **options)
    expected, logits = plain_step(tmp_path / "run", rows)
    oracle.assert_same_step((metrics["loss"], gradients), expected)
    for name, value in (expected_metrics(logits, rows) | {"loss": metrics["loss"]}).items():
        assert metrics[name] == pytest.approx(value, rel=1e-4) == metrics[f"eval_{name}"], name


@pytest.mark.parametrize(
    ("family", "problem", "inputs", "overrides"),
    [
        ("llama", "single", "chat", {}),
        ("llama", "multi", "pair", {}),
        ("gpt2", "regression", "text", {}),
        ("bert", "single", "pair", {}),
        ("distilbert", "multi", "text", {}),
        ("roberta", "regression", "pair", {}),
        slow("xlm-roberta", "single", "text", {}),
        slow("electra", "multi", "pair", {}),
        slow("albert", "single", "pair", {}),
        ("modernbert", "single", "pair", {}),
        ("modernbert", "multi", "text", {"classifier_pooling": "cls"}),
        ("deberta-v2", "single", "pair", {}),
    ],
)
def test_a_step_equals_a_plain_loops(tmp_path, caplog, family, problem, inputs, overrides):
    check_step(tmp_path, family, problem, inputs, overrides, recompute="blocks" if problem == "multi" else "cheap")
    assert ("its texts are not packed" in caplog.text) == (family == "deberta-v2")


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("family", "problem", "sharding"),
    [
        ("llama", "multi", "full"),
        ("bert", "single", "full"),
        ("modernbert", "regression", "replicated"),
        ("deberta-v2", "multi", "full"),
    ],
)
def test_a_step_on_two_ranks_does_too(tmp_path, family, problem, sharding):
    check_step(tmp_path, family, problem, "pair", {}, nproc=2, sharding=sharding)


def test_an_encoder_that_fails_a_check_runs_each_text_alone(tmp_path, monkeypatch, caplog):
    def last_token(self, hidden):
        return self.dense(hidden[:, -1]).tanh()

    monkeypatch.setattr(transformers.models.bert.modeling_bert.BertPooler, "forward", last_token)
    check_step(tmp_path, "bert", "single", "pair", {})
    assert "its head reads neither a text's first token nor the mean of all" in caplog.text


def test_long_texts_are_cut_as_the_tokenizer_cuts_them_and_counted(tmp_path, caplog):
    rows, model = labelled.rows(3, inputs="pair"), saved(tmp_path / "model", "roberta")
    rows[0]["text"] *= 20
    rows[1] |= {"text": "the red " * 30, "text_pair": "a boat " * 30}
    metrics, gradients = first_step(model, rows, tmp_path / "run")
    limit = encoders.POSITIONS - 2  # RoBERTa's positions start after its padding token's id
    expected, _ = plain_step(tmp_path / "run", rows, truncation=True, max_length=limit)
    oracle.assert_same_step((metrics["loss"], gradients), expected)
    assert f"rows cut at {limit} tokens (--max-length): 2" in caplog.text
    with pytest.raises(UsageError, match=f"has only {limit} positions"):
        packtrain.classify(model, rows, tmp_path / "long", max_length=limit + 1)


@pytest.mark.parametrize(
    ("family", "problem", "options"),
    [
        ("llama", "single", {}),
        ("bert", "multi", {}),
        slow("modernbert", "regression", {"lora_r": 2, "lora_dropout": 0.1}),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, family, problem, options):
    model, rows = saved(tmp_path / "model", family), labelled.rows(10, problem)
    settings = SMALL | options | {"lr_scheduler_type": "constant"}
    packtrain.classify(model, rows, tmp_path / "whole", **settings)
    for steps in (1, 3):
        packtrain.classify(model, iter(rows), tmp_path / "parts", resume=True, **settings | {"max_steps": steps})
    assert repeatable_metrics_of(tmp_path / "parts") == repeatable_metrics_of(tmp_path / "whole")


def scores_of(model, rows, capsys):
    data = tiny.write_jsonl(model.parent / "scored.jsonl", rows)
    capsys.readouterr()
    assert main(["score", "--model", str(model), "--data", str(data), "--dtype", "float32"]) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


@pytest.mark.parametrize(
    ("family", "problem", "lora_r"),
    [
        ("llama", "single", None),
        ("bert", "multi", 2),
        slow("distilbert", "single", 2),
        slow("roberta", "regression", None),
        slow("modernbert", "single", 2),
    ],
)
def test_score_pipeline_and_peft_agree_on_the_result(tmp_path, capsys, family, problem, lora_r):
    base, run, exported = saved(tmp_path / "model", family), tmp_path / "run", tmp_path / "exported"
    packtrain.classify(base, labelled.rows(12, problem, "pair"), run, lora_r=lora_r, **SMALL)
    assert main(["export", str(run), "--output-dir", str(exported)]) == 0
    unseen = [{"text": row["text"], "text_pair": row["text_pair"]} for row in labelled.rows(5, inputs="pair", seed=1)]
    *scores, empty = scores_of(run, [*unseen, {"text": " ", "text_pair": "a"}], capsys)
    assert empty == {"dropped": "empty text"}
    classifiers.load(exported)
    pipeline = transformers.pipeline("text-classification", str(exported if lora_r else run), top_k=None, device="cpu")
    for ours, results in zip(scores, pipeline(unseen, batch_size=2), strict=True):
        theirs = {each["label"]: each["score"] for each in results}
        assert ours.get("probabilities", {"value": ours.get("score")}) == pytest.approx(theirs, abs=1e-5)
        if problem == "single":
            assert ours["label"] == results[0]["label"]
        elif problem == "multi":
            assert ours["labels"] == [name for name in labelled.COLOURS if theirs[name] > 0.5]
    if lora_r:  # BERT's files lack a pooler here, so the adapter must bring its own
        adapted = peft.PeftModel.from_pretrained(CLASSIFIER.from_pretrained(base, num_labels=3), run).eval()
        inputs = pipeline.tokenizer(**unseen[0], return_tensors="pt")
        torch.testing.assert_close(adapted(**inputs).logits, pipeline.model(**inputs).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("has_definition", [True, False])
def test_token_types_that_only_the_tokenizers_class_asks_for_are_trained_and_saved(tmp_path, has_definition):
    """As BERT is published."""
    base, rows = saved(tmp_path / "model", "bert"), labelled.rows(3, inputs="pair")
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *tiny.WORDS]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(base)
    if not has_definition:
        (base / "tokenizer.json").unlink()
        (base / "vocab.txt").write_text("\n".join(words))
    (base / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    metrics, gradients = first_step(base, rows, tmp_path / "run")
    assert gradients["bert.embeddings.token_type_embeddings.weight"][1].any()
    oracle.assert_same_step((metrics["loss"], gradients), plain_step(tmp_path / "run", rows)[0])
    assert first_step(base, rows, tmp_path / "adapter", lora_r=2)[0]["loss"] == pytest.approx(metrics["loss"])
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "adapter", base))
    assert ours(["a", "the red"], ["boat", "a"], padding=True) == theirs(["a", "the red"], ["boat", "a"], padding=True)


def test_an_encoder_in_4_bits_trains_its_head_whole(tmp_path):
    base, rows = saved(tmp_path / "model", "bert", hidden_size=64, intermediate_size=64), labelled.rows(6)
    exact, expected = first_step(base, rows, tmp_path / "exact", lora_r=2)
    rounded, gradients = first_step(base, rows, tmp_path / "rounded", lora_r=2, load_in_4bit=True)
    assert gradients.keys() == expected.keys() >= {"bert.pooler.dense.weight", "classifier.bias"}
    assert exact["loss"] != rounded["loss"] == pytest.approx(exact["loss"], rel=0.05)


def test_an_adapter_of_pefts_is_scored_and_trained_further(tmp_path, capsys):
    base = encoders.save_model(tmp_path / "base", "bert", transformers.AutoModel)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(CLASSIFIER.from_pretrained(base, num_labels=40), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    rows = [{"text": "the red boat", "label": 39}, {"text": "a dawn", "label": 0}]
    metrics, _ = first_step(tmp_path / "adapter", rows, tmp_path / "run")
    logits = torch.cat([adapted(**encoders.tokenizer()(row["text"], return_tensors="pt")).logits for row in rows])
    assert metrics["loss"] == pytest.approx(-logits.log_softmax(1)[[0, 1], [39, 0]].mean().item(), rel=1e-4)
    for line, expected in zip(scores_of(tmp_path / "run", rows, capsys), logits.softmax(1), strict=True):
        assert oracle.error([*line["probabilities"].values()], expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "auto", "kept"),
    [("bert", "AutoModel", "pooler.dense"), ("modernbert", "AutoModelForMaskedLM", "head.dense")],
)
def test_pretrained_parts_of_a_head_are_kept(tmp_path, family, auto, kept):
    base = encoders.save_model(tmp_path / "base", family, getattr(transformers, auto))
    first_step(base, labelled.rows(3), tmp_path / "run")
    [result] = (each for name, each in classifiers.load(tmp_path / "run")[0].named_modules() if name.endswith(kept))
    assert torch.equal(result.weight, load_file(base / "model.safetensors")[f"{kept}.weight"])


def test_the_engine_and_data_read_two_texts_as_training_does(tmp_path, capsys):
    folder, rows = saved(tmp_path / "model", "bert", auto=CLASSIFIER), labelled.rows(2, inputs="pair")
    rows = [row | {"label": 0} for row in rows]
    model, tokenizer = classifiers.load(folder)
    inputs = [tokenizer(row["text"], row["text_pair"], return_tensors="pt") for row in rows]
    expected = torch.cat([model(**each).logits for each in inputs])
    assert oracle.error(torch.cat(packtrain.Engine(folder, dtype="float32").logprobs(rows)), expected) < 1e-5
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    assert main(["data", "--model", str(folder), "--data", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == sum(each.input_ids.numel() for each in inputs)


def test_score_reads_a_classifiers_rows_only_as_classify_does(tmp_path, capsys):
    packtrain.classify(saved(tmp_path / "model", "bert"), labelled.rows(12), run := tmp_path / "run", **SMALL)
    plain, beside_an_answer = (scores_of(run, [{"text": "the red", **more}], capsys) for more in ({}, {"answer": "a"}))
    assert beside_an_answer == plain
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "the red", "answer": "boat"}])
    assert main(["score", "--model", str(run), "--data", str(data)]) == 2
    assert "text_pair names a second text" in capsys.readouterr().err


def test_the_wrong_kind_of_model_is_named(tmp_path, chats_file, capsys):
    model = saved(tmp_path / "model", "bert")
    with pytest.raises(UsageError, match=r"is an encoder with no classes, and sft needs .* suits classify"):
        packtrain.sft(model, chats_file, tmp_path / "run")
    assert main(["score", "--model", str(model), "--data", str(chats_file)]) == 2
    assert "is an encoder with no classes" in capsys.readouterr().err
    assert main(["generate", "--model", str(model), "--prompt", "the red"]) == 2
    assert "is an encoder with no classes" in capsys.readouterr().err
    with pytest.raises(UsageError, match="has no chat template"):
        packtrain.classify(model, labelled.rows(3, inputs="chat"), tmp_path / "run")


@pytest.mark.parametrize("flags", [[], ["--lora-r", "2"]])
def test_the_plan_counts_an_encoders_trained_parameters(tmp_path, capsys, flags):
    model, data = saved(tmp_path / "model", "bert"), tiny.write_jsonl(tmp_path / "rows.jsonl", labelled.rows(6))
    _, gradients = first_step(model, labelled.rows(6), tmp_path / "run", **{"lora_r": 2} if flags else {})
    capsys.readouterr()
    plan = ["plan", "--method", "classify", "--model", str(model), "--gpu", "h100", "--json", *flags]
    assert main([*plan, "--data", str(data)]) == 0
    assert json.loads(capsys.readouterr().out)["trained_parameters"] == sum(each.numel() for each in gradients.values())
    assert main(plan) == 0
