"""Steps on episodes, against a plain transformers loop that scores each turn in its own context."""

import re
from collections import defaultdict
from itertools import count

import numpy as np
import pytest
import torch

import packtrain
from packtrain import Engine
from packtrain.methods.rl.loss import OUT_OF_BOUNDS
from tests.support import oracle, scripted, tiny
from tests.support.runs import metrics_of

ROWS = [{"question": "Go"}]
# How each model writes a call and an answer. NAME stands for the episode, which each of its turns gives away.
TURNS = {
    "qwen2_5": (
        '<tool_call>{"name":"look",  "arguments":{"at":"b\0oat NAME"}}</tool_call><|im_end|>',
        "The b\0oat NAME<|im_end|>",
    ),
    "qwen3_5_think": (
        "Hm NAME\n</think>\n<tool_call>\n<function=look>\n<parameter=at>\nb\0oat\n</parameter>\n</function>\n"
        "</tool_call><|im_end|>",
        "So NAME\n</think>\n\nThe b\0oat NAME<|im_end|>",
    ),
    "gptoss": (
        "<|channel|>analysis<|message|>Hm NAME<|end|><|start|>assistant<|channel|>commentary to=functions.look "
        'json<|message|>{"at":"b\0oat"}<|call|>',
        "<|channel|>analysis<|message|>So NAME<|end|><|start|>assistant<|channel|>final<|message|>The NAME<|return|>",
    ),
    "gemma4": (
        '<|channel>thought\nHm NAME\n<channel|><|tool_call>call:look{at:<|"|>b\0oat<|"|>}<tool_call|><|tool_response>',
        "<|channel>thought\nSo NAME\n<channel|>The b\0oat NAME<turn|>",
    ),
}
MODELS = {
    "qwen2_5": {},
    "qwen3_5_think": {"family": "qwen3_5_text"},
    "gptoss": {"family": "gpt_oss"},
    "gemma4": {"family": "gemma4_text", "vocab_size_per_layer_input": 383},
}
SETTINGS = {"num_generations": 3, "batch_size": 3, "max_grad_norm": 0, "adam_epsilon": 1e-4, "learning_rate": 1e-3}


class Harbour:
    """A call, an answer, the user again, and a last answer."""

    def reset(self):
        self.turns = 0

    def look(self, at: str):
        """Looks.

        Args:
            at: What.
        """
        return f"a red {at}"

    def get_user_turn(self, content):
        self.turns += 1
        self.name = int(re.search(r"#(\d+)", content)[1])
        return "Again" if self.turns == 1 else None

    def get_reward(self):
        return self.name % 10


def record(monkeypatch, folder, template, noise=0.0):
    """Returns a function that gives the turns of each episode by its name."""
    plain = oracle.load(folder)
    tokenizer = scripted.tokenizer_for(template)

    def script(context, generator):
        known = re.search(r"#\d+", context)
        name = known[0] if known else f"#{generator.integers(10**6)}"
        return TURNS[template][bool(known)].replace("NAME", name + "!" * generator.integers(4))

    @torch.no_grad()
    def logprobs(context, tokens):
        exact = oracle.token_logprobs(plain, context + tokens)[-len(tokens) :].numpy()
        return np.random.default_rng(tokens).normal(exact, noise).tolist()

    def episodes():
        found = defaultdict(list)
        for turn in said:
            found[int(re.search(r"#(\d+)", tokenizer.decode(turn.tokens))[1])].append(turn)
        return found

    said = scripted.scripted(monkeypatch, script, logprobs)
    return episodes


def scores(model, turns):
    return torch.cat([oracle.token_logprobs(model, context + ids)[len(context) - 1 :] for context, ids, _ in turns])


