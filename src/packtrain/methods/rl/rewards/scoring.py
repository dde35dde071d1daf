"""Calls every reward on a batch of completions, tries one again that fails, and names the row if that does not help."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.config.base import is_built_in, is_reward_model
from packtrain.config.rewards import REWARD_FORMS
from packtrain.errors import TimedOut, UsageError, UserCodeFailed, fit_to_show, quoted
from packtrain.methods.rl.options import RewardOptions
from packtrain.methods.rl.rewards.built_in import BUILT_IN
from packtrain.methods.rl.rewards.environment import EnvironmentReward
from packtrain.methods.rl.rewards.reward import Completion, Reward, Row
from packtrain.methods.user_code.calling import cause_of
from packtrain.methods.user_code.loading import Loader, Spec
from packtrain.methods.user_code.threads import BackgroundLoop, Pending, call_here
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_SECONDS_TO_FIND_THE_ROW = 10
_SECONDS_BEFORE_A_RETRY = 1  # and twice as long before each further one
_MOST_NESTING = 20


class TrainerState(NamedTuple):
    """The part of TRL's `trainer_state` that rewards are given."""

    global_step: int
    max_steps: int
    epoch: float


class Scores(NamedTuple):
    values: NDArray[np.float64]  # [completions, functions]; NaN where a function returned None
    metrics: dict[str, list[float]]  # from log_metric
    extras: dict[str, list[Any]]  # from log_extra, with a value for each completion


