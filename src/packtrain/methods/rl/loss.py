"""The clipped policy loss of GRPO, or CISPO's, with TRL's ways of averaging it and its metrics.

It reads these columns, so it does not matter where in a sequence the scored tokens lie:

    advantage, length  for each sequence, its episode's; the length is the number of scored tokens
    count              for each sequence, its share of the loss's divisor
    *_elsewhere        for each sequence, a sum over its episode's other sequences, if a whole episode's is needed
    old                for each token, its log-probability under the weights that sampled it, once those have changed
    sampled            for each token, the sampler's own log-probability, if a sampler chose it
    reference          for each token, its log-probability under the starting model, if there is a KL penalty

Two ratios multiply an advantage. PPO's, current / old, has the gradient and is clipped. The importance weight, old /
sampled, is a constant. Their product is current / sampled, so the sampler's gap counts once and is never clipped as if
it were an update. Until the weights change, `old` is this pass's own result, and costs nothing.
"""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from packtrain.batch import Example, Scored
from packtrain.engine.objective import Objective
from packtrain.methods.rl.importance import episode_sums, importance_weights
from packtrain.methods.rl.options import GrpoOptions

SAMPLING_GAP = "sampling/sampling_logp_difference/mean"
OUT_OF_BOUNDS = "sampling/frac_modified_importance_sampling_ratio"


class Sizes(NamedTuple):
    completions: int
    tokens: int

    def divisor(self, options: GrpoOptions) -> int:
        """What the summed loss of this many is divided by."""
        by_type = {"grpo": self.completions, "dr_grpo": self.completions * options.max_completion_length}
        return by_type.get(options.loss_type, self.tokens)


class _PerSequenceObjective(Objective):
    splits_examples = True  # even a sequence-level ratio needs only whole sequences


def policy_objective(
    whole: Sizes, options: GrpoOptions, *, is_on_policy: bool, passed: Sizes | None = None
) -> Objective:
    """`whole` counts the step or evaluation, so that the way it is cut cannot matter to the metrics.

    `passed` counts the part of it that gets a pass, which is where the sampler's gap is known.
    """

    def count(example: Example) -> float:
        return sum(cast(float, each.sequence_columns["count"]) for each in example.sequences)

    # While every ratio is 1, both levels have the same gradient.
    per_token = (is_on_policy or options.importance_sampling_level == "token") and not options.weighs_sequences
    return _PerSequenceObjective(
        partial(policy_loss, whole=whole, passed=passed or whole, options=options),
        count,
        per_token,
        options.temperature,
    )


def policy_loss(
    logprobs: Tensor, scored: Scored, *, whole: Sizes, passed: Sizes, options: GrpoOptions
) -> dict[str, Tensor]:
    columns, mask = scored.token_columns, scored.weights
    advantage = scored.per_entry(scored.sequence_columns["advantage"].float())
    length = scored.per_entry(scored.sequence_columns["length"].float()).clamp(min=1)
    by_sequence = options.importance_sampling_level == "sequence"
    low = 1 - options.epsilon
    high = options.highest_ratio

    old = columns.get("old", logprobs.detach())
    log_ratio = (logprobs - old) * mask
    if by_sequence and "old" in columns:
        # The sequence's value with each token's own gradient, so that a token's importance weight stays with it.
        mean = episode_sums(log_ratio.detach(), scored, "log_ratio_elsewhere") / length
        ratio = (mean + (log_ratio - log_ratio.detach())).exp()
    else:
        ratio = log_ratio.exp()
    if options.loss_type == "cispo":
        losses = -ratio.detach().clamp(max=high) * advantage * logprobs
    else:
        losses = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)

    def mean_of(values: Tensor, over: Sizes, *, by_completion: bool = False) -> Tensor:
        """As a sum, since the engine divides every sum by the loss's divisor."""
        count = length * max(over.completions, 1) if by_completion else max(over.tokens, 1)
        return (values * mask * (whole.divisor(options) / count)).sum()

    sums = {}
    if "sampled" in columns:
        sampling_gap = (old - columns["sampled"]) * mask
        sums[SAMPLING_GAP] = mean_of(sampling_gap.abs(), passed)
        if options.importance_sampling_correction:
            weights, is_outside = importance_weights(sampling_gap, scored, options)
            losses = losses * weights
            sums[OUT_OF_BOUNDS] = mean_of(is_outside, passed, by_completion=options.weighs_sequences)
    if "reference" in columns:
        gap = (columns["reference"] - logprobs) * mask
        kl = (gap.expm1() - gap) * (log_ratio.exp() if options.use_bias_correction_kl else 1)
        losses = losses + options.beta * kl
        sums["kl"] = mean_of(kl.detach(), whole)
    below = mean_of((ratio < low) & (advantage < 0), whole, by_completion=by_sequence)
    above = mean_of((ratio > high) & (advantage > 0), whole, by_completion=by_sequence)
    if options.loss_type == "cispo":
        sums["cispo_clip_ratio"] = above
    else:
        sums |= {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below + above}
    return {"loss": (losses * (mask / length if options.loss_type == "grpo" else mask)).sum(), **sums}
