"""What else uses an engine's weights, and must hear of what the engine does."""

from contextlib import AbstractContextManager, nullcontext


class Follower:
    def make_room(self) -> None:
        """Training needs the memory, or the weights have changed: give back whatever was computed from them."""

    def updating(self) -> AbstractContextManager[object]:
        """Goes around a change of the weights. On a card, that is only queued by the end."""
        return nullcontext()
