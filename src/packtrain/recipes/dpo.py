"""Preference training on pairs, or with KTO on labelled rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from packtrain.config.preferences import DpoOptions
from packtrain.data.judgements import judged_at, mismatched
from packtrain.data.sources import Source
from packtrain.data.store import Place
from packtrain.errors import UsageError
from packtrain.objectives.comparison import Statistics, comparison
from packtrain.recipes.reference_pass import reference_for
from packtrain.recipes.training import Data, Location, Training
from packtrain.train.engine import Engine, Lesson, in_groups
from packtrain.train.layout import REFERENCE
from packtrain.train.reference import Reference

_PAIR_SHAPES = (
    "chosen and rejected columns, as text or messages, after an optional prompt, conversations or instruction column; "
    "or OpenAI's input, preferred_output and non_preferred_output"
)


def dpo(
    model: Location | None = None,
    data: Data | Sequence[Data] | None = None,
    output_dir: Location | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Trains `model` on the preferences in `data` into `output_dir`, and returns the last step's metrics.

    Takes the options of `packtrain dpo`. A source may also be an iterable of dicts or a `datasets.Dataset`.
    """
    training = Training("dpo", DpoOptions, (model, data, output_dir), options)
    if (metrics := training.launch()) is not None:
        return metrics
    with training:
        return _train(training)


def _train(training: Training[DpoOptions]) -> dict[str, float | None]:
    is_unpaired = training.settings.is_unpaired
    for source in training.sources:
        require_preferences(source, is_unpaired)
    training.prepare(per_token=False, labels="require" if is_unpaired else "drop false")
    if not training.settings.needs_reference:
        return training.train(_Lessons(training.engine, None, training.settings))
    reference = reference_for(training, training.run.path / REFERENCE)
    return training.train(_Lessons(training.engine, reference, training.settings), reference.save)


def require_preferences(source: Source, is_unpaired: bool) -> None:
    shape = source.shape
    if is_unpaired and not shape.is_labelled:
        remedy = (
            "Leave out --loss-type"
            if shape.kind == "pairs"
            else "Give a label column with no other values, or map one with --columns label=NAME"
        )
        raise UsageError(f"{source.name} holds {shape.name}, and kto needs answers labelled true or false. {remedy}.")
    if not is_unpaired and shape.kind != "pairs":
        remedy = "For its labels, add --loss-type kto" if shape.is_labelled else "--columns maps other names to those"
        raise UsageError(f"{source.name} holds {shape.name}, and no pairs. dpo takes {_PAIR_SHAPES}. {remedy}.")


class _Lessons:
    def __init__(self, engine: Engine, reference: Reference | None, options: DpoOptions) -> None:
        self._engine, self._reference, self._options = engine, reference, options

    def __call__(self, places: Iterable[Place]) -> Iterator[Lesson]:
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
