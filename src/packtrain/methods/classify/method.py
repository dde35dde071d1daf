"""Trains a classifier or a regressor, with transformers' loss for its problem type.

F1 and RMSE are no sums. So a micro-batch gives counts or squared errors, and they are derived from a step's totals.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Example, Scored
from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import Objective
from packtrain.methods.classify.data import LabelledData
from packtrain.methods.classify.labels import MULTI, REGRESSION, SINGLE
from packtrain.methods.classify.options import ClassifyOptions
from packtrain.methods.training import Training, TrainingMethod
from packtrain.models.classes import Classes
from packtrain.trainer.method import LossBatch


class Classify(TrainingMethod):
    data_class = LabelledData

    def __init__(self, training: Training[ClassifyOptions]) -> None:
        super().__init__(training)
        self._classes = cast(LabelledData, training.data).targets.classes

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        return labelled_batch(self._classes, indices)


def labelled_batch(classes: Classes, indices: Iterable[ExampleIndex]) -> LossBatch:
    return LossBatch((_labelled(classes, index) for index in indices), OBJECTIVES[classes.problem_type])


def _labelled(classes: Classes, index: ExampleIndex) -> Example:
    """Its column `label` has a number for each logit."""
    store, position = index
    example, label = store[position], np.array(store.values(position))
    if classes.problem_type != REGRESSION:
        label = np.bincount(label.astype(int), minlength=len(classes.names))
    return replace(example, sequences=(replace(example.sequences[0], sequence_columns={"label": label}),))


def _with_labels(logits: Tensor, scored: Scored) -> tuple[Tensor, Tensor]:
    """Both are [examples, classes], without the entry of a micro-batch that is all padding."""
    labels = scored.sequence_columns["label"].view(-1, logits.shape[1])
    return logits[: len(labels)], labels.to(logits.dtype)


def _single_label(logits: Tensor, scored: Scored) -> dict[str, Tensor]:
    logits, labels = _with_labels(logits, scored)
    is_predicted = logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)
    loss = functional.cross_entropy(logits, labels.argmax(1), reduction="sum")
    return {"loss": loss, **_counts(is_predicted, labels.bool())}


def _multi_label(logits: Tensor, scored: Scored) -> dict[str, Tensor]:
    logits, labels = _with_labels(logits, scored)
    loss = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / logits.shape[1]
    return {"loss": loss, **_counts(logits > 0, labels.bool())}


def _regression(logits: Tensor, scored: Scored) -> dict[str, Tensor]:
    errors = torch.sub(*_with_labels(logits, scored))
    return {"loss": errors.square().mean(1).sum(), "mae": errors.abs().mean(1).sum()}


def _counts(is_predicted: Tensor, is_true: Tensor) -> dict[str, Tensor]:
    """A class's F1 is twice its `hits` over its `mentions`, which count it once as predicted and once as true."""
    return {
        "accuracy": (is_predicted == is_true).all(1).sum(),
        "hits": (is_predicted & is_true).sum(0),
        "mentions": is_predicted.sum(0) + is_true.sum(0),
    }


def _macro_f1(totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Over the classes that are true or predicted at least once."""
    return {"f1_macro": (2 * totals["hits"] / totals["mentions"]).nanmean().nan_to_num()}


def _both_f1(totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return _macro_f1(totals) | {"f1_micro": (2 * totals["hits"].sum() / totals["mentions"].sum()).nan_to_num()}


OBJECTIVES = {
    SINGLE: Objective(_single_label, count=lambda _: 1, derive=_macro_f1),
    MULTI: Objective(_multi_label, count=lambda _: 1, derive=_both_f1),
    REGRESSION: Objective(_regression, count=lambda _: 1, derive=lambda means: {"rmse": means["loss"].sqrt()}),
}
