"""A batch of prompts with their completions and rewards, as flat arrays that a checkpoint can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example
from packtrain.inference.sequence import Completion
from packtrain.methods.rl.advantages import known_std
from packtrain.methods.sampled import completion_metrics


@dataclass
class Groups:
    """Completions come group by group. The fields' names are the keys of a checkpoint's tensors."""

    lengths: NDArray[np.int64]
    is_cut: NDArray[np.bool_]
    is_learnt: NDArray[np.bool_]  # false if masked out of the loss
    entropies: NDArray[np.float64]  # each completion's sum
    rewards: NDArray[np.float64]  # [completions, functions]; NaN for None
    tokens: NDArray[np.int32]  # those of the learnt completions, end to end
    sampled: NDArray[np.float32]  # their log-probabilities, from the sampler
    old: NDArray[np.float32] | None = None  # from the trainer, with the same weights
    reference: NDArray[np.float32] | None = None  # from the starting model

    @classmethod
    def of(cls, completions: Sequence[Completion], rewards: NDArray[np.float64], *, masks_cut: bool) -> Self:
        is_cut = np.array([each.finish_reason != "stop" for each in completions])
        is_learnt = ~(is_cut & masks_cut)
        learnt = [each for each, flag in zip(completions, is_learnt, strict=True) if flag]
        return cls(
            np.array([len(each.token_ids) for each in completions]),
            is_cut,
            is_learnt,
            np.array([sum(each.entropies) for each in completions]),
            rewards,
            np.fromiter(chain.from_iterable(each.token_ids for each in learnt), np.int32),
            np.fromiter(chain.from_iterable(each.logprobs for each in learnt), np.float32),
        )

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor]) -> Self:
        arrays: dict[str, Any] = {name: each.clone().numpy() for name, each in tensors.items()}
        return cls(**arrays)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in vars(self).items() if array is not None}

    @property
    def learnt_lengths(self) -> NDArray[np.int64]:
        return self.lengths * self.is_learnt

    def totals(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each completion's weighted reward; NaN where no function gave one."""
        return np.where(np.isnan(self.rewards).all(1), np.nan, np.nansum(self.rewards * weights, 1))

    def examples(self, prompts: Sequence[NDArray[np.int32]]) -> list[Example]:
        """A tree for each group. A masked completion is its prompt alone, so it counts and costs nothing."""
        own = np.split(self.tokens, self.learnt_lengths.cumsum()[:-1])
        size = len(self.lengths) // len(prompts)
        trees = []
        for first, prompt in zip(range(0, len(own), size), prompts, strict=True):
            sequences = (np.concatenate([prompt, each]) for each in own[first : first + size])
            trees.append(Example.of(*((each, np.arange(len(each)) >= len(prompt)) for each in sequences)))
        return trees

    def with_columns(
        self, examples: list[Example], advantages: NDArray[np.float64], *, is_on_policy: bool
    ) -> list[Example]:
        """Gives `self.examples` the columns that the loss reads. `advantages` is [groups, completions]."""
        known = {"sampled": self.sampled, "old": None if is_on_policy else self.old, "reference": self.reference}
        ends = np.cumsum([example.num_scored for example in examples])[:-1]
        columns = {name: np.split(values, ends) for name, values in known.items() if values is not None}
        lengths = self.learnt_lengths.reshape(advantages.shape)
        return [
            example.with_sequence_columns(advantage=advantages[group], length=lengths[group]).with_token_columns(
                **{name: parts[group] for name, parts in columns.items()}
            )
            for group, example in enumerate(examples)
        ]

    def metrics(self, names: Sequence[str], weights: NDArray[np.float64]) -> dict[str, float]:
        """The batch's metrics, under TRL's names."""
        totals = self.totals(weights)
        metrics = {"reward": _mean(totals), "reward_std": known_std(totals)}
        for name, column in zip(names, self.rewards.T, strict=True):
            metrics |= {f"rewards/{name}/mean": _mean(column), f"rewards/{name}/std": known_std(column)}
        metrics["entropy"] = float(self.entropies[self.is_learnt].sum() / max(len(self.tokens), 1))
        return metrics | completion_metrics(self.lengths, self.is_cut)


def _mean(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
