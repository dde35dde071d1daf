import json

import pytest
import torch
from safetensors.torch import load_file

import packtrain
from packtrain import UsageError
from packtrain.cli.main import main
from packtrain.errors import TrainingError
from packtrain.inference import model_runner as decoding
from packtrain.inference.scheduler import Scheduler
from packtrain.layers.block import Block
from tests.support import tiny
from tests.support.runs import events_of, metrics_of, repeatable_metrics_of

ROWS = [{"question": " ".join(tiny.WORDS[at : at + 3]), "answer": at} for at in range(7)]
SMALL = {"num_generations": 4, "batch_size": 8, "max_completion_length": 6, "learning_rate": 1e-3, "max_steps": 6}
SMALL |= {"reward_retries": 0}
REWARDS = """
import os

def small_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) + sum(ids) / 1e4 for ids in completion_ids]

async def fragile(completions, answer, trainer_state, log_metric, **_):
    log_metric("seen", trainer_state.global_step)
    if trainer_state.global_step >= int(os.environ.get("BREAK_AT", 99)):
        return [1 / (each - answer[-1]) for each in answer]
    return [len(each[0]["content"]) / 10 for each in completions]
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return [f"{tmp_path}/mine.py:{name}" for name in ("small_tokens", "fragile")]


def weights_of(run):
    return load_file(next(run.glob("*model.safetensors")))


def assert_same(first, second, tolerance):
    for ours, theirs in zip(*map(repeatable_metrics_of, (first, second)), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance)
    for name, tensor in weights_of(first).items():
        assert torch.allclose(tensor, weights_of(second)[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("llama", {"lora_r": 8, "beta": 0.01}), ("gpt2", {})])
def test_the_reward_rises(tmp_path, rewards, family, options):
    folder = tiny.save_model(tmp_path / "model", family)
    settings = SMALL | {"batch_size": 32, "max_steps": 14, "learning_rate": 0.02, "max_completion_length": 3} | options
    last = packtrain.grpo(folder, ROWS, tmp_path / "run", reward=rewards[0], eval_data=ROWS, **settings)
    assert last["eval_reward"] > metrics_of(tmp_path / "run")[0]["reward"] + 0.25


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({}, 3),
        ({"num_iterations": 4, "beta": 0.1, "importance_sampling_level": "sequence"}, 2),
        ({"num_iterations": 2, "beta": 0.1, "lora_r": 4, "eval_fraction": 0.2, "eval_steps": 1}, 3),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(model_folder, tmp_path, rewards, options, stop):
    settings = SMALL | {"reward": rewards, "lr_scheduler_type": "constant"} | options
    packtrain.grpo(model_folder, ROWS, tmp_path / "whole", **settings)
    packtrain.grpo(model_folder, ROWS, tmp_path / "broken", **settings | {"max_steps": stop})
    with (tmp_path / "broken/completions.jsonl").open("a") as file:
        file.write('{"step": 5}\n{"step": 6, "pro')
    packtrain.grpo(data=ROWS, output_dir=tmp_path / "broken", reward=rewards, resume=True, max_steps=6)
    assert_same(tmp_path / "whole", tmp_path / "broken", 0)
    assert (tmp_path / "broken/completions.jsonl").read_text() == (tmp_path / "whole/completions.jsonl").read_text()


def test_a_failing_reward_is_named_with_its_row_and_the_run_goes_on(
    model_folder, tmp_path, rewards, monkeypatch, capsys
):
    data, flags = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), [f"--{key}={value}" for key, value in SMALL.items()]
    command = ["grpo", "--model", str(model_folder), "--data", str(data), *flags, "--reward", rewards[0]]
    command += ["--reward", rewards[1], "--reward-weights", "1,0.5", "--output-dir"]
    assert main([*command, str(tmp_path / "whole")]) == 0
    monkeypatch.setenv("BREAK_AT", "2")
    run = tmp_path / "run"
    assert main([*command, str(run)]) == 1
    message = " ".join(capsys.readouterr().err.split())
    for part in ("fragile failed on", "rows.jsonl, line", "ZeroDivisionError", "Step 2 is saved", "--resume --reward"):
        assert part in message
    monkeypatch.delenv("BREAK_AT")
    assert main(["grpo", "--output-dir", str(run), "--resume"]) == 2  # a folder must not name code to run
    assert main(["grpo", "--output-dir", str(run), "--resume", "--reward", *rewards]) == 0
    assert_same(tmp_path / "whole", run, 0)

    lines = metrics_of(run)
    assert [line["seen"] for line in lines] == list(range(6))
    assert lines[0]["reward"] == pytest.approx(
        lines[0]["rewards/small_tokens/mean"] + lines[0]["rewards/fragile/mean"] / 2
    )
    shown = [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]
    assert [each["step"] for each in shown] == [step for step in range(1, 7) for _ in range(4)]
    assert shown[0]["rewards"]["fragile"] == len(shown[0]["completion"]) / 10
    assert sum(each["advantage"] for each in shown[:4]) == pytest.approx(0, abs=1e-9)
    assert main(["report", str(run), "--output", str(tmp_path / "page.html")]) == 0
    assert shown[0]["prompt"][0]["content"] in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("step", [2, 4])
def test_a_resume_makes_up_the_evaluation_that_failed(model_folder, tmp_path, rewards, monkeypatch, step):
    settings = SMALL | {"reward": rewards, "eval_data": ROWS, "eval_steps": 2, "max_steps": 4, "num_iterations": 3}
    packtrain.grpo(model_folder, ROWS, tmp_path / "whole", **settings)
    monkeypatch.setenv("BREAK_AT", str(step))
    with pytest.raises(TrainingError, match=f"Step {step} is saved"):
        packtrain.grpo(model_folder, ROWS, tmp_path / "run", **settings)
    monkeypatch.delenv("BREAK_AT")
    assert "eval_reward" in packtrain.grpo(model_folder, ROWS, tmp_path / "run", **settings, resume=True)
    assert_same(tmp_path / "whole", tmp_path / "run", 0)


def test_built_in_rewards_are_stored_for_a_resume(model_folder, tmp_path):
    settings = SMALL | {"reward": ["number", "regex:[a-m]"], "lr_scheduler_type": "constant", "max_steps": 1}
    packtrain.grpo(model_folder, tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "run", **settings)
    assert packtrain.grpo(output_dir=tmp_path / "run", resume=True, max_steps=2)["step"] == 2
    with pytest.raises(UsageError, match="started with --reward number, regex"):
        packtrain.grpo(output_dir=tmp_path / "run", resume=True, reward=["number", "regex:z"])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapters_reference_is_the_model_without_it(tmp_path, rewards, monkeypatch, family):
    folder = tiny.save_model(tmp_path / "model", family)
    settings = SMALL | {"reward": rewards, "lora_r": 4, "beta": 0.5, "max_steps": 3}
    assert packtrain.grpo(folder, ROWS, tmp_path / "one model", **settings)["kl"] > 1e-4
    monkeypatch.setattr("packtrain.methods.rl.data.GroupData.holds_reference", True)
    packtrain.grpo(folder, ROWS, tmp_path / "two models", **settings)
    assert_same(tmp_path / "one model", tmp_path / "two models", 1e-6)


def test_a_stored_adapter_is_part_of_the_reference(model_folder, tmp_path, rewards):
    packtrain.sft(model_folder, tiny.chats(8), tmp_path / "sft", lora_r=4, max_steps=2, learning_rate=0.05)
    settings = SMALL | {"reward": rewards, "lora_r": 4, "beta": 0.5, "max_steps": 1}
    assert packtrain.grpo(tmp_path / "sft", ROWS, tmp_path / "run", **settings)["kl"] < 1e-9


def test_a_sampler_that_is_not_the_policy_gets_a_warning(model_folder, tmp_path, rewards, monkeypatch, caplog):
    sample, settings = decoding.sample, SMALL | {"reward": rewards, "max_steps": 2, "min_p": None, "top_k": -1}
    monkeypatch.setattr(decoding, "sample", lambda logits, *rest, **how: sample(logits.flip(1), *rest, **how))
    packtrain.grpo(model_folder, ROWS, tmp_path / "run", **settings)
    assert caplog.text.count("more than rounding") == 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_filters_and_temperature_are_not_taken_for_a_gap(tmp_path, rewards, family):
    folder = tiny.save_model(tmp_path / "model", family)
    settings = SMALL | {"reward": rewards, "max_steps": 2, "num_iterations": 2}
    settings |= {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "importance_sampling_mode": "token_mask"}
    settings |= {"importance_sampling_clip_min": 0.9999, "importance_sampling_clip_max": 1.0001}
    packtrain.grpo(folder, ROWS, tmp_path / "run", **settings)
    assert [line["sampling/frac_modified_importance_sampling_ratio"] for line in metrics_of(tmp_path / "run")] == [0, 0]


def test_a_changed_reference_is_refused(tmp_path, rewards):
    folder, settings = tiny.save_model(tmp_path / "model", "llama"), SMALL | {"reward": rewards, "beta": 0.1}
    packtrain.grpo(folder, ROWS, tmp_path / "run", **settings | {"max_steps": 1})
    changed = tiny.model("llama")
    changed.model.norm.weight.data += 1
    changed.save_pretrained(folder)
    with pytest.raises(UsageError, match="have changed"):
        packtrain.grpo(folder, ROWS, tmp_path / "run", resume=True, **settings)


@pytest.mark.parametrize(("owner", "name", "call"), [(Scheduler, "advance", 8), (Block, "taped_backward", 4)])
def test_a_step_that_runs_out_of_memory_is_repeated(model_folder, tmp_path, rewards, monkeypatch, owner, name, call):
    settings, original, calls = (
        SMALL | {"reward": rewards, "adam_epsilon": 1e-4},
        getattr(owner, name),
        iter(range(999)),
    )
    packtrain.grpo(model_folder, ROWS, tmp_path / "whole", **settings)

    def failing(*arguments):
        if next(calls) == call:
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)
    packtrain.grpo(model_folder, ROWS, tmp_path / "short", **settings)
    assert len(events_of(tmp_path / "short", "out_of_memory")) == 1
    assert_same(tmp_path / "whole", tmp_path / "short", 1e-4)


def test_a_step_whose_completions_are_all_masked_changes_nothing(model_folder, tmp_path, rewards):
    settings = SMALL | {"reward": rewards, "mask_truncated_completions": True, "ignore_eos": True, "max_steps": 2}
    for loss_type in ("dapo", "grpo"):
        options = {"loss_type": loss_type, "beta": 0.1, "num_iterations": 2}
        last = packtrain.grpo(model_folder, ROWS, tmp_path / loss_type, **settings, **options)
        assert (last["loss"], last["grad_norm"], last["completions/clipped_ratio"]) == (0, 0, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_ranks_take_the_steps_of_one(model_folder, tmp_path, rewards, monkeypatch):
    settings = SMALL | {"reward": rewards, "num_iterations": 2, "beta": 0.1, "max_steps": 8, "adam_epsilon": 1e-4}
    packtrain.grpo(model_folder, ROWS, tmp_path / "one", **settings)  # the last batch has one prompt
    monkeypatch.setenv("BREAK_AT", "6")
    with pytest.raises(TrainingError, match=r"fragile failed on.*Step 6 is saved"):
        packtrain.grpo(model_folder, ROWS, tmp_path / "two", nproc=2, **settings)
    monkeypatch.delenv("BREAK_AT")
    packtrain.grpo(model_folder, ROWS, tmp_path / "two", nproc=2, resume=True, **settings)
    assert_same(tmp_path / "one", tmp_path / "two", 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": []}, "--reward is required"),
        ({"batch_size": 6}, "multiple of --num-generations 4"),
        ({"temperature": 0}, "teach nothing"),
        ({"reward_weights": [1, 2]}, "one weight for each"),
        ({"sharding": "full"}, "only --sharding replicated"),
        ({"train_on": "all"}, "Unknown option --train-on"),
        ({"reward": lambda completions, solution, **_: []}, "solution"),
        ({"kv_cache_mib": 0.001}, "Raise --kv-cache-mib"),
        ({"stop_token_ids": [999]}, "outside the model's vocabulary"),
        ({"reward": lambda **_: [], "nproc": 2}, "cannot import the reward"),
        ({"use_vllm": True}, "no second engine"),
        ({"vllm_importance_sampling_mode": "token_mask"}, "without vllm, as in --importance-sampling-mode"),
        ({"vllm_importance_sampling_cap": 2}, "Use --importance-sampling-clip-max"),
        ({"importance_sampling_clip_max": 1}, "--importance-sampling-clip-max cannot be 1"),
        ({"importance_sampling_clip_min": 1}, "--importance-sampling-clip-min cannot be 1"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(model_folder, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        packtrain.grpo(model_folder, ROWS, tmp_path / "run", **SMALL | {"reward": "number"} | options)
    assert not (tmp_path / "run").exists()


def test_a_none_among_numbers_is_neither_punished_nor_favoured(model_folder, tmp_path):
    rewards = [lambda: [1, 1, 1, 1], lambda: [10, None, 12, 14], lambda: [None, -5, -5, -5]]
    settings = SMALL | {"reward": rewards, "batch_size": 4, "max_steps": 1, "scale_rewards": "none"}
    packtrain.grpo(model_folder, ROWS, tmp_path / "run", **settings)
    shown = map(json.loads, (tmp_path / "run/completions.jsonl").read_text().splitlines())
    assert [each["advantage"] for each in shown] == [-2, 0, 0, 2]


def test_a_run_outlives_a_reward_that_fails_once(model_folder, tmp_path):
    def judge(completion_ids):
        return [ids[0] / next(divisors, 1) for ids in completion_ids]

    divisors = iter([0])
    packtrain.grpo(
        model_folder, ROWS, tmp_path / "run", **SMALL | {"reward": judge, "reward_retries": 1, "max_steps": 2}
    )
    assert [line.get("rewards/retried_calls") for line in metrics_of(tmp_path / "run")] == [1, None]
