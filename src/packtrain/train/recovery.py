"""Work that runs out of memory is thrown away and done again with a smaller setup. It has not touched the weights."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, islice
from typing import Any, NoReturn, TypeVar

from packtrain.batch import Example
from packtrain.data.store import Place
from packtrain.errors import OutOfRoom
from packtrain.memory.footprint import state
from packtrain.memory.observer import Observer, described, is_out_of_memory
from packtrain.memory.task import Setup
from packtrain.parallel import restarts
from packtrain.train.engine import Engine
from packtrain.train.events import Event, event
from packtrain.train.fitting import Fitting
from packtrain.train.run import RunFolder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_EXAMPLES_CONSIDERED = 4096  # of an evaluation, beside its largest


class Recovery:
    def __init__(
        self,
        fitting: Fitting,
        observer: Observer,
        run: RunFolder,
        example_at: Callable[[Place], Example],
        name_of: Callable[[Place], str],
    ) -> None:
        self.fitting, self._observer, self._run, self._name_of = fitting, observer, run, name_of
        self._engine, self._example_at = fitting.engine, example_at
        self.failed_steps: set[int] = set()  # those that ended an earlier attempt

    def take_up(self, notes: list[restarts.Note]) -> None:
        """What the ranks of this job's earlier attempts met and decided."""
        if ours := [note for note in notes if note["run"] == self._run.name]:  # a script may train several
            for note in ours:
                self._run.events.add(note["event"])
                self.failed_steps.add(note["event"]["step"])
            self._engine.use(Setup(**ours[-1]["setup"]))
            logger.warning("%s %s", ours[-1]["event"]["message"], described(ours[-1]["event"]["memory"]))

    def attempt(
        self, work: Callable[[], Result], places: Iterable[Place], step: int, what: str, engine: Engine | None = None
    ) -> Result:
        """`what` names the work on those `places` at the start of a sentence. It may run on another `engine`."""
        engine = engine or self._engine
        engines = dict.fromkeys((self._engine, engine))
        while True:
            engine.fullest = 0
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                held = state(self.fitting.planner.task)
                account = self._observer.account(held if self._engine.is_prepared else {"weights": held["weights"]})
            # Only out here has the traceback let go of the failed pass's tensors.
            for each in engines if self._engine.ranks.size == 1 else ():
                each.release()
            setup = self._decide(account, places, engine.fullest, step, what)
            for each in engines:
                each.use(setup)

    def _decide(self, account: dict[str, Any], places: Iterable[Place], fullest: int, step: int, what: str) -> Setup:
        ranks = self._engine.ranks
        largest = max(places, key=lambda place: place[0].sizes(place[1]))
        some = dict.fromkeys((largest, *islice(places, _EXAMPLES_CONSIDERED)))
        setup = self.fitting.smaller(list(map(self._example_at, some)), fullest)
        if setup is None:
            action = (
                f"{what} ran out of memory, though nothing is left to make smaller. Its largest example is "
                f"{self._name_of(largest)}. Free the card, take a larger one, or start anew with a lower --max-length."
            )
        elif ranks.size == 1:
            action = f"{what} ran out of memory, and is repeated with {setup.flags}."
        elif restarts.can_restart():
            action = f"{what} ran out of memory on rank {ranks.rank}. All go back to the last save, with {setup.flags}."
        else:
            action = (
                f"{what} ran out of memory. Add {setup.flags}, or raise torchrun's --max-restarts to have that done "
                "for you."
            )
        happened = event("out_of_memory", step, action, rank=ranks.rank, memory=account | self._snapshot(step))
        report = f"{action} {described(account)}"
        if ranks.size > 1:
            self._end_attempt(happened, report, setup)
        self._run.events.add(happened)
        if setup is None:
            raise OutOfRoom(report)
        logger.warning("%s", report)
        return setup

    def _end_attempt(self, happened: Event, report: str, setup: Setup | None) -> NoReturn:
        """The other ranks wait in a collective, so this one keeps the run's record itself."""
        run, action = self._run, happened["message"]
        run.note_alone(happened)
        if setup is not None and restarts.can_restart():
            raise restarts.restart(action, {"run": run.name, "event": happened, "setup": setup._asdict()})
        restarts.give_up(action)
        if not self._engine.ranks.is_first:  # whose ledger notes its own failures
            run.note_alone(event("failure", happened["step"], action))
        raise OutOfRoom(report)

    def _snapshot(self, step: int) -> dict[str, str]:
        output, rank = self._run.output, self._engine.ranks.rank
        names = (f"memory-step-{step}-rank-{rank}-{number}.pickle" for number in count(1))
        with suppress(OSError):
            if self._observer.has_snapshot:
                taken = output.entries()
                name = next(name for name in names if name not in taken)
                output.keep(name, self._observer.take_snapshot())
                return {"snapshot": name}
        return {}
