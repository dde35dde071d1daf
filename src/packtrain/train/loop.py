"""The one training loop. A method is its data and its objective."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch

from packtrain.config import LoopOptions
from packtrain.data.corpus import Selection
from packtrain.data.steps import StepPlan
from packtrain.data.store import Place
from packtrain.errors import Interrupted, TrainingError, first_line
from packtrain.train.checkpoints import Position, save_checkpoint
from packtrain.train.engine import Engine, Lesson
from packtrain.train.metrics import MetricsFile
from packtrain.train.progress import Progress
from packtrain.train.run import RunFolder
from packtrain.train.schedule import in_steps, learning_rate
from packtrain.train.signals import StopRequest

logger = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10

Lessons = Callable[[Iterable[Place]], Iterable[Lesson]]  # for a whole step or evaluation, which it may go through twice


class Job(NamedTuple):
    engine: Engine
    lessons: Lessons
    plan: StepPlan
    evaluated: Selection
    options: LoopOptions
    store_state: Callable[[], None]  # writes what the method needs to resume


def train(job: Job, run: RunFolder) -> dict[str, float | None]:
    """Takes the steps after the run's last checkpoint, saves the model, and returns the last step's metrics."""
    engine, lessons, plan, evaluated, options, store_state = job
    ledger = _Ledger(job, run)
    with StopRequest() as stop, Progress(plan.total) as progress, ledger.saving_on_failure():
        with engine.ranks.together():
            if engine.ranks.is_first:
                store_state()
        ahead = _Prefetch(job)
        for number in range(ledger.position.step + 1, plan.total + 1):
            step, rate = plan[number], learning_rate(options, number, plan.total)
            for lesson in ahead.take(number):
                engine.forward_backward(*lesson)
            results = engine.step(rate, meanwhile=partial(ahead.start, number + 1))
            metrics = {"step": number, **results, "learning_rate": rate, "epoch": step.epoch}
            metrics |= ledger.advance(step.num_tokens, skipped="skipped" in metrics)
            try:
                if evaluated and _evaluation_is_due(options, number, step.epoch, plan.total):
                    with ledger.off_the_clock():
                        evaluation = engine.evaluate(lessons(evaluated))
                    metrics |= {f"eval_{name}": value for name, value in evaluation.items()}
            finally:  # the step was taken, even if its evaluation fails
                ledger.metrics.append(metrics)
            progress.show(metrics)

            ledger.check_progress()
            due, signal_number = map(
                max, zip(*engine.ranks.gather((ledger.save_is_due(), stop.signal_number or 0)), strict=True)
            )
            if due:
                ledger.save()
            if signal_number and number < plan.total:
                ledger.save()
                raise Interrupted(ledger.how_to_resume(), signal_number)
        ledger.check_progress()  # also when a resumed run has no step left
        engine.snapshot(with_optimizer=False).write_over(run.path, engine.ranks)
        run.add_card(is_adapter=engine.loaded.adapter is not None)
    return engine.ranks.gather(ledger.metrics.last)[0]


def _evaluation_is_due(options: LoopOptions, step: int, epoch: float, total: int) -> bool:
    return step == total or (step % in_steps(options.eval_steps, total) if options.eval_steps else epoch % 1) == 0


def _to_save_memory(engine: Engine) -> str:
    first = "Lower --head-scratch-mib" if engine.options.recomputed == "blocks" else "Add --recompute blocks"
    return (
        f"{first}, or set --micro-batch-tokens below {engine.micro_batch_tokens}; a single row that does not fit needs "
        "a new run with a lower --max-length."
    )


class _Prefetch:
    """Reads and packs the start of the next step while the card ends this one. What it launches follows the update."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ready: Iterator[Lesson] | None = None

    def start(self, number: int) -> None:
        if number <= self._job.plan.total:
            # `take` meets the error again, once this step is on the books. Among ranks, that would repeat collectives.
            with suppress(Exception) if self._job.engine.ranks.size == 1 else nullcontext():
                self._ready = self._lessons(number, ahead=True)

    def take(self, number: int) -> Iterator[Lesson]:
        ready, self._ready = self._ready, None
        return ready or self._lessons(number, ahead=False)

    def _lessons(self, number: int, *, ahead: bool) -> Iterator[Lesson]:
        lessons = iter(self._job.lessons(self._job.plan[number].places))
        first = [each._replace(examples=self._job.engine.pack(each, ahead=ahead)) for each in islice(lessons, 1)]
        return chain(first, lessons)


