"""The commands that hold a second model or make a plan, on rows with images."""

import json
import threading

import pytest
import torch

import packtrain
from packtrain import Engine
from packtrain.cli.main import main
from packtrain.data.images.processing import ImageProcessor
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.models.vision.tower import Tower
from tests.support import seeing, tiny, vision
from tests.support.faults import on_call
from tests.support.published import tensors_in

OPTIONS = {"dtype": "float32", "max_length": 256, "batch_size": 2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [seeing.save_model(root / str(n), "qwen3_vl", num_hidden_layers=n) for n in (2, 3)]


def rows(**answers):
    prompt = [{"role": "user", "content": "<image>the red boat"}]
    turns = {key: [{"role": "assistant", "content": text}] for key, text in answers.items()}
    return [{"prompt": prompt, **turns, "image": seeing.data_url(seeing.picture(seed))} for seed in range(2)]


def first_loss(folder):
    return next(row["loss"] for row in map(json.loads, (folder / "metrics.jsonl").open()) if "loss" in row)


def sequences_of(model, data):
    return [each.sequences[0] for each in Engine(model, max_length=256).pack(data).examples]


@torch.no_grad()
def answer_logprobs(model, sequence):
    """[scored tokens, vocabulary]"""
    logits = model(**vision.model_inputs(model, sequence)).logits[0, :-1]
    return logits[sequence.weights[1:] != 0].double().log_softmax(-1)


def test_dpo_scores_the_images_with_its_reference(models, tmp_path):
    packtrain.dpo(
        models[0],
        rows(chosen="at dawn", rejected="sails"),
        tmp_path,
        ref_model=models[1],
        max_steps=1,
        beta=0.1,
        **OPTIONS,
    )
    policy, reference = map(vision.load, models)

    def ratios(answer):
        examples = [packtrain.Example.of(each) for each in sequences_of(models[0], rows(completion=answer))]
        return torch.stack([(vision.logprobs(policy, [x]) - vision.logprobs(reference, [x])).sum() for x in examples])

    expected = -torch.nn.functional.logsigmoid(0.1 * (ratios("at dawn") - ratios("sails"))).mean()
    assert first_loss(tmp_path) == pytest.approx(expected.item(), rel=1e-4)


def test_a_teacher_sees_the_images(models, tmp_path):
    data, options = rows(completion="at dawn"), OPTIONS | {"lmbda": 0, "beta": 0, "temperature": 1, "max_steps": 1}
    packtrain.distill(models[0], data, tmp_path / "run", teacher_model=models[1], **options)
    sequences = sequences_of(models[0], data)
    student, teacher = (torch.cat([answer_logprobs(m, each) for each in sequences]) for m in map(vision.load, models))
    expected = (teacher.exp() * (teacher - student)).sum(1).mean()
    assert first_loss(tmp_path / "run") == pytest.approx(expected.item(), rel=1e-4)

    other = seeing.save_model(tmp_path / "other", "qwen3_vl")
    config = json.loads((other / "config.json").read_text())
    config["vision_config"]["patch_size"] = 4
    (other / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="its patch_size is 4, not 2"):
        packtrain.distill(models[0], data, tmp_path / "refused", teacher_model=other, **options)


@pytest.mark.parametrize("options", [{"vision_tower": "full"}, {"vision_tower": "lora", "lora_r": 4}], ids=str)
def test_a_run_that_trains_the_tower_resumes_exactly(models, tmp_path, options):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows(completion="at dawn"))
    options = OPTIONS | options | {"learning_rate": 0.01, "lr_scheduler_type": "constant", "save_steps": 1}
    for folder, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        packtrain.sft(models[0], data, tmp_path / folder, max_steps=steps, resume=True, **options)
    torch.testing.assert_close(tensors_in(tmp_path / "resumed"), tensors_in(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_each_image_is_decoded_once_and_a_call_before_it_is_needed(models, tmp_path, monkeypatch, method):
    """As on a GPU, a step's first images are encoded during the step before. Their features are then kept."""
    answers = {"completion": "at dawn"} if method == "sft" else {"chosen": "at dawn", "rejected": "sails"}
    data = [rows(**answers)[0] | {"image": seeing.data_url(seeing.picture(seed))} for seed in range(8)]
    decoded, started = [], []

    def count_started(*_):
        for thread in threading.enumerate():
            if thread.name == "images":
                thread.join()
        started.append(len(decoded))

    monkeypatch.setattr(Decoder, "anticipate", lambda model, batch: model.embed(batch.tokens, batch.images))
    on_call(monkeypatch, ImageProcessor, "inputs", range(99), lambda _, __, digest: decoded.append(digest))
    on_call(monkeypatch, Tower, "forward", range(99), count_started)
    getattr(packtrain, method)(models[0], data, tmp_path, num_train_epochs=2, **OPTIONS)
    assert len(decoded) == len(set(decoded)) == 8
    assert started == [4, 6, 8, 8]


def test_a_plan_counts_the_tower_only_for_images(models, tmp_path, capsys):
    def plan(data, *flags):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", data)
        assert main(["plan", "--model", str(models[0]), "--data", str(path), "--gpu", "h100", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    in_tower = sum(each.numel() for each in vision.load(models[0]).model.visual.parameters())
    text, frozen = plan(tiny.chats(2)), plan(data := rows(completion="at dawn"))
    assert "vision tower" not in text["parts"]
    assert frozen["parts"]["vision tower"] > 2 * in_tower
    assert frozen["parameters"] - text["parameters"] == in_tower
    assert frozen["trained_parameters"] == text["trained_parameters"]
    assert plan(data, "--vision-tower", "full")["trained_parameters"] == frozen["parameters"]
    adapted = Engine(models[0], lora_r=4, vision_tower="lora").model
    trained = sum(
        each.numel() for each in adapted.parameters() if each.requires_grad and each not in adapted.trained_rows
    )
    flags = "--vision-tower", "lora", "--lora-r", "4"
    rows_of_markers = sum(len(each) * weight.shape[1] for weight, each in adapted.trained_rows.items())
    assert plan(data, *flags)["trained_parameters"] == trained + rows_of_markers
