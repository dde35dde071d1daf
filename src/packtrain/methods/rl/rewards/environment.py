"""An environment's `get_reward` as one of the rewards."""

from collections.abc import Collection, Sequence
from typing import Any

from packtrain.methods.rl.rewards.reward import Completion, Reward, Row
from packtrain.methods.user_code.calling import file_of


class EnvironmentReward(Reward):
    """Asks all environments of one class at once, each on its own thread. Other episodes get None."""

    limits_its_time = True

    def __init__(self, cls: Any, seconds: float) -> None:
        super().__init__(self._rewards)
        self.name = cls.__name__
        self.file = file_of(cls.get_reward)
        self._cls = cls
        self._seconds = seconds

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        pass

    def arguments(self, batch: Sequence[Completion], columns: Collection[str], **others: Any) -> dict[str, Any]:
        return {"batch": batch}

    def _rewards(self, batch: Sequence[Completion]) -> object:
        """Returns the values, or the first error. A retry asks only those that failed, since asking may use one up."""
        own = {
            at: each.session for at, each in enumerate(batch) if each.session and type(each.environment) is self._cls
        }
        started = {
            at: each.reward or each.start(each.environment.get_reward, self._seconds) for at, each in own.items()
        }
        values: list[object] = [None] * len(batch)
        for at, session in own.items():
            values[at] = session.outcome(started[at])
            has_failed = isinstance(values[at], BaseException)
            session.reward = None if has_failed else started[at]
            if has_failed and session.has_hung_tool:  # which may hold its lock or its thread, so no retry would help
                values[at] = None
        return next((each for each in values if isinstance(each, BaseException)), values)
