"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from packtrain.console.terminal import say, silence
from packtrain.rank_info import rank_info

_SECONDS_BETWEEN_LINES = 10


class Bar:
    def __init__(self, quiet_seconds: float = 0) -> None:
        """Work that ends within `quiet_seconds` shows nothing, and only rank 0 shows anything."""
        self._is_shown = rank_info().rank == 0
        console = Console(stderr=True, force_interactive=None if self._is_shown else False, quiet=not self._is_shown)
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, disable=not console.is_interactive, redirect_stdout=False)
        self._task = self._bar.add_task("starting", total=None)
        self._line_due = self._shown_from = time.monotonic() + quiet_seconds

    def __enter__(self) -> Self:
        if time.monotonic() >= self._shown_from:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._bar.live.is_started:
                self._bar.stop()
        except OSError:  # the terminal has closed
            silence(2)

    def update(self, share: float | None, text: str, *, notable: bool = False) -> None:
        """`share` is None while the total is unknown. A log gets every notable update."""
        now = time.monotonic()
        self._bar.update(self._task, total=None if share is None else 1, completed=share, description=text)
        if now >= self._shown_from:
            self._bar.start()  # which does nothing the second time
        if self._is_shown and self._bar.disable and (notable or now >= self._line_due):
            say(text)
            self._line_due = now + _SECONDS_BETWEEN_LINES
