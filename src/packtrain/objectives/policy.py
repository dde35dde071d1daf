"""The clipped policy loss of GRPO, with TRL's three ways of averaging it and its metrics."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Example, Scored, sent
from packtrain.config.sampling import GrpoOptions
from packtrain.objectives import Objective

SAMPLING_GAP = "sampling/sampling_logp_difference/mean"
_STEADY = 1e-4  # added to a standard deviation


class Experience(NamedTuple):
    """Some completions, in the order of their examples' sequences. The last three have their tokens end to end."""

    starts: NDArray[np.int64]  # the prompts' lengths
    lengths: NDArray[np.int64]  # 0 for one that is masked
    advantages: NDArray[np.float64]
    sampled: NDArray[np.float32] | None  # the sampler's log-probabilities, while the weights are those that it used
    old: NDArray[np.float32] | None  # otherwise, the trainer's with those weights
    reference: NDArray[np.float32] | None


class Sizes(NamedTuple):
    """Of a whole step or evaluation, so that the way it is cut cannot matter."""

    completions: int
    tokens: int


def spread(values: NDArray[np.float64]) -> float:
    """The sample's standard deviation, of those that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def advantages_of(rewards: NDArray[np.float64], scale: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """[groups, completions] -> their advantages, and the groups' deviations. One with no reward gets 0."""
    means = np.nansum(rewards, 1) / np.maximum((~np.isnan(rewards)).sum(1), 1)
    spreads = np.array([spread(rewards if scale == "batch" else group) for group in rewards])
    divisors = 1 if scale == "none" else spreads[:, None] + _STEADY
    return np.nan_to_num((rewards - means[:, None]) / divisors), spreads


def _counting(options: GrpoOptions) -> Callable[[int, int], float]:
    """What divides the loss, from the number of completions and that of their tokens."""
    each = {"grpo": 1, "dr_grpo": options.max_completion_length}.get(options.loss_type)
    return lambda completions, tokens: tokens if each is None else completions * each


def policy_objective(experience: Experience, whole: Sizes, options: GrpoOptions, device: torch.device) -> Objective:
    """It is right only for these completions, in this order."""
    starts, lengths, advantages = experience[:3]
    by_sequence = lengths.cumsum() - lengths - starts, advantages.astype(np.float32), np.maximum(lengths, 1)
    offsets, gains, sizes = (sent(torch.from_numpy(each), device) for each in by_sequence)
    sampled, old, reference = (
        None if each is None else sent(functional.pad(torch.from_numpy(each), (0, 1)), device)
        for each in experience[3:]
    )
    counted, level = _counting(options), options.importance_sampling_level
    low, high = 1 - options.epsilon, 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
    # While every ratio is 1, both levels have the same gradient.
    per_token = level == "token" or old is None
    for_each_token, for_each_completion = (counted(*whole) / max(each, 1) for each in whole[::-1])

    def loss(logprobs: Tensor, scored: Scored) -> dict[str, Tensor]:
        real, own = scored.weights, functional.pad(scored.sequence_ids, (0, 1))[scored.sequences]
        places, gain, size = (offsets[own] + scored.positions) * real.long(), gains[own], sizes[own]
        log_ratio = (logprobs - (logprobs.detach() if old is None else old[places])) * real
        ratio = log_ratio
        if not per_token:
            ratio = functional.pad(scored.sequence_sums(log_ratio), (0, 1))[scored.sequences] / size
        ratio = ratio.exp()
        terms, sums = -torch.minimum(ratio * gain, ratio.clamp(low, high) * gain), {}
        if reference is not None:
            gap = (reference[places] - logprobs) * real
            divergence = (gap.expm1() - gap) * (log_ratio.exp() if options.use_bias_correction_kl else 1)
            terms, sums["kl"] = terms + options.beta * divergence, divergence.detach().sum() * for_each_token
        if sampled is not None:
            gaps = (logprobs.detach() - sampled[places]).abs() * real
            sums[SAMPLING_GAP] = gaps.sum() * for_each_token
        shares = real * (for_each_token if level == "token" else for_each_completion / size)
        below, above = ((shares * each).sum() for each in ((ratio < low) & (gain < 0), (ratio > high) & (gain > 0)))
        sums |= {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below + above}
        return {"loss": (terms * (real / size if options.loss_type == "grpo" else real)).sum(), **sums}

    def count(example: Example) -> float:
        return counted(len(example.sequences), example.num_scored)

    return Objective(loss, count, per_token, options.temperature)
