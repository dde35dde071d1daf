"""A run's best evaluation, and whether its weights are still in the run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from packtrain.storage.checkpoint_state import STATE
from packtrain.storage.manifest import is_weights
from packtrain.tools.report.records import Record
from packtrain.tools.report.series import Series


@dataclass(frozen=True)
class Best:
    step: int
    metric: str
    greater_is_better: bool
    is_the_model: bool  # the final model in the folder
    is_a_checkpoint: bool
    is_unknown: bool  # the folder has no weights at all, as when only its logs were copied

    @property
    def verdict(self) -> str:
        return "kept" if self.is_the_model or self.is_a_checkpoint else "no weights" if self.is_unknown else "not kept"


def best_of(folder: Path, record: Record, metrics: Mapping[str, Series]) -> Best | None:
    """The step that the run recorded, or else that of the highest reward or the lowest loss. Step 0 cannot be it."""
    if record.best:
        step, metric, is_greater = record.best.step, record.best.metric, record.best.greater_is_better
    else:
        metric, is_greater = ("eval_reward", True) if "eval_reward" in metrics else ("eval_loss", False)
        series = metrics.get(metric)
        if series is None or not (counts := (series.steps > 0) & ~np.isnan(series.values)).any():
            return None
        top = (np.max if is_greater else np.min)(series.values[counts])
        tied = [int(each) for each in series.steps[counts & (series.values == top)]]
        step = next((each for each in tied if each == record.model_step), tied[0])
    has_model = any(is_weights(entry.name) for entry in folder.glob("*.safetensors*"))
    checkpoints = {state.parent.name for state in folder.glob(f"checkpoint-*/{STATE}")}
    is_the_model = has_model and record.model_step == step
    return Best(
        step, metric, is_greater, is_the_model, f"checkpoint-{step}" in checkpoints, not (has_model or checkpoints)
    )
