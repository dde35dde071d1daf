"""The training loop, which is the same for every method, and its progress bar."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from packtrain.config.command_line import shell_word
from packtrain.config.training import TrainingOptions
from packtrain.console.progress import Bar
from packtrain.data.corpus import Selection
from packtrain.data.steps import StepPlan
from packtrain.engine.engine import Engine
from packtrain.launch.failures import slow_to_miss_a_peer
from packtrain.launch.signals import StopRequest
from packtrain.trainer.logging.telemetry import Telemetry
from packtrain.trainer.method import Method
from packtrain.trainer.prefetch import Prefetcher
from packtrain.trainer.recovery import Recovery
from packtrain.trainer.run_dir.run import RunFolder
from packtrain.trainer.schedule import in_steps, learning_rate
from packtrain.trainer.state import RunState

logger = logging.getLogger(__name__)


def run_steps(
    engine: Engine,
    method: Method,
    plan: StepPlan,
    evaluated: Selection,
    recovery: Recovery,
    run: RunFolder,
    options: TrainingOptions,
) -> dict[str, float | None]:
    """Takes the steps after the run's last checkpoint, saves the model, and returns the last step's metrics."""
    state = RunState(engine, run, options, plan.total, method.state)
    telemetry = Telemetry(recovery.autoconfig)
    prefetcher = Prefetcher(engine, method, plan, telemetry)
    stop = StopRequest(announce=engine.ranks.is_first)
    if engine.sharing:  # a run that is about to be killed needs its time for saving
        engine.sharing.is_urgent = lambda: stop.signal_number is not None

    def evaluate() -> dict[str, float]:
        loss_batch = method.loss_batch(evaluated, None)
        return {**loss_batch.metrics, **engine.evaluate(loss_batch.examples, loss_batch.objective)}

    def evaluation_after(number: int, epoch: float) -> dict[str, float]:
        if not (evaluated and _evaluation_is_due(options, number, epoch, plan.total)):
            return {}
        with state.off_the_clock():
            evaluation = recovery.attempt(evaluate, evaluated, number, "The evaluation")
        return {f"eval_{name}": value for name, value in evaluation.items()}

    with stop, _Progress(plan.total) as progress, state.opened(), slow_to_miss_a_peer():
        method.start()
        done = state.position.step
        if lacks_evaluation(state.last_metrics(), done) and (missed := evaluation_after(done, plan[done].epoch)):
            state.amend(missed)
            progress.show_evaluation(done, missed)
        for number in range(done + 1, plan.total + 1):
            step = plan[number]
            rate = learning_rate(options, number, plan.total)
            take_step = partial(prefetcher.take_step, number, rate)
            results, loss_batch, tokens = recovery.attempt(take_step, step.indices, number, f"Step {number}")
            metrics = {**loss_batch.metrics, **results, "learning_rate": rate, "epoch": step.epoch}
            metrics = {"step": number} | metrics | {"step": number}  # first, whatever a reward logs
            metrics |= state.advance(tokens, skipped="skipped" in results)
            metrics |= telemetry.metrics(tokens / metrics["tokens_per_second"])
            try:
                metrics |= evaluation_after(number, step.epoch)
            finally:  # the step was taken, even if its evaluation fails
                state.record(metrics, loss_batch.completions)
            progress.show(metrics)
            state.end_step(stop.signal_number, next_may_fail=number + 1 in recovery.failed_steps)
        state.check_progress()  # also when a resumed run has no step left
        method.finish()
        adapter = engine.loaded.adapter
        if not run.has_model_of(plan.total):  # a finished run may only have made up an evaluation
            run.save_model(engine.snapshot(with_optimizer=False), is_adapter=adapter is not None)
        if adapter is not None and not adapter.is_plain_lora:
            logger.warning(
                "The adapter holds token rows or whole modules besides LoRA. PEFT loads it, but vLLM and SGLang need "
                "it merged first: packtrain export %s --output-dir FOLDER",
                shell_word(f"./{run.name}" if run.name.startswith("-") else run.name),
            )
    return state.last_metrics()


def lacks_evaluation(metrics: dict[str, float | None], step: int) -> bool:
    return metrics.get("step") == step and not any(name.startswith("eval_") for name in metrics)


def _evaluation_is_due(options: TrainingOptions, step: int, epoch: float, total: int) -> bool:
    return step == total or (step % in_steps(options.eval_steps, total) if options.eval_steps else epoch % 1) == 0


class _Progress(Bar):
    def __init__(self, total: int) -> None:
        super().__init__()
        self._total = total
        self._first: tuple[int, float] | None = None  # time is counted from the first step's end, after any compiling
        self._evaluation = ""

    def show(self, metrics: Mapping[str, float]) -> None:
        step, total = int(metrics["step"]), self._total
        now = time.monotonic()
        first_step, first_time = self._first = self._first or (step, now)
        if "eval_loss" in metrics:
            self._evaluation = _headline_of(metrics)
        accuracy = "".join(
            f"  accuracy {metrics[key]:.2f}" for key in ("rewards/accuracies", "accuracy") if key in metrics
        )
        main = f"reward {metrics['reward']:.4f}" if "reward" in metrics else f"loss {metrics['loss']:.4f}"
        text = f"{main}{accuracy}{self._evaluation}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if step > first_step:
            text += f"  {timedelta(seconds=round((now - first_time) / (step - first_step) * (total - step)))} left"
        self.update(step / total, f"step {step}/{total}  {text}", notable=step == total or "eval_loss" in metrics)

    def show_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Shows the evaluation of a step that was taken before the run was resumed."""
        self._evaluation = _headline_of(metrics)
        self.update(step / self._total, f"step {step}/{self._total}{self._evaluation}", notable=True)


def _headline_of(evaluation: Mapping[str, float]) -> str:
    name = "reward" if "eval_reward" in evaluation else "loss"
    return f"  eval {name} {evaluation[f'eval_{name}']:.4f}"