@dataclass
class Log:
    """What one call of a reward logs."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_for_json, values))

    def extend(self, other: "Log") -> None:
        for name, values in other.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        for column, extras in other.extras.items():
            self.extras.setdefault(column, []).extend(extras)


class _Call(NamedTuple):
    reward: Reward
    batch: Sequence[Completion]
    state: TrainerState
    log: Log
    pending: Pending


class Rewards:
    def __init__(self, options: RewardOptions, loader: Loader, loop: BackgroundLoop, flag: str = "--reward") -> None:
        self._options = options
        self._loop = loop
        self._rewards: list[Reward] = []
        self.names: list[str] = []
        self.weights = np.zeros(0)
        for spec, weight in zip(options.reward, options.reward_weights or [1] * len(options.reward), strict=True):
            self._add(_loaded(spec, loader, flag), weight)
        self.models = [each for spec, each in zip(options.reward, self._rewards, strict=True) if is_reward_model(spec)]
        self._columns: dict[str, None] = {}  # all that any row has, in order
        self._uneven: set[str] = set()
        self.retried = 0  # calls so far

    def check(self, prompts: Sequence[Row], environments: Sequence[type] = ()) -> None:
        """Takes all the rows that will be scored, so that every call gets the same columns, and adds `get_reward`s."""
        for cls in dict.fromkeys(environments):
            if hasattr(cls, "get_reward"):
                self._add(EnvironmentReward(cls, self._options.reward_timeout), 1)
        from packtrain.data.prompts import columns_of  # which needs torch

        self.require()
        self._columns = columns_of(prompts)
        for reward in self._rewards:
            reward.check(prompts, [*self._columns, *(["environments"] if environments else [])])

    def require(self) -> None:
        if not self._rewards:
            raise UsageError(f"--reward is required, unless an environment has get_reward. Give {REWARD_FORMS}.")

    def score(self, batch: Sequence[Completion], state: TrainerState) -> Scores:
        scores = Scores(np.empty((len(batch), len(self._rewards))), {}, {})
        if not batch:
            return scores
        calls = [self._start(reward, batch, state, self._options.reward_timeout) for reward in self._rewards]
        try:
            for index, call in enumerate(calls):
                log = Log()
                scores.values[:, index] = self._values(call, log, retries=0)
                self._keep(call.reward, log, scores)
        finally:
            for call in calls:
                call.pending.cancel()
        return scores

    def _add(self, reward: Reward, weight: float) -> None:
        numbered = (f"{reward.name}_{number}" for number in range(2, len(self.names) + 2))
        reward.name = next(name for name in (reward.name, *numbered) if name not in self.names)
        self._rewards.append(reward)
        self.names.append(reward.name)
        self.weights = np.append(self.weights, weight)

    def _start(self, reward: Reward, batch: Sequence[Completion], state: TrainerState, seconds: float) -> _Call:
        """Calls a reward. A plain function has finished when this returns, and an async one runs in the background."""
        log = Log()
        others = {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        arguments = reward.arguments(batch, self._columns, **others)

        def call() -> object:
            return _listed(reward.function(**arguments))  # a generator runs here

        returned = call_here(call, seconds) if reward.may_fail_on_a_row and not reward.limits_its_time else call()
        return _Call(reward, batch, state, log, Pending(self._loop.started(returned), seconds))

    def _values(self, call: _Call, log: Log, retries: int) -> list[float]:
        """The call's values, from further tries if need be. `log` gets what the calls that succeed have logged.

        From the second retry on, each group is scored apart: a judge that fails on one completion in a hundred would
        rarely get through a whole batch.
        """
        reward, batch, state = call[:3]
        if not isinstance(outcome := _outcome(call), BaseException):
            log.extend(call.log)
            return _checked(reward, outcome, batch)
        if retries == self._options.reward_retries:
            raise self._failure(call, outcome) from fit_to_show(outcome)
        logger.warning("The reward %s failed, and is tried again: %s.", reward.name, cause_of(outcome, reward.file))
        self.retried += 1
        time.sleep(_SECONDS_BEFORE_A_RETRY * 2**retries)
        parts = [list(group) for _, group in groupby(batch, lambda each: each.row.place)] if retries else [batch]
        calls = (self._start(reward, part, state, self._options.reward_timeout) for part in parts)
        return [value for each in calls for value in self._values(each, log, retries + 1)]

    def _failure(self, call: _Call, error: BaseException) -> UserCodeFailed:
        """Finds the row that fails alone. It must give the same error, since a function may need whole groups."""
        reward, batch, state = call[:3]
        cause = cause_of(error, reward.file)
        if isinstance(error, TimedOut):
            return UserCodeFailed(
                f"The reward {reward.name} failed on {_name_of(batch)}: {cause}. If it is only slow, raise "
                "--reward-timeout."
            )
        deadline = time.monotonic() + _SECONDS_TO_FIND_THE_ROW
        for completion in batch:
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            alone = _outcome(self._start(reward, [completion], state, seconds))
            if isinstance(alone, BaseException) and cause_of(alone, reward.file) == cause:
                return UserCodeFailed(
                    f"The reward {reward.name} failed on {completion.row.place}, for the completion "
                    f"{quoted(completion.text)}: {cause}."
                )
        return UserCodeFailed(f"The reward {reward.name} failed on {_name_of(batch)}: {cause}.")

    def _keep(self, reward: Reward, log: Log, scores: Scores) -> None:
        for name, values in log.metrics.items():
            scores.metrics.setdefault(name, []).extend(values)
        for column, extras in log.extras.items():
            if len(extras) == len(scores.values):
                scores.extras[f"{reward.name}/{column}" if column in scores.extras else column] = extras
            elif column not in self._uneven:
                self._uneven.add(column)
                logger.warning(
                    "The reward %s gave log_extra %s of %r for %s, so that column is left out.",
                    *(reward.name, counted(len(extras), "value"), column, counted(len(scores.values), "completion")),
                )


def _loaded(spec: Spec, loader: Loader, flag: str) -> Reward:
    if isinstance(spec, str) and is_reward_model(spec):
        from packtrain.methods.rl.rewards.model import RewardModel  # which needs torch

        return RewardModel(spec)
    if isinstance(spec, str) and is_built_in(spec):
        name, _, argument = spec.partition(":")
        return BUILT_IN[name](argument)
    return Reward(loader.function(spec, flag, REWARD_FORMS))


def _outcome(call: _Call) -> object:
    """What the reward returned, or its error."""
    try:
        return _listed(call.pending.outcome())
    except (Exception, SystemExit) as error:
        return error


def _checked(reward: Reward, returned: object, batch: Sequence[Completion]) -> list[float]:
    if not isinstance(returned, list) or len(returned) != len(batch):
        what = f"a list of {len(returned)}" if isinstance(returned, list) else f"{quoted(returned)}"
        raise UserCodeFailed(
            f"The reward {reward.name} returned {what} for {_name_of(batch)}. Return a list with a number or None for "
            "each."
        )
    values = []
    for value, completion in zip(returned, batch, strict=True):
        if (number := np.nan if value is None else _finite(value)) is None:
            raise UserCodeFailed(
                f"The reward {reward.name} returned {quoted(value)} on {completion.row.place}, for the completion "
                f"{quoted(completion.text)}. Return a finite number, or None where the reward does not apply."
            )
        values.append(number)
    return values


def _name_of(batch: Sequence[Completion]) -> str:
    return f"a batch of {counted(len(batch), 'completion')}, the first from {batch[0].row.place}"


def _listed(returned: object) -> object:
    """Makes a list of an array, a tensor or any other ordered iterable. Anything else is returned as it is."""
    returned = _plain(returned)
    if isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set | frozenset):
        return list(map(_plain, returned))
    return returned


def _finite(value: object) -> float | None:
    """The value as a float, or None if it is not a finite number."""
    try:
        return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None
    except (OverflowError, ValueError):
        return None


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _for_json(value: object, depth: int = 0) -> Any:
    value = _plain(value)
    if isinstance(value, Mapping) and depth < _MOST_NESTING:
        return {str(key): _for_json(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth < _MOST_NESTING:
        return [_for_json(each, depth + 1) for each in value]
    if value is None or type(value) in (bool, int):
        return value
    return float(value) if isinstance(value, float) and math.isfinite(value) else str(value)
