"""GRPO: each step samples groups of completions, and moves the policy towards the better ones in each group."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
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
from packtrain.methods.episodes.runner import EpisodeRunner
from packtrain.methods.rl.advantages import advantages_of, group_means
from packtrain.methods.rl.columns import ByToken, placeholder_for, with_columns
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
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_MOST_GAP = 0.3  # between the sampler's and the trainer's log-probabilities, on average


class Grpo(TrainingMethod):
    data_class = GroupData
    can_prefetch = False
    evaluates_by_rewards = True
    options: GrpoOptions

    @classmethod
    def train(cls, training: Training[GrpoOptions]) -> Metrics:
        """Loads the rewards first, so that a mistake in them does not wait for the data and the model."""
        toolbox = training.data.toolbox
        rewards = Rewards(training.options, toolbox.loader, toolbox.loop)
        if not toolbox.has_environments:
            rewards.require()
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
        size = self.options.num_generations
        runner = EpisodeRunner(self.engine, data.toolbox, self.options, size=size, rows=data.rows_in_a_step)
        self._rollouts = Rollouts(runner, rewards, training.ranks, self.options, rows=data.rows_in_a_step)
        self._reference = _starting_policy(training) if data.holds_reference else None
        self._adapter = AdapterSwitch(self.engine)
        prompts = [each for some in self._prompts.values() for each in some]
        rewards.check(prompts, [kind.cls for kind in data.toolbox.kinds.values()])
        with training.ranks.together():
            runner.check(prompts)
        if (count := data.rows_in_a_step) < (ranks := training.ranks.size):
            too_few = counted(count, "prompt")
            logger.warning("A step has %s, so not all %d ranks sample. Raise --batch-size.", too_few, ranks)
        self._has_warned = False
        self._step = self.run.position.step  # the last that was begun
        self._kept: dict[int, Rollout] = {}  # by its batch's number, for later iterations and for a repeated step
        batch, done = divmod(self._step, self.options.num_iterations)
        has_other_prompts = any(change.step >= self._step for change in self.run.data_changes)
        if done and self.run.checkpoint and not has_other_prompts:  # or else the batch is sampled again
            self._kept[batch] = Rollout(Groups.restored(TensorFiles(self.run.checkpoint, METHOD_STATE)), {}, [])

    def start(self) -> None:
        earlier = self.engine.ranks.on_first(lambda: read_metrics(self.run.path))
        self._signal = SignalWatch(self.options, self.run.events, [line for line in earlier if line["step"]])

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        options = self.options
        prompts = [self._prompts[store][index] for store, index in indices]
        batch, iteration = (-1, 0) if step is None else divmod(step - 1, options.num_iterations)
        self._step = step or self._step

        rollout = self._kept.get(batch) or self._sample(prompts, batch, step)
        groups = rollout.groups
        rewards = groups.totals(self._rewards.weights, len(prompts))
        advantages, deviations = advantages_of(rewards, options.scale_rewards)
        metrics = groups.metrics(self._rewards.names, rewards)
        metrics["frac_reward_zero_std"] = float(np.isclose(deviations, 0).mean())
        self._metrics = metrics = metrics | signal_metrics(groups, rewards)

        trees = groups.examples(prompts)
        # A group with no advantage has no gradient, unless the loss has another term.
        is_needed = np.any(advantages, axis=1) | bool(options.beta or self.engine.model.has_auxiliary_loss)
        if options.beta and groups.reference is None:
            groups.reference = self._reference_logprobs(trees, is_needed)
        if step is not None and options.num_iterations > 1 and groups.old is None:
            groups.old = self._logprobs(self.engine, trees, is_needed)  # the sampler's rounding would read as a change

        known = {"sampled": groups.sampled, "old": groups.old if iteration else None, "reference": groups.reference}
        by_token = {name: values for name, values in known.items() if values is not None}
        summed = self._summed_over_episodes(groups, trees, is_needed, is_on_policy=not iteration)
        pairs = zip(with_columns(trees, advantages, by_token, summed, options), is_needed, strict=True)
        examples = [example if needed else placeholder_for(example) for example, needed in pairs]
        whole = Sizes(len(groups.lengths), len(groups.tokens))
        passed = Sizes(advantages[is_needed].size, sum(example.num_scored for example in examples))
        objective = policy_objective(whole, options, is_on_policy=not iteration, passed=passed)
        if iteration:
            return LossBatch(examples, objective, metrics)
        shown = [each | {"advantage": value} for each, value in zip(rollout.shown, advantages.flat, strict=False)]
        return LossBatch(examples, objective, rollout.metrics | metrics, shown, group_means(rewards)[:, 0].tolist())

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

    def _summed_over_episodes(
        self, groups: Groups, trees: list[Example], is_needed: NDArray[np.bool_], *, is_on_policy: bool
    ) -> ByToken:
        """What the loss sums over a whole episode, if one has several sequences, which a micro-batch may part."""
        if sum(len(tree.sequences) for tree in trees) == len(groups.lengths):
            return {}
        summed = {}
        if self.options.weighs_sequences:
            old = self._logprobs(self.engine, trees, is_needed) if groups.old is None else groups.old
            summed["gap_elsewhere"] = old - groups.sampled
        if self.options.importance_sampling_level == "sequence" and not is_on_policy and groups.old is not None:
            summed["log_ratio_elsewhere"] = self._logprobs(self.engine, trees, is_needed) - groups.old
        return summed

    def _reference_logprobs(self, trees: list[Example], is_needed: NDArray[np.bool_]) -> NDArray[np.float32]:
        if self._reference is not None:
            self._reference.use(self.engine.memory_config._replace(cuda_graphs=False))
            return self._logprobs(self._reference, trees, is_needed)
        with self._adapter.off():
            return self._logprobs(self.engine, trees, is_needed)

    def _logprobs(self, policy: Policy, trees: list[Example], is_needed: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Of all scored tokens, with zeros for the trees that are not needed."""
        parts = policy.logprobs(list(compress(trees, is_needed)), temperature=self.options.temperature)
        is_computed = np.repeat(is_needed, [tree.num_scored for tree in trees])
        logprobs = np.zeros(len(is_computed), np.float32)
        logprobs[is_computed] = torch.cat([torch.zeros(0), *parts]).float().numpy()
        return logprobs


def _starting_policy(training: Training[GrpoOptions]) -> Policy:
    with training.ranks.together():
        # A name opened twice may give two Hub commits. But a resumed policy does not hold the starting weights.
        policy = training.frozen_policy(
            training.options.model if training.run.checkpoint else training.engine.pretrained
        )
        check_unchanged(training.run, "reference", policy.pretrained, policy.pretrained.adapter)
    return policy
