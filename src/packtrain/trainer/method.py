"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from packtrain.batch import Example
from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import CROSS_ENTROPY, Objective


class LossBatch(NamedTuple):
    """A whole step or evaluation."""

    examples: Iterable[Example]
    objective: Objective = CROSS_ENTROPY
    metrics: Mapping[str, float] = {}  # logged beside the objective's own
    completions: Sequence[Mapping[str, Any]] = ()  # for completions.jsonl
    rewards: Sequence[float] = ()  # each example's mean, if its completions were rewarded; NaN if none was


class Evaluated(NamedTuple):
    """What an evaluation adds to the run's logs."""

    metrics: Mapping[str, float] = {}  # their names begin with eval_
    completions: Sequence[Mapping[str, Any]] = ()


class Method(ABC):
    can_prefetch = True  # whether a step's loss batch may be made before the previous step has been logged and saved
    evaluates_by_rewards = False  # if so, --eval-reward takes the place of its own evaluation

    @abstractmethod
    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        """Makes that step from the stored examples at `indices`, which can be read repeatedly. None is an evaluation.

        It is called again if the step is repeated after running out of memory.
        """

    def start(self) -> None:  # noqa: B027 (optional)
        """Runs before the first step, once the run folder may be written to."""

    def review(self, results: Mapping[str, float]) -> None:  # noqa: B027 (optional)
        """Runs after each step, with the objective's means."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """Runs after the last step."""

    def state(self, step: int) -> Mapping[str, Tensor]:
        """The method's tensors for the checkpoint after that step. They must be on the host, and never change."""
        return {}
