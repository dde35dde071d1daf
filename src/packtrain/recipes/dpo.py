"""Preference training on pairs, or with KTO on labelled rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from packtrain.config.preferences import DpoOptions
from packtrain.data.judgements import judged_at, mismatched
from packtrain.data.store import Place
from packtrain.objectives.comparison import Statistics, comparison
from packtrain.recipes.reference_pass import reference_for
from packtrain.recipes.training import Data, Location, Training
from packtrain.train.engine import Lesson, in_groups
from packtrain.train.method import Method
from packtrain.train.run import RunFolder


def dpo(
    model: Location | None = None,
    data: Data | Sequence[Data] | None = None,
    output_dir: Location | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Trains `model` on the preferences in `data` into `output_dir`, and returns the last step's metrics.

    Takes the options of `packtrain dpo`. A source may also be an iterable of dicts or a `datasets.Dataset`.
    """
    return Training("dpo", DpoOptions, (model, data, output_dir), options).complete(_Dpo)


class _Dpo(Method):
    def __init__(self, training: Training[DpoOptions]) -> None:
        self._engine, self._options = training.engine, training.settings
        self._reference = reference_for(training) if self._options.needs_reference else None

    def start(self, run: RunFolder) -> None:
        if self._reference is not None:
            run.add_reference(self._reference.save)

    def lessons(self, places: Iterable[Place]) -> Iterator[Lesson]:
        tokens = np.array([judged_at(place).tokens for place in places])
        chosen_share, rejected_share = (tokens > 0).mean(0).tolist()
        statistics = Statistics(chosen_share, rejected_share, float(tokens[:, 0].mean()))
        if self._options.is_unpaired:
            drift = sum(self._drift(some) for some in in_groups(places))
            statistics = statistics._replace(kl=max(drift / len(tokens), 0.0))
        for some in in_groups(places):
            judged = list(map(judged_at, some))
            known = np.zeros((len(some), 2)) if self._reference is None else self._reference[some]
            if self._options.is_unpaired:
                known = known[:, [0, 0]]  # the row's own, whichever side it is
            objective = comparison(judged, known, statistics, self._options, self._engine.device)
            yield Lesson([each.example for each in judged], objective)

    def _drift(self, places: Sequence[Place]) -> float:
        """How much likelier the policy finds the mismatched rows than the reference does."""
        assert self._reference is not None
        policy = self._engine.logprobs([mismatched(*place, self._engine.encoder.max_length) for place in places])
        return float(sum(each.double().sum().item() for each in policy) - self._reference[places][:, 1].sum())
