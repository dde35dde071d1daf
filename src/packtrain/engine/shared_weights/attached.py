"""The reader's side: a policy whose parameters are a trainer's memory."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any, NoReturn, Self

import torch
from pydantic import Field

from packtrain.config.base import Options
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import parse, refuse_unknown
from packtrain.engine.chat_defaults import set_chat_defaults
from packtrain.engine.policy import Policy
from packtrain.engine.shared_weights import sockets
from packtrain.engine.shared_weights.description import INHERITED, Description, rebuild
from packtrain.engine.shared_weights.memory import bind
from packtrain.engine.shared_weights.messages import (
    PROTOCOL,
    Grant,
    HoldLost,
    Request,
    StillHolding,
    Terms,
    TrainerGone,
    ask,
)
from packtrain.errors import UsageError, quoted
from packtrain.models.loading import Loaded
from packtrain.models.vision.loading import add_vision

HEARTBEAT_SECONDS = 1.0
_OWN_OPTIONS = {*INHERITED, "micro_batch_tokens", "head_scratch_mib", "cuda_graphs", "trust_remote_code"}
_OWN_OPTIONS |= {"system", "chat_template_kwargs"}


class _Timeouts(Options):
    wait_seconds: float = Field(ge=0)
    hold_seconds: float = Field(gt=0)


def attach(
    path: str | os.PathLike[str],
    *,
    wait_seconds: float = 0,
    hold_seconds: float = 300,
    parsed: EngineOptions | None = None,
    **options: Any,
) -> "AttachedPolicy":
    """An engine on the live weights of the trainer whose `share_weights` is `path`. It scores, and cannot train.

    It waits up to `wait_seconds` for the trainer to start. The trainer waits up to `hold_seconds` for a hold to end.
    `options` are those of `Engine` that leave the model as it is, such as `micro_batch_tokens`.
    """
    parse(_Timeouts, {"wait_seconds": wait_seconds, "hold_seconds": hold_seconds})
    for key in (parsed.model_fields_set if parsed else EngineOptions.model_fields.keys() & options) - _OWN_OPTIONS:
        raise UsageError(f"An attached engine has the trainer's model, and does not train. Leave out {key}.")
    refuse_unknown(options, {*_OWN_OPTIONS, *_Timeouts.model_fields})
    parsed = parsed or parse(EngineOptions, options)
    place = sockets.socket_path(path)
    deadline = time.monotonic() + wait_seconds
    while (connection := sockets.connect(place)) is None:
        if time.monotonic() >= deadline:
            raise UsageError(
                f"No trainer serves {place}. Start one with --share-weights {place}. In Python, wait_seconds can wait."
            )
        time.sleep(0.05)
    descriptors: list[int] = []
    try:
        with connection:
            description = ask(connection, Request(protocol=PROTOCOL), Description, descriptors)
        return AttachedPolicy(place, description, descriptors, hold_seconds, parsed)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


class Hold:
    """A hold on the weights: a connection, and a thread that sends heartbeats."""

    def __init__(self, path: Path, terms: Terms) -> None:
        """Waits until the trainer grants the hold."""
        if (connection := sockets.connect(path)) is None:
            raise TrainerGone(
                f"The trainer at {path} has finished or died. Load what it saved, or attach to its next run."
            )
        self._connection = connection
        self._speaking = Lock()
        self._released = Event()
        self._failure: Exception | None = None
        try:
            self.grant = ask(connection, Request(protocol=PROTOCOL, hold=terms), Grant)
            Thread(target=self._beat, name="packtrain-hold", daemon=True).start()
        except BaseException:
            self.release()
            raise

    def confirm(self) -> None:
        """Raises unless the weights have stood still since the grant."""
        with self._speaking:
            if self._failure is not None:
                raise self._failure
            # An answer that is left unread would be taken for the next one.
            self._failure = HoldLost("This hold was interrupted. Discard what was computed in it, and hold again.")
            try:
                ask(self._connection, StillHolding(holding=True), StillHolding)
            except Exception as error:
                self._failure = error
                raise
            self._failure = None

    def release(self) -> None:
        self._released.set()
        sockets.hang_up(self._connection)
        with self._speaking:
            self._connection.close()

    def _beat(self) -> None:
        with suppress(Exception):  # the holder's own `confirm` raises it again
            while not self._released.wait(HEARTBEAT_SECONDS):
                self.confirm()


class AttachedPolicy(Policy):
    """Use its model only inside `held`, and from one thread."""

    def __init__(
        self, path: Path, description: Description, descriptors: list[int], hold_seconds: float, options: EngineOptions
    ) -> None:
        loaded, source = rebuild(description, trust_remote_code=options.trust_remote_code)
        bind(loaded.model, description.memory, descriptors)
        if source is not None:  # a frozen tower is not shared, but read from the base's files for the first image
            like = next(loaded.model.parameters())
            add_vision(loaded.model, source, "frozen", like, like.device)
        inherited = {key: value for key, value in description.options.items() if key in INHERITED}
        if inherited.get("long_chats") == "cut":  # training's default, and no request to cut what is scored here
            del inherited["long_chats"]
        defaults = parse(EngineOptions, inherited | {"dtype": description.dtype})
        super().__init__(loaded.model, defaults.model_copy(update=options.model_dump(exclude_unset=True)))
        self.loaded = loaded
        self.options = self.options.model_copy(update={"fp8": description.fp8})  # the model is in FP8 already
        self.stops.update(description.stops)
        if source is not None:
            set_chat_defaults(source, options)
            self.pretrained = source
        if description.today is not None:
            self.encoder.today = description.today
        self._path = path
        self._terms = Terms(trainer=description.trainer, after=-1, seconds=hold_seconds)
        self._hold: Hold | None = None
        self._last_held: int | None = None

    @contextmanager
    def held(self, after: int | None = None) -> Iterator[int]:
        """Keeps the weights still, and yields the number of updates so far. It first waits until that exceeds `after`.

        Raises `ConnectionError` once the trainer has finished or died. At its end it raises `TimeoutError` if the
        trainer did not wait, so trust what was computed inside only after that.
        """
        _ = self.loaded  # fails once detached
        if not isinstance(after, int | None):
            raise UsageError(f"`after` is a number of updates, not {quoted(after)}.")
        with ExitStack() as stack:
            hold = self._hold or stack.enter_context(self._holding(after))
            if after is not None and hold.grant.updates <= after:
                raise UsageError("No update can come while the weights are held. Wait for it outside the other hold.")
            try:
                yield hold.grant.updates
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
            except Exception:
                hold.confirm()  # changing or vanished weights are the likelier cause
                raise
            hold.confirm()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("An attached engine cannot train or save. Do that in the trainer.")

    forward_backward = step = save = _refuse

    def close(self, *, wait: bool = True) -> None:
        """Detaches. The trainer's memory stays mapped for as long as anything refers to the model."""
        if self._hold is not None:
            raise UsageError("The weights are being held. Detach after the hold.")
        self.release_memory()
        self.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def loaded(self) -> Loaded:
        raise UsageError("This engine is detached. Attach again.")

    @contextmanager
    def _holding(self, after: int | None) -> Iterator[Hold]:
        hold = Hold(self._path, self._terms if after is None else self._terms.model_copy(update={"after": after}))
        try:
            self._hold = hold
            self.stops.update(hold.grant.stops)
            if hold.grant.updates != self._last_held:
                self.release_memory()
                self._last_held = hold.grant.updates
            yield hold
        finally:
            self._hold = None
            hold.release()
