"""A run's best step, and how many evaluations have passed since.

Both follow from metrics.jsonl, which is durable before any checkpoint of the same step is. So a resumed run replays
that file, and a checkpoint needs no state for them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from packtrain.config.training import BestModelOptions
from packtrain.storage.checkpoint_state import Position

Line = Mapping[str, Any]  # of metrics.jsonl


class Best(NamedTuple):
    """`best` in run.json."""

    step: int
    metric: str
    value: float
    greater_is_better: bool

    @property
    def checkpoint(self) -> str:
        return Position(self.step).checkpoint

    def beats(self, value: float) -> bool:
        return self.value > value if self.greater_is_better else self.value < value

    def __str__(self) -> str:
        return f"step {self.step}, with {self.metric} {self.value:.6g}"


def is_evaluated(metrics: Line) -> bool:
    return "eval_loss" in metrics or "eval_reward" in metrics


def with_recorded(lines: Iterable[Line], best: object, last_step: int, was_due: Callable[[int], bool]) -> list[Line]:
    """Stands in for the lines that metrics.jsonl has lost, so that the best checkpoint and the patience are kept.

    run.json has the `best` step's value, and so each later evaluation up to `last_step` brought no new best.
    """
    by_step = {line["step"]: line for line in lines}
    match best:
        case {"step": int(step), "metric": str(metric), "value": value}:
            by_step.setdefault(step, {"step": step, metric: value})
            lost = (later for later in range(step + 1, last_step + 1) if later not in by_step)
            by_step |= {later: {"step": later, metric: None} for later in lost if was_due(later)}
    return [by_step[step] for step in sorted(by_step)]


class BestTracker:
    """Takes resolved options. Without a `metric_for_best_model` it never has a best step, and never loses patience."""

    def __init__(self, options: BestModelOptions) -> None:
        self._options = options
        self.best: Best | None = None
        self.waited = 0  # evaluations since the best

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= (self._options.early_stopping_patience or math.inf)

    def add(self, metrics: Line, *, has_weights: bool = True) -> bool:
        """Returns whether this step is the new best. A tie keeps the earlier one, and a value that is NaN loses."""
        metric, is_greater_better = self._options.metric_for_best_model, bool(self._options.greater_is_better)
        if metric is None or not (metric in metrics or is_evaluated(metrics)):
            return False
        self.waited += 1
        value = metrics.get(metric)
        if not (has_weights and isinstance(value, int | float) and math.isfinite(value)):
            return False
        candidate = Best(int(metrics["step"]), metric, value, is_greater_better)
        if self.best and not candidate.beats(self.best.value):
            return False
        self.best = candidate
        self.waited = 0
        return True

    def replay(self, lines: Iterable[Line], checkpoints: Collection[str]) -> None:
        """Takes the steps before a resume. One whose weights are gone cannot be the best."""
        for line in lines:
            self.add(line, has_weights=Position(line["step"]).checkpoint in checkpoints)
