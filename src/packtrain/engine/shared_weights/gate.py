"""A fair readers-writer lock on the weights: readers hold them, and the trainer shuts the gate for an update.

Once the trainer waits, no new hold begins. Once it has updated, all who were waiting hold, before it can ask again.
So neither starves the other.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Condition

from packtrain.engine.shared_weights.messages import Refusal, Terms

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 30.0  # after which a reader counts as stopped
_NOTICE_SECONDS = 5.0
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Ticket:
    terms: Terms
    updates: int | None = None  # the trainer's count, once admitted
    heard: float = 0.0  # the time of the last heartbeat
    refusal: Refusal | None = None


class Gate:
    def __init__(self, updates: Callable[[], int]) -> None:
        """`updates` is called only while the gate is open, from any thread."""
        self._updates = updates
        self._changed = Condition()
        self._waiting: set[Ticket] = set()
        self._holding: set[Ticket] = set()
        self._is_open = True
        self._end: Refusal | None = None

    def enter(self, ticket: Ticket, has_left: Callable[[], bool]) -> None:
        """Waits until the ticket is admitted or refused, or its reader `has_left`."""
        with self._changed:
            ticket.refusal = self._end
            self._waiting.add(ticket)
            self._admit()
            while ticket.updates is None and ticket.refusal is None and not has_left():
                self._changed.wait(_POLL_SECONDS)
                self._admit()  # loading an optimizer's state changes the count too

    def renew(self, ticket: Ticket) -> Refusal | None:
        """Notes a heartbeat. Returns None if the weights have not changed since the ticket was admitted."""
        with self._changed:
            ticket.heard = time.monotonic()
            return ticket.refusal

    def leave(self, ticket: Ticket) -> None:
        with self._changed:
            self._waiting.discard(ticket)
            self._holding.discard(ticket)
            self._changed.notify_all()

    def shut(self, is_urgent: Callable[[], bool]) -> None:
        """Returns when nobody holds. The caller must then `open` or `end`, even if this is interrupted."""
        with self._changed:
            self._is_open = False
            start = time.monotonic()
            notice = _NOTICE_SECONDS
            while self._holding:
                waited = time.monotonic() - start
                for ticket in list(self._holding):
                    if cause := "it was told to stop" if is_urgent() else _why_overdue(ticket, waited):
                        self._revoke(ticket, cause)
                if self._holding and waited >= notice:
                    logger.info("Training has waited %.0f s for a process that holds its weights.", waited)
                    notice *= 4
                self._changed.wait_for(lambda: not self._holding, _POLL_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._is_open = self._end is None
            self._admit()

    def end(self, reason: str) -> None:
        with self._changed:
            self._end = self._end or Refusal(refused="gone", reason=reason)
            self._is_open = False
            self._updates = lambda: 0  # a reader's thread must not keep the optimizer alive
            for ticket in self._waiting | self._holding:
                ticket.refusal = self._end
            self._holding.clear()
            self._changed.notify_all()

    def _admit(self) -> None:
        if not self._is_open:
            return
        for ticket in list(self._waiting):
            if (updates := self._updates()) > ticket.terms.after:
                ticket.updates, ticket.heard = updates, time.monotonic()
                self._waiting.remove(ticket)
                self._holding.add(ticket)
                self._changed.notify_all()

    def _revoke(self, ticket: Ticket, cause: str) -> None:
        logger.warning("Training goes on although a process holds its weights, since %s.", cause)
        reason = f"The trainer ended this hold, since {cause}. Discard what was computed in it, and hold again."
        ticket.refusal = Refusal(refused="lost", reason=reason)
        self._holding.discard(ticket)


def _why_overdue(ticket: Ticket, waited: float) -> str | None:
    if time.monotonic() - ticket.heard > SILENCE_SECONDS:
        return f"the holder was silent for {SILENCE_SECONDS:g} s"
    if waited > ticket.terms.seconds:
        return f"it had waited for the holder's hold_seconds of {ticket.terms.seconds:g}"
    return None
