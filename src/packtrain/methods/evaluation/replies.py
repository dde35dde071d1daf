"""Task accuracy: a reply to each evaluation prompt, scored by rewards. It is a rollout with groups of one."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from packtrain.config.base import is_reward_model
from packtrain.data.prompts import Prompt
from packtrain.engine.model_choice import open_model
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import frozen_options
from packtrain.errors import UsageError
from packtrain.inference.sequence import seed_from
from packtrain.methods.episodes.runner import EpisodeRunner
from packtrain.methods.episodes.toolbox import Toolbox
from packtrain.methods.evaluation.errors import RowKeys, Values
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.rewards.model import RewardModel, check_reward_model
from packtrain.methods.rl.rewards.scoring import Rewards, TrainerState
from packtrain.methods.rl.rollouts import Rollouts

logger = logging.getLogger(__name__)

_EPISODES_WITH_TOOLS = 64  # at once, since each holds an environment
_ROWS_WITH_IMAGES = 64  # in one call of a reward


class Scores(NamedTuple):
    metrics: dict[str, float]
    by_row: dict[str, Values]  # the values whose means are among the metrics; NaN where a reward gave None
    completions: list[dict[str, Any]]


class Replies:
    def __init__(
        self, policy: Policy, toolbox: Toolbox, rewards: Rewards, options: GrpoOptions, prompts: dict[int, Prompt]
    ) -> None:
        """`prompts` are by their rows' keys. Of the `options`, only those for sampling and for rewards count."""
        self._rewards = rewards
        self._options = options
        self._prompts = {key: prompt for key, prompt in prompts.items() if not prompt.dropped}
        if dropped := [prompt for prompt in prompts.values() if prompt.dropped]:
            first = f"{dropped[0].place}: {dropped[0].dropped}"
            if not self._prompts:
                raise UsageError(f"No evaluated row has a prompt to reply to. {first}. Give rows with a prompt.")
            logger.warning(
                "%d of %d evaluated rows will get no reply. The first is %s.", len(dropped), len(prompts), first
            )
        with policy.ranks.together():
            for name, model in zip(filter(is_reward_model, options.reward), rewards.models, strict=True):
                check_reward_model(source := open_model(str(name), frozen_options(policy.options)))
                cast(RewardModel, model).load(source, policy)
        runner = EpisodeRunner(policy, toolbox, options, size=1, rows=_EPISODES_WITH_TOOLS)
        rewards.check([*self._prompts.values()], [kind.cls for kind in toolbox.kinds.values()])
        with policy.ranks.together():
            runner.check([*self._prompts.values()])
        everything = options.model_copy(update={"num_completions_to_log": len(prompts)})
        self._rollouts = Rollouts(runner, rewards, policy.ranks, everything, rows=_ROWS_WITH_IMAGES)

    def rows_among(self, keys: RowKeys) -> RowKeys:
        """Those that get a reply, each once."""
        return np.array([key for key in np.unique(keys).tolist() if key in self._prompts], np.int64)

    def __call__(self, rows: RowKeys, state: TrainerState) -> Scores:
        prompts = [self._prompts[key] for key in rows.tolist()]
        rollout = self._rollouts(prompts, [seed_from(self._options.seed, "reply", key) for key in rows.tolist()], state)
        groups, names = rollout.groups, self._rewards.names
        totals = groups.totals(self._rewards.weights, len(prompts))
        metrics = rollout.metrics | groups.metrics(names, totals)
        del metrics["sampling/seconds"]  # the same weights give the same metrics
        by_row = {
            "reward": totals[:, 0],
            **{f"rewards/{name}/mean": column for name, column in zip(names, groups.rewards.T, strict=True)},
            "completions/mean_length": groups.lengths.astype(np.float64),
            "completions/clipped_ratio": groups.is_cut.astype(np.float64),
        }
        # Spread over the rows, so that every large source has some.
        logged = min(self._options.num_completions_to_log, len(prompts))
        places = (number * len(prompts) // logged for number in range(logged))
        return Scores(metrics, by_row, [_with_row(rollout.shown[at], prompts[at]) for at in places])


def prompt_id(prompt: object, beside: Sequence[object] = ()) -> str:
    """Names a prompt in completions.jsonl, alike for every step, run and model. `beside` it are tools and images."""
    return hashlib.sha256(json.dumps([prompt, list(beside)], sort_keys=True, default=str).encode()).hexdigest()[:16]


def _with_row(shown: dict[str, Any], prompt: Prompt) -> dict[str, Any]:
    beside = *prompt.tools, *(each.content_hash() for each in prompt.pixels)
    shown = shown | {"prompt_id": prompt_id(prompt.given, beside)}
    if answer := prompt.answer():
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False, default=str)})" for call in answer.calls)
        shown["expected"] = "\n".join(filter(None, [answer.content, *calls]))
    return shown
