"""The training loop, which is the same for every method, and its progress bar."""

import logging
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial

from packtrain.config.command_line import shell_word
from packtrain.config.training import TrainingOptions
from packtrain.console.progress import Bar
from packtrain.data.steps import StepPlan
from packtrain.engine.engine import Engine
from packtrain.engine.saving import ModelFiles
from packtrain.launch.failures import slow_to_miss_a_peer
from packtrain.launch.signals import StopRequest
from packtrain.trainer.best import Best, is_evaluated
from packtrain.trainer.callback import Callback
from packtrain.trainer.checkpoint.checkpoints import CheckpointModel
from packtrain.trainer.logging.metrics import last_metrics
from packtrain.trainer.logging.telemetry import Telemetry
from packtrain.trainer.method import Evaluated, Method
from packtrain.trainer.prefetch import Prefetcher
from packtrain.trainer.recovery import Recovery
from packtrain.trainer.run_dir.run import RunFolder
from packtrain.trainer.schedule import evaluation_is_due, learning_rate
from packtrain.trainer.state import RunState

logger = logging.getLogger(__name__)


def run_steps(
    engine: Engine,
    method: Method,
    plan: StepPlan,
    evaluate: Callable[[int], Evaluated] | None,
    recovery: Recovery,
    run: RunFolder,
    options: TrainingOptions,
    callback: Callback | None = None,
) -> dict[str, float | None]:
    """Takes the steps after the run's last checkpoint, saves the model, and returns the last step's metrics.

    `evaluate` is given the number of steps that have been taken.
    """
    state = RunState(engine, run, options, plan, method.state, callback)
    telemetry = Telemetry(recovery.autoconfig)
    prefetcher = Prefetcher(engine, method, plan, telemetry)
    stop = StopRequest(announce=engine.ranks.is_first)
    if engine.sharing:  # a run that is about to be killed needs its time for saving
        engine.sharing.is_urgent = lambda: stop.signal_number is not None

    def evaluation_after(number: int) -> Evaluated:
        is_at_an_end = number in (0, state.last_step)
        if evaluate is None or not (is_at_an_end or evaluation_is_due(options.eval_steps, number, plan.total, plan)):
            return Evaluated()
        with state.off_the_clock():
            return evaluate(number)

    def make_up_evaluation() -> None:
        done = state.position.step
        if done and lacks_evaluation(state.last_metrics(), done) and (missed := evaluation_after(done)).metrics:
            state.amend(*missed)
            progress.show_evaluation(done, missed.metrics)

    with stop, _Progress(plan.total) as progress, state.opened(), slow_to_miss_a_peer():
        method.start()
        number = state.position.step
        if number == 0 and options.eval_on_start and evaluate:
            baseline = evaluation_after(0)
            state.record({"step": 0, "epoch": 0.0, **baseline.metrics}, baseline.completions)
            progress.show_evaluation(0, baseline.metrics)
            state.call_back()  # which cannot end a run that has no model yet
            state.raise_callback_error()
        make_up_evaluation()  # which may have failed before the run was resumed
        while (number := number + 1) <= state.last_step:
            step = plan[number]
            rate = learning_rate(options, number, plan.total)
            take_step = partial(prefetcher.take_step, number, rate)
            results, loss_batch, tokens = recovery.attempt(take_step, step.indices, number, f"Step {number}")
            metrics = {**loss_batch.metrics, **results, "learning_rate": rate, "epoch": step.epoch}
            metrics = {"step": number} | metrics | {"step": number}  # first, whatever a reward logs
            metrics |= state.advance(tokens, skipped="skipped" in results)
            metrics |= telemetry.metrics(tokens / metrics["tokens_per_second"])
            evaluated = Evaluated()
            try:
                evaluated = evaluation_after(number)
            finally:  # the step was taken, even if its evaluation fails
                metrics |= evaluated.metrics
                state.record(metrics, [*loss_batch.completions, *evaluated.completions])
            progress.show(metrics)
            state.end_step(stop.signal_number, next_may_fail=number + 1 in recovery.failed_steps)
        make_up_evaluation()  # if the callback ended the run between two
        state.check_progress()  # also when a resumed run has no step left
        method.finish()
        if not run.has_finished_at(state.last_step):  # a finished run may only have made up an evaluation
            _save_model(engine, run, options, state.last_step, state.tracker.best)
        if (adapter := engine.loaded.adapter) is not None and not adapter.is_plain_lora:
            logger.warning(
                "The adapter holds token rows or whole modules besides LoRA. PEFT loads it, but vLLM and SGLang need "
                "it merged first: packtrain export %s --output-dir FOLDER",
                shell_word(f"./{run.name}" if run.name.startswith("-") else run.name),
            )
    return state.last_metrics()


def _save_model(engine: Engine, run: RunFolder, options: TrainingOptions, last_step: int, best: Best | None) -> None:
    step = best.step if best and options.load_best_model_at_end else last_step
    files: ModelFiles | None
    if best is None or step == last_step:
        files = engine.snapshot(with_optimizer=False)
    elif engine.ranks.on_first(lambda: best.checkpoint not in run.output.checkpoints() and run.has_model_of(step)):
        files = None
    else:
        files = CheckpointModel(run.output, best.checkpoint, engine.ranks)
    run.save_model(files, step, engine.pretrained.kind, is_adapter=engine.loaded.adapter is not None)
    if best:
        place = "is the run's model" if step == best.step else f"is kept as {best.checkpoint}"
        logger.info("The best is %s. It %s.", best, place)
        baseline = engine.ranks.on_first(lambda: last_metrics(run.path, 0)).get(best.metric)
        if baseline is not None and not run.compared_after and not best.beats(baseline):
            logger.warning("No step beat the starting model, whose %s was %.6g.", best.metric, baseline)
    elif options.criterion:
        logger.warning("No checkpoint has a finite %s, so the model is the last step's.", options.metric_for_best_model)


def lacks_evaluation(metrics: dict[str, float | None], step: int) -> bool:
    return metrics.get("step") == step and not is_evaluated(metrics)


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
        if is_evaluated(metrics):
            self._evaluation = _headline_of(metrics)
        accuracy = "".join(
            f"  accuracy {metrics[key]:.2f}" for key in ("rewards/accuracies", "accuracy") if key in metrics
        )
        main = f"reward {metrics['reward']:.4f}" if "reward" in metrics else f"loss {metrics['loss']:.4f}"
        text = f"{main}{accuracy}{self._evaluation}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if step > first_step:
            text += f"  {timedelta(seconds=round((now - first_time) / (step - first_step) * (total - step)))} left"
        self.update(step / total, f"step {step}/{total}  {text}", notable=step == total or is_evaluated(metrics))

    def show_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Shows the baseline, or the evaluation of a step that was taken before the run was resumed."""
        self._evaluation = _headline_of(metrics)
        self.update(step / self._total, f"step {step}/{self._total}{self._evaluation}", notable=True)


def _headline_of(evaluation: Mapping[str, float]) -> str:
    name = "reward" if "eval_reward" in evaluation else "loss"
    return f"  eval {name} {evaluation[f'eval_{name}']:.4f}"
