"""Calls every reward on a batch of completions, and names the row on which one fails."""

import asyncio
import inspect
import logging
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.config.base import is_reward_model
from packtrain.credentials import redacted
from packtrain.errors import RewardFailed, UsageError, quoted
from packtrain.methods.rl.options import REWARD_FORMS
from packtrain.methods.rl.rewards.loading import Spec, load
from packtrain.methods.rl.rewards.reward import Completion, Reward, Row, cause_of

logger = logging.getLogger(__name__)

_SECONDS_TO_FIND_THE_ROW = 10
_SECONDS_TO_END = 5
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


class Rewards:
    def __init__(self, specs: Sequence[Spec], weights: Sequence[float] = ()) -> None:
        if not specs:
            raise UsageError(f"--reward is required. Give {REWARD_FORMS}.")
        self.weights = np.array(weights or [1] * len(specs), np.float64)
        self._rewards = load(specs)
        self.models = [each for spec, each in zip(specs, self._rewards, strict=True) if is_reward_model(spec)]
        self.names: list[str] = []
        for reward in self._rewards:
            numbered = (f"{reward.name}_{number}" for number in range(2, len(specs) + 2))
            reward.name = next(name for name in (reward.name, *numbered) if name not in self.names)
            self.names.append(reward.name)
        self._columns: dict[str, None] = {}  # all that any row has, in order
        self._loop: BackgroundLoop | None = None
        self._uneven: set[str] = set()

    def check(self, prompts: Sequence[Row]) -> None:
        """Takes all the rows that will be scored, so that every call gets the same columns."""
        self._columns = {name: None for row in prompts for name in row.columns}
        for reward in self._rewards:
            reward.check(prompts, self._columns)

    def score(self, batch: Sequence[Completion], state: TrainerState) -> Scores:
        scores = Scores(np.empty((len(batch), len(self._rewards))), {}, {})
        logs = [Log() for _ in self._rewards]
        calls = [self._start(reward, batch, state, log) for reward, log in zip(self._rewards, logs, strict=True)]
        try:
            for index, (reward, call, log) in enumerate(zip(self._rewards, calls, logs, strict=True)):
                if isinstance(outcome := _outcome(call), BaseException):
                    raise self._failure(reward, outcome, batch, state) from _fit_to_show(outcome)
                scores.values[:, index] = _checked(reward, outcome, batch)
                self._keep(reward, log, scores)
        finally:
            for call in calls:
                call.cancel()
        return scores

    def close(self) -> None:
        if self._loop:
            self._loop.close()
        self._loop = None

    def _start(self, reward: Reward, batch: Sequence[Completion], state: TrainerState, log: Log) -> Future[object]:
        """Calls a reward. A plain function has finished when this returns, and an async one runs in the background."""
        others = {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        arguments = reward.arguments(batch, self._columns, **others)
        try:
            returned = reward.function(**arguments)
        except (Exception, SystemExit) as error:  # a reward that runs the model's code may meet an exit()
            if not reward.may_fail_on_a_row:
                raise
            returned = error
        if inspect.isawaitable(returned):
            self._loop = self._loop or BackgroundLoop()
            return self._loop.submit(returned)
        call = Future[object]()
        call.set_result(returned)
        return call

    def _failure(
        self, reward: Reward, error: BaseException, batch: Sequence[Completion], state: TrainerState
    ) -> RewardFailed:
        """Finds the row that fails alone. It must give the same error, since a function may need whole groups."""
        cause = cause_of(error, reward.file)
        deadline = time.monotonic() + _SECONDS_TO_FIND_THE_ROW
        for completion in batch:
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            call = self._start(reward, [completion], state, Log())
            alone = _outcome(call, seconds)
            call.cancel()
            if isinstance(alone, BaseException) and cause_of(alone, reward.file) == cause:
                return RewardFailed(
                    f"The reward {reward.name} failed on {completion.row.place}, for the completion "
                    f"{quoted(completion.text)}: {cause}."
                )
        return RewardFailed(f"The reward {reward.name} failed on {_name_of(batch)}: {cause}.")

    def _keep(self, reward: Reward, log: Log, scores: Scores) -> None:
        for name, values in log.metrics.items():
            scores.metrics.setdefault(name, []).extend(values)
        for column, extras in log.extras.items():
            if len(extras) == len(scores.values):
                scores.extras[f"{reward.name}/{column}" if column in scores.extras else column] = extras
            elif column not in self._uneven:
                self._uneven.add(column)
                logger.warning(
                    "The reward %s gave log_extra %d values of %r for %d completions, so they are left out.",
                    *(reward.name, len(extras), column, len(scores.values)),
                )


class BackgroundLoop:
    """Runs all async rewards. It outlives a step, so clients stay connected, and its thread works in a notebook too."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, name="rewards", daemon=True)
        self._thread.start()

    def submit(self, work: Awaitable[object]) -> Future[object]:
        """Starts `work`. An error becomes the future's result, since a SystemExit would otherwise end the loop."""

        async def outcome() -> object:
            try:
                return await work
            except BaseException as error:
                return error

        return asyncio.run_coroutine_threadsafe(outcome(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_SECONDS_TO_END)

    def _run(self) -> None:
        with self._runner:  # it cancels what is left
            self._loop.run_forever()


def _outcome(call: Future[object], seconds: float | None = None) -> object:
    """What the reward returned, or its error. If it returned a generator, that runs here."""
    try:
        return _listed(call.result(seconds))
    except (Exception, SystemExit) as error:
        return error


def _fit_to_show(error: BaseException) -> BaseException:
    """The error, or a redacted stand-in if its traceback holds a secret. Python prints it as the cause of ours."""
    frames = "".join(traceback.format_exception(error)).rstrip()
    return error if redacted(frames) == frames else RuntimeError(redacted(frames))


def _checked(reward: Reward, returned: object, batch: Sequence[Completion]) -> list[float]:
    if not isinstance(returned, list) or len(returned) != len(batch):
        what = f"a list of {len(returned)}" if isinstance(returned, list) else f"{quoted(returned)}"
        raise RewardFailed(
            f"The reward {reward.name} returned {what} for {_name_of(batch)}. Return a list with a number or None for "
            "each."
        )
    values = []
    for value, completion in zip(returned, batch, strict=True):
        if (number := np.nan if value is None else _finite(value)) is None:
            raise RewardFailed(
                f"The reward {reward.name} returned {quoted(value)} on {completion.row.place}, for the completion "
                f"{quoted(completion.text)}. Return a finite number, or None where the reward does not apply."
            )
        values.append(number)
    return values


def _name_of(batch: Sequence[Completion]) -> str:
    return f"a batch of {len(batch)} completions, the first from {batch[0].row.place}"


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
