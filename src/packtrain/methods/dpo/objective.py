"""The preference objective: sums each side of each example, applies the losses and reports TRL's metrics."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.batch import Scored
from packtrain.engine.objective import Objective
from packtrain.methods.dpo.losses import LOSSES, Side, Sides
from packtrain.methods.dpo.options import PreferenceOptions


class Statistics(NamedTuple):
    """Taken over a whole step or evaluation, so that the way it is cut cannot matter."""

    chosen_share: float  # of the examples, those that have a chosen side
    rejected_share: float
    mean_chosen_tokens: float
    kl: float = 0.0


def preference_objective(statistics: Statistics, options: PreferenceOptions) -> Objective:
    return Objective(partial(preference_loss, statistics=statistics, options=options), count=lambda _: 1)


def preference_loss(
    logprobs: Tensor, scored: Scored, *, statistics: Statistics, options: PreferenceOptions
) -> dict[str, Tensor]:
    """Takes whole examples with the columns of `Preference.with_columns`."""
    columns = scored.sequence_columns
    by_sequence = torch.stack([scored.sequence_sums(logprobs.double()), columns["reference"], columns["tokens"]], 1)
    # Counting the examples would wait for the GPU, so there is a row for each sequence, and the spare ones are masked.
    rows = len(by_sequence)
    slots = 2 * (columns["starts_example"].long().cumsum(0) - 1) + columns["is_rejected"].long()
    by_side = by_sequence.new_zeros(2 * rows, 3).index_add(0, slots, by_sequence).view(rows, 2, 3)
    sums, references, tokens = by_side.unbind(2)  # each [rows, 2]
    present = tokens > 0
    chosen, rejected = map(Side, sums.where(present, -1).T, references.T, tokens.clamp(min=1).T)
    sides = Sides(chosen, rejected, present[:, 0], statistics.mean_chosen_tokens, statistics.kl)
    losses = [weight * LOSSES[name].function(sides, options) for name, weight in options.weighted_losses]
    total = (torch.stack(losses).sum(0) * present.any(1)).sum()
    return {"loss": total} | _metrics(sides, present, statistics, options)


@torch.no_grad()
def _metrics(sides: Sides, present: Tensor, statistics: Statistics, options: PreferenceOptions) -> dict[str, Tensor]:
    """Without a reference, TRL's rewards and log-probabilities are means over tokens."""
    sums: dict[str, Tensor] = {}
    rewards = []
    shares = {"chosen": statistics.chosen_share, "rejected": statistics.rejected_share}
    for (name, share), side, here in zip(shares.items(), (sides.chosen, sides.rejected), present.T, strict=True):
        logprobs = side.logprobs if options.needs_reference else side.per_token
        rewards.append(options.beta * (side.ratio if options.needs_reference else logprobs) * here)
        if share:
            sums |= {f"rewards/{name}": rewards[-1].sum() / share, f"logps/{name}": (logprobs * here).sum() / share}
    if all(shares.values()):
        sums["rewards/margins"] = sums["rewards/chosen"] - sums["rewards/rejected"]
    if options.is_unpaired:
        return sums | {"kl": statistics.kl * present.sum().double()}
    return sums | {"rewards/accuracies": (rewards[0] > rewards[1]).sum()}
