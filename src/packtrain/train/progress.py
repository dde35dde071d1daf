"""What a run shows while it trains."""

import time
from collections.abc import Mapping
from datetime import timedelta

from packtrain.progress import Bar


class Progress(Bar):
    def __init__(self, total: int) -> None:
        super().__init__()
        self._total = total
        self._first: tuple[int, float] | None = None  # time is counted from the first step's end, after any compiling
        self._evaluation = ""

    def show(self, metrics: Mapping[str, float]) -> None:
        step, total, now = int(metrics["step"]), self._total, time.monotonic()
        first_step, first_time = self._first = self._first or (step, now)
        if "eval_loss" in metrics:
            self._evaluation = _headline_of(metrics)
        accuracy = f"  accuracy {metrics['rewards/accuracies']:.2f}" if "rewards/accuracies" in metrics else ""
        main = f"reward {metrics['reward']:.4f}" if "reward" in metrics else f"loss {metrics['loss']:.4f}"
        text = f"{main}{accuracy}{self._evaluation}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if step > first_step:
            text += f"  {timedelta(seconds=round((now - first_time) / (step - first_step) * (total - step)))} left"
        self.update(step / total, f"step {step}/{total}  {text}", notable=step == total or "eval_loss" in metrics)

    def show_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """For a step that was taken before the run was resumed."""
        self._evaluation = _headline_of(metrics)
        self.update(step / self._total, f"step {step}/{self._total}{self._evaluation}", notable=True)


def _headline_of(evaluation: Mapping[str, float]) -> str:
    name = "reward" if "eval_reward" in evaluation else "loss"
    return f"  eval {name} {evaluation[f'eval_{name}']:.4f}"
