"""The objective for some pairs or labelled rows: sums each side, applies the losses and reports TRL's metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Judged, Scored, sent
from packtrain.config.preferences import PreferenceOptions
from packtrain.objectives import Objective
from packtrain.objectives.preference import LOSSES, Side, Sides


class Statistics(NamedTuple):
    """Over a whole step or evaluation, so that the way it is cut cannot matter."""

    chosen_share: float  # of the examples, those that have a chosen side
    rejected_share: float
    mean_chosen_tokens: float
    kl: float = 0.0


def comparison(
    judged: Sequence[Judged],
    reference: NDArray[np.float64],
    statistics: Statistics,
    options: PreferenceOptions,
    device: torch.device,
) -> Objective:
    """`reference` is [examples, 2]. The objective is right only for these examples, in this order."""
    slots = [
        2 * at + (run >= chosen) for at, (example, chosen) in enumerate(judged) for run in range(len(example.runs))
    ]
    known = slots, [each.tokens for each in judged], reference
    slot_of, tokens, references = (sent(torch.tensor(each), device) for each in known)

    def loss(logprobs: Tensor, scored: Scored) -> dict[str, Tensor]:
        # All the examples are computed and the absent ones masked, since finding those present would wait for the card.
        here = slot_of[scored.sequence_ids]
        sums = references.new_zeros(tokens.numel()).index_add(0, here, scored.sequence_sums(logprobs.double()))
        present = torch.zeros_like(sums, dtype=torch.bool).index_fill(0, here, True).view(-1, 2)
        columns = torch.where(present, sums.view(-1, 2), -1).T, references.T, tokens.clamp(min=1).T
        chosen, rejected = map(Side._make, zip(*columns, strict=True))
        sides = Sides(chosen, rejected, present[:, 0], statistics.mean_chosen_tokens, statistics.kl)
        losses = (weight * LOSSES[name](sides, options) for name, weight in options.weighted_losses)
        total = (torch.stack(list(losses)).sum(0) * present.any(1)).sum()
        return {"loss": total} | _metrics(sides, present, statistics, options)

    return Objective(loss, count=lambda _: 1)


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
