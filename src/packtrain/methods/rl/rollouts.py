"""Samples a batch's completions and has them rewarded. Each rank takes whole groups, and all get the result."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from packtrain.config.parsing import narrowed
from packtrain.config.sampling import RequestOptions
from packtrain.data.prompts import Prompt
from packtrain.engine.policy import Policy
from packtrain.inference.sampler import Sampler
from packtrain.inference.sequence import Completion
from packtrain.methods.rl.groups import Groups
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.rewards import reward
from packtrain.methods.rl.rewards.scoring import Rewards, Scores, TrainerState

logger = logging.getLogger(__name__)


class Rollout(NamedTuple):
    groups: Groups
    metrics: dict[str, float]  # the time, and what the rewards logged
    shown: list[dict[str, Any]]  # the first few completions


class Rollouts:
    def __init__(self, policy: Policy, rewards: Rewards, options: GrpoOptions) -> None:
        self._ranks = policy.ranks
        self._rewards = rewards
        self._options = options
        self._sampler = Sampler(policy, parsed=options)
        self._request = narrowed(options, RequestOptions, max_new_tokens=options.max_completion_length)
        self._has_warned = False

    def check(self, longest: Prompt) -> None:
        """Refuses options with which the longest prompt could not be sampled."""
        with self._ranks.together():
            self._sampler.cancel(self._sampler.add(longest, parsed=self._request))
        list(self._sampler.results())

    def __call__(self, prompts: Sequence[Prompt], seeds: Sequence[int], state: TrainerState) -> Rollout:
        ranks = self._ranks
        started = time.perf_counter()
        own = ranks.share_of(len(prompts))
        with ranks.together():
            sampled = self._sampler.generate(prompts[own], seed=seeds[own], parsed=self._request)
            seconds = time.perf_counter() - started
            share = (sampled, self._scored(prompts[own], sampled, state), seconds) if sampled else None
        by_rank, scores, times = zip(*filter(None, ranks.gather(share)), strict=True)
        completions = [*chain(*by_rank)]
        values = np.concatenate([each.values for each in scores])
        groups = Groups.of(completions, values, masks_cut=self._options.mask_truncated_completions)
        self._warn_if_unrewarded(groups, prompts)
        logged = [each.metrics for each in scores]
        metrics = {name: float(np.mean([*chain(*(each.get(name, ()) for each in logged))])) for name in chain(*logged)}
        metrics["sampling/seconds"] = max(times)
        shown = self._shown(prompts, completions, scores, groups)
        return Rollout(groups, metrics, list(islice(shown, self._options.num_completions_to_log)))

    def _scored(self, prompts: Sequence[Prompt], completions: list[Completion], state: TrainerState) -> Scores:
        repeated = [prompt for prompt in prompts for _ in range(self._options.num_generations)]
        return self._rewards.score(list(map(_for_rewards, repeated, completions)), state)

    def _warn_if_unrewarded(self, groups: Groups, prompts: Sequence[Prompt]) -> None:
        if len(silent := np.flatnonzero(np.isnan(groups.rewards).all(1))) and not self._has_warned:
            self._has_warned = True
            place = prompts[silent[0] // self._options.num_generations].place
            logger.warning("%s: every reward returned None for a completion. Such completions teach nothing.", place)

    def _shown(
        self, prompts: Sequence[Prompt], completions: list[Completion], scores: Sequence[Scores], groups: Groups
    ) -> Iterator[dict[str, Any]]:
        extras = (
            {column: values[at] for column, values in each.extras.items()}
            for each in scores
            for at in range(len(each.values))
        )
        rows = zip(completions, groups.totals(self._rewards.weights), groups.rewards, extras, strict=True)
        for at, (completion, total, rewards, extra) in enumerate(rows):
            prompt = prompts[at // self._options.num_generations].given
            parts = {"content": completion.text} if isinstance(prompt, str) else completion.reply.message
            apart = {key: value for key, value in parts.items() if key not in ("role", "content")}
            yield {
                "prompt": prompt,
                "completion": parts["content"],
                "finish_reason": completion.finish_reason,
                "reward": _known(total),
                "rewards": dict(zip(self._rewards.names, map(_known, rewards), strict=True)),
                "extra": apart | extra,
            }


def _for_rewards(prompt: Prompt, completion: Completion) -> reward.Completion:
    reply = completion.reply
    answer = completion.content if completion.finish_reason == "stop" else None
    return reward.Completion(prompt, completion.text, completion.token_ids, reply.message, reply.readable, answer)


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
