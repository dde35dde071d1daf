"""Every command on rows with images, against transformers with its own processor."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import packtrain
from packtrain.cli.main import main
from packtrain.data.formats.documents import Turn
from packtrain.data.images.processing import ImageProcessor
from packtrain.data.prompts import prompt_of, stops_of
from packtrain.data.transcript import Transcript
from packtrain.methods.rl.loss import SAMPLING_GAP
from packtrain.models.vision.tower import Tower
from tests.support import seeing, tiny, vision
from tests.support.runs import metrics_of, repeatable_metrics_of

SIZES = [(20, 12), (20, 12), (12, 28), None]  # the first two rows differ only in their pixels
QUESTION = "Which boat?"
SAMPLED = {"max_completion_length": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
GROUPS = SAMPLED | {"num_generations": 2, "batch_size": 8, "reward_retries": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("data"), []
    for seed, size in enumerate(SIZES):
        rows.append({"question": QUESTION, "answer": "The red one.", "number": seed})
        if size:
            seeing.picture(seed, size).save(folder / f"{seed}.jpg")
            rows[-1]["image"] = f"{seed}.jpg"
    pairs = [{"image": row.get("image"), "question": QUESTION, "chosen": "Red.", "rejected": "None."} for row in rows]
    tiny.write_jsonl(folder / "pairs.jsonl", pairs)
    return tiny.write_jsonl(folder / "rows.jsonl", rows)


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The digest of each image that a tower encodes."""
    digests, forward = [], Tower.forward

    def noted(self, images):
        digests.extend(each.image.digest for each in images)
        return forward(self, images)

    monkeypatch.setattr(Tower, "forward", noted)
    return digests


def greedy_replies(folder, data, count):
    processor, model, replies = seeing.processor_of(folder), vision.load(folder), []
    for seed, size in enumerate(SIZES):
        chat = [{"role": "user", "content": [{"type": "image"}] * bool(size) + [{"type": "text", "text": QUESTION}]}]
        text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        images = [Image.open(data.with_name(f"{seed}.jpg"))] if size else None
        inputs = processor(text=[text], images=images, return_tensors="pt")
        whole = model.generate(**inputs, do_sample=False, max_new_tokens=count)
        replies.append(whole[0, inputs["input_ids"].shape[1] :].tolist())
    return replies


def spread(completion_ids, **_):
    return [sum(ids) / 1e3 for ids in completion_ids]


def test_an_exported_adapter_replies_in_transformers_as_in_generate_and_in_evaluations(model, data, tmp_path, printed):
    evaluated, trained = {}, [{"image": seeing.picture(9), "question": QUESTION, "answer": "None."}]

    def noting(number, completion_ids):
        evaluated.update(zip(number, completion_ids, strict=True))
        return [0] * len(number)

    run, options = tmp_path / "run", {"lora_r": 2, "learning_rate": 0.03, "max_steps": 2, "max_image_tokens": 8}
    packtrain.sft(
        model,
        trained,
        run,
        eval_data=data,
        eval_reward=noting,
        eval_max_new_tokens=4,
        **options,
    )
    packtrain.export(run, tmp_path / "merged")
    theirs = greedy_replies(tmp_path / "merged", data, 4)
    assert theirs[0] != theirs[1]
    generate = "generate", "--model", run, "--data", data, "--temperature=0", "--max-new-tokens=4"
    assert [line["token_ids"] for line in printed(*generate)] == theirs == [evaluated[at] for at in range(4)]
    assert len({json.loads(line)["prompt_id"] for line in (run / "completions.jsonl").read_text().splitlines()}) == 4
    assert main([*map(str, generate), "--base64"]) == 2

    scores = printed("score", "--model", tmp_path / "merged", "--data", data)
    loss = -sum(each["logprob"] for each in scores) / sum(each["tokens"] for each in scores)
    assert loss == pytest.approx(metrics_of(run)[-1]["eval_loss"], abs=1e-4)
    assert scores[0]["logprob"] != pytest.approx(scores[1]["logprob"], abs=1e-3)
    (alone,) = printed("eval", "--model", run, "--data", data, "--reward=exact_match", "--max-new-tokens=2")
    assert (alone["eval_loss"], alone["eval_reward"]) == pytest.approx((loss, 0), abs=1e-4)


