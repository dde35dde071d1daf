"""A training run's evaluations."""

import difflib
from functools import partial

from packtrain.config.training import TrainingOptions
from packtrain.data.steps import StepPlan
from packtrain.errors import UsageError, quoted
from packtrain.methods.data import MethodData
from packtrain.methods.evaluation.evaluator import Evaluator
from packtrain.methods.evaluation.replies import Replies
from packtrain.methods.evaluation.rows import EvaluatedRows
from packtrain.methods.rl.options import reply_options
from packtrain.methods.rl.rewards.scoring import Rewards, TrainerState
from packtrain.trainer.method import Evaluated, Method
from packtrain.trainer.recovery import Recovery

_TRIAL_EXAMPLES = 2  # of each source


def eval_rewards(options: TrainingOptions, data: MethodData) -> Rewards | None:
    """Loads the user's code, which should not wait for the data and the model."""
    if not options.eval_reward:
        return None
    return Rewards(reply_options(options), data.toolbox.loader, data.toolbox.loop, "--eval-reward")


class RunEvaluations:
    def __init__(
        self, method: Method, data: MethodData, rewards: Rewards | None, plan: StepPlan, recovery: Recovery
    ) -> None:
        self._options = options = data.options
        self._rows = data.evaluated_rows
        self._plan = plan
        self._recovery = recovery
        engine = recovery.autoconfig.engine
        replies = None
        if rewards is not None:
            with engine.ranks.together():
                prompts = data.prompts_of(self._rows, engine.encoder)
            replies = Replies(engine, data.toolbox, rewards, reply_options(options), prompts)
        is_replaced = replies is not None and method.evaluates_by_rewards
        self._evaluator = Evaluator(engine, None if is_replaced else partial(method.loss_batch, step=None), replies)

    def __call__(self, step: int) -> Evaluated:
        """Evaluates the weights after so many steps."""
        return self._of(self._rows, step)

    def check(self, metric: str | None, step: int) -> None:
        """Evaluates a few rows, so that a misspelt metric or a failing reward shows now and not after hours."""
        if metric is None and not self._options.eval_reward:
            return
        names = self._of(self._rows.first(_TRIAL_EXAMPLES), step).metrics
        if metric is None or metric in names or metric in (names := self(step).metrics):  # some rows add metrics
            return
        nearest = difflib.get_close_matches(metric, names, n=1, cutoff=0.8)
        advice = f"Did you mean {nearest[0]}?" if nearest else "Choose one of them."
        if metric == "eval_reward" and "eval_reward" not in self._options.without:
            advice = "Add --eval-reward."
        raise UsageError(
            f"--metric-for-best-model is {quoted(metric)}, and this run's evaluation gives {', '.join(names)}. {advice}"
        )

    def _of(self, rows: EvaluatedRows, step: int) -> Evaluated:
        state = TrainerState(step, self._plan.total, self._plan[step].epoch if step else 0.0)
        work = partial(self._evaluator, rows, state)
        evaluation = self._recovery.attempt(work, rows.selection, step, "The evaluation")
        return Evaluated(evaluation.metrics, evaluation.completions)
