"""One evaluation: the method's own loss and metrics on the evaluated rows, and the rewards of replies to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packtrain.data.corpus import Selection
from packtrain.engine.example_sums import ExampleSums
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.engine.policy import Policy
from packtrain.methods.evaluation.errors import Influence, RowKeys, Values, derived_influences
from packtrain.methods.evaluation.replies import Replies, prompt_id
from packtrain.methods.evaluation.rows import EvaluatedRows
from packtrain.methods.rl.rewards.scoring import TrainerState
from packtrain.trainer.method import LossBatch


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)  # their names begin with eval_
    influences: dict[str, Influence] = field(default_factory=dict)  # on those that have a standard error
    completions: list[dict[str, Any]] = field(default_factory=list)

    def add(self, metrics: dict[str, float]) -> None:
        self.metrics |= {f"eval_{name}": value for name, value in metrics.items()}

    def add_ratio(self, name: str, keys: RowKeys, sums: Values, counts: Values) -> None:
        """Keeps the metric's value, if the evaluation has one already."""
        is_known = ~np.isnan(sums)
        count = counts[is_known].sum()
        self.metrics.setdefault(f"eval_{name}", float(sums[is_known].sum() / count) if count else np.nan)
        self.influences[f"eval_{name}"] = Influence.on_ratio(keys, sums, counts)


@dataclass
class Evaluator:
    """It changes nothing that training reads. With several ranks, all call it and all get the result."""

    policy: Policy
    loss_batch: Callable[[Selection], LossBatch] | None
    replies: Replies | None

    def __call__(self, rows: EvaluatedRows, state: TrainerState, *, with_errors: bool = False) -> Evaluation:
        evaluation = Evaluation()
        if self.loss_batch is not None:
            self._add_loss(evaluation, self.loss_batch(rows.selection), rows, with_errors=with_errors)
        if self.replies is not None and len(keys := self.replies.rows_among(rows.keys)):
            scores = self.replies(keys, state)
            evaluation.add(scores.metrics)
            for name, values in scores.by_row.items():
                evaluation.add_ratio(name, keys, values, np.ones(len(keys)))
            _add_by_source(evaluation, "reward", rows, keys, scores.by_row["reward"], np.ones(len(keys)))
            evaluation.completions = scores.completions
        evaluation.completions = [
            {"eval": True, "prompt_id": prompt_id(each["prompt"]), **each} for each in evaluation.completions
        ]
        return evaluation

    def _add_loss(self, evaluation: Evaluation, batch: LossBatch, rows: EvaluatedRows, *, with_errors: bool) -> None:
        by_example = ExampleSums() if with_errors or len(rows.parts) > 1 else None
        objective = batch.objective
        means = self.policy.evaluate(
            batch.examples, objective, with_accuracy=objective is CROSS_ENTROPY, by_example=by_example
        )
        evaluation.add({**batch.metrics, **means})
        evaluation.completions = list(map(dict, batch.completions))
        if by_example is None:
            return
        keys, counts, sums = rows.keys, np.array(by_example.counts), by_example.gathered(self.policy.ranks)
        sums.setdefault("loss", np.zeros(len(keys)))  # if no example had anything to score
        for name in sums.keys() & means.keys():
            evaluation.add_ratio(name, keys, sums[name], counts)
        if objective.derive:
            derived = derived_influences(objective.derive, keys, sums, counts)
            evaluation.influences |= {f"eval_{name}": each for name, each in derived.items()}
        _add_by_source(evaluation, "loss", rows, keys, sums["loss"], counts)
        if len(batch.rewards):
            _add_by_source(evaluation, "reward", rows, keys, np.array(batch.rewards), np.ones(len(keys)))


def _add_by_source(
    evaluation: Evaluation, name: str, rows: EvaluatedRows, keys: RowKeys, sums: Values, counts: Values
) -> None:
    for source, is_own in rows.by_source(keys):
        evaluation.add_ratio(f"{source}_{name}", keys[is_own], sums[is_own], counts[is_own])
        if name == "loss" and np.isnan(sums[is_own]).any():  # unlike a reward's None, this must show
            evaluation.metrics[f"eval_{source}_loss"] = np.nan
