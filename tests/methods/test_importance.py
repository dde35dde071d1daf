"""The corrected gradient's expectation, summed over every completion of a policy that is a table of logits."""

from itertools import product

import numpy as np
import pytest
import torch

from packtrain.batch import Example
from packtrain.data.packing import Tree, collate
from packtrain.methods.rl.loss import OUT_OF_BOUNDS, Sizes, policy_objective
from packtrain.methods.rl.options import GrpoOptions

WORDS, LENGTH = 4, 3
COMPLETIONS = torch.tensor([*product(range(WORDS), repeat=LENGTH)])
UNBOUNDED = {"importance_sampling_clip_max": 1e9, "epsilon": 1e9}
each_seed = pytest.mark.parametrize("seed", range(5))


def token_logprobs(logits):
    """[position, previous token, token] -> [completions, position]."""
    previous = torch.nn.functional.pad(COMPLETIONS[:, :-1], (1, 0))
    return logits.log_softmax(2)[torch.arange(LENGTH), previous, COMPLETIONS]


def toy(seed):
    """The trainer's logits, the sampler's, and each completion's reward."""
    generator = torch.Generator().manual_seed(seed)
    logits, noise = torch.randn(2, LENGTH, WORDS, WORDS, generator=generator)
    return logits.requires_grad_(), logits.detach() + 0.5 * noise, torch.randn(len(COMPLETIONS), generator=generator)


def sums_of(logprobs, advantages, columns, **settings):
    options = GrpoOptions(model="toy", data="toy", output_dir="toy", **settings)
    count, length = logprobs.shape
    weights = np.r_[0, np.ones(length)]
    group = Example.joined([Example.of((np.zeros(length + 1, int), weights))] * count)
    group = group.with_sequence_columns(advantage=advantages, length=[length] * count)
    group = group.with_token_columns(**{name: values.detach().flatten() for name, values in columns.items()})
    scored = collate([Tree(group, 0)]).scored
    objective = policy_objective(Sizes(count, count * length), options, is_on_policy="old" not in columns)
    return objective.sums(logprobs[scored.sequences, scored.positions - 1], scored)


def expected_ascent(logits, chances, rewards, columns, **settings):
    """The loss is linear in a positive factor of the advantage, so the chance of a completion can be put there."""
    loss = sums_of(token_logprobs(logits), chances * rewards, columns, **UNBOUNDED, **settings)["loss"]
    return -torch.autograd.grad(loss, logits)[0]


def columns_of(logits, sampler, is_on_policy):
    return {"sampled": token_logprobs(sampler)} | ({} if is_on_policy else {"old": token_logprobs(logits)})


@each_seed
@pytest.mark.parametrize("is_on_policy", [True, False])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_completions_weight_gives_the_gradient_of_the_trainers_expected_reward(seed, is_on_policy, level):
    logits, sampler, rewards = toy(seed)
    (truth,) = torch.autograd.grad(token_logprobs(logits).sum(1).exp() @ rewards, logits)
    arguments = logits, token_logprobs(sampler).sum(1).exp(), rewards, columns_of(logits, sampler, is_on_policy)
    corrected = expected_ascent(*arguments, importance_sampling_mode="sequence_mask", importance_sampling_level=level)
    assert torch.allclose(corrected, truth, atol=1e-6)
    assert not torch.allclose(expected_ascent(*arguments, importance_sampling_correction=False), truth, atol=1e-2)


def gradient_of_each_choice(logits, behaviour, rewards, kept=1):
    """Of the expected reward when the trainer chooses one token and `behaviour` the rest, summed over positions."""
    chances = torch.where(torch.eye(LENGTH, dtype=torch.bool)[:, None], token_logprobs(logits).exp() * kept, behaviour)
    return torch.autograd.grad(chances.prod(2).sum(0) @ rewards, logits)[0]


@each_seed
@pytest.mark.parametrize(("level", "update"), [("token", None), ("token", 0.3), ("sequence", None), ("sequence", 0)])
def test_a_tokens_weight_corrects_its_own_choice_once_also_after_an_update(seed, level, update):
    logits, sampler, rewards = toy(seed)
    columns = columns_of(logits + (update or 0) * toy(seed + 100)[0], sampler, is_on_policy=update is None)
    behaviour = token_logprobs(sampler).exp()
    found = expected_ascent(logits, behaviour.prod(1), rewards, columns, importance_sampling_level=level)
    assert torch.allclose(found, gradient_of_each_choice(logits, behaviour, rewards), atol=1e-6)


@each_seed
def test_under_top_k_the_kept_tokens_count_in_the_trainers_proportions(seed):
    logits, sampler, rewards = toy(seed)
    is_kept = sampler >= sampler.topk(2).values[..., -1:]
    behaviour = token_logprobs(sampler.masked_fill(~is_kept, -torch.inf)).exp()
    found = expected_ascent(logits, behaviour.prod(1), rewards, {"sampled": token_logprobs(sampler)})
    renormalised = behaviour / token_logprobs(sampler).exp()  # 0, or one factor for all that the filter kept
    assert torch.allclose(found, gradient_of_each_choice(logits, behaviour, rewards, renormalised), atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "weight"), [("token_truncate", 3), ("token_mask", 0), ("sequence_truncate", 3), ("sequence_mask", 0)]
)
def test_a_ratio_that_overflows_is_bounded(mode, weight):
    logprobs = torch.zeros(1, 2, requires_grad=True)
    sums = sums_of(logprobs, [1], {"sampled": torch.full((1, 2), -200.0)}, importance_sampling_mode=mode)
    assert torch.autograd.grad(sums["loss"], logprobs)[0].tolist() == [[-weight] * 2]
    assert sums[OUT_OF_BOUNDS] == 2  # the engine divides it by the tokens


def test_only_a_completions_weight_keeps_the_head_from_working_token_by_token():
    def is_per_token(**settings):
        options = GrpoOptions(model="toy", data="toy", output_dir="toy", **settings)
        return policy_objective(Sizes(1, 1), options, is_on_policy=True).per_token

    assert is_per_token()
    assert is_per_token(importance_sampling_level="sequence")
    assert is_per_token(importance_sampling_mode="sequence_mask", importance_sampling_correction=False)
    assert not is_per_token(importance_sampling_mode="sequence_mask")