def test_generate_shows_a_prompt_the_files_given_as_image(model, data, printed, monkeypatch, capsys):
    monkeypatch.chdir(data.parent)
    generate = "generate", "--model", str(model), "--temperature=0", "--max-new-tokens=4"
    found = [printed(*generate, "--prompt", QUESTION, "--image", f"{at}.jpg")[0]["token_ids"] for at in range(2)]
    assert found == greedy_replies(model, data, 4)[:2]
    assert found[0] != found[1]
    assert main([*generate, "--prompt", QUESTION, "--image", "lost.jpg"]) == 2
    assert "lost.jpg" in capsys.readouterr().err
    assert main([*generate, "--data", str(data), "--image", "0.jpg"]) == 2
    assert "--image goes with --prompt" in capsys.readouterr().err


def test_an_image_tokens_untrained_row_leaves_an_adapter_plain(tmp_path, data):
    weights = load_file(path := seeing.save_model(tmp_path / "model") / "model.safetensors")
    token = json.loads(path.with_name("config.json").read_text())["image_token_id"]
    next(each for name, each in weights.items() if "embed_tokens" in name)[token] = 0
    save_file(weights, path)
    packtrain.sft(path.parent, data, tmp_path / "run", lora_r=2, max_steps=1)
    assert not json.loads((tmp_path / "run/adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_job_with_images_is_planned(model, data, method):
    reward = ["--reward=exact_match"] * (method == "grpo")
    assert main(["plan", f"--method={method}", f"--model={model}", f"--data={data}", "--gpu=H100", *reward]) == 0


def test_rewards_get_the_images_and_grpo_trains_on_what_was_sampled(model, data, tmp_path, encoded):
    seen = []

    def looking(prompts, image, images, number, completion_ids):
        seen.extend(zip(prompts, image, images, number, strict=True))
        return spread(completion_ids)

    last = packtrain.grpo(model, data, tmp_path / "run", reward=looking, max_steps=1, **GROUPS)
    assert last[SAMPLING_GAP] < 1e-4 < last["grad_norm"]
    assert len(encoded) == len(set(encoded)) == 3
    assert len(seen) == 8
    for prompt, image, images, number in seen:
        if SIZES[number]:
            assert np.array_equal(image, Image.open(data.with_name(f"{number}.jpg")))
            assert images == [image]
            assert image.filename.endswith(f"{number}.jpg")
            assert prompt[0]["content"] == [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        else:
            assert (image, images, prompt[0]["content"]) == (None, None, QUESTION)


def test_an_evaluation_gives_a_reward_no_more_images_at_once_than_a_step_does(model, data, tmp_path):
    calls = []

    def noting(number, **_):
        calls.append(number)
        return number

    options = GROUPS | {"batch_size": 4, "max_steps": 1, "eval_data": data}
    packtrain.grpo(model, [{"question": QUESTION, "number": 9}] * 2, tmp_path / "run", reward=noting, **options)
    assert calls[-2:] == [[0, 0, 1, 1], [2, 2, 3, 3]]
    assert metrics_of(tmp_path / "run")[-1]["eval_reward"] == 1.5


def test_an_episode_keeps_its_images_and_encodes_each_once(model, data, tmp_path, encoded, monkeypatch):
    read, prepare = [], ImageProcessor.prepare
    monkeypatch.setattr(ImageProcessor, "prepare", lambda *given: read.append(given[1].value) or prepare(*given))

    class Asking:
        def reset(self, image, number):
            assert (image and image.size) == SIZES[number]
            return " Look well." if number else None

        def get_user_turn(self, reply):
            return "Again?"

    stops = [each for each in range(400) if each % 2]  # so that turns end
    options = GROUPS | {"max_completion_length": 64, "max_tool_calling_iterations": 1, "stop_token_ids": stops}
    last = packtrain.grpo(
        model, data, tmp_path / "run", reward=spread, environment_factory=Asking, max_steps=1, **options
    )
    assert sorted(read) == ["0.jpg", "1.jpg", "2.jpg"]
    assert (last["episodes/mean_turns"], last["episodes/error_ratio"]) == (2, 0)
    assert last[SAMPLING_GAP] < 1e-4 < last["grad_norm"]
    assert len(encoded) == len(set(encoded)) == 3


def test_a_context_that_the_template_rewrites_has_the_images_where_a_prompt_would(tmp_path):
    encoder = seeing.encoder_of(seeing.write_files("qwen3_5", tmp_path))
    pictures, answer = [seeing.picture(0), seeing.picture(1, (8, 8))], Turn("assistant", "Red.", reasoning="Look.")
    chat = [{"role": "user", "content": "Is <image> like <image>?"}]
    first = prompt_of({"prompt": chat, "images": pictures}, "row", encoder)
    transcript = Transcript(encoder, first.chat, stops_of(encoder), first.tokens, first.pixels)
    sampled = encoder.tokenizer.encode("Look.\n</think>\n\nRed.<|im_end|>", add_special_tokens=False)
    transcript.extend(np.array(sampled, np.int32), answer, [Turn("user", "Why?")])
    chat += {"role": "assistant", "content": "Red."}, {"role": "user", "content": "Why?"}
    whole = prompt_of({"prompt": chat, "images": pictures}, "row", encoder)
    assert transcript.context.tolist() == whole.tokens.tolist()
    moved = first.continued(np.concatenate([whole.tokens[:1], whole.tokens])).images
    assert [(each.start - 1, each.stop - 1, each.digest) for each in moved] == [
        (each.start, each.stop, each.digest) for each in whole.images
    ]


@pytest.mark.parametrize("lmbda", [1, 0.5])
def test_a_student_samples_and_is_taught_with_the_images(model, data, tmp_path, lmbda):
    teacher = tmp_path / "teacher"
    packtrain.sft(model, data, teacher, max_steps=1, learning_rate=0.01)
    options = SAMPLED | {"teacher_model": teacher, "lmbda": lmbda, "max_steps": 2, "batch_size": 4, "top_k": 1}
    last = packtrain.distill(model, data, tmp_path / "run", **options | {"learning_rate": 0})  # a sampled step
    engine, replies, divergences = packtrain.Engine(model), greedy_replies(model, data, 4), []
    for row, reply in zip(map(json.loads, data.read_text().splitlines()), replies, strict=True):
        image = row.get("image") and data.with_name(row["image"]).read_bytes()
        prompt = prompt_of({"question": QUESTION, "image": image}, "row", engine.encoder)
        sequence = prompt.sequence(np.concatenate([prompt.tokens, reply]), np.zeros(len(prompt.tokens) + len(reply)))
        with torch.no_grad():
            own, theirs = (
                each(**vision.model_inputs(each, sequence)).logits[0, -len(reply) - 1 : -1].double().log_softmax(1)
                for each in map(vision.load, (model, teacher))
            )
        divergences += (own.exp() * (own - theirs)).sum(1).tolist()
    assert last["loss"] == pytest.approx(np.mean(divergences), abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_two_ranks_resume_one_ranks_run_and_take_its_steps(model, data, tmp_path, method):
    options = {"batch_size": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
    if method == "grpo":  # it stops between a batch's two iterations
        (tmp_path / "mine.py").write_text(
            "def spread(completion_ids, images):\n    return list(map(sum, completion_ids))"
        )
        options = GROUPS | {"reward": f"{tmp_path}/mine.py:spread", "num_iterations": 2, "beta": 0.1}
    train, rows = getattr(packtrain, method), data.with_name("pairs.jsonl")
    train(model, rows, tmp_path / "one", max_steps=3, **options)
    train(model, rows, tmp_path / "two", max_steps=1, **options)
    train(model, rows, tmp_path / "two", max_steps=3, nproc=2, resume=True, **options)
    one, two = (repeatable_metrics_of(tmp_path / each) for each in ("one", "two"))
    assert two == [pytest.approx(each, rel=1e-3, abs=1e-4) for each in one]
