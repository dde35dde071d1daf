"""Recovers from running out of memory, by repeating the work with smaller memory settings.

That is exact, since a failed pass has only added to gradients, which are cleared. The work is repeated in place if all
ranks could stop at the same point (`engine/shortage.py`). Otherwise the others are stuck in a collective, and all
restart from the last checkpoint.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, islice
from typing import Any, NamedTuple, NoReturn, TypeVar

from packtrain.batch import Example
from packtrain.data.store import ExampleIndex
from packtrain.distributed.mesh import Shortage
from packtrain.engine.policy import Policy
from packtrain.errors import OutOfRoom
from packtrain.launch import restarts
from packtrain.planner.memory_model import state
from packtrain.planner.oom_report import Observer, format_report, is_out_of_memory
from packtrain.planner.task import MemoryConfig
from packtrain.trainer.autoconfig import AutoConfigurator
from packtrain.trainer.logging.events import Event, event
from packtrain.trainer.run_dir.run import RunFolder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_EXAMPLES_CONSIDERED = 4096  # of an evaluation, beside its largest


class LeftWaiting(OutOfRoom):
    """The other ranks are stuck in a collective, so nothing can be saved."""


class _Verdict(NamedTuple):
    """What a rank that has run out of memory proposes."""

    happened: Event
    report: str
    memory_config: MemoryConfig | None  # None if nothing is left to make smaller


class Recovery:
    def __init__(
        self,
        autoconfig: AutoConfigurator,
        observer: Observer,
        run: RunFolder,
        example_at: Callable[[ExampleIndex], Example],
        name_of: Callable[[ExampleIndex], str],
    ) -> None:
        self.autoconfig = autoconfig
        self._engine = autoconfig.engine
        self._observer = observer
        self._run = run
        self._example_at = example_at
        self._name_of = name_of
        self.failed_steps: set[int] = set()  # those that ended an earlier attempt

    def take_up(self, notes: list[restarts.Note]) -> None:
        """Adopts the events and the memory settings that the job's earlier attempts left in their notes."""
        if ours := [note for note in notes if note["run"] == self._run.name]:  # a script may train several
            for note in ours:
                self._run.events.add(note["event"])
                self.failed_steps.add(note["event"]["step"])
            self._engine.use(MemoryConfig(**ours[-1]["setup"]))
            logger.warning("%s %s", ours[-1]["event"]["message"], format_report(ours[-1]["event"]["memory"]))

    def attempt(
        self,
        work: Callable[[], Result],
        indices: Iterable[ExampleIndex],
        step: int,
        what: str,
        engine: Policy | None = None,
    ) -> Result:
        """Calls `work` on the examples at `indices` until it fits. `what` names it in messages, as in "Step 3"."""
        engine = engine or self._engine
        engines = dict.fromkeys((self._engine, engine))
        while True:
            engine.fullest = 0
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                in_place = self._engine.ranks.size == 1 or isinstance(error, Shortage)
                is_own = not isinstance(error, Shortage) or error.__cause__ is not None
                held = state(self.autoconfig.planner.task)
                held = held if self._engine.is_prepared else {"weights": held["weights"]}
                account = self._observer.account(held) if is_own else None
            # Only out here has the traceback let go of the failed pass's tensors.
            if in_place:
                for each in engines:
                    each.release()
            verdict = None if account is None else self._decide(account, indices, engine.fullest, step, what, in_place)
            if verdict is not None and not in_place:
                self._end_attempt(verdict)
            memory_config = self._agree(verdict)
            for each in engines:
                each.use(memory_config)

    def _decide(
        self,
        account: dict[str, Any],
        indices: Iterable[ExampleIndex],
        fullest: int,
        step: int,
        what: str,
        in_place: bool,
    ) -> _Verdict:
        ranks = self._engine.ranks
        largest = max(indices, key=lambda index: index[0].sizes(index[1]))
        some = dict.fromkeys((largest, *islice(indices, _EXAMPLES_CONSIDERED)))
        memory_config = self.autoconfig.smaller(list(map(self._example_at, some)), fullest)
        problem = f"{what} ran out of memory" + f" on rank {ranks.rank}" * (ranks.size > 1)
        if memory_config is None:
            action = (
                f"{problem}, though nothing is left to make smaller. Its largest example is "
                f"{self._name_of(largest)}. Free the GPU, take a larger one, or start anew with a lower --max-length."
            )
            task = self.autoconfig.planner.task
            sharded = ranks.zero2 if task.needs_whole_weights else ranks.shards
            if ranks.data.size > sharded.size and self._engine.options.share_weights is None:
                action += " More sharding may help too: see --sharding."
        elif in_place:
            action = f"{problem}, and is repeated with {memory_config.flags}."
        elif restarts.can_restart():
            action = f"{problem}. All go back to the last save, with {memory_config.flags}."
        else:
            action = (
                f"{what} ran out of memory. Add {memory_config.flags}, or raise torchrun's --max-restarts to have "
                "that done for you."
            )
        happened = event("out_of_memory", step, action, rank=ranks.rank, memory=account | self._snapshot(step))
        return _Verdict(happened, f"{action} {format_report(account)}", memory_config)

    def _agree(self, own: _Verdict | None) -> MemoryConfig:
        """All ranks take the settings of the first that ran out, since they must pack their steps alike."""
        verdicts = [each for each in self._engine.ranks.gather(own) if each is not None]
        for each in verdicts:
            self._run.events.add(each.happened)
        happened, report, memory_config = min(verdicts, key=lambda each: each.memory_config is not None)
        if memory_config is None:
            restarts.give_up(happened["message"])
            raise OutOfRoom(report)
        logger.warning("%s", report)
        return memory_config

    def _end_attempt(self, verdict: _Verdict) -> NoReturn:
        """The other ranks wait in a collective, so this one keeps the run's record itself."""
        run = self._run
        happened, report, memory_config = verdict
        action = happened["message"]
        run.note_alone(happened)
        if memory_config is not None and restarts.can_restart():
            raise restarts.restart(action, {"run": run.name, "event": happened, "setup": memory_config._asdict()})
        restarts.give_up(action)
        if not self._engine.ranks.is_first:  # rank 0's `RunState` records its own failure
            run.note_alone(event("failure", happened["step"], action))
        raise LeftWaiting(report)

    def _snapshot(self, step: int) -> dict[str, str]:
        rank = self._engine.ranks.rank
        names = (f"memory-step-{step}-rank-{rank}-{number}.pickle" for number in count(1))
        with suppress(OSError):
            if snapshot := self._observer.take_snapshot():
                taken = self._run.output.entries()
                name = next(name for name in names if name not in taken)
                self._run.output.keep(name, snapshot)
                return {"snapshot": name}
        return {}
