"""Writes checkpoints while training goes on. The run waits only for a copy of its state in host memory."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from packtrain.distributed.mesh import Ranks
from packtrain.engine.engine import Engine
from packtrain.engine.saving import Snapshot
from packtrain.launch.signals import saving_in_background
from packtrain.storage.checkpoint_state import Position
from packtrain.trainer.checkpoint.checkpoints import write_checkpoint
from packtrain.trainer.checkpoint.host_copy import HostCopy
from packtrain.trainer.logging.events import Events, event
from packtrain.trainer.run_dir.outputs.output import Output

logger = logging.getLogger(__name__)


class Retention(NamedTuple):
    """Which checkpoints stay once a new one is committed."""

    newest: int | None = None  # None keeps all
    best: Collection[str] = ()
    record: Callable[[], None] = lambda: None  # names the best in the run's record, before the last best is removed


class Saver:
    """All ranks make one, and save together. One checkpoint is written at a time."""

    def __init__(self, engine: Engine, output: Output, saved_step: int, events: Events) -> None:
        self._events = events
        self.saved_step = saved_step  # of the newest committed checkpoint
        self._engine = engine
        self._output = output
        self._writers = engine.ranks.for_another_thread()
        self._copy = HostCopy(engine.snapshot(with_optimizer=True).tensors, engine.device, engine.ranks)
        self._idle = threading.Event()  # not `Thread.join`, which forgets the thread if Ctrl-C interrupts it
        self._idle.set()
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def save(self, position: Position, keep: Retention, state: Mapping[str, Tensor], *, in_background: bool) -> None:
        """Writes a checkpoint, and then removes all but those to `keep`."""
        self.wait()
        if position.step <= self.saved_step:
            return
        ranks = self._engine.ranks
        snapshot = self._engine.snapshot(with_optimizer=True)
        snapshot.method_state = state
        if in_background and all(ranks.gather(self._copy.is_ready())):
            arguments = position, keep, snapshot, self._copy.of(snapshot.tensors)
            thread = threading.Thread(target=self._write_behind, args=arguments, name="packtrain saver", daemon=True)
            self._idle.clear()
            thread.start()
            return
        if in_background:
            logger.info("Training waits for each save, since the host has no memory for a copy of the checkpoint.")
        self._write(position, keep, snapshot, snapshot.tensors, ranks)

    def wait(self) -> None:
        """Waits for the background save, and raises its error."""
        self.settle()
        if self._failure is not None:
            raise self._failure

    def settle(self) -> None:
        """Waits for the background save, and raises nothing."""
        self._idle.wait()

    def _write_behind(self, position: Position, keep: Retention, snapshot: Snapshot, copies: list[Tensor]) -> None:
        try:
            with saving_in_background():
                self._write(position, keep, snapshot, copies, self._writers)
        except BaseException as error:
            self._failure = error
        finally:
            self._idle.set()

    def _write(
        self, position: Position, keep: Retention, snapshot: Snapshot, tensors: Sequence[Tensor], ranks: Ranks
    ) -> None:
        write_checkpoint(self._output, position, snapshot, tensors, ranks)
        self.saved_step = position.step
        self._events.add(event("checkpoint", position.step, f"Saved {position.checkpoint}."))
        with ranks.together():
            if ranks.is_first:
                keep.record()
            if ranks.is_first and keep.newest:
                for old in self._output.checkpoints()[: -keep.newest]:
                    if old not in keep.best:
                        self._output.remove(old)
