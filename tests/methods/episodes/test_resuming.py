"""Episodes from the real sampler, in which an environment answers after random delays."""

import pytest
import torch
import transformers

import packtrain
from packtrain.inference.kv_cache import KVCache
from packtrain.inference.sampler import Sampler
from tests.methods.test_grpo_runs import assert_same
from tests.support import scripted, tiny
from tests.support.runs import events_of, metrics_of

ROWS = [{"question": word} for word in tiny.WORDS[:4]]
GAME = """
import os
import random
import time

class Game:
    def reset(self):
        self.said = []

    def get_user_turn(self, content):
        time.sleep(random.random() / 50)
        if os.environ.get("RANK") == "1" and (delay := os.environ.pop("DELAY", None)):
            time.sleep(float(delay))
        self.said.append(content)
        return f"{len(content)} letters" if len(self.said) < 3 else None

    def get_reward(self):
        return sum(map(ord, "".join(self.said))) % 101 / 100
"""
SMALL = {"num_generations": 3, "batch_size": 6, "max_completion_length": 150, "max_steps": 4, "num_iterations": 2}
SMALL |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant"}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    folder = scripted.save_model(tmp_path / "model", "qwen3_5_nothink")  # it rewrites each earlier turn
    transformers.GenerationConfig(eos_token_id=list(range(40, 140))).save_pretrained(folder)  # turns are short
    return SMALL | {"model": folder, "data": ROWS, "environment_factory": f"{tmp_path}/game.py:Game"}


def said_in(run):
    return [each["turns"] for each in scripted.episodes_of(run)]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), ({"full_determinism": True}, 0)])
def test_a_resumed_run_repeats_an_unbroken_one(job, tmp_path, options, tolerance):
    packtrain.grpo(output_dir=tmp_path / "whole", **job | options)
    packtrain.grpo(output_dir=tmp_path / "broken", **job | options | {"max_steps": 1})
    packtrain.grpo(output_dir=tmp_path / "broken", resume=True, **job | options)
    assert_same(tmp_path / "whole", tmp_path / "broken", tolerance)
    assert said_in(tmp_path / "whole") == said_in(tmp_path / "broken")
    first = metrics_of(tmp_path / "whole")[0]
    assert first["episodes/max_turns"] == 3
    assert 0 < first["sampling/sampling_logp_difference/mean"] < 1e-4  # so each turn is scored where it was sampled


def test_an_environment_that_writes_the_prompts_needs_no_data(job, tmp_path):
    (tmp_path / "game.py").write_text(GAME.replace("self.said = []", "self.said = []; return 'Name a boat.'"))
    del job["data"]
    job["full_determinism"] = True
    packtrain.grpo(output_dir=tmp_path / "whole", **job)
    packtrain.grpo(output_dir=tmp_path / "broken", **job | {"max_steps": 1})
    packtrain.grpo(
        output_dir=tmp_path / "broken", resume=True, max_steps=4, environment_factory=job["environment_factory"]
    )
    assert_same(tmp_path / "whole", tmp_path / "broken", 0)
    episodes = scripted.episodes_of(tmp_path / "whole")
    assert all(each["prompt"] == [{"role": "user", "content": "Name a boat."}] for each in episodes)
    assert len({str(each["turns"]) for each in episodes}) == len(episodes) == 8
    for changes, message in (
        ({"max_steps": -1}, "Give --max-steps"),
        ({"eval_fraction": 0.5}, "no rows to hold out"),
        ({"environment_factory": None, "reward": "regex:a"}, "--data is required"),
        ({"environment_factory": {"game": job["environment_factory"]}}, "--data is required"),
    ):
        with pytest.raises(packtrain.UsageError, match=message):
            packtrain.grpo(output_dir=tmp_path / "refused", **job | changes)


def test_a_step_that_runs_out_of_memory_among_its_turns_is_played_again(job, tmp_path, monkeypatch):
    def failing(sampler):
        if next(calls) == 12:
            raise torch.OutOfMemoryError
        return step(sampler)

    job, step, calls = job | {"max_steps": 1}, Sampler.step, iter(range(9999))
    packtrain.grpo(output_dir=tmp_path / "whole", **job)
    monkeypatch.setattr(Sampler, "step", failing)
    packtrain.grpo(output_dir=tmp_path / "short", **job)
    assert len(events_of(tmp_path / "short", "out_of_memory")) == 1
    assert_same(tmp_path / "whole", tmp_path / "short", 1e-4)


def test_completions_of_one_turn_take_no_more_cache_than_those_that_run_together_need(job, tmp_path, monkeypatch):
    def noting(cache, size):
        sizes.append(size.pages[None])
        enlarge(cache, size)

    sizes, enlarge = [], KVCache.enlarge
    monkeypatch.setattr(KVCache, "enlarge", noting)
    options = {"num_generations": 2, "batch_size": 32, "max_sequences": 2, "max_completion_length": 8, "max_steps": 1}
    rows = [{"question": f"{number:02} boats " * 9} for number in range(16)]
    packtrain.grpo(job["model"], rows, tmp_path / "run", reward="regex:x", **options)
    assert max(sizes) <= 4 * sizes[0]


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_ranks_resume_to_the_steps_of_one_and_wait_for_a_slow_environment(job, tmp_path, monkeypatch):
    packtrain.grpo(output_dir=tmp_path / "one", **job)
    packtrain.grpo(output_dir=tmp_path / "two", nproc=2, **job | {"max_steps": 1})
    monkeypatch.setenv("DELAY", "9")
    packtrain.grpo(output_dir=tmp_path / "two", nproc=2, resume=True, ddp_timeout=8, **job)
    assert metrics_of(tmp_path / "two")[2]["sampling/seconds"] > 9
    assert_same(tmp_path / "one", tmp_path / "two", 1e-4)
    assert all(each["grad_norm"] for each in metrics_of(tmp_path / "two"))
    assert said_in(tmp_path / "one") == said_in(tmp_path / "two")