class _Ledger:
    """Where the run stands, and how much of that is on disk."""

    def __init__(self, job: Job, run: RunFolder) -> None:
        self._job, self._run = job, run
        self.position, self._saved_step = run.position, run.position.step
        self.metrics = MetricsFile(run.path / "metrics.jsonl", run.position.step, writes=job.engine.ranks.is_first)
        self._saved_at = self._step_started = time.perf_counter()

    def advance(self, tokens: int, *, skipped: bool) -> dict[str, float]:
        now = time.perf_counter()
        speed, self._step_started = tokens / (now - self._step_started), now
        updates = self._job.engine.optimizer.updates
        skips = self.position.skips_in_a_row + 1 if skipped else 0
        self.position = Position(self.position.step + 1, updates, skips, self.position.num_tokens + tokens)
        if skipped:
            logger.warning("Step %d is skipped: its loss or gradient is not finite.", self.position.step)
        return {"num_tokens": self.position.num_tokens, "tokens_per_second": speed}

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._step_started += time.perf_counter() - started

    def check_progress(self) -> None:
        """One bad step is a bad batch. Many, or several that end the run, mean that the weights have diverged."""
        step, skips = self.position.step, self.position.skips_in_a_row
        if skips >= MOST_SKIPS_IN_A_ROW or (step == self._job.plan.total and skips >= min(2, step)):
            raise TrainingError(
                f"The loss or gradient was not finite in the {skips} steps up to {step}, and none of them changed the "
                "weights. Check the model, or start again from an earlier checkpoint with a lower --learning-rate."
            )

    def save_is_due(self) -> bool:
        options, step, total = self._job.options, self.position.step, self._job.plan.total
        overdue = time.perf_counter() - self._saved_at >= 60 * options.save_minutes
        regular = overdue or step % in_steps(options.save_steps, total) == 0
        return step == total or (regular and not self.position.skips_in_a_row)

    def save(self) -> None:
        if self.position.step > self._saved_step:
            with self.off_the_clock():
                self.metrics.sync()
                # After a skipped step the weights may have diverged, so they must not push out an older checkpoint.
                keep = None if self.position.skips_in_a_row else self._job.options.save_total_limit
                save_checkpoint(self._run.path, self._job.engine, self.position, keep)
            self._saved_step, self._saved_at = self.position.step, time.perf_counter()

    def how_to_resume(self) -> str:
        saved = f"Step {self._saved_step} is saved" if self._saved_step else "No step is saved yet"
        return f"{saved}. {self._run.how_to_resume}"

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Keeps what the run has learnt when a step or an evaluation fails, since neither touches the weights."""
        try:
            try:
                yield
            except torch.OutOfMemoryError as error:
                if self._job.engine.ranks.size == 1:  # any others are inside a collective
                    self.save()
                advice = _to_save_memory(self._job.engine)
                raise TrainingError(f"Out of memory. {advice} {self.how_to_resume()}") from error
            except TrainingError as error:
                self.save()
                raise TrainingError(f"{error} Step {self._saved_step} is saved in {self._run.path}.") from None
        except OSError as error:
            raise TrainingError(
                f"Writing to {self._run.path} failed: {first_line(error)}. Is the disk full? {self.how_to_resume()}"
            ) from error
        except Interrupted:
            raise
        except KeyboardInterrupt:
            raise Interrupted(self.how_to_resume(), 2) from None
