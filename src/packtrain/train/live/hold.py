"""A reader's hold on the weights: a connection, and a thread that shows that the process is running."""

from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, Thread

from packtrain.train.live import sockets
from packtrain.train.live.messages import PROTOCOL, Grant, HoldLost, Request, StillHolding, Terms, TrainerGone, ask

HEARTBEAT_SECONDS = 1.0


class Hold:
    def __init__(self, path: Path, terms: Terms) -> None:
        """Waits until it is granted."""
        if (connection := sockets.connect(path)) is None:
            raise TrainerGone(
                f"The trainer at {path} has finished or died. Load what it saved, or attach to its next run."
            )
        self._connection, self._speaking, self._released = connection, Lock(), Event()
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
