"""The one training loop. A method is its data and its objective."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from packtrain.config import LoopOptions
from packtrain.data.corpus import Selection
from packtrain.data.steps import StepPlan
from packtrain.data.store import Place
from packtrain.train.engine import Engine, Lesson
from packtrain.train.ledger import Ledger
from packtrain.train.progress import Progress
from packtrain.train.run import RunFolder
from packtrain.train.schedule import in_steps, learning_rate
from packtrain.train.signals import StopRequest

Lessons = Callable[[Iterable[Place]], Iterable[Lesson]]  # for a whole step or evaluation, which it may go through twice


class Job(NamedTuple):
    engine: Engine
    lessons: Lessons
    plan: StepPlan
    evaluated: Selection
    options: LoopOptions
    save_reference: Callable[[Path], None] | None  # for a method that needs one to resume


def train(job: Job, run: RunFolder) -> dict[str, float | None]:
    """Takes the steps after the run's last checkpoint, saves the model, and returns the last step's metrics."""
    engine, lessons, plan, evaluated, options, save_reference = job
    ledger, stop = Ledger(engine, run, options, plan.total), StopRequest(announce=engine.ranks.is_first)
    with stop, Progress(plan.total) as progress, ledger.saving_on_failure():
        ledger.open()
        if save_reference:
            run.add_reference(save_reference)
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
                ledger.record(metrics)
            progress.show(metrics)
            ledger.end_step(stop.signal_number)
        ledger.check_progress()  # also when a resumed run has no step left
        run.output.save_model(engine.snapshot(with_optimizer=False), engine.ranks)
        run.finish(is_adapter=engine.loaded.adapter is not None)
    return ledger.last_metrics()


def _evaluation_is_due(options: LoopOptions, step: int, epoch: float, total: int) -> bool:
    return step == total or (step % in_steps(options.eval_steps, total) if options.eval_steps else epoch % 1) == 0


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
