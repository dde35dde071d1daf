"""Notices a GRPO run that has nothing to learn from, and works out why from its metrics."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.methods.rl.groups import Groups
from packtrain.methods.rl.options import GrpoOptions
from packtrain.trainer.logging.events import Events, event

logger = logging.getLogger(__name__)

PATIENCE = 3  # batches; one or two may lack a signal by chance
_SIGNAL, _IDENTICAL = "frac_groups_with_signal", "frac_groups_identical"


def signal_metrics(groups: Groups, rewards: NDArray[np.float64]) -> dict[str, float]:
    """`rewards` is [groups, completions], with NaN for None."""
    with_signal = identical = 0
    sampled = iter(groups.sampled_by_episode())
    for values, is_learnt in zip(rewards, groups.is_learnt.reshape(rewards.shape), strict=True):
        known = values[~np.isnan(values)]
        distinct = {next(sampled).tobytes() for _ in values}
        with_signal += len(set(known.tolist())) > 1 and bool((is_learnt & ~np.isnan(values)).any())
        identical += bool(is_learnt.all()) and len(distinct) == 1
    return {_SIGNAL: with_signal / len(rewards), _IDENTICAL: identical / len(rewards)}


class SignalWatch:
    """Keeps the run's metrics until some step has a group whose rewards differ."""

    def __init__(self, options: GrpoOptions, events: Events, earlier: Sequence[Mapping[str, Any]]) -> None:
        """`earlier` are the lines of metrics.jsonl up to the step that the run is resumed from."""
        self._options = options
        self._events = events
        self._has_signal = any(map(_had_signal, earlier))
        self._silent = [] if self._has_signal else list(earlier)
        self._has_warned = False

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._has_signal = self._has_signal or _had_signal(metrics)
        if self._has_signal:
            return
        self._silent.append(metrics)
        is_conclusive = len(self._silent) > (PATIENCE - 1) * self._options.num_iterations
        if is_conclusive and not self._has_warned:
            self._has_warned = True
            self._warn(step, "so far")

    def finish(self, step: int) -> None:
        if not self._has_signal and self._silent:
            self._warn(step, "from its rewards")

    def _warn(self, step: int, extent: str) -> None:
        causes = " ".join(_causes(self._silent, self._options))
        message = (
            f"Up to step {step}, no group had rewards that differ and could be learnt from, so the run has learnt "
            f"nothing {extent}. {causes}"
        )
        self._events.add(event("no_signal", step, message))
        logger.warning("%s", message)


def _had_signal(metrics: Mapping[str, Any]) -> bool:
    if _SIGNAL in metrics:
        return bool(metrics[_SIGNAL])
    return _known(metrics.get("reward")) and metrics.get("frac_reward_zero_std") != 1  # a line written by version 0.1


def _known(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _causes(steps: Sequence[Mapping[str, Any]], options: GrpoOptions) -> list[str]:
    """The possible causes, likeliest first, each with its remedy."""

    def values_of(name: str) -> list[float]:
        return [step[name] for step in steps if _known(step.get(name))]

    if not (means := values_of("reward")):
        return ["Every reward returned None. Check that the rewards apply to these prompts and find their columns."]
    if options.reward_weights and not any(options.reward_weights):
        return ["--reward-weights are all 0. Raise one."]
    causes = []
    if set(values_of("completions/clipped_ratio")) == {1}:
        is_at_limit = min(values_of("completions/min_length"), default=0) >= options.max_completion_length
        limits = f"--max-completion-length {options.max_completion_length}"
        if not is_at_limit:
            limits = f"--max-length {options.max_length} or {limits}"
        causes.append(f"Every completion was cut off at {limits}. Raise that limit.")
        if options.mask_truncated_completions:
            return [*causes, "--mask-truncated-completions leaves such completions out."]
    if set(values_of(_IDENTICAL)) == {1}:
        return [
            *causes,
            f"The completions of each group were identical. Raise --temperature from {options.temperature:g}, or "
            "loosen --top-k, --top-p and --min-p.",
        ]
    if not np.allclose(means, means[0]) or not np.allclose(values_of("reward_std"), 0):
        causes.append(
            "The rewards differ only between prompts. Check that they depend on the completion, or raise "
            f"--num-generations from {options.num_generations}."
        )
    elif means[0] > 0:
        causes.append(
            f"Every reward was {means[0]:g}. If that is the top, give harder prompts; otherwise the rewards do not "
            "tell these completions apart."
        )
    else:
        causes.append(
            f"Every reward was {means[0]:g}. Check in completions.jsonl that the answers have the form that the "
            "rewards look for, or start with easier prompts or with sft."
        )
    return causes
