"""Where a run stands, how much of that is saved, and what the ranks agree to do after a step."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from packtrain.config.training import TrainingOptions
from packtrain.data.steps import StepPlan
from packtrain.distributed.mesh import Shortage
from packtrain.engine.engine import Engine
from packtrain.errors import HalfUpdated, Interrupted, OutOfRoom, TrainingError, UserCodeFailed, first_line
from packtrain.launch.restarts import Restart
from packtrain.storage.checkpoint_state import Position
from packtrain.storage.run_layout import COMPLETIONS, EVENTS, METRICS, WANDB_RUN
from packtrain.trainer.best import BestTracker, is_evaluated, with_recorded
from packtrain.trainer.callback import Callback, asks_to_end
from packtrain.trainer.checkpoint.saver import Retention, Saver
from packtrain.trainer.logging.events import event
from packtrain.trainer.logging.metrics import MetricsFile, read_metrics
from packtrain.trainer.logging.trackers import TrackedRun, Trackers
from packtrain.trainer.recovery import LeftWaiting
from packtrain.trainer.run_dir.outputs.output import ClaimLost
from packtrain.trainer.run_dir.resume import how_to_resume
from packtrain.trainer.run_dir.run import EarlyStop, RunFolder
from packtrain.trainer.schedule import evaluation_is_due, in_steps
from packtrain.wording import counted

logger = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10

State = Callable[[int], Mapping[str, torch.Tensor]]  # the method's, after a step


class RunState:
    """Counts the steps, writes their metrics and events, and decides when to save or stop. Every rank has one."""

    def __init__(
        self,
        engine: Engine,
        run: RunFolder,
        options: TrainingOptions,
        plan: StepPlan,
        state: State,
        callback: Callback | None = None,
    ) -> None:
        self._engine = engine
        self._ranks = engine.ranks
        self._run = run
        self._options = options
        self._plan = plan
        self._total = plan.total
        self._state = state
        self._callback = callback
        self.position = run.position
        self.tracker = BestTracker(options)
        self._was_evaluated = False  # the last step
        self._saver = Saver(engine, run.output, run.position.step, run.events)
        self._metrics: MetricsFile | None = None  # on rank 0 only
        self._write_error: OSError | ClaimLost | None = None  # kept until `end_step` tells all ranks
        self._callback_error: UserCodeFailed | None = None  # likewise
        self._saved_at = self._step_started = time.perf_counter()

    @property
    def last_step(self) -> int:
        return self._run.last_step(self._total)

    @contextmanager
    def opened(self) -> Iterator[None]:
        run, step = self._run, self.position.step
        names = self._options.report_to if self._ranks.is_first else []
        self._trackers = Trackers(names, TrackedRun(run.path, run.name, run.settings, step + 1 if step else 0))
        with self._noting_the_end(), self._trackers, self._saving_on_failure():
            with self._ranks.together():
                if self._ranks.is_first:
                    self._metrics = MetricsFile(run.path, step)
                    run.events.open(run.path)
            if step and self._options.criterion:
                self.tracker = self._ranks.on_first(self._replayed)
            self._note("resume" if step else "start", f"Training with {self._engine.memory_config.flags}.")
            self._step_started = time.perf_counter()  # a tracker may have taken long to start
            yield

    def _replayed(self) -> BestTracker:
        run = self._run
        lines = with_recorded(read_metrics(run.path), run.record.get("best"), run.position.step, self._was_due)
        kept = set(run.output.checkpoints())
        if self._options.load_best_model_at_end and run.has_model_of(run.model_step):
            kept.add(Position(run.model_step).checkpoint)  # so a worse step never replaces it
        self.tracker.replay((line for line in lines if run.compared_after < line["step"] <= run.position.step), kept)
        run.note_best(self.tracker.best)
        return self.tracker

    def _was_due(self, step: int) -> bool:
        """Whether an evaluation followed that step before the resume, which may have changed the interval."""
        before = self._run.resumed_record
        total = before["total_steps"]
        return step == total or evaluation_is_due(before["settings"].get("eval_steps"), step, total, self._plan)

    def last_metrics(self) -> dict[str, float | None]:
        return self._ranks.gather(self._metrics.last if self._metrics else {})[0]

    def advance(self, tokens: int, *, skipped: bool) -> dict[str, float]:
        now = time.perf_counter()
        speed = tokens / (now - self._step_started)
        self._step_started = now
        updates = self._engine.optimizer.updates
        skips = self.position.skips_in_a_row + 1 if skipped else 0
        self.position = Position(self.position.step + 1, updates, skips, self.position.num_tokens + tokens)
        if skipped:
            logger.warning("Step %d is skipped: its loss or gradient is not finite.", self.position.step)
            self._note("skip", "The loss or the gradient was not finite.")
        return {"num_tokens": self.position.num_tokens, "tokens_per_second": speed}

    def record(self, metrics: Mapping[str, float], completions: Sequence[Mapping[str, Any]]) -> None:
        if self._metrics is not None:
            try:
                self._metrics.append(metrics, completions)
                self._trackers.log(self._metrics.last)
                self._run.output.check_claim()
            except (OSError, ClaimLost) as error:
                self._write_error = error
        self._compare(metrics)

    def amend(self, metrics: Mapping[str, float], completions: Sequence[Mapping[str, Any]]) -> None:
        """Adds an evaluation to a step that is saved already, and publishes it, since no save may follow."""
        self._compare({"step": self.position.step, **metrics})
        with self._ranks.together():
            if self._metrics is not None:
                self._metrics.amend(metrics, completions)
                self._trackers.log(self._metrics.last)
                for log in (METRICS, COMPLETIONS):
                    self._run.output.publish(log)
                self._run.note_best(self.tracker.best)
        if self.tracker.is_out_of_patience:
            self._stop_early("early_stopping")

    def call_back(self) -> bool:
        """Shows the last line of metrics to the first rank's callback. Returns whether that asks to end the run."""
        if self._callback is None or self._metrics is None:
            return False
        try:
            with self.off_the_clock():
                return asks_to_end(self._callback, self._metrics.last)
        except UserCodeFailed as error:
            self._callback_error = error
            return False

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._step_started += time.perf_counter() - started

    def end_step(self, signal_number: int | None, *, next_may_fail: bool) -> None:
        """Saves, stops or fails if any rank has a reason to. Their clocks and signals differ."""
        wants_to_end = self.call_back()
        has_failed = self._write_error is not None or self._saver.has_failed or self._callback_error is not None
        reasons = has_failed, self._save_is_due(), next_may_fail, wants_to_end, signal_number or 0
        any_failed, is_due, at_risk, is_ended, stop = map(max, zip(*self._ranks.gather(reasons), strict=True))
        if any_failed:
            self._raise_write_error()
            self.raise_callback_error()
        if self.tracker.is_out_of_patience and self._was_evaluated:  # an extended run gets one more evaluation
            self._stop_early("early_stopping")
        elif is_ended:
            self._stop_early("callback")
        self.check_progress()
        if self.position.step == self.last_step:
            self._save()
        elif stop:
            self._save()
            raise Interrupted(self._how_to_resume(), stop)
        elif is_due or at_risk:  # ranks cannot save once one of them has failed
            self._save(in_background=not at_risk)

    def raise_callback_error(self) -> None:
        """All ranks call it."""
        with self._ranks.together():
            if self._callback_error is not None:
                raise self._callback_error

    def _compare(self, metrics: Mapping[str, float]) -> None:
        self._was_evaluated = is_evaluated(metrics)
        if self.position.step > self._run.compared_after and self.tracker.add(metrics):
            self._note("best", f"The best so far is {self.tracker.best}.")

    def _stop_early(self, cause: str) -> None:
        if self.position.step == self.last_step:
            return
        self._raise_write_error()  # which also waits for the saver's thread, the other writer of the record
        self._run.note_early_stop(EarlyStop(self.position.step, cause))
        waited = f"no new best in {self.tracker.waited} evaluations" if self.tracker.waited > 1 else "no new best"
        reason = "the callback asked for it" if cause == "callback" else f"there was {waited}"
        message = f"The run ends after step {self.position.step} of {self._total}, since {reason}."
        logger.info("%s", message)
        self._note("early_stop", message)

    def check_progress(self) -> None:
        """Raises if the run has diverged. One skipped step is a bad batch; many, or several at the end, are not."""
        step, skips = self.position.step, self.position.skips_in_a_row
        if skips >= MOST_SKIPS_IN_A_ROW or (step == self.last_step and skips >= min(2, step)):
            raise TrainingError(
                f"The loss or gradient was not finite in the {counted(skips, 'step')} up to {step}, which left the "
                "weights as they were. Check the model, or start again from an earlier checkpoint with a lower "
                "--learning-rate."
            )

    def _note(self, kind: str, message: str) -> None:
        self._run.events.add(event(kind, self.position.step, message))

    @contextmanager
    def _noting_the_end(self) -> Iterator[None]:
        ending = None
        try:
            yield
            ending = "finish", "The model is saved."
        except (ClaimLost, Restart):  # the folder is another job's, or the next attempt records the event
            raise
        except BaseException as error:
            ending = "stop" if isinstance(error, KeyboardInterrupt) else "failure", first_line(error) + "."
            raise
        finally:
            if ending and self._metrics is not None:
                self._note(*ending)
                with suppress(OSError, ClaimLost):
                    for name in (EVENTS, "tensorboard", WANDB_RUN):
                        self._run.output.publish(name)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves a checkpoint if a step or an evaluation fails, unless the failure may have changed the weights."""
        output = self._run.output
        try:
            try:
                yield
            except (ClaimLost, Restart):
                raise
            except (OutOfRoom, HalfUpdated, torch.OutOfMemoryError) as error:
                is_everywhere = self._ranks.size == 1 or isinstance(error, OutOfRoom | Shortage)
                if is_everywhere and not isinstance(error, HalfUpdated | LeftWaiting):
                    self._save_what_is_left()
                cause = str(error) if isinstance(error, TrainingError) else "Out of memory."
                raise TrainingError(f"{cause} {self._how_to_resume()}") from error
            except UserCodeFailed as error:
                self._save_what_is_left()
                raise TrainingError(f"{error} {self._how_to_resume()}") from error.__cause__
            except TrainingError as error:
                self._save_what_is_left()
                saved = f"Step {self._saver.saved_step} is saved in {output.name}."
                best = f" The best is {self.tracker.best}." if self.tracker.best else ""
                raise TrainingError(f"{error} {saved}{best}") from None
        except OSError as error:
            raise TrainingError(
                f"Writing to {output.name} failed: {first_line(error)}. {output.advice} {self._how_to_resume()}"
            ) from error
        except Interrupted:
            raise
        except KeyboardInterrupt:
            raise Interrupted(self._how_to_resume(), 2) from None
        finally:
            self._saver.settle()  # the claim must outlast it

    def _raise_write_error(self) -> None:
        with self._ranks.together():
            self._saver.wait()
            if self._write_error is not None:
                raise self._write_error

    def _save_what_is_left(self) -> None:
        self._raise_write_error()  # a step without its line must not be saved
        self._save()

    def _save_is_due(self) -> bool:
        overdue = time.perf_counter() - self._saved_at >= 60 * self._options.save_minutes
        regular = self.position.step % in_steps(self._options.save_steps, self._total) == 0
        is_best = self.tracker.best is not None and self.tracker.best.step == self.position.step
        return is_best or ((overdue or regular) and not self.position.skips_in_a_row)

    def _save(self, *, in_background: bool = False) -> None:
        # After a skipped step the weights may have diverged, so they must not push out an older checkpoint.
        newest = None if self.position.skips_in_a_row else self._options.save_total_limit
        best = self.tracker.best
        steps = [*self._run.earlier_bests, *([best.step] if best else [])]
        keep = Retention(newest, [Position(step).checkpoint for step in steps], partial(self._run.note_best, best))
        with self.off_the_clock():
            self._saver.save(self.position, keep, self._state(self.position.step), in_background=in_background)
        self._saved_at = time.perf_counter()

    def _how_to_resume(self) -> str:
        self._saver.settle()
        saved = f"Step {step} is saved" if (step := self._saver.saved_step) else "No step is saved yet"
        return f"{saved}. {how_to_resume(self._run)}"
