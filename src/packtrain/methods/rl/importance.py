"""Importance weights that correct for the gap between the sampler and the trainer.

The two run the same weights through different kernels. So they round differently, and in a mixture of experts may route
a token to different experts. Tokens are then drawn from a slightly different distribution than the one whose gradient
is taken. Weighting each by trainer's probability / sampler's probability undoes that, and bounds on the weight trade a
little bias for a limit on the variance.

A token's own ratio corrects the choice of that token, given those before it. The product over a completion corrects
those too, but its spread grows with the length, until nearly every completion is out of bounds or has no weight.

Both probabilities are over the whole vocabulary, before top-k, top-p and min-p. Those filters are therefore not
mistaken for a gap: where the two sides agree, the weight is 1.
"""

from torch import Tensor

from packtrain.batch import Scored
from packtrain.methods.rl.options import CorrectionOptions


def episode_sums(values: Tensor, scored: Scored, elsewhere: str) -> Tensor:
    """[entries] -> [entries]: the sum over each one's episode. The column `elsewhere` has its other sequences'."""
    sums = scored.sequence_sums(values)
    if elsewhere in scored.sequence_columns:
        sums = sums + scored.sequence_columns[elsewhere].to(sums.dtype)
    return scored.per_entry(sums)


def importance_weights(gap: Tensor, scored: Scored, options: CorrectionOptions) -> tuple[Tensor, Tensor]:
    """[entries] of trainer's minus sampler's log-probability -> the weights, and which were out of bounds."""
    ratio = (episode_sums(gap, scored, "gap_elsewhere") if options.weighs_sequences else gap).exp()
    bounded = ratio.clamp(options.importance_sampling_clip_min, options.importance_sampling_clip_max)
    is_outside = bounded != ratio
    return (bounded * ~is_outside if options.importance_sampling_mode.endswith("mask") else bounded), is_outside
