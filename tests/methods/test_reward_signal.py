"""A GRPO run whose rewards never differ within a group says so, and why."""

import pytest

import packtrain
from tests.support.runs import events_of

PROMPTS = [{"prompt": "the red boat"}, {"prompt": "at dawn"}]
JOB = {"num_generations": 3, "batch_size": 6, "max_completion_length": 4, "lr_scheduler_type": "constant"}


def always(value):
    def constant(completions, **_):
        return [value] * len(completions)

    return constant


def by_prompt(prompts, **_):
    return list(map(len, prompts))


def by_tokens(completion_ids, **_):
    return list(map(sum, completion_ids))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": always(0)}, "cut off at --max-completion-length 4. Raise that limit. Every reward was 0. Check"),
        ({"reward": always(0), "max_length": 5}, "cut off at --max-length 5 or"),
        ({"reward": always(0.1), "beta": 0.1}, "Every reward was 0.1. If that is the top"),
        ({"reward": always(None)}, "Every reward returned None"),
        ({"reward": by_prompt, "scale_rewards": "batch"}, "differ only between prompts"),
        ({"reward": by_tokens, "temperature": 1e-3}, "identical. Raise --temperature from 0.001"),
        ({"reward": by_tokens, "mask_truncated_completions": True}, "--mask-truncated-completions leaves"),
        ({"reward": by_tokens, "reward_weights": [0]}, "--reward-weights are all 0"),
    ],
)
def test_it_warns_early_and_at_the_end_with_the_cause(tmp_path, model_folder, caplog, options, cause):
    packtrain.grpo(model_folder, PROMPTS, tmp_path, max_steps=4, ignore_eos=True, **JOB | options)
    assert caplog.text.count(cause) == 2
    assert [event["step"] for event in events_of(tmp_path, "no_signal")] == [3, 4]
    assert (tmp_path / "model.safetensors").exists()


def test_steps_before_a_resume_count(tmp_path, model_folder, caplog):
    job = JOB | {"model": model_folder, "data": PROMPTS, "output_dir": tmp_path, "resume": True}
    packtrain.grpo(reward=always(0), max_steps=2, **job)
    assert "learnt nothing" in caplog.text
    packtrain.grpo(reward=always(0), max_steps=3, **job)
    assert "Up to step 3" in caplog.text

    caplog.clear()
    assert packtrain.grpo(reward=by_tokens, max_steps=4, **job)["frac_groups_with_signal"] == 1
    assert packtrain.grpo(reward=always(0), max_steps=8, **job)["frac_groups_with_signal"] == 0
    assert "learnt nothing" not in caplog.text
