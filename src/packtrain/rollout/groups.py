"""A batch of prompts with their completions and rewards, as flat arrays that a checkpoint can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example
from packtrain.objectives.policy import Experience, spread
from packtrain.rollout.writing import Completion


@dataclass
class Groups:
    """Completions come group by group. The arrays from `tokens` on have those of the learnt ones end to end."""

    lengths: NDArray[np.int64]
    is_cut: NDArray[np.bool_]
    is_learnt: NDArray[np.bool_]
    entropies: NDArray[np.float64]  # each completion's sum
    rewards: NDArray[np.float64]  # [completions, functions]; NaN for None
    tokens: NDArray[np.int32]
    sampled: NDArray[np.float32]
    old: NDArray[np.float32] | None = None
    reference: NDArray[np.float32] | None = None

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
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}

    @property
    def learnt_lengths(self) -> NDArray[np.int64]:
        return self.lengths * self.is_learnt

    def totals(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """NaN where no function gave a reward."""
        return np.where(np.isnan(self.rewards).all(1), np.nan, np.nansum(self.rewards * weights, 1))

    def examples(self, prompts: Sequence[NDArray[np.int32]]) -> list[Example]:
        """A tree for each group. A masked completion is its prompt alone, so it counts and costs nothing."""
        own, size = np.split(self.tokens, self.learnt_lengths.cumsum()[:-1]), len(self.lengths) // len(prompts)
        trees = []
        for first, prompt in zip(range(0, len(own), size), prompts, strict=True):
            sequences = (np.concatenate([prompt, each]) for each in own[first : first + size])
            trees.append(Example.of(*((each, np.arange(len(each)) >= len(prompt)) for each in sequences)))
        return trees

    def experience(
        self, span: slice, starts: NDArray[np.int64], advantages: NDArray[np.float64], *, is_fresh: bool
    ) -> Experience:
        """Of a span of the completions. They are fresh until their first update."""
        lengths = self.learnt_lengths
        tokens = slice(lengths[: span.start].sum(), lengths[: span.stop].sum())
        known = self.sampled if is_fresh else None, None if is_fresh else self.old, self.reference
        sampled, old, reference = (None if each is None else each[tokens] for each in known)
        return Experience(starts[span], lengths[span], advantages[span], sampled, old, reference)

    def metrics(self, names: Sequence[str], weights: NDArray[np.float64]) -> dict[str, float]:
        """Under TRL's names."""
        totals = self.totals(weights)
        metrics = {"reward": _mean(totals), "reward_std": spread(totals)}
        for name, column in zip(names, self.rewards.T, strict=True):
            metrics |= {f"rewards/{name}/mean": _mean(column), f"rewards/{name}/std": spread(column)}
        return metrics | {
            "entropy": float(self.entropies[self.is_learnt].sum() / max(len(self.tokens), 1)),
            "completions/mean_length": float(self.lengths.mean()),
            "completions/min_length": int(self.lengths.min()),
            "completions/max_length": int(self.lengths.max()),
            "completions/clipped_ratio": float(self.is_cut.mean()),
        }


def _mean(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
