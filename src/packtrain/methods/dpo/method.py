"""Preference training on pairs, or with KTO on labelled rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from packtrain.batch import Example
from packtrain.data.store import ExampleIndex
from packtrain.engine.examples import in_groups
from packtrain.engine.policy import Policy
from packtrain.methods.dpo.data import Preference, PreferenceData, mismatched
from packtrain.methods.dpo.objective import Statistics, preference_objective
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.dpo.reference_pass import reference_for
from packtrain.methods.training import Training, TrainingMethod
from packtrain.trainer.method import LossBatch


class Dpo(TrainingMethod):
    data_class = PreferenceData
    options: DpoOptions

    def __init__(self, training: Training[DpoOptions]) -> None:
        super().__init__(training)
        self._reference = reference_for(training) if self.options.needs_reference else None
        scores = None if (reference := self._reference) is None else lambda index: reference[index].tolist()
        self._batches = PreferenceBatches(self.engine, self.options, scores)
        # KTO's loss batch runs the model. If that failed after an update, recovery would take the update again.
        self.can_prefetch = not self.options.is_unpaired

    def start(self) -> None:
        if self._reference is not None:
            self.run.add_reference(self._reference.save)

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        return self._batches(indices)


@dataclass
class PreferenceBatches:
    policy: Policy
    options: DpoOptions
    reference: Callable[[ExampleIndex], Sequence[float]] | None  # gives an example's two log-probabilities

    def __call__(self, indices: Iterable[ExampleIndex]) -> LossBatch:
        tokens = np.array([Preference.at(index).tokens for index in indices])
        chosen_share, rejected_share = (tokens > 0).mean(0).tolist()
        statistics = Statistics(chosen_share, rejected_share, float(tokens[:, 0].mean()))
        if self.options.is_unpaired:
            log_ratio = sum(map(self._mismatched_log_ratio, in_groups(indices)))
            statistics = statistics._replace(kl=max(log_ratio / len(tokens), 0.0))
        return LossBatch(self._examples(indices), preference_objective(statistics, self.options))

    def _examples(self, indices: Iterable[ExampleIndex]) -> Iterator[Example]:
        for index in indices:
            first, second = (0.0, 0.0) if self.reference is None else self.reference(index)
            yield Preference.at(index).with_columns(first, first if self.options.is_unpaired else second)

    def _mismatched_log_ratio(self, indices: Sequence[ExampleIndex]) -> float:
        """How much likelier the policy finds the mismatched rows than the reference does."""
        assert self.reference is not None
        policy = self.policy.logprobs([mismatched(*index, self.policy.encoder.max_length) for index in indices])
        reference = np.sum([self.reference(index)[1] for index in indices])
        return float(sum(each.double().sum().item() for each in policy) - reference)