def advantages_of(episodes):
    rewards = torch.tensor([name % 10 for name in episodes], dtype=torch.float64)
    assert rewards.std() > 0
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    "template", ["qwen2_5", *(pytest.param(each, marks=pytest.mark.slow) for each in list(TURNS)[1:])]
)
def test_a_step_equals_a_loop_over_the_turns(tmp_path, monkeypatch, template):
    folder = scripted.save_model(tmp_path / "model", template, **MODELS[template])
    recorded, gradients = record(monkeypatch, folder, template), scripted.noting_gradients(monkeypatch)
    rows = [ROWS[0] | {"chat_template_kwargs": {"enable_thinking": True}}]
    options = SETTINGS | {"environment_factory": Harbour, "loss_type": "cispo", "max_steps": 1}
    last = packtrain.grpo(folder, rows, tmp_path / "run", **options)
    assert (last["episodes/mean_turns"], last["tools/call_frequency"], last["tools/failure_frequency"]) == (3, 1, 0)

    plain, episodes = oracle.load(folder), recorded()
    own = [scores(plain, turns) for turns in episodes.values()]
    loss = -sum(each.sum() * gain for each, gain in zip(own, advantages_of(episodes), strict=True)) / sum(map(len, own))
    oracle.assert_same_step((last["loss"], gradients[0]), (loss, gradients_of(plain, loss)))

    # One tree: each distinct prefix is computed once.
    turns = [turn.context + turn.tokens for each in episodes.values() for turn in each]
    assert last["num_tokens"] == len({hash(tuple(ids[:end])) for ids in turns for end in range(1, len(ids) + 1)})
    is_rewritten = [ids[: len(before)] != before for before, ids in zip(turns[1::3], turns[2::3], strict=True)]
    assert is_rewritten == [template != "qwen2_5"] * 3


@pytest.mark.slow
def test_an_episode_of_several_sequences_has_one_ratio_and_one_weight_even_after_a_resume(tmp_path, monkeypatch):
    folder = scripted.save_model(tmp_path / "model", "qwen3_5_think")
    recorded = record(monkeypatch, folder, "qwen3_5_think", noise=0.04)
    gradients = scripted.noting_gradients(monkeypatch)
    options = SETTINGS | {"environment_factory": Harbour, "loss_type": "grpo", "beta": 0.3, "num_iterations": 2}
    options |= {"importance_sampling_level": "sequence", "importance_sampling_mode": "sequence_truncate"}
    options |= {"use_bias_correction_kl": False, "epsilon": 0.9, "lr_scheduler_type": "constant"}
    options |= {"micro_batch_tokens": 100}  # each sequence is alone
    packtrain.grpo(folder, ROWS, tmp_path / "run", max_steps=1, **options)
    start, plain, episodes = oracle.load(folder), oracle.load(tmp_path / "run"), recorded()
    last = packtrain.grpo(folder, ROWS, tmp_path / "run", max_steps=2, resume=True, **options)

    loss = 0
    for turns, advantage in zip(episodes.values(), advantages_of(episodes), strict=True):
        new, old = scores(plain, turns), scores(start, turns).detach()
        weight = (old.sum() - sum(sum(turn.logprobs) for turn in turns)).exp().clamp(max=3)
        ratio = (new - old).mean().exp()
        clipped = torch.minimum(ratio * advantage, ratio.clamp(0.1, 1.9) * advantage)
        loss += (0.3 * ((old - new).exp() - (old - new) - 1).mean() - weight * clipped) / 3
    oracle.assert_same_step((last["loss"], gradients[1]), (loss, gradients_of(plain, loss)), 3e-4)


