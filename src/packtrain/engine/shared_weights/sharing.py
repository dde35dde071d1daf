"""The trainer's side: it offers the weights, and keeps its updates out of the readers' holds."""

import logging
import os
import select
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from packtrain.config.engine import EngineOptions
from packtrain.distributed.mesh import Ranks
from packtrain.engine.optimizer import AdamW
from packtrain.engine.policy import Policy, WeightsHook
from packtrain.engine.shared_weights import memory, sockets
from packtrain.engine.shared_weights.cuda import Milestone
from packtrain.engine.shared_weights.description import describe
from packtrain.engine.shared_weights.gate import SILENCE_SECONDS, Gate, Ticket
from packtrain.engine.shared_weights.messages import (
    PROTOCOL,
    Grant,
    Message,
    Refusal,
    Request,
    StillHolding,
    Terms,
    receive,
    send,
)
from packtrain.errors import UsageError, first_line
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.trainable import TrainableModel
from packtrain.models.vision.loading import changes_tower

logger = logging.getLogger(__name__)

_GPU_POLL_SECONDS = 0.0005


def sharing_for(model: Pretrained | TrainableModel, options: EngineOptions, ranks: Ranks) -> "Sharing | None":
    """Refuses what cannot be shared, and needs no weights for that. Only the first rank shares."""
    if options.share_weights is None:
        return None
    if ranks.split_the_model or ranks.zero2.size > 1:
        raise UsageError(
            "--share-weights needs the whole model and its update on one GPU. Add --sharding replicated, and "
            "leave out tensor and pipeline parallelism."
        )
    capabilities = model.capabilities() if isinstance(model, Pretrained) else model.capabilities
    capabilities.require("shared_weights", "--share-weights", "this model")
    if isinstance(model, Pretrained) and model.is_four_bit(options):
        raise UsageError("--share-weights cannot share weights in 4 bits. Leave it out, or use the unquantised model.")
    if isinstance(model, Pretrained) and changes_tower(model, options.vision_tower):
        raise UsageError("--share-weights cannot share a vision tower that is trained. Leave it out.")
    return Sharing(options.share_weights) if ranks.is_first else None


class Sharing(WeightsHook):
    def __init__(self, path: str) -> None:
        self._path = sockets.socket_path(path)
        sockets.check_free(self._path)
        self._server: Server | None = None
        self._descriptors: list[int] = []
        self.is_urgent: Callable[[], bool] = lambda: False  # if so, the trainer ends all holds instead of waiting

    def export(self, model: TrainableModel) -> None:
        """Makes the weights mappable. On the CPU they move, so call it before the optimizer takes views of them."""
        self._memory: memory.Memory | Refusal
        try:
            self._memory, self._descriptors = memory.export(memory.tensors_of(model), model.device)
        except OSError as error:
            remedy = "Raise `ulimit -n` and `ulimit -f` for the trainer."
            if model.device.type == "cuda":
                remedy = "Start the trainer without expandable_segments or cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF."
            reason = f"The weights cannot be shared: {first_line(error)}. {remedy}"
            logger.warning("%s Training goes on.", reason)
            self._memory = Refusal(refused="usage", reason=reason)
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)

    def serve(self, policy: Policy, optimizer: AdamW) -> None:
        """Starts the server. It keeps no reference to the policy, so it ends when the policy is garbage-collected."""
        if self._server is not None:
            return
        self._optimizer = optimizer
        self._gate = Gate(lambda: optimizer.updates)
        trainer = uuid.uuid4().hex
        self._milestone = Milestone(policy.device) if policy.device.type == "cuda" else None
        gpu_is_done = self._milestone.is_reached if self._milestone else lambda: True
        description = self._memory if isinstance(self._memory, Refusal) else describe(policy, trainer, self._memory)
        self._server = Server(
            self._path, self._gate, trainer, description, self._descriptors, policy.stops, gpu_is_done
        )
        weakref.finalize(self, self._server.close)
        policy.hooks.add(self)

    @contextmanager
    def around_update(self) -> Iterator[None]:
        before = None
        try:
            self._gate.shut(self.is_urgent)
            before = self._optimizer.updates
            yield
        except BaseException:
            if self._optimizer.updates == before:  # it is counted once all of it is queued
                self._gate.end("The trainer failed in the middle of an update. Load its last checkpoint.")
            raise
        finally:
            if self._milestone is not None:
                self._milestone.record()
            self._gate.open()

    def close(self, *, wait: bool) -> None:
        if self._server is not None:
            try:
                if wait:
                    self._gate.shut(self.is_urgent)
            finally:
                self._server.close()


@dataclass(eq=False)
class Server:
    """Has a thread that accepts, and one for each connection. None of them ever calls CUDA."""

    path: Path
    gate: Gate
    trainer: str
    description: Message  # or the `Refusal` that says why there is none
    descriptors: list[int]
    stops: set[int | str]  # the engine's own set, which grows as it trains
    gpu_is_done: Callable[[], bool]  # with the last update

    def __post_init__(self) -> None:
        self._pid = os.getpid()
        self._listener = sockets.listen(self.path)
        self._is_closed = False
        self._file = self.path.lstat()
        Thread(target=self._accept, name="packtrain-live", daemon=True).start()

    def close(self) -> None:
        if self._is_closed or os.getpid() != self._pid:  # a forked worker's exit is not the trainer's
            return
        self._is_closed = True
        self.gate.end("The trainer has finished. Load what it saved, or attach to its next run.")
        with suppress(OSError):
            if os.path.samestat(self.path.lstat(), self._file):
                self.path.unlink()
        sockets.hang_up(self._listener)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                try:
                    Thread(target=self._serve, args=[sockets.accept(self._listener)], daemon=True).start()
                except (OSError, RuntimeError):  # out of descriptors or threads, for now
                    time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError):  # whatever a reader does ends only its connection
            if not sockets.is_own(connection):
                return
            connection.settimeout(SILENCE_SECONDS)
            request = receive(connection, Request)
            if request.protocol != PROTOCOL:
                reason = f"The trainer speaks protocol {PROTOCOL}, not {request.protocol}. Use its packtrain release."
                send(connection, Refusal(refused="usage", reason=reason))
            elif request.hold is None:
                send(connection, self.description, self.descriptors)
            elif request.hold.trainer != self.trainer:
                reason = f"The trainer has finished or died, and another now serves {self.path}. Attach again."
                send(connection, Refusal(refused="gone", reason=reason))
            else:
                connection.settimeout(None)  # silence matters only once the trainer waits
                self._hold(connection, request.hold)

    def _hold(self, connection: socket.socket, terms: Terms) -> None:
        ticket = Ticket(terms)
        hang_up = select.poll()
        hang_up.register(connection, select.POLLIN)  # a reader that waits says nothing
        try:
            self.gate.enter(ticket, lambda: bool(hang_up.poll(0)))
            while ticket.updates is not None and ticket.refusal is None and not self.gpu_is_done():
                time.sleep(_GPU_POLL_SECONDS)
            if self.gate.renew(ticket) is None and ticket.updates is not None:
                send(connection, Grant(updates=ticket.updates, stops=list(self.stops)))
                while (sign := receive(connection, StillHolding)) and self.gate.renew(ticket) is None:
                    send(connection, sign)
            if ticket.refusal is not None:
                send(connection, ticket.refusal)
        finally:
            self.gate.leave(ticket)
