"""The preference losses. Each gives one value for each example, from its sides' summed log-probabilities.

A function under `@loss` becomes a value of `--loss-type`. The options are made from this module, and `--help` must not
wait for torch, so it uses the methods of tensors and imports torch only inside functions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from packtrain.methods.dpo.options import PreferenceOptions

    LossFunction = Callable[["Sides", PreferenceOptions], Tensor]


class Loss(NamedTuple):
    function: LossFunction
    uses: tuple[str, ...]


LOSSES: dict[str, Loss] = {}


def loss(*uses: str) -> Callable[[LossFunction], LossFunction]:
    """Registers a loss with the options that it `uses`. With "ref_model" among them, it gets a reference pass."""

    def register(function: LossFunction) -> LossFunction:
        LOSSES[function.__name__] = Loss(function, uses)
        return function

    return register


class Side(NamedTuple):
    logprobs: Tensor  # [examples]
    reference: Tensor  # the reference model's
    tokens: Tensor  # how many are scored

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


def _logsigmoid(logits: Tensor) -> Tensor:
    from torch.nn.functional import logsigmoid

    return logsigmoid(logits)


def _smoothed(logits: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * _logsigmoid(logits) - smoothing * _logsigmoid(-logits)


def _margin(sides: Sides, options: PreferenceOptions) -> Tensor:
    return options.beta * (sides.chosen.ratio - sides.rejected.ratio)


@loss("beta", "ref_model", "label_smoothing")
def sigmoid(sides: Sides, options: PreferenceOptions) -> Tensor:
    return _smoothed(_margin(sides, options), options.label_smoothing)


@loss("beta", "ref_model")
def hinge(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (1 - _margin(sides, options)).relu()


@loss("beta", "ref_model")
def ipo(sides: Sides, options: PreferenceOptions) -> Tensor:
    chosen, rejected = (side.ratio / side.tokens for side in (sides.chosen, sides.rejected))
    return (chosen - rejected - 1 / (2 * options.beta)).square()


@loss("beta", "ref_model", "label_smoothing")
def robust(sides: Sides, options: PreferenceOptions) -> Tensor:
    margin, noise = _margin(sides, options), options.label_smoothing
    return (noise * _logsigmoid(-margin) - (1 - noise) * _logsigmoid(margin)) / (1 - 2 * noise)


@loss("beta", "ref_model")
def apo_zero(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (-options.beta * sides.chosen.ratio).sigmoid() + (options.beta * sides.rejected.ratio).sigmoid()


@loss("beta", "ref_model")
def apo_down(sides: Sides, options: PreferenceOptions) -> Tensor:
    return (options.beta * sides.chosen.ratio).sigmoid() + (-_margin(sides, options)).sigmoid()


@loss("beta", "label_smoothing", "simpo_gamma")
def simpo(sides: Sides, options: PreferenceOptions) -> Tensor:
    margin = options.beta * (sides.chosen.per_token - sides.rejected.per_token)
    return _smoothed(margin - options.simpo_gamma, options.label_smoothing)


@loss("beta")
def orpo(sides: Sides, options: PreferenceOptions) -> Tensor:
    def log_odds(side: Side) -> Tensor:
        logprob = side.per_token.clamp(max=-1e-9)  # a side that is learnt by heart has no finite odds
        return logprob - (-logprob.expm1()).log()

    return sft(sides, options) - options.beta * _logsigmoid(log_odds(sides.chosen) - log_odds(sides.rejected))


@loss()
def sft(sides: Sides, _: PreferenceOptions) -> Tensor:
    """Its mean over the step's pairs is the mean over their chosen tokens."""
    return -sides.chosen.logprobs / sides.mean_chosen_tokens


@loss("beta", "ref_model", "desirable_weight", "undesirable_weight")
def kto(sides: Sides, options: PreferenceOptions) -> Tensor:
    good = options.desirable_weight * (options.beta * (sides.kl - sides.chosen.ratio)).sigmoid()
    bad = options.undesirable_weight * (options.beta * (sides.rejected.ratio - sides.kl)).sigmoid()
    return good.where(sides.has_chosen, bad)