def test_distillation_on_episodes_equals_a_loop_over_the_turns(tmp_path, monkeypatch):
    folder = scripted.save_model(tmp_path / "model", "qwen3_5_think")
    teacher = scripted.save_model(tmp_path / "teacher", "qwen3_5_think", hidden_size=24)
    recorded, gradients = record(monkeypatch, folder, "qwen3_5_think"), scripted.noting_gradients(monkeypatch)
    options = {"environment_factory": Harbour, "max_steps": 1, "max_grad_norm": 0}
    last = packtrain.distill(folder, ROWS, tmp_path / "run", teacher_model=teacher, **options)

    def distributions(model):
        logits = (
            model(torch.tensor([each.context + each.tokens])).logits[0, len(each.context) - 1 : -1] for each in turns
        )
        return torch.cat(list(logits)).double().log_softmax(1)

    plain, (turns,) = oracle.load(folder), recorded().values()
    ours = distributions(plain)
    loss = (ours.exp() * (ours - distributions(oracle.load(teacher)).detach())).sum(1).mean()
    oracle.assert_same_step((last["loss"], gradients[0]), (loss, gradients_of(plain, loss)))
    assert last["episodes/mean_turns"] == 3
    assert [each["role"] for each in scripted.episodes_of(tmp_path / "run")[0]["turns"]][1::2] == ["tool", "user"]


def test_a_distilled_episode_that_never_began_has_no_gradient(chatml, tmp_path):
    class Sandbox:
        def reset(self):
            if next(resets):
                raise OSError("no sandbox")

    teacher, resets = scripted.save_model(tmp_path / "teacher", hidden_size=24), count()
    options = {"environment_factory": Sandbox, "batch_size": 1, "max_steps": 2, "max_completion_length": 3}
    packtrain.distill(chatml, ROWS * 2, tmp_path / "run", teacher_model=teacher, **options)
    assert [each["grad_norm"] > 0 for each in metrics_of(tmp_path / "run")] == [True, False]


@pytest.mark.parametrize(
    ("family", "options", "is_skipped"),
    [
        ("llama", {"weight_decay": 0.1, "num_iterations": 2}, True),
        ("llama", {"loss_type": "grpo", "lora_r": 4}, True),
        ("gpt2", {"loss_type": "dr_grpo"}, True),
        ("llama", {"beta": 0.1}, False),
        ("qwen3_moe", {"router_aux_loss_coef": 0.1}, False),
    ],
)
def test_groups_with_equal_rewards_get_no_pass_and_the_steps_are_the_same(
    tmp_path, monkeypatch, family, options, is_skipped
):
    def reward(completion_ids, varies, trainer_state):  # in the second step, no group's rewards differ
        is_flat = trainer_state.global_step == options.get("num_iterations", 1)
        return [ids[0] if each and not is_flat else 0.1 for ids, each in zip(completion_ids, varies, strict=True)]

    folder = tiny.save_model(tmp_path / "model", family)
    rows = [{"question": "the boat", "varies": True}, {"question": "at dawn", "varies": False}]
    settings = SETTINGS | options | {"batch_size": 6, "max_completion_length": 5, "max_steps": 3, "reward": reward}
    gradients = scripted.noting_gradients(monkeypatch)
    packtrain.grpo(folder, rows, tmp_path / "quick", **settings)
    monkeypatch.setattr(type(Engine(folder).model), "has_auxiliary_loss", True)
    packtrain.grpo(folder, rows, tmp_path / "whole", **settings)
    quick, whole = metrics_of(tmp_path / "quick"), metrics_of(tmp_path / "whole")
    assert (quick[-1]["num_tokens"] < whole[-1]["num_tokens"] / 2) == is_skipped
    assert [each["loss"] for each in quick] == pytest.approx([each["loss"] for each in whole], abs=1e-5)
    for ours, theirs in zip(gradients[:3], gradients[3:], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_truncate"])
def test_the_share_of_weights_out_of_bounds_is_among_the_groups_that_had_a_pass(chatml, tmp_path, monkeypatch, mode):
    def reward(varies):
        return [at * each for at, each in enumerate(varies)]

    scripted.scripted(monkeypatch, lambda *_: "Yes<|im_end|>", lambda _, tokens: [-25.0] * len(tokens))
    rows = [{"question": "Go", "varies": each} for each in (True, False)]
    options = SETTINGS | {"batch_size": 6, "max_steps": 1, "importance_sampling_mode": mode}
    assert packtrain.grpo(chatml, rows, tmp_path / "run", reward=reward, **options)[OUT_OF_BOUNDS] == pytest.approx(1)
