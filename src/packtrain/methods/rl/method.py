"""GRPO: each step samples groups of completions, and moves the policy towards the better ones in each group."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example
from packtrain.data.prompts import Prompt
from packtrain.data.store import ExampleIndex
from packtrain.engine.adapter_switch import AdapterSwitch
from packtrain.engine.policy import Policy
from packtrain.inference.sequence import seed_from
from packtrain.methods.rl.advantages import advantages_of
from packtrain.methods.rl.data import GroupData
from packtrain.methods.rl.groups import Groups
from packtrain.methods.rl.loss import SAMPLING_GAP, Sizes, policy_objective
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.reward_signal import SignalWatch, signal_metrics
from packtrain.methods.rl.rewards.model import RewardModel
from packtrain.methods.rl.rewards.scoring import Rewards, TrainerState
from packtrain.methods.rl.rollouts import Rollout, Rollouts
from packtrain.methods.training import Metrics, Training, TrainingMethod
from packtrain.storage.run_layout import METHOD_STATE
from packtrain.storage.tensor_files import TensorFiles
from packtrain.trainer.logging.metrics import read_metrics
from packtrain.trainer.method import LossBatch
from packtrain.trainer.run_dir.resume import check_unchanged

logger = logging.getLogger(__name__)

_MOST_GAP = 0.3  # between the sampler's and the trainer's log-probabilities, on average


class Grpo(TrainingMethod):
    data_class = GroupData
    can_prefetch = False
    options: GrpoOptions

    @classmethod
    def train(cls, training: Training[GrpoOptions]) -> Metrics:
        """Loads the rewards first, so that a mistake in them does not wait for the data and the model."""
        with closing(Rewards(training.options.reward, training.options.reward_weights)) as rewards:
            return training.complete(partial(cls, rewards=rewards))

    def __init__(self, training: Training[GrpoOptions], rewards: Rewards) -> None:
        super().__init__(training)
        data = cast(GroupData, training.data)
        self._prompts = data.prompts
        self._plan = training.plan
        self._rewards = rewards
        with training.ranks.together():
            for number, (model, source) in enumerate(zip(rewards.models, data.reward_sources, strict=True), 1):
                check_unchanged(self.run, f"reward_model_{number}", source, source.adapter)
                cast(RewardModel, model).load(source, self.engine)
        self._rollouts = Rollouts(self.engine, rewards, self.options)
        self._reference = _starting_policy(training) if data.holds_reference else None
        self._adapter = AdapterSwitch(self.engine)
        prompts = [each for some in self._prompts.values() for each in some]
        rewards.check(prompts)
        self._rollouts.check(max(prompts, key=lambda each: len(each.tokens)))
        if (count := data.rows_in_a_step) < (ranks := training.ranks.size):
            logger.warning("A step has %d prompts, so not all %d ranks sample. Raise --batch-size.", count, ranks)
        self._has_warned = False
        self._step = self.run.position.step  # the last that was begun
        self._kept: dict[int, Rollout] = {}  # by its batch's number, for later iterations and for a repeated step
        batch, done = divmod(self._step, self.options.num_iterations)
        has_other_prompts = any(change.step >= self._step for change in self.run.data_changes)
        if done and self.run.checkpoint and not has_other_prompts:  # or else the batch is sampled again
            self._kept[batch] = Rollout(Groups.restored(TensorFiles(self.run.checkpoint, METHOD_STATE)), {}, [])

    def start(self) -> None:
        earlier = self.engine.ranks.on_first(lambda: read_metrics(self.run.path))
        self._signal = SignalWatch(self.options, self.run.events, earlier)

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        options = self.options
        prompts = [self._prompts[store][index] for store, index in indices]
        batch, iteration = (-1, 0) if step is None else divmod(step - 1, options.num_iterations)
        self._step = step or self._step

        rollout = self._kept.get(batch) or self._sample(prompts, batch, step)
        groups = rollout.groups
        examples = groups.examples([each.tokens for each in prompts])
        if options.beta and groups.reference is None:
            groups.reference = self._reference_logprobs(examples)
        if step is not None and options.num_iterations > 1 and groups.old is None:
            groups.old = self._logprobs(self.engine, examples)  # the sampler's rounding would read as a change

        rewards = groups.totals(self._rewards.weights).reshape(len(prompts), -1)
        advantages, deviations = advantages_of(rewards, options.scale_rewards)
        metrics = groups.metrics(self._rewards.names, self._rewards.weights)
        metrics["frac_reward_zero_std"] = float(np.isclose(deviations, 0).mean())
        self._metrics = metrics = metrics | signal_metrics(examples, rewards)

        examples = groups.with_columns(examples, advantages, is_on_policy=not iteration)
        whole = Sizes(len(groups.lengths), len(groups.tokens))
        objective = policy_objective(whole, options, is_on_policy=not iteration)
        if iteration:
            return LossBatch(examples, objective, metrics)
        shown = [each | {"advantage": value} for each, value in zip(rollout.shown, advantages.flat, strict=False)]
        return LossBatch(examples, objective, rollout.metrics | metrics, shown)

    def review(self, results: Mapping[str, float]) -> None:
        self._signal.add(self._step, self._metrics)
        if (gap := results.get(SAMPLING_GAP, 0)) > _MOST_GAP and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The sampler's log-probabilities are %.2g from the trainer's on average, which is more than rounding "
                "should give. Try --dtype float32, or a higher --temperature. If the model has dynamic or longrope "
                "scaling, keep --max-length below the length at which that begins.",
                gap,
            )

    def finish(self) -> None:
        self._signal.finish(self._step)

    def state(self, step: int) -> Mapping[str, Tensor]:
        batch, done = divmod(step, self.options.num_iterations)
        return self._kept[batch].groups.tensors() if done and batch in self._kept else {}

    def _sample(self, prompts: Sequence[Prompt], batch: int, step: int | None) -> Rollout:
        taken = self._step if step is None else step - 1
        state = TrainerState(taken, self._plan.total, self._plan[taken].epoch if taken else 0.0)
        seeds = [seed_from(self.options.seed, "batch", batch, at) for at in range(len(prompts))]
        rollout = self._rollouts(prompts, seeds, state)
        if step is not None:
            self._kept = {batch: rollout}
        return rollout

    def _reference_logprobs(self, examples: list[Example]) -> NDArray[np.float32]:
        if self._reference is not None:
            self._reference.use(self.engine.memory_config._replace(cuda_graphs=False))
            return self._logprobs(self._reference, examples)
        with self._adapter.off():
            return self._logprobs(self.engine, examples)

    def _logprobs(self, policy: Policy, examples: list[Example]) -> NDArray[np.float32]:
        parts = policy.logprobs(examples, temperature=self.options.temperature)
        return torch.cat([torch.zeros(0), *parts]).float().numpy()


def _starting_policy(training: Training[GrpoOptions]) -> Policy:
    with training.ranks.together():
        # A name opened twice may give two Hub commits. But a resumed policy does not hold the starting weights.
        policy = training.frozen_policy(
            training.options.model if training.run.checkpoint else training.engine.pretrained
        )
        check_unchanged(training.run, "reference", policy.pretrained, policy.pretrained.adapter)
    return policy
