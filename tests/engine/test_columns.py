"""Columns stay with their tokens and sequences, however the examples are cut."""

import numpy as np
import pytest
import torch

from packtrain import Engine, Example, Objective, UsageError
from packtrain.data.packing import collate
from packtrain.methods.dpo.data import Preference
from packtrain.methods.dpo.objective import Statistics, preference_objective
from packtrain.methods.dpo.options import PreferenceOptions
from packtrain.methods.rl.loss import Sizes, policy_objective
from packtrain.methods.rl.options import GrpoOptions
from tests.support import oracle, tiny

ADVANTAGES = [1.5, -0.5, 0.7, -2.0]


def grpo_options(**options):
    return GrpoOptions(model="unused", data="unused", output_dir="unused", **options)


def episodes(seed):
    """One prompt, and four episodes of an answer, a tool's unscored output and another answer."""
    generator = np.random.default_rng(seed)
    prompt = generator.integers(tiny.VOCABULARY, size=6)
    masks = (np.repeat([0, 1, 0, 1], [6, *generator.integers(2, 7, size=3)]) for _ in ADVANTAGES)
    return Example.of(*((np.r_[prompt, generator.integers(tiny.VOCABULARY, size=len(m) - 6)], m) for m in masks))


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("micro_batch_tokens", [1, 40, 4096])  # a tree is split into sequences, into halves, or not
def test_old_and_reference_logprobs_stay_with_their_tokens_around_tool_output(model_folder, level, micro_batch_tokens):
    plain = oracle.load(model_folder)
    generator = torch.Generator().manual_seed(0)
    examples, losses = [], []
    for group in map(episodes, (0, 1)):
        own = [oracle.token_logprobs(plain, tokens)[weights[1:] != 0] for tokens, weights in group.sequences]
        old, reference = ([x.detach() + 0.3 * torch.randn(len(x), generator=generator) for x in own] for _ in range(2))
        for new, before, start, advantage in zip(own, old, reference, ADVANTAGES, strict=True):
            ratio = (new - before if level == "token" else (new - before).mean()).exp()
            kl = (start - new).exp() - (start - new) - 1
            losses.append((-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.3 * kl).mean())
        group = group.with_token_columns(old=torch.cat(old)).with_token_columns(reference=torch.cat(reference))
        examples.append(group.with_sequence_columns(advantage=ADVANTAGES, length=list(map(len, own)), count=[1] * 4))
    (loss := torch.stack(losses).mean()).backward()

    options = grpo_options(loss_type="grpo", beta=0.3, use_bias_correction_kl=False, importance_sampling_level=level)
    objective = policy_objective(Sizes(8, sum(each.num_scored for each in examples)), options, is_on_policy=False)
    engine = Engine(model_folder, dtype="float32", micro_batch_tokens=micro_batch_tokens, head_scratch_mib=1)
    ours = oracle.engine_loss_and_gradients(engine, examples, objective, count=8)
    oracle.assert_same_step(ours, (loss, {name: parameter.grad for name, parameter in plain.named_parameters()}))
    assert (engine.fullest < min(each.num_tokens for each in examples)) == (micro_batch_tokens < 4096)


def test_a_column_of_the_models_own_logprobs_gives_ratios_of_1(model_folder):
    def policy_gradient(logprobs, scored):
        ratio = (logprobs - scored.token_columns["old"]).exp()
        return (ratio * scored.per_entry(scored.sequence_columns["gain"]) * scored.weights).sum()

    engine, group = Engine(model_folder, dtype="float32", micro_batch_tokens=30), episodes(0)
    group = group.with_token_columns(old=engine.logprobs([group])[0]).with_sequence_columns(gain=ADVANTAGES)
    engine.forward_backward([group.flattened()], Objective(policy_gradient, lambda _: 1, per_token=True))
    expected = sum(gain * weights.sum() for gain, (_, weights) in zip(ADVANTAGES, group.sequences, strict=True))
    assert engine.step()["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_batch_of_padding_adds_nothing_to_any_sum():
    pair = Preference(tiny.tree(3, [2, 2]), 1).with_columns(-1, -2)
    group = episodes(0).with_sequence_columns(advantage=ADVANTAGES, length=[1] * 4)
    for example, objective in [
        (pair, preference_objective(Statistics(1, 1, 1), PreferenceOptions())),
        (group, policy_objective(Sizes(4, 9), grpo_options(), is_on_policy=True)),
    ]:
        scored = collate([], 8).scored.with_blank_columns(example.sequences[0])
        sums = objective.sums(torch.full((1,), -3.0, requires_grad=True), scored)
        assert sums["loss"].requires_grad
        assert not any(sums.values())


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (lambda each: [each.with_token_columns(old=[0.5])], "'old' has the shape .* for each scored token"),
        (lambda each: [each.with_sequence_columns(gain=1)], "for each sequence: 4"),
        (lambda each: [each.with_sequence_columns(gain=ADVANTAGES), each], "Example 2 and example 1 differ .* 'gain'"),
    ],
)
def test_columns_that_do_not_fit_are_named(model_folder, examples, message):
    with pytest.raises(UsageError, match=message):
        Engine(model_folder).forward_backward(examples(episodes(0)))
