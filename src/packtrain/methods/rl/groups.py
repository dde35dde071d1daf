"""A batch of prompts with their episodes and rewards, as flat arrays that a checkpoint can hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example
from packtrain.data.prompts import Prompt
from packtrain.methods.episodes.episode import Episode, SampledTurn, sequences_of, shared_length
from packtrain.methods.rl.advantages import known_std, with_gaps_filled
from packtrain.methods.sampled import completion_metrics

Ids = NDArray[np.int32]


@dataclass
class Groups:
    """Episodes come group by group. The fields' names are the keys of a checkpoint's tensors.

    A turn's context is stored as an edit of all that came before it, which at first is the row's prompt: so many tokens
    are dropped from the end, and so many added.
    """

    lengths: NDArray[np.int64]  # in sampled tokens
    is_cut: NDArray[np.bool_]
    is_learnt: NDArray[np.bool_]  # false if masked out of the loss
    entropies: NDArray[np.float64]  # each episode's sum
    rewards: NDArray[np.float64]  # [episodes, functions]; NaN for None
    turns: NDArray[np.int64]  # of the learnt episodes: [turns, (episode, dropped, added, sampled)]
    added: Ids  # to their contexts, end to end
    tokens: Ids  # their sampled tokens, end to end
    sampled: NDArray[np.float32]  # the log-probabilities of those, from the sampler
    old: NDArray[np.float32] | None = None  # from the trainer, with the same weights
    reference: NDArray[np.float32] | None = None  # from the starting model

    @classmethod
    def of(
        cls, prompts: Sequence[Ids], episodes: Sequence[Episode], rewards: NDArray[np.float64], *, masks_cut: bool
    ) -> Self:
        is_cut = np.array([each.finish_reason == "length" for each in episodes])
        is_learnt = ~(is_cut & masks_cut) & np.array([each.finish_reason != "error" for each in episodes])
        turns, edits, added = [], [], []
        for number in map(int, np.flatnonzero(is_learnt)):
            before = prompts[number * len(prompts) // len(episodes)]
            for turn in episodes[number].turns:
                kept = shared_length(before, turn.context)
                edits.append((number, len(before) - kept, len(turn.context) - kept, len(turn.tokens)))
                added.append(turn.context[kept:])
                turns.append(turn)
                before = turn.whole
        return cls(
            np.array([each.length for each in episodes]),
            is_cut,
            is_learnt,
            np.array([each.entropy for each in episodes]),
            rewards,
            np.array(edits, np.int64).reshape(-1, 4),
            np.concatenate([np.zeros(0, np.int32), *added]),
            np.concatenate([np.zeros(0, np.int32), *(turn.tokens for turn in turns)]),
            np.concatenate([np.zeros(0, np.float32), *(turn.logprobs for turn in turns)]),
        )

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor]) -> Self:
        arrays: dict[str, Any] = {name: each.clone().numpy() for name, each in tensors.items()}
        if "turns" not in arrays:
            edits = [(number, 0, 0, arrays["lengths"][number]) for number in np.flatnonzero(arrays["is_learnt"])]
            arrays |= {"turns": np.array(edits, np.int64).reshape(-1, 4), "added": np.zeros(0, np.int32)}
        return cls(**arrays)

    def tensors(self) -> dict[str, Tensor]:
        """Where each episode is one turn after its prompt, the lengths say it all, and the edits are left out."""
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        if len(self.turns) == self.is_learnt.sum() and not self.turns[:, 1:3].any():
            del arrays["turns"], arrays["added"]
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @property
    def learnt_lengths(self) -> NDArray[np.int64]:
        return self.lengths * self.is_learnt

    def totals(self, weights: NDArray[np.float64], groups: int) -> NDArray[np.float64]:
        """The weighted rewards, [groups, episodes]; NaN where no function gave one."""
        rewards = self.rewards.reshape(groups, -1, len(weights))
        return np.where(np.isnan(rewards).all(2), np.nan, np.nansum(with_gaps_filled(rewards) * weights, 2))

    def examples(self, prompts: Sequence[Prompt]) -> list[Example]:
        """A tree for each group, whose column `episode` numbers them over the batch. A masked one is its prompt."""
        size = len(self.lengths) // len(prompts)
        turns: list[list[SampledTurn]] = [[] for _ in self.lengths]
        for number, dropped, added, tokens, logprobs in self._edits():
            before = turns[number][-1].whole if turns[number] else prompts[number // size].tokens
            context = np.concatenate([before[: len(before) - dropped], added])
            turns[number].append(SampledTurn(context, tokens, logprobs))
        trees = []
        for group, prompt in enumerate(prompts):
            numbers = range(group * size, (group + 1) * size)
            own = [(number, each) for number in numbers for each in sequences_of(turns[number], prompt)]
            episodes, sequences = zip(*own, strict=True)
            trees.append(Example.of(*sequences).with_sequence_columns(episode=episodes))
        return trees

    def metrics(self, names: Sequence[str], totals: NDArray[np.float64]) -> dict[str, float]:
        """The batch's metrics, under TRL's names."""
        metrics = {"reward": _mean(totals), "reward_std": known_std(totals)}
        for name, column in zip(names, self.rewards.T, strict=True):
            metrics |= {f"rewards/{name}/mean": _mean(column), f"rewards/{name}/std": known_std(column)}
        metrics["entropy"] = float(self.entropies[self.is_learnt].sum() / max(len(self.tokens), 1))
        return metrics | completion_metrics(self.lengths, self.is_cut)

    def sampled_by_episode(self) -> list[Ids]:
        return np.split(self.tokens, self.learnt_lengths.cumsum()[:-1])

    def _edits(self) -> Iterator[tuple[int, int, Ids, Ids, NDArray[np.float32]]]:
        numbers, dropped, added, lengths = self.turns.T
        spans = (self.added, added), (self.tokens, lengths), (self.sampled, lengths)
        parts = (np.split(values, sizes.cumsum())[:-1] for values, sizes in spans)
        return zip(numbers, dropped, *parts, strict=True)


def _mean(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
