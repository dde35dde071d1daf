"""Trains a reward model with the Bradley-Terry loss: a pair's chosen side should score higher than its rejected one."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from torch import Tensor
from torch.nn import functional

from packtrain.batch import Example, Scored
from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import Objective
from packtrain.methods.reward.data import PairData
from packtrain.methods.reward.options import RewardModelOptions
from packtrain.methods.training import Training, TrainingMethod
from packtrain.trainer.method import LossBatch


class RewardModelling(TrainingMethod):
    data_class = PairData
    options: RewardModelOptions

    def __init__(self, training: Training[RewardModelOptions]) -> None:
        super().__init__(training)
        self._data = cast(PairData, training.data)

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        return pair_batch(self._data, indices)


def pair_batch(data: PairData, indices: Iterable[ExampleIndex]) -> LossBatch:
    def pair_at(index: ExampleIndex) -> Example:
        store, position = index
        margin = data.margins[store][position] if store in data.margins else 0.0
        return store[position].with_sequence_columns(margin=[margin, margin])

    loss = partial(bradley_terry, centring=data.options.center_rewards_coefficient)
    objective = Objective(loss, count=lambda _: 1, extrema={"min_reward": "min", "max_reward": "max"})
    return LossBatch(map(pair_at, indices), objective)


def bradley_terry(logits: Tensor, scored: Scored, *, centring: float) -> dict[str, Tensor]:
    """Takes whole pairs, the chosen side first. The metrics have TRL's names."""
    scores = scored.sequence_sums(logits[:, 0].double())
    chosen, rejected = scores[0::2], scores[1::2]
    losses = -functional.logsigmoid(chosen - rejected - scored.sequence_columns["margin"][0::2])
    return {
        "loss": (losses + centring * (chosen + rejected).square()).sum(),
        "accuracy": (chosen > rejected).sum(),
        "margin": (chosen - rejected).sum(),
        "mean_reward": scores.sum() / 2,
        # A rank's micro-batch may be all padding.
        "min_reward": functional.pad(scores, (0, 1), value=float("inf")).min(),
        "max_reward": functional.pad(scores, (0, 1), value=-float("inf")).max(),
    }
