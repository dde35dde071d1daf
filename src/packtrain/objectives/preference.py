"""Preference losses. Each gives one value for each example, from its sides' summed log-probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from packtrain.config.preferences import PreferenceOptions


class Side(NamedTuple):
    logprobs: Tensor  # [examples]
    reference: Tensor
    tokens: Tensor

    @property
    def ratio(self) -> Tensor:
        """The log of the policy's probability over the reference's."""
        return self.logprobs - self.reference

    @property
    def per_token(self) -> Tensor:
        return self.logprobs / self.tokens


class Sides(NamedTuple):
    """A labelled row has only one side; the other's values mean nothing."""

    chosen: Side
    rejected: Side
    has_chosen: Tensor  # [examples]
    mean_chosen_tokens: float  # over the whole step
    kl: float  # likewise


def _smoothed(logits: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def _margin(sides: Sides, options: PreferenceOptions) -> Tensor:
    return options.beta * (sides.chosen.ratio - sides.rejected.ratio)


def sigmoid(sides: Sides, options: PreferenceOptions) -> Tensor:
    return _smoothed(_margin(sides, options), options.label_smoothing)


def hinge(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (1 - _margin(sides, options)).relu()


def ipo(sides: Sides, options: PreferenceOptions) -> Tensor:
    chosen, rejected = (side.ratio / side.tokens for side in (sides.chosen, sides.rejected))
    return (chosen - rejected - 1 / (2 * options.beta)).square()


def robust(sides: Sides, options: PreferenceOptions) -> Tensor:
    margin, noise = _margin(sides, options), options.label_smoothing
    return (noise * logsigmoid(-margin) - (1 - noise) * logsigmoid(margin)) / (1 - 2 * noise)


def apo_zero(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (-options.beta * sides.chosen.ratio).sigmoid() + (options.beta * sides.rejected.ratio).sigmoid()


def apo_down(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (options.beta * sides.chosen.ratio).sigmoid() + (-_margin(sides, options)).sigmoid()


def simpo(sides: Sides, options: PreferenceOptions) -> Tensor:
    margin = options.beta * (sides.chosen.per_token - sides.rejected.per_token)
    return _smoothed(margin - options.simpo_gamma, options.label_smoothing)


def orpo(sides: Sides, options: PreferenceOptions) -> Tensor:
    def log_odds(side: Side) -> Tensor:
        logprob = side.per_token.clamp(max=-1e-9)  # a side that is learnt by heart has no finite odds
        return logprob - torch.log(-logprob.expm1())

    return sft(sides, options) - options.beta * logsigmoid(log_odds(sides.chosen) - log_odds(sides.rejected))


def sft(sides: Sides, _: PreferenceOptions) -> Tensor:
    """Its mean over the step's pairs is the mean over their chosen tokens."""
    return -sides.chosen.logprobs / sides.mean_chosen_tokens


def kto(sides: Sides, options: PreferenceOptions) -> Tensor:
    good = options.desirable_weight * (options.beta * (sides.kl - sides.chosen.ratio)).sigmoid()
    bad = options.undesirable_weight * (options.beta * (sides.rejected.ratio - sides.kl)).sigmoid()
    return torch.where(sides.has_chosen, good, bad)


LOSSES: dict[str, Callable[[Sides, PreferenceOptions], Tensor]] = {
    loss.__name__: loss for loss in (sigmoid, hinge, ipo, robust, apo_zero, apo_down, simpo, orpo, sft, kto)
}
